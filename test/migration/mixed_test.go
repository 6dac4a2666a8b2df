package migration

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/test/harness"
)

// TestSnapshotsAcross has a learner of one program catch up from a leader of the other, and then take over from it.
func TestSnapshotsAcross(t *testing.T) {
	for _, series := range []string{"3.6", "3.7"} {
		t.Run(series, func(t *testing.T) {
			etcd, server := harness.Peer(t, "etcd-"+series), harness.Server(t)
			flags := []string{"--snapshot-count=20", "--snapshot-catchup-entries=5", "--bcrypt-cost=4", "--feature-gates=InitialCorruptCheck=true", "--corrupt-check-time=300ms"}
			c := harness.Start(t, harness.Options{Flags: flags}, etcd)
			leader, ctx := c.Members[0], harness.Within(harness.Patience)
			populate(t, leader)
			for _, step := range []struct{ binary, proof string }{{server, "installed a snapshot"}, {etcd, "applied snapshot"}} {
				client, m := root(t, leader), c.Add(step.binary)
				write(t, client, 100)
				added := must(client.MemberAddAsLearner(ctx, []string{m.PeerURL}))(t)
				m.Join(added.Members)
				harness.Eventually(t, "the promotion", func() error {
					harness.Check(t, m.Exited())
					_, err := client.MemberPromote(harness.Within(attempt), added.Member.ID)
					return err
				})
				write(t, root(t, m), 10)
				requireSame(t, m.Name, contents(t, m), contents(t, leader))
				if !logged(t, m, step.proof) {
					t.Fatalf("%s caught up without a snapshot", m.Name)
				}
				must(root(t, m).KeepAliveOnce(ctx, leaseID))(t)

				const hashChecks = time.Second // a few, by the leader of the moment
				time.Sleep(hashChecks)
				must(client.MoveLeader(ctx, added.Member.ID))(t)
				time.Sleep(hashChecks)
				if alarms := must(client.AlarmList(ctx))(t).Alarms; len(alarms) > 0 {
					t.Fatalf("the hash checks raised %v", alarms)
				}
				id := must(client.Get(ctx, "key"))(t).Header.MemberId
				harness.Eventually(t, "the removal", func() error {
					_, err := root(t, m).MemberRemove(harness.Within(attempt), id)
					return err
				})
				leader.Kill()
				leader = m
			}
		})
	}
}

// TestLive35Refused tries both ways into a running 3.5 cluster.
func TestLive35Refused(t *testing.T) {
	const ways = "stop the whole cluster and start Plinth on its data directories, or restore a snapshot"
	etcd, server := harness.Peer(t, "etcd-3.5"), harness.Server(t)
	c := harness.Start(t, harness.Options{}, etcd, etcd, etcd)
	leader, others := c.Leader()
	joiner := c.Add(server)
	harness.Eventually(t, "the addition", func() error {
		added, err := leader.MemberAdd(harness.Within(attempt), &pb.MemberAddRequest{PeerURLs: []string{joiner.PeerURL}, IsLearner: true})
		if err == nil {
			joiner.Join(added.Members)
		}
		return err
	})
	harness.Eventually(t, "the joiner to be refused", func() error { return expect(joiner.Exited() != nil && logged(t, joiner, ways)) })

	m := others[0]
	m.Stop()
	m.Binary = server
	m.Start()
	harness.Eventually(t, "the member in place to be refused", func() error { return expect(logged(t, m, ways)) })
	must(leader.Put(harness.Within(harness.Patience), &pb.PutRequest{Key: []byte("key")}))(t)

	// It has taken no part in the cluster, so etcd's files are still good.
	m.Kill()
	harness.Check(t, os.Remove(filepath.Join(m.DataDir, "member")))
	harness.Check(t, os.Rename(filepath.Join(m.DataDir, "member.imported"), filepath.Join(m.DataDir, "member")))
	m.Binary = etcd
	m.Start()
	requireSame(t, "back on etcd", fmt.Sprint(must(root(t, m).Get(harness.Within(harness.Patience), "key"))(t).Count), "1")
}
