// Package failover takes the leader away from a cluster of real processes under checked load.
package failover

import (
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/test/checked"
	"github.com/plinthdb/plinth/test/harness"
)

// shortLog makes a member that has been away need a snapshot.
var shortLog = []string{"--snapshot-count=100", "--snapshot-catchup-entries=50"}

func TestLeaderCutOff(t *testing.T) {
	server := harness.Server(t)
	c := harness.Start(t, harness.Options{Proxied: true}, server, server, server)
	load := checked.Start(t, c)
	for range 3 {
		load.AwaitWrites(50, c.Members...)
		leader, others := c.Leader()
		heal := c.Isolate(leader)

		// At first the member still believes that it leads: this catches reads that trust a clock.
		requireNoQuorum(t, leader)
		load.AwaitWrites(100, others...)
		requireNoQuorum(t, leader)
		if _, err := leader.Range(harness.Within(harness.Patience), &pb.RangeRequest{Key: []byte("k"), Serializable: true}); err != nil {
			t.Fatalf("a serializable read needs no quorum, yet failed: %v", err)
		}
		heal()
	}
	load.AwaitWrites(50, c.Members...)
	load.Verify()
}

func requireNoQuorum(t *testing.T, m *harness.Member) {
	t.Helper()
	const wait = 300 * time.Millisecond
	if _, err := m.Range(harness.Within(wait), &pb.RangeRequest{Key: []byte("k")}); err == nil {
		t.Fatalf("%s answered a linearizable read while cut off", m.Name)
	}
	if _, err := m.Put(harness.Within(wait), &pb.PutRequest{Key: []byte("k")}); err == nil {
		t.Fatalf("%s acknowledged a write while cut off", m.Name)
	}
}

func TestLeaderKilled(t *testing.T) {
	server := harness.Server(t)
	c := harness.Start(t, harness.Options{TLS: true, Flags: shortLog}, server, server, server)
	load := checked.Start(t, c)
	for range 3 {
		load.AwaitWrites(50, c.Members...)
		leader, others := c.Leader()
		leader.Kill()
		load.AwaitWrites(200, others...)
		leader.Start()
	}
	load.AwaitWrites(50, c.Members...)
	load.Verify()
}
