package server

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/plinthdb/plinth/internal/replication/history"

	"github.com/cockroachdb/pebble/v2/vfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/etcdfile"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/offline"
	"github.com/plinthdb/plinth/internal/storage/datadir"
)

// flag replaces one of the member's flags.
func (m *member) flag(name, value string) {
	m.flags = append(slices.DeleteFunc(slices.Clone(m.flags), func(f string) bool { return strings.HasPrefix(f, name+"=") }), name+"="+value)
}

func (m *member) empty() { check(m.t, os.RemoveAll(m.dir)) }

// copyDirectory returns a copy of a stopped member's directory.
func (m *member) copyDirectory() string {
	copied := filepath.Join(m.t.TempDir(), "copy")
	check(m.t, os.CopyFS(copied, os.DirFS(m.dir)))
	return copied
}

func stopAll(members ...*member) {
	var stopping sync.WaitGroup
	for _, m := range members {
		stopping.Go(m.stop)
	}
	stopping.Wait()
}

// staysOut starts members that must form no quorum, and waits until one of them has said why.
func staysOut(why string, members ...*member) {
	t := members[0].t
	for _, m := range members {
		check(t, m.open())
	}
	eventually(t, why, func() bool {
		return slices.ContainsFunc(members, func(m *member) bool { return strings.Contains(m.logged.String(), why) })
	})
	// A member among foreign peers stops after as long as it takes to give up on a leader, so either may come first.
	eventually(t, "no leader", func() bool {
		s := members[0].replica.Status()
		return s.NoLeader || s.Leader == 0 && errors.Is(members[0].Err(), history.ErrForeign)
	})
}

func TestMemberThatHasLostItsPastCannotOutvoteAWrite(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		state, finding string
		setBack        bool
	}{
		"emptied, as a founder": {state: "new", finding: "emptied"},
		"emptied, as a joiner":  {state: "existing", finding: "already been bootstrapped"},
		"set back":              {state: "new", finding: "older copy", setBack: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			all := startAll(newCluster(t, 3, byHand))
			a, b, witness := all[0], all[1], all[2]
			b.stop()
			old := b.copyDirectory()
			b.start()
			witness.stop()
			a.await(`Put key:"k" value:"acknowledged"`, "header")
			stopAll(a, b)
			if b.empty(); c.setBack {
				b.dir = old
			}
			b.flag("--initial-cluster-state", c.state)
			if c.state == "new" { // with nobody to ask, it gets as far as a directory
				check(t, b.open())
				b.stop()
			}
			check(t, witness.open())
			if c.state == "new" && !c.setBack {
				c.finding = "forgotten what it acknowledged"
			}
			b.refusesToServe(c.finding)
			a.start()
			witness.awaitReady()
			witness.expect(`Range key:"k"`, "acknowledged")
		})
	}
}

func TestEmptiedFounderFoundsNothingBesideItsCluster(t *testing.T) {
	t.Parallel()
	all := startAll(newCluster(t, 3, byHand))
	first := all[0]
	first.stop()
	first.empty()
	first.flag("--initial-cluster", first.name+"="+first.peerURL)
	first.standalone = true
	first.refusesToServe("still calls it")
	stopAll(all...)
	first.start()
}

func TestFounderSetBackToWhenItWasAloneBelievesItsLaterPeersOnly(t *testing.T) {
	t.Parallel()
	first := startGuarded(t)
	if g := first.replica.Greet(7); g != nil {
		t.Fatalf("a stranger is told %s", g)
	}
	guess := &history.Greeting{From: 7, Marks: map[membership.ID]history.Memory{first.replica.ID(): {Mark: history.Mark{Origin: 1}}}}
	if err := first.replica.Meet(7, guess); errors.Is(err, history.ErrUnfit) {
		t.Fatal("a stranger has stopped the member")
	}
	first.stop()
	alone := first.copyDirectory()
	first.start()

	second := newCluster(t, 1, "--initial-cluster-state=existing")[0]
	second.name = "second"
	second.flag("--initial-cluster", first.name+"="+first.peerURL+",second="+second.peerURL)
	root, _ := first.login("root")
	root.must(fmt.Sprintf("MemberAdd peerURLs:%q", second.peerURL))
	second.start()
	first.stop()
	first.dir = alone
	check(t, first.open())
	eventually(t, "the member to stop", func() bool { return errors.Is(first.Err(), history.ErrUnfit) })
	_ = first.Close() // it repeats that error
	first.Server = nil
}

func TestDirectoryOfANamesakeIsRefused(t *testing.T) {
	t.Parallel()
	all := startAll(newCluster(t, 3))
	all[0].stop()
	namesake := newCluster(t, 3)[0]
	namesake.dir = all[0].copyDirectory()
	namesake.refusesToServe("may be a copy")
	all[0].start()
	expectSameData(all)
}

func TestAddressMayChange(t *testing.T) {
	t.Parallel()
	all := startAll(newCluster(t, 3))
	m, id := all[0], all[0].replica.ID()
	m.stop()
	m.peerURL = freeURL()
	m.flag("--initial-cluster", m.name+"="+m.peerURL)
	m.refusesToServe("etcdctl member update")
	all[1].await(fmt.Sprintf("MemberUpdate ID:%d peerURLs:%q", uint64(id), m.peerURL), "header")
	m.addFlags(unhurried) // only a peer can tell it of the update
	m.start()
	m.must(`Put key:"k"`)

	single := startOne(t)
	single.must(`Put key:"k"`)
	single.stop()
	single.peerURL = freeURL()
	single.flag("--initial-cluster", single.name+"="+single.peerURL)
	single.start()
	single.expect(`Range key:"k"`, "count:1")
}

func TestForceNewClusterLeavesALiveClusterAlone(t *testing.T) {
	t.Parallel()
	all := startAll(newCluster(t, 3))
	m := all[0]
	m.stop()
	m.flag("--force-new-cluster", "true")
	m.refusesToServe("would split a live cluster")
	stopAll(all...)
	m.start()
	m.must(`Put key:"k"`)
}

func TestMembersDroppedByAForceElectNobody(t *testing.T) {
	t.Parallel()
	all := startAll(newCluster(t, 3))
	stopAll(all...)
	all[0].flag("--force-new-cluster", "true")
	all[0].start()
	// They are told that they have been removed, but nothing here stops them.
	staysOut("removed", all[1:]...)
}

func TestRefusedStartCountsAsOneWithoutTheForce(t *testing.T) {
	t.Parallel()
	all := startAll(newCluster(t, 2))
	all[0].must(`Put key:"k"`)
	stopAll(all...)
	m := all[0]
	m.flag("--force-new-cluster", "true")
	m.start()
	m.await(fmt.Sprintf("MemberAdd peerURLs:%q isLearner:true", freeURL()), "header")
	m.stop()

	copied := newCluster(t, 1)[0]
	copied.dir = m.copyDirectory()
	copied.flag("--force-new-cluster", "true")
	copied.refusesToServe("has acted already")
	copied.flag("--force-new-cluster", "false")
	copied.refusesToServe("may be a copy")
	copied.flag("--force-new-cluster", "true")
	copied.start()
	copied.expect(`Range key:"k"`, "count:1")
}

// backUp saves a snapshot of the member.
func (m *member) backUp() string {
	path := filepath.Join(m.t.TempDir(), "backup.db")
	file, err := os.Create(path)
	check(m.t, err)
	check(m.t, m.replica.Barrier(m.ctx))
	check(m.t, errors.Join(m.replica.Export(m.ctx, func(db etcdfile.Written) error { return db.Save(m.ctx, file) }), file.Close()))
	return path
}

// restore gives a stopped member a new directory, as one of a cluster.
func (m *member) restore(backup string, cluster ...*member) {
	urls := map[string]string{}
	for _, other := range cluster {
		urls[other.name] = other.peerURL
	}
	initial, err := types.NewURLsMapFromStringMap(urls, ",")
	check(m.t, err)
	founders, self := membership.Founders(initial, "etcd-cluster", m.name)
	m.empty()
	_, err = offline.Restore(m.ctx, backup, offline.RestoreOptions{Paths: datadir.Paths{FS: vfs.Default, Data: m.dir}, Self: self.ID, Founders: founders})
	check(m.t, err)
}

func TestRestoreBeginsANewHistory(t *testing.T) {
	t.Parallel()
	all := startAll(newCluster(t, 3))
	restored, old := all[:2], all[2]
	old.must(`Put key:"k" value:"backup"`)
	backup := old.backUp()
	// The second time, even the cluster's ID is the same as that of the member that was left out.
	for round, why := range []string{"cluster ID mismatch", "emptied, set back or copied"} {
		old.must(`Put key:"k" value:"abandoned"`)
		stopAll(all...)
		for _, m := range restored {
			m.restore(backup, all...)
		}
		startAll(restored)
		staysOut(why, old)
		restored[0].expect(`Range key:"k"`, `value:"backup"`)
		if round == 0 { // among the members of another cluster, it stops by itself
			if err := old.failure(); !errors.Is(err, history.ErrForeign) {
				t.Fatalf("the member that was left out has ended with %v", err)
			}
		}

		stopAll(all...)
		for _, m := range all {
			m.restore(backup, all...)
		}
		startAll(all)
	}
}

func TestDifferentBackupsFormNoCluster(t *testing.T) {
	t.Parallel()
	all := startAll(newCluster(t, 3))
	var backups []string
	for _, m := range all {
		m.must(`Put key:"k"`)
		backups = append(backups, m.backUp())
	}
	stopAll(all...)
	for i, m := range all {
		m.restore(backups[i], all...)
	}
	staysOut("different backups", all...)

	for _, m := range all { // each is about to stop by itself, or has
		err := m.Close()
		if m.Server = nil; err != nil && !errors.Is(err, history.ErrForeign) {
			t.Errorf("%s: %v", m.name, err)
		}
	}
	all[0].restore(backups[0], all[0])
	all[0].refusesToServe("restored as the only member")
}

func TestCleanStopNeedsNoSecondDisk(t *testing.T) {
	t.Parallel()
	second := filepath.Join(t.TempDir(), "second")
	m := startOne(t, "--wal-failover-dir="+second)
	m.must(`Put key:"k"`)
	m.stop()
	check(t, os.RemoveAll(second))
	m.flag("--wal-failover-dir", "")
	m.start()
	m.expect(`Range key:"k"`, "count:1")
}

func TestPeerPortTakesNoProposalFromAStranger(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 2} {
		m := startAll(newCluster(t, size))[0]
		data, err := proto.Marshal(&pb.InternalRaftRequest{Header: &pb.RequestHeader{ID: 1, Username: "root"}, Put: &pb.PutRequest{Key: []byte("k")}})
		check(t, err)
		body, err := proto.Marshal(&raftpb.Message{Type: raftpb.MsgProp.Enum(), From: new(uint64(9)), To: new(uint64(m.replica.ID())), Entries: []*raftpb.Entry{{Data: data}}})
		check(t, err)
		code := m.send(http.MethodPost, m.peerURL+"/raft", string(body),
			"X-Etcd-Cluster-Id", m.replica.ClusterID().String(), "X-Server-From", "9", "X-Server-Version", "3.7.4", "X-Min-Cluster-Version", "3.0.0")
		if code != http.StatusNotFound && code != http.StatusServiceUnavailable {
			t.Errorf("%d members: the answer is %d", size, code)
		}
		m.must(`Put key:"later"`)
		m.expect(`Range key:"a" range_end:"z"`, "count:1")
	}
}
