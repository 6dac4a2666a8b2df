package replica

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/storage/disk/disktest"
)

// testdata/format2 was left by a power cut in a member's second run. The backend holds what the first run
// wrote. Revisions 8 and 9, lease 8 and the user bob are only in the log. It must never be regenerated.
func TestOpensFormat2(t *testing.T) {
	m := &member{t: t, fs: disktest.New(), data: "/data"}
	_, err := vfs.Clone(vfs.Default, m.fs, "testdata/format2", m.data)
	must(t, err)
	for start := range 2 { // the second start opens what this release has made of it
		m, err = m.on(m.fs)
		must(t, err)
		m.lead()
		if m.ClusterID() != 9 || m.ID() != 1 || m.HistoryID() != 77 {
			t.Errorf("member %s of cluster %s with history %s", m.ID(), m.ClusterID(), m.HistoryID())
		}
		m.holdsFormat2Keys()
		m.holdsFormat2Leases()
		m.holdsFormat2Users()
		must(t, m.Scrub(t.Context(), 0))
		_, err = m.Propose(t.Context(), &pb.InternalRaftRequest{Header: m.AsRoot(), AuthRoleAdd: &pb.AuthRoleAddRequest{Name: fmt.Sprint("new", start)}})
		must(t, err)
		must(t, m.close())
	}
}

func (m *member) holdsFormat2Keys() {
	if view := m.KV.View(); view.Compacted != 3 || view.Rev != 9 {
		m.t.Errorf("holds revisions %d to %d", view.Compacted, view.Rev)
	}
	for rev, want := range map[int64]string{
		3: "a=old@3",
		4: "a=old@3 gone=soon@4",
		5: "a=new@5 gone=soon@4",
		6: "a=new@5",
		7: "a=new@5 held=stored@7",
		8: "a=new@5 held=stored@7 late=logged@8",
		9: "a=newest@9 held=stored@7 late=logged@8",
	} {
		result, err := m.KV.Range(&pb.RangeRequest{Key: []byte("a"), RangeEnd: []byte("z"), Revision: rev})
		must(m.t, err)
		var got []string
		for _, data := range result.KVs {
			kv, err := keyspace.ParseKeyValue(data)
			must(m.t, err)
			got = append(got, fmt.Sprintf("%s=%s@%d", kv.Key, kv.Value, kv.Mod))
		}
		if strings.Join(got, " ") != want {
			m.t.Errorf("revision %d has %v, want %s", rev, got, want)
		}
	}
}

func (m *member) holdsFormat2Leases() {
	if ids := m.Leases.IDs(); !slices.Equal(ids, []int64{7, 8}) {
		m.t.Errorf("the leases are %v", ids)
	}
	for id, key := range map[int64]string{7: "held", 8: "late"} {
		lease, err := m.LeaseTimeToLive(m.t.Context(), &pb.LeaseTimeToLiveRequest{ID: id, Keys: true})
		must(m.t, err)
		if lease.GrantedTTL != 1000*id || len(lease.Keys) != 1 || string(lease.Keys[0]) != key {
			m.t.Errorf("lease %d is %v", id, lease)
		}
	}
}

func (m *member) holdsFormat2Users() {
	policy, hasher := m.Auth.Policy(), auth.NewHasher(4)
	must(m.t, policy.Admin(policy.Identity("root")))
	for _, user := range []string{"ann", "bob"} {
		must(m.t, policy.CheckPassword(m.t.Context(), hasher, user, user+"'s password"))
		must(m.t, policy.Read(policy.Identity(user), []byte("a"), nil))
		refused(m.t, policy.Write(policy.Identity(user), []byte("a"), nil), "permission denied")
	}
}
