package sim

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/replication/node"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/replication/consensus"
)

const (
	forever = 1 << 30
	budget  = 64 << 10
	// Of these values, a few fill a message, so that the library's probes alone cannot keep a follower up to date.
	bulky = 300 << 10
)

func calm(founders int, backlogBytes int64) settings {
	return settings{
		founders: founders, learnersMax: 2, electionTicks: 10, backlogBytes: backlogBytes, catchUpEntries: 5, segmentBytes: 4 << 10, recentBytes: 1 << 20,
		pendingBytes: 64 << 20, flushEntries: 1, steps: node.StepSizes{Entries: 256, BatchBytes: 1 << 20, PurgeRows: 4096, KeptLogBytes: 1 << 20},
		networkTakes: 1, syncTakes: 2, backendTakes: 5, flushEvery: tick,
	}
}

// script runs steps on a quiet cluster that has a leader, and then heals it and requires progress.
func script(t *testing.T, founders int, backlogBytes int64, steps func(c *cluster, leader *member, followers []*member)) {
	t.Helper()
	scriptWith(t, 1, calm(founders, backlogBytes), steps)
}

func scriptWith(t *testing.T, seed uint64, s settings, steps func(c *cluster, leader *member, followers []*member)) {
	t.Helper()
	_, err := simulate(t, seed, func(*rand.Rand) settings { return s }, func(c *cluster) {
		c.expect("a first leader", 10*c.election(), c.everyoneIsReady)
		leader := c.leader()
		c.write(leader, 1, 0)
		c.pass(5 * tick)
		steps(c, leader, slices.DeleteFunc(c.current(), func(m *member) bool { return m == leader }))
		c.tap = nil
		c.heal()
	})
	if err != nil {
		t.Fatalf("seed %d: %v", seed, err)
	}
}

func (c *cluster) everyoneIsReady() bool {
	return !slices.ContainsFunc(c.members, func(m *member) bool { return !m.process.ready })
}

func (c *cluster) expect(what string, limit millis, done func() bool) {
	if !c.within(limit, done) {
		failf("expected %s within %d ms:%s", what, limit, c.describe())
	}
}

func (c *cluster) require(what string, holds bool) { c.expect(what, 0, func() bool { return holds }) }

func (c *cluster) write(through *member, count, padding int) {
	for range count {
		w := through.process.put(padding)
		c.expect("a write's acknowledgement", 4*tick, func() bool { return w.acknowledged && !w.denied })
	}
}

func (c *cluster) read(on *member) {
	r := on.process.read()
	c.expect("a read's answer", 4*tick, func() bool { return r.served })
}

func (c *cluster) moveLeader(to *member) {
	c.transfer(to)
	c.expect("a new leader", tick, func() bool { return c.leader() == to })
}

func TestFrozenLeaderServes(t *testing.T) {
	script(t, 3, 1<<20, func(c *cluster, leader *member, followers []*member) {
		leader.stallDisk(forever)
		synced := leader.records
		for range 30 {
			c.write(leader, 10, 0)
			c.read(leader)
			c.pass(tick)
		}
		c.require("the same leader, with nothing synced", c.leader() == leader && leader.records == synced)
		for _, m := range followers {
			m.stallDisk(forever)
		}
		w := leader.process.put(0)
		c.pass(3 * c.election())
		c.require("no acknowledgement with every disk frozen", !w.acknowledged)
		for _, m := range c.members {
			c.read(m)
		}
	})
}

func TestVoteIsHeldUntilSynced(t *testing.T) {
	script(t, 3, budget, func(c *cluster, leader *member, followers []*member) {
		candidate, term, asked := followers[0], leader.process.Status().Term, false
		c.tap = func(m *raftpb.Message) bool {
			asked = asked || m.GetType() == raftpb.MsgVote && ID(m.GetFrom()) == candidate.id
			return true
		}
		candidate.stallDisk(5 * tick)
		c.transfer(candidate)
		c.pass(4 * tick)
		c.require("a silent candidate", candidate.process.Status().Term == term+1 && !asked)
		c.expect("its election after the thaw", 3*tick, func() bool { return c.leader() == candidate })
	})
}

func TestFeed(t *testing.T) {
	for name, starve := range map[string]func(c *cluster, stalled, other *member){
		"with a full window": func(c *cluster, _, other *member) { c.write(other, 4200, 0) },
		"after Unreachable": func(c *cluster, stalled, _ *member) {
			p := c.leader().process
			p.Unreachable(stalled.id)
		},
		"after a leader change": func(c *cluster, _, other *member) { c.moveLeader(other) },
		"after a loss": func(c *cluster, stalled, other *member) {
			c.cut(c.leader().id, stalled.id, 3*tick)
			c.write(other, 8, bulky)
			c.pass(3 * tick)
		},
	} {
		t.Run(name, func(t *testing.T) {
			script(t, 3, 64<<20, func(c *cluster, _ *member, followers []*member) {
				stalled, other := followers[0], followers[1]
				stalled.stallDisk(forever)
				c.write(stalled, 1, 0)
				starve(c, stalled, other)
				c.write(other, 8, bulky)
				c.read(stalled)
				c.write(stalled, 1, 0)
				c.require("a member that is not behind", !stalled.process.Status().Behind)
			})
		})
	}
}

func TestNewLeaderKeepsEntriesForAFollowerThatItHasYetToHear(t *testing.T) {
	script(t, 3, 64<<20, func(c *cluster, _ *member, followers []*member) {
		stalled, other := followers[0], followers[1]
		stalled.stallDisk(forever)
		c.write(stalled, 1, 0)
		c.tap = func(m *raftpb.Message) bool { return ID(m.GetFrom()) != stalled.id }
		c.moveLeader(other)
		c.write(other, 20, 0)
		c.pass(2 * tick)
		c.tap = nil
		c.read(stalled)
	})
}

func TestStalledFollowerWithoutFeedIsBehind(t *testing.T) {
	script(t, 3, 64<<20, func(c *cluster, leader *member, followers []*member) {
		stalled, p := followers[0], leader.process
		c.tap = func(m *raftpb.Message) bool {
			if m.GetType() == raftpb.MsgHeartbeatResp {
				m.Index = nil // as an etcd leader sees it
			}
			return true
		}
		stalled.stallDisk(forever)
		p.Unreachable(stalled.id)
		c.write(leader, 8, bulky)
		c.expect("a member that is behind, though no client reads", c.election(), func() bool { return stalled.process.Status().Behind })
		r, w := stalled.process.read(), stalled.process.put(0)
		c.pass(tick)
		c.require("refusals", errors.Is(r.refused, node.ErrBehind) && errors.Is(w.refused, node.ErrBehind))
	})
}

// flood offers a member about the given number of bytes, a kilobyte at a time.
func (c *cluster) flood(through *member, bytes int) (last *write) {
	for range bytes >> 10 {
		last = through.process.put(1 << 10)
		c.pass(tick / 2)
	}
	return last
}

func TestHandOverPastHalfTheBudget(t *testing.T) {
	for name, stall := range map[string]func(*member){
		"the disk":          func(m *member) { m.stallDisk(forever) },
		"the backend alone": func(m *member) { m.backendStalled = forever },
	} {
		t.Run(name, func(t *testing.T) {
			script(t, 3, budget, func(c *cluster, leader *member, followers []*member) {
				stall(leader)
				for leader.process.Status().BacklogBytes <= budget/2 {
					c.require("no early handover", c.leader() == leader)
					c.flood(followers[0], 1<<10)
				}
				c.expect("a handover", 3*tick, func() bool { return slices.Contains(followers, c.leader()) })
				c.write(followers[0], 100, 1<<10)
			})
		})
	}
}

func TestHandOverForASnapshot(t *testing.T) {
	script(t, 5, budget, func(c *cluster, leader *member, followers []*member) {
		away := followers[0]
		away.losePower()
		c.flood(leader, 40<<10)
		leader.stallDisk(forever)
		c.flood(leader, 6<<10)
		away.start()
		c.expect("a snapshot from another leader", c.election(), func() bool { return c.seen["snapshot installed"] > 0 })
	})
}

func TestNoHandOver(t *testing.T) {
	for name, test := range map[string]struct{ voters, stalledFollowers int }{
		"with two voters": {2, 0}, "with one other disk of three": {3, 1}, "with two other disks of five": {5, 2},
	} {
		t.Run(name, func(t *testing.T) {
			script(t, test.voters, budget, func(c *cluster, leader *member, followers []*member) {
				term := leader.process.Status().Term
				for _, m := range append(followers[:test.stalledFollowers:test.stalledFollowers], leader) {
					m.stallDisk(forever)
				}
				c.flood(leader, 2*budget)
				c.require("the same leader, past its budget", leader.process.Status().Overloaded && c.leader() == leader)
				for _, m := range c.members {
					c.require("the same term", m.process.Status().Term == term)
				}
				c.read(leader)
				c.read(followers[len(followers)-1])
			})
		})
	}
}

func TestPastTheBudget(t *testing.T) {
	script(t, 3, budget, func(c *cluster, leader *member, followers []*member) {
		stalled := followers[0]
		stalled.stallDisk(forever)
		c.require("writes on the others", c.flood(leader, 5*budget).acknowledged)
		r, w := stalled.process.read(), stalled.process.put(0)
		c.pass(tick)
		s := stalled.process.Status()
		c.require("refusals", s.Behind && errors.Is(r.refused, node.ErrBehind) && errors.Is(w.refused, node.ErrBehind))
		c.require("a backlog of the budget and one append", s.Overloaded && s.BacklogBytes < budget+2<<10)
		stalled.stallDisk(0)
		c.expect("recovery", c.election(), func() bool { return stalled.process.Applied().Index == leader.process.Applied().Index })
		c.pass(tick)
		c.write(stalled, 1, 0)
		c.read(stalled)
	})
}

func TestAnswersToAFormerLeaderStopAtTheBudget(t *testing.T) {
	script(t, 3, budget, func(c *cluster, leader *member, followers []*member) {
		stalled, former := followers[0], leader.process.Status().Term-1
		stalled.stallDisk(forever)
		c.write(leader, 1, 0)
		for range 500 {
			stalled.process.step(message(raftpb.MsgHeartbeat, followers[1], stalled, former))
			stalled.process.step(message(raftpb.MsgApp, followers[1], stalled, former))
			c.pass(1)
		}
		s := stalled.process.Status()
		c.require("a backlog that ends at the budget", s.Overloaded && s.BacklogBytes < budget+2<<10)
		stalled.stallDisk(0)
	})
}

// restartAfterWrite cuts the power before the log has heard that its last entry is committed.
func (c *cluster) restartAfterWrite(m *member, flush bool) {
	if !flush {
		m.backendStalled = forever
	}
	c.write(m, 5, 0)
	c.pass(tick / 4)
	_, commit := m.lastLogged()
	c.require("a commit index that trails", commit < m.process.Applied().Index)
	m.losePower()
	m.start()
}

func TestCommitIsRaisedOnRestart(t *testing.T) {
	script(t, 3, budget, func(c *cluster, leader *member, _ []*member) {
		c.restartAfterWrite(leader, true)
		c.require("a backend ahead of the commit index", c.seen["commit index raised"] == 1)
	})
}

func TestSoleVoterReadsAfterRestart(t *testing.T) {
	script(t, 1, budget, func(c *cluster, voter *member, _ []*member) {
		voter.process.add(raftpb.ConfChangeAddLearnerNode)
		c.pass(c.election())
		c.restartAfterWrite(voter, false)
		p := voter.process
		c.expect("an election", c.election(), p.leads)
		voter.stallDisk(forever) // so it cannot commit in its term
		c.pass(2 * tick)
		own, learners := p.read(), c.members[1].process.read()
		c.pass(3 * tick)
		c.require("reads that wait", !p.Status().SoleVoter && !own.served && !learners.served)
		voter.stallDisk(0)
		c.expect("both reads", 5*tick, func() bool { return own.served && learners.served })
	})
}

func TestSoleVoterReadsBehindItsLearner(t *testing.T) {
	script(t, 1, budget, func(c *cluster, voter *member, _ []*member) {
		voter.process.add(raftpb.ConfChangeAddLearnerNode)
		c.pass(c.election())
		voter.applierStalled = c.now + 5*tick
		c.write(c.members[1], 1, 0)
		r := voter.process.read()
		c.expect("the read", 7*tick, func() bool { return r.served })
	})
}

func message(kind raftpb.MessageType, from, to *member, term raftlog.Term) *raftpb.Message {
	return &raftpb.Message{Type: kind.Enum(), From: new(uint64(from.id)), To: new(uint64(to.id)), Term: new(uint64(term))}
}

func TestVotesDoNotElectARemovedCandidate(t *testing.T) {
	script(t, 3, budget, func(c *cluster, leader *member, followers []*member) {
		p := followers[0].process
		c.tap = func(m *raftpb.Message) bool { return ID(m.GetFrom()) != p.id && ID(m.GetTo()) != p.id }
		p.step(message(raftpb.MsgTimeoutNow, leader, p.member, p.Status().Term))
		c.pass(tick)
		p.Call(func(d *consensus.Driver) {
			d.Reconfigure(p.Applied().Index+1, &raftpb.ConfChange{Type: raftpb.ConfChangeRemoveNode.Enum(), NodeId: new(uint64(p.id))})
		})
		for _, voter := range []*member{leader, followers[1]} {
			p.step(message(raftpb.MsgVoteResp, voter, p.member, p.Status().Term))
		}
		c.pass(tick)
		c.require("no election", !p.leads())
		p.crash(0)
	})
}

// Each of these is well-formed, and would make the library panic in the receiver's state.
func TestMessagesThatContradictTheState(t *testing.T) {
	script(t, 3, budget, func(c *cluster, leader *member, followers []*member) {
		term, follower := leader.process.Status().Term, followers[0]
		for _, from := range followers {
			ack, answer := message(raftpb.MsgAppResp, from, leader, term), message(raftpb.MsgHeartbeatResp, from, leader, term)
			ack.Index, answer.Context = new(uint64(1000)), []byte{9, 9, 9, 9, 9, 9, 9, 9}
			leader.process.step(ack)
			leader.process.step(answer)
		}
		follower.process.step(message(raftpb.MsgTransferLeader, followers[1], follower, term))
		heartbeat := message(raftpb.MsgHeartbeat, leader, follower, term)
		heartbeat.Commit = new(uint64(1000))
		follower.process.Call(func(d *consensus.Driver) { c.require("ErrLogLost", errors.Is(d.Step(heartbeat), consensus.ErrLogLost)) })
		c.write(follower, 1, 0)
		c.read(follower)
	})
}

func TestBulkLoadWaitsForABackendThatIsSlowButMoving(t *testing.T) {
	const backlog = 64 << 10
	script(t, 1, backlog, func(c *cluster, leader *member, _ []*member) {
		var writes []*write
		for range 8 {
			leader.backendStalled = c.now + 12*tick
			for leader.backendStalled > c.now {
				if len(writes) == 0 || writes[len(writes)-1].acknowledged {
					writes = append(writes, leader.process.put(backlog/5), leader.process.put(backlog/5))
				}
				c.pass(10)
				c.require("a backlog within its budget", !leader.process.Status().Overloaded)
			}
			c.pass(20)
		}
		c.expect("every write", c.election(), func() bool { return !slices.ContainsFunc(writes, func(w *write) bool { return !w.acknowledged }) })
	})
}
