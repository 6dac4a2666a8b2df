package server

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/repair"
)

// byHand is for the tests of what a member finds, which a repair would hide.
const byHand = "--self-repair=false"

// startAndRepair does what the command does, until the member has been repaired.
// That it is whole is not enough, since it serves for a while if its peers are late with their fingerprints.
func (m *member) startAndRepair() {
	m.t.Helper()
	repairs := func() int { return strings.Count(m.logged.String(), "this member has repaired itself") }
	before := repairs()
	check(m.t, m.open())
	eventually(m.t, "a whole member", func() bool {
		if m.Err() != nil {
			if err := m.Close(); !errors.Is(err, ErrRepairDue) {
				m.Server = nil
				m.t.Fatal(err)
			}
			check(m.t, m.open())
		}
		return repairs() > before && m.replica.Whole() && m.ledger.notWhole() == nil
	})
}

func (m *member) spoil(pattern string) {
	for _, path := range m.files(pattern) {
		data, err := os.ReadFile(path)
		check(m.t, err)
		data[min(len(data)/2, 20)] ^= 1
		check(m.t, os.WriteFile(path, data, 0o600))
	}
}

func TestRepairs(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		harm          func(*member)
		keepsID, kept bool
	}{
		"another value":  {func(m *member) { m.diverge() }, true, true},
		"damaged tables": {func(m *member) { m.stop(); m.spoil("plinth/state-*/*.sst") }, true, true},
		"damaged log":    {func(m *member) { m.stop(); m.spoil("plinth/log/*.log") }, false, true},
		"newer-looking identity": {func(m *member) {
			m.stop()
			path := m.files("plinth/identity")[0]
			text, err := os.ReadFile(path)
			check(m.t, errors.Join(err, os.WriteFile(path, []byte(strings.Replace(string(text), `"format":`, `"format":1`, 1)), 0o600)))
		}, false, true},
		"emptied": {func(m *member) { m.stop(); m.empty() }, false, false},
		"set back": {func(m *member) {
			m.stop()
			old := m.copyDirectory()
			m.start()
			m.must(`Put key:"later"`)
			m.stop()
			m.dir = old
		}, false, true},
	} {
		t.Run(name, func(t *testing.T) {
			all, leader, followers := startThree(t)
			m, id := followers[0], followers[0].replica.ID()
			m.must(`Put key:"k" value:"right"`)
			c.harm(m)
			m.startAndRepair()
			m.expect(`Range key:"k"`, `value:"right"`)
			expectSameData(all)
			aside, _ := filepath.Glob(filepath.Join(m.dir, "plinth.damaged.*"))
			if keptID := m.replica.ID() == id; keptID != c.keepsID || c.kept != (len(aside) == 1) {
				t.Errorf("it has kept its ID: %v, and set aside %v", keptID, aside)
			}
			leader.stop() // the quorum now needs the member
			m.await(`Put key:"k"`, "header")
		})
	}
}

func TestRepairNeedsNoUser(t *testing.T) {
	_, leader, followers := startThree(t)
	leader.must(fmt.Sprintf(`UserAdd name:"root" password:%q`, secret), `RoleAdd name:"root"`, `UserGrantRole user:"root" role:"root"`, `Put key:"k" value:"v"`, `AuthEnable`)
	m := followers[0]
	m.stop()
	m.empty()
	m.startAndRepair()
	root, _ := m.login("root")
	root.expect(`Range key:"k"`, `value:"v"`)
}

func TestPleaFromElsewhereChangesNothing(t *testing.T) {
	_, leader, followers := startThree(t)
	victim := followers[0]
	id := victim.replica.ID()
	victim.stop()
	eventually(t, "silence", func() bool { return leader.replica.Silence(id) > 3*leader.config.Cluster.ElectionTimeout })
	rest := []*member{leader, followers[1]}
	for _, plea := range []repair.Plea{
		{Kind: repair.State, Member: id}, {Kind: repair.Member, Member: id, NewID: 7}, {Kind: repair.Member, Name: victim.name, PeerURLs: []string{freeURL()}, NewID: 7},
	} {
		var reply repair.Reply
		eventually(t, "a leader that lasts through the plea", func() bool {
			leader, _ = roles(rest)
			term := leader.replica.Leading()
			reply = leader.ports.peerClient.Plead(leader.ctx, leader.peerURL, plea)
			return term != 0 && term == leader.replica.Leading()
		})
		if reply.Verdict != repair.Wait || !strings.Contains(reply.Reason, "does not answer at") || reply.Loan != 0 {
			t.Errorf("%+v is answered %+v", plea, reply)
		}
	}
	if removed := leader.replica.Cluster().Removed; len(removed) > 0 {
		t.Errorf("%v have been removed", removed)
	}
}

func TestRemovedMemberIsNotRepaired(t *testing.T) {
	_, leader, followers := startThree(t)
	m, id := followers[0], followers[0].replica.ID()
	m.stop()
	m.spoil("plinth/log/*.log")
	leader.await(fmt.Sprintf("MemberRemove ID:%d", uint64(id)), "header") // it is refused until the leader has noticed the stop
	m.expectRefusal("permanently removed")
}

func TestNewClusterTakesOverAnOldOnesAddressesMemberByMember(t *testing.T) {
	all, _, _ := startThree(t)
	for i, m := range all {
		m.stop()
		m.empty()
		m.flag("--initial-cluster-token", "another")
		check(t, m.open())
		eventually(t, "the first to have outlasted its patience with foreign peers", func() bool {
			check(t, m.Err())
			return i > 0 || slices.ContainsFunc(m.replica.Cluster().Members, func(peer membership.Member) bool {
				return peer.ID != m.replica.ID() && m.replica.Silence(peer.ID) > 4*m.config.Cluster.ElectionTimeout
			})
		})
	}
	for _, m := range all {
		m.awaitReady()
	}
}

func TestMemberOfAnotherClusterStopsUnchanged(t *testing.T) {
	all, _, followers := startThree(t)
	stopAll(all...)
	old := followers[0]
	var others []*member
	for _, m := range all {
		if m != old {
			m.empty()
			m.flag("--initial-cluster-token", "another")
			others = append(others, m)
		}
	}
	startAll(others)
	check(t, old.open())
	<-old.Done()
	err := old.Close()
	if old.Server = nil; !errors.Is(err, history.ErrForeign) {
		t.Fatalf("got %v", err)
	}
	if touched, _ := filepath.Glob(filepath.Join(old.dir, "plinth.[dr]*")); len(touched) > 0 {
		t.Errorf("it has made %v", touched)
	}
}
