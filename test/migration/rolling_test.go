package migration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/plinthdb/plinth/test/checked"
	"github.com/plinthdb/plinth/test/harness"
)

const attempt = 5 * time.Second

// TestRolling replaces three etcd members one at a time under checked load, and then replaces them back.
func TestRolling(t *testing.T) {
	for _, series := range []string{"3.6", "3.7"} {
		t.Run(series, func(t *testing.T) {
			server, etcd := harness.Server(t), harness.Peer(t, "etcd-"+series)
			// With a log this short, a member that joins needs a snapshot.
			options := harness.Options{TLS: true, Flags: []string{"--snapshot-count=200", "--snapshot-catchup-entries=100"}}
			c := harness.Start(t, options, etcd, etcd, etcd)
			lease := leaseOneKey(t, c.Members[0])
			load := checked.Start(t, c)

			// After each step the new member leads, so that both programs lead and follow in every mix.
			settle := func(m *harness.Member) {
				c.AwaitReady()
				load.AwaitWrites(100, c.Members...)
				moveLeader(t, c, m)
				load.AwaitWrites(100, c.Members...)
				requireEqualHashes(t, c)
				requireLease(t, m, lease)
				requireClusterVersion(t, c, series+".0")
			}
			settle(c.Members[0])
			for _, m := range c.Members {
				m.Stop()
				m.Binary = server
				m.Start()
				settle(m)
			}
			for i, m := range c.Members {
				replace(t, m, etcd, c.Members[(i+1)%len(c.Members)])
				settle(m)
			}
			load.Verify()
		})
	}
}

// replace removes m through the member via, and adds it again with another binary and an empty directory.
func replace(t *testing.T, m *harness.Member, binary string, via *harness.Member) {
	id := m.ID()
	harness.Eventually(t, "the removal of "+m.Name, func() error {
		_, err := via.MemberRemove(harness.Within(attempt), &pb.MemberRemoveRequest{ID: id})
		if errors.Is(err, rpctypes.ErrGRPCMemberNotFound) { // an attempt that timed out took effect
			return nil
		}
		return err
	})
	m.Stop()
	harness.Check(t, os.RemoveAll(m.DataDir))

	var list *pb.MemberListResponse
	harness.Eventually(t, "the addition of "+m.Name, func() error {
		_, err := via.MemberAdd(harness.Within(attempt), &pb.MemberAddRequest{PeerURLs: []string{m.PeerURL}})
		if err == nil || errors.Is(err, rpctypes.ErrGRPCPeerURLExist) {
			list, err = via.MemberList(harness.Within(attempt), &pb.MemberListRequest{Linearizable: true})
		}
		return err
	})
	m.Binary = binary
	m.Join(list.Members)
}

func moveLeader(t *testing.T, c *harness.Cluster, to *harness.Member) {
	harness.Eventually(t, to.Name+" to lead", func() error {
		leader, _ := c.Leader()
		_, err := leader.MoveLeader(harness.Within(attempt), &pb.MoveLeaderRequest{TargetID: to.ID()})
		return err
	})
}

func requireEqualHashes(t *testing.T, c *harness.Cluster) {
	t.Helper()
	var revision int64 // the first member's current one
	var hashes []uint32
	for _, m := range c.Members {
		m.AwaitReady() // and so has reached that revision
		answer, err := m.HashKV(harness.Within(harness.Patience), &pb.HashKVRequest{Revision: revision})
		harness.Check(t, err)
		revision, hashes = answer.HashRevision, append(hashes, answer.Hash)
	}
	if slices.Min(hashes) != slices.Max(hashes) {
		t.Fatalf("the members' hashes at revision %d are %v", revision, hashes)
	}
}

func leaseOneKey(t *testing.T, m *harness.Member) int64 {
	ctx := harness.Within(harness.Patience)
	lease, err := m.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: 3600})
	harness.Check(t, err)
	_, err = m.Put(ctx, &pb.PutRequest{Key: []byte("leased"), Lease: lease.ID})
	harness.Check(t, err)
	return lease.ID
}

func requireLease(t *testing.T, m *harness.Member, id int64) {
	t.Helper()
	lease, err := m.LeaseTimeToLive(harness.Within(harness.Patience), &pb.LeaseTimeToLiveRequest{ID: id, Keys: true})
	harness.Check(t, err)
	if lease.TTL <= 0 || len(lease.Keys) != 1 {
		t.Fatalf("on %s the lease is %v", m.Name, lease)
	}
}

// requireClusterVersion guards the way back: etcd does not join a cluster of a later version than its own.
func requireClusterVersion(t *testing.T, c *harness.Cluster, want string) {
	t.Helper()
	client := harness.HTTPClient(c.ClientTLS())
	defer client.CloseIdleConnections()
	for _, m := range c.Members {
		harness.Eventually(t, "the cluster version on "+m.Name, func() error {
			body, err := harness.Get(client, m.ClientURL+"/version", http.StatusOK)
			if err != nil {
				return err
			}
			var version struct{ Etcdcluster string }
			if err := json.Unmarshal(body, &version); err != nil || version.Etcdcluster != want {
				return fmt.Errorf("got %s, want %s", body, want)
			}
			return nil
		})
	}
}
