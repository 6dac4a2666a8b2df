package server

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/plinthdb/plinth/internal/replication/repair"
)

// growThree adds two members to a founder, as kubeadm does. The flags of each then name only itself, as after an upgrade.
func growThree(t *testing.T) []*member {
	all := newCluster(t, 3, "--strict-reconfig-check=false")
	var initial []string
	for i, m := range all {
		initial = append(initial, m.name+"="+m.peerURL)
		if m.flag("--initial-cluster", strings.Join(initial, ",")); i > 0 {
			m.flag("--initial-cluster-state", "existing")
			all[0].await(fmt.Sprintf("MemberAdd peerURLs:%q", m.peerURL), "header")
		}
		m.start()
		m.flag("--initial-cluster", initial[i])
		m.flag("--initial-cluster-state", "new")
		m.standalone = true
	}
	return all
}

// openLater is open for a member that waits for a repair.
func (m *member) openLater() (await func()) {
	opened := make(chan error, 1)
	go func() { opened <- m.open() }()
	return func() { m.t.Helper(); check(m.t, <-opened) }
}

func TestClusterFoundedInAnOutageEndsWhenThePeersReturn(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		node                    int
		repairedBefore, rejoins bool
	}{
		"the first node": {rejoins: true},
		"the first node, which has been replaced before": {repairedBefore: true, rejoins: true},
		"another node": {node: 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			all := growThree(t)
			m, peers := all[c.node], []*member{all[1-c.node], all[2]}
			if c.repairedBefore {
				m.stop()
				m.empty()
				m.startAndRepair()
			}
			m.await(`Put key:"k" value:"theirs"`, "header")
			expectSameData(all)
			stopAll(all...)
			m.empty()
			m.start()
			m.must(`Put key:"k" value:"its own"`)
			startAll(peers)
			eventually(t, "the new cluster to stop", func() bool { return m.Err() != nil })
			err := m.Close()
			if m.Server = nil; !errors.Is(err, ErrRepairDue) {
				t.Fatal(err)
			}
			if !c.rejoins { // its files are of another cluster, so it is for the operator to give them up
				m.expectRefusal("move its data directory away")
				m.expectRefusal("move its data directory away")
				m.empty()
			}
			m.startAndRepair()
			for _, m := range all {
				m.await(`Range key:"k"`, `value:"theirs"`)
			}
		})
	}
}

func TestLogsThatAreMountedLateNeedNoRepair(t *testing.T) {
	t.Parallel()
	all := newCluster(t, 3)
	var logs []string
	for i, m := range all {
		logs = append(logs, filepath.Join(t.TempDir(), "wal"))
		m.flag("--wal-dir", logs[i])
	}
	startAll(all)[0].await(`Put key:"k" value:"v"`, "header")
	stopAll(all...)
	var mounts, opens []func()
	for i, m := range all {
		mounts, opens = append(mounts, m.hide(logs[i])), append(opens, m.openLater())
	}
	for _, m := range all {
		m.awaitLog("the repair of this member waits")
	}
	for _, step := range slices.Concat(mounts, opens) {
		step()
	}
	all[0].awaitReady()
	all[0].await(`Range key:"k"`, `value:"v"`)
}

func TestLogsOnOtherDisksDoNotPileUp(t *testing.T) {
	t.Parallel()
	all := newCluster(t, 3)
	m, disks := all[0], []string{t.TempDir(), t.TempDir()}
	m.flag("--wal-dir", disks[0])
	m.flag("--wal-failover-dir", disks[1])
	startAll(all)
	strangers := filepath.Join(disks[1], "plinth-abc")
	check(t, os.Mkdir(strangers, 0o700))
	for _, harm := range []func(){m.empty, func() { m.spoil("plinth/identity") }, m.empty} {
		m.await(`Put key:"k"`, "header")
		m.stop()
		harm()
		m.startAndRepair()
	}
	eventually(t, "only the member's log, and the one before it", func() bool {
		first, _ := filepath.Glob(filepath.Join(disks[0], "plinth-*", "*.log"))
		second, _ := filepath.Glob(filepath.Join(disks[1], "plinth-*.lock")) // a clean stop leaves only that
		for i := range first {
			first[i] = filepath.Dir(first[i])
		}
		return len(slices.Compact(first)) == 2 && len(second) == 2
	})
	_, err := os.Stat(strangers)
	check(t, err)
}

func TestSwappedDirectoriesCostNoID(t *testing.T) {
	t.Parallel()
	all := newCluster(t, 3)
	m, data, log := all[0], all[0].dir, t.TempDir()
	m.flag("--wal-dir", log)
	startAll(all)
	expectSameData(all)
	m.stop()
	m.dir = log
	m.flag("--wal-dir", data)
	m.expectRefusal("are not swapped")
	if removed := all[1].replica.Cluster().Removed; len(removed) > 0 {
		t.Errorf("%v have been removed", removed)
	}
}

// A patient also pleads with addresses that were once a peer's, and with whoever has called it.
func TestPleaThatIsPassedOnIsGivenNoData(t *testing.T) {
	_, leader, followers := startThree(t)
	m, id, files := followers[0], followers[0].replica.ID(), followers[0].Server.files(0)
	m.stop()
	eventually(t, "silence", func() bool { return leader.replica.Silence(id) > 3*leader.config.Cluster.ElectionTimeout })
	answers := make(chan string, 1)
	relay := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		readdressed := strings.ReplaceAll(string(body), "http://"+r.Host, leader.peerURL)
		var all []byte
		for _, plea := range []string{string(body), readdressed} {
			if response, err := http.Post(leader.peerURL+r.URL.Path, "application/json", strings.NewReader(plea)); err == nil {
				answer, _ := io.ReadAll(response.Body)
				all, _ = append(all, answer...), response.Body.Close()
			}
		}
		select {
		case answers <- string(all):
		default:
		}
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	defer relay.Close()
	ledger := repair.Ledger{Case: &repair.Case{Kind: repair.State, Peers: []string{relay.URL}, Files: files}}
	check(t, os.WriteFile(filepath.Join(m.dir, "plinth.repairs"), ledger.Encode(), 0o600))
	defer m.openLater()() // it learns of its peers when they call
	if got := <-answers; strings.Count(got, "verdict") != 2 || strings.Contains(got, `"loan"`) {
		t.Errorf("the relay is answered %s", got)
	}
}

func TestForceThatIsLeftInDoesNotActOnARepairedMember(t *testing.T) {
	_, leader, followers := startThree(t)
	leader.must(`Put key:"k"`)
	m := followers[0]
	m.stop()
	m.empty()
	m.flag("--force-new-cluster", "true")
	m.startAndRepair()
	stopAll(m, leader) // so that nothing but its own log holds the flag back
	m.start()
	if voters := m.replica.Cluster().Voters(); len(voters) != 3 {
		t.Errorf("the voters are %v", voters)
	}
}

// The quorum is lost while a member catches up after a repair, and the operator restores into its directory.
func TestLedgerOfEarlierFilesMovesNothingAside(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	m.must(`Put key:"k"`)
	m.stop()
	ledger := repair.Ledger{Case: &repair.Case{Kind: repair.State, Files: repair.Files{Member: 1, Origin: 1, Generation: 1}, Mended: true}}
	check(t, os.WriteFile(filepath.Join(m.dir, "plinth.repairs"), ledger.Encode(), 0o600))
	m.start()
	m.expect(`Range key:"k"`, "count:1")
}

func TestEmptiedMemberWhoseListOfPeersHasBeenRewritten(t *testing.T) {
	for _, backup := range []bool{false, true} {
		t.Run(fmt.Sprint("backup=", backup), func(t *testing.T) {
			var flags []string
			if backup {
				flags = []string{"--backup-url=file://" + t.TempDir()}
			}
			all, _, followers := startThree(t, flags...)
			m, other := followers[0], followers[1]
			m.await(`Put key:"k" value:"v"`, "header")
			m.stop()
			m.empty()
			m.flag("--initial-cluster", m.name+"="+m.peerURL+","+other.name+"="+other.peerURL)
			m.startAndRepair()
			expectSameData(all)
		})
	}
}
