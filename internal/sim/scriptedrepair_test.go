package sim

import (
	"math/rand/v2"
	"slices"
	"testing"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/replication/repair"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

func (c *cluster) isRemoved(m *member) bool {
	return slices.Contains(c.history.membership.Removed, m.id)
}

// hearNow puts a plea to one member, and waits for the answer.
func (c *cluster) hearNow(sponsor *member, plea repair.Plea, provenAt string) (answer repair.Answer) {
	hearing := sponsor.process.sponsor.Hear(plea.For(sponsor.self().PeerURLs[0]), provenAt)
	defer hearing.Close()
	var done bool
	c.expect("an answer", c.election(), func() bool {
		if !done {
			answer, done = hearing.Step(c.clock())
		}
		return done
	})
	return answer
}

func TestNothingChangesWithoutAMajority(t *testing.T) {
	script(t, 3, budget, func(c *cluster, _ *member, followers []*member) {
		wiped, away := followers[0], followers[1]
		away.losePower()
		wiped.kill()
		wiped.wipe()
		entries := len(c.history.entries)
		c.pass(20 * c.election())
		c.require("a patient that waits, and no new entry", wiped.patient != nil && len(c.history.entries) == entries)
	})
}

func TestOperatorsRemovalStands(t *testing.T) {
	for name, harm := range map[string]func(*cluster, *member){"emptied": (*cluster).wipe, "state damaged": (*cluster).damageState} {
		t.Run(name, func(t *testing.T) {
			script(t, 3, budget, func(c *cluster, leader *member, followers []*member) {
				m := followers[0]
				harm(c, m)
				c.expect("a case", 2*c.election(), m.ledger.Due)
				leader.process.changeMember(raftpb.ConfChangeRemoveNode, m.id, false)
				m.dismissed = true
				c.expect("the member to stop", 5*c.election(), func() bool { return m.lost })
				c.require("two members", !m.succeeded && len(c.history.membership.Members) == 2)
			})
		})
	}
}

func TestMemberThatIsStillHeardIsNotReplaced(t *testing.T) {
	script(t, 3, budget, func(c *cluster, leader *member, followers []*member) {
		healthy := followers[0]
		plea := repair.Plea{Kind: repair.Member, PeerURLs: healthy.self().PeerURLs, NewID: 99}
		for _, provenAt := range []string{"", "sim://elsewhere", plea.PeerURLs[0]} {
			answer := c.hearNow(leader, plea, provenAt)
			c.require("a refusal", answer.Verdict == repair.Wait && !c.isRemoved(healthy))
		}
	})
}

func TestAbandonedRepairGivesWayAndComesBack(t *testing.T) {
	s := calm(5, budget)
	s.learnersMax = 1
	scriptWith(t, 1, s, func(c *cluster, _ *member, followers []*member) {
		first, second := followers[0], followers[1]
		c.wipe(first)
		c.expect("a new ID", 5*c.election(), func() bool { return first.succeeded })
		learner := c.at(first.self().PeerURLs[0])
		learner.lost = true // its machine is off
		c.wipe(second)
		c.pass(20 * c.election())
		c.require("that the second waits its turn", !c.isRemoved(second))
		c.expect("the second to be repaired", 20*c.election(), func() bool {
			return c.isRemoved(learner) && len(c.history.membership.Voters()) == 4 && second.succeeded
		})
		learner.lost = false
	})
}

func TestReplacedMembersOldDirectoryIsRepairedToo(t *testing.T) {
	script(t, 3, budget, func(c *cluster, _ *member, followers []*member) {
		m := followers[0]
		m.kill()
		unmounted := m.copy()
		m.wipe()
		c.expect("a repair", 10*c.election(), c.repaired)
		successor := c.at(m.self().PeerURLs[0])
		successor.kill()
		successor.lost, successor.succeeded = true, true
		m.directory, m.ledger, m.lost, m.succeeded = unmounted, repair.Ledger{}, false, false
		m.start()
		c.expect("another", 10*c.election(), func() bool { return m.succeeded && c.isRemoved(successor) })
	})
}

func TestReplacementsAreLimited(t *testing.T) {
	_, err := simulate(t, 1, func(*rand.Rand) settings { return calm(3, budget) }, func(c *cluster) {
		c.expect("a first leader", 10*c.election(), c.everyoneIsReady)
		url := c.members[0].self().PeerURLs[0]
		for range 8 {
			c.wipe(c.at(url))
			c.expect("a repair", 20*c.election(), c.repaired)
		}
		c.wipe(c.at(url))
		c.pass(20 * c.election())
		c.require("a member that keeps its place, and waits", c.at(url).patient != nil && len(c.history.membership.Removed) == 8)
	})
	check(t, err)
}

// The graft adds a record to the log, which must not stand in for one that has been lost.
func TestGraftDoesNotHideALogThatWasSetBack(t *testing.T) {
	script(t, 3, budget, func(c *cluster, leader *member, followers []*member) {
		m := followers[0]
		c.pass(c.election())
		old := m.copy()
		leader.process.put(0)
		c.expect("one more record", tick, func() bool { return m.records > old.records })
		c.pass(1)
		leader.process.meet(m.process, m.process.Greet(leader.id))
		c.require("a mark of just that record", m.process.Mark().Records == old.records+1)
		m.kill()
		m.directory, m.impostor = old, true
		m.openCase(disk.Damaged(statePath, "a start has found it"))
		c.expect("a graft", 10*c.election(), func() bool { return c.seen["state grafted"] > 0 })
		c.expect("a new ID", 10*c.election(), func() bool { return m.succeeded })
	})
}

// A member whose log's disk has died is given its new ID at every start, and fails to make a log for it.
func TestRepairThatNeverJoinsGivesWay(t *testing.T) {
	script(t, 5, budget, func(c *cluster, leader *member, followers []*member) {
		first, second := followers[0], followers[1]
		c.wipe(first)
		c.expect("a plea", c.election(), func() bool { return first.ledger.Case.NewID != 0 })
		plea, _ := first.patient.Plea(c.clock())
		first.kill()
		c.pass(3 * c.election())
		c.require("a learner", c.hearNow(leader, plea, first.self().PeerURLs[0]).Verdict == repair.Join)
		c.wipe(second)
		for range 40 {
			c.hearNow(leader, plea, first.self().PeerURLs[0])
			c.pass(c.election())
		}
		c.require("that the second has had its turn", second.succeeded)
	})
}

// etcd and the first release greet nobody, and make a request only when a stream has broken.
func TestHeartbeatsAreASignOfLife(t *testing.T) {
	script(t, 3, budget, func(c *cluster, leader *member, followers []*member) {
		m, p := followers[0], leader.process
		m.kill()
		for range 3 * c.electionTicks {
			must(p.Admit(m.id, message(raftpb.MsgHeartbeatResp, m, leader, p.Status().Term)))
			c.pass(tick)
		}
		c.require("no silence", p.Silence(m.id) < c.election().duration())
	})
}
