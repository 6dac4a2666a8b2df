package sim

import (
	"math/rand/v2"
	"slices"
	"testing"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/replication/repair"
)

func (c *cluster) isRemoved(m *member) bool {
	return slices.Contains(c.history.membership.Removed, m.id)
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
			hearing := leader.process.sponsor.Hear(plea, provenAt)
			var answer repair.Answer
			c.expect("an answer", c.election(), func() (done bool) {
				answer, done = hearing.Step(c.clock())
				return done
			})
			hearing.Close()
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
