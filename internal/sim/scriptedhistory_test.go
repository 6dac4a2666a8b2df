package sim

import (
	"bytes"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/state/auth"
)

func TestForceNewClusterActsOnce(t *testing.T) {
	script(t, 3, budget, func(c *cluster, _ *member, followers []*member) {
		survivor := followers[0]
		startWith := func(force bool, wantVoters int) {
			survivor.losePower()
			survivor.force = force
			survivor.start()
			c.expect("a member that serves", 5*c.election(), func() bool { return survivor.process.ready && c.leader() != nil })
			c.write(survivor, 1, 0)
			c.read(survivor)
			c.require("the right number of voters", len(survivor.process.Cluster().Voters()) == wantVoters)
			c.pass(tick)
		}
		loseTheOthers := func() {
			for _, m := range c.members {
				if m != survivor {
					m.losePower()
					m.lost, m.dismissed = true, true
				}
			}
		}
		loseTheOthers()
		startWith(true, 1)
		survivor.process.add(raftpb.ConfChangeAddNode)
		c.pass(c.election())
		startWith(true, 2)
		startWith(true, 2)
		startWith(false, 2)
		loseTheOthers()
		startWith(true, 1)
	})
}

// tamper stops a member, and changes one value in its backend as no checksum would notice.
func (c *cluster) tamper(m *member) {
	value := []byte("the true value")
	w := m.process.submit(&pb.InternalRaftRequest{Put: &pb.PutRequest{Key: keyOf(0), Value: value}}, auth.Root)
	c.expect("a value on every disk", c.election(), func() bool { return w.acknowledged && c.converges() })
	_, generation := m.process.Backend()
	must(m.process.Finish())
	m.kill()
	b := m.backends[generation]
	b.flushed = slices.Clone(b.rows)
	for i, row := range b.flushed {
		b.flushed[i] = schema.Row{Bucket: row.Bucket, Key: row.Key, Value: bytes.Replace(row.Value, value, bytes.ToUpper(value), 1)}
	}
	b.rows, m.tampered = b.flushed, true
}

func (c *cluster) corruptIsRaised() bool {
	return c.leader().process.Cluster().Alarmed(pb.AlarmType_CORRUPT)
}

func TestWrongValueIsOutvoted(t *testing.T) {
	script(t, 3, budget, func(c *cluster, leader *member, followers []*member) {
		wrong := followers[0]
		c.tamper(wrong)
		wrong.start()
		p := wrong.process
		c.expect("the member to stop", 2*c.election(), func() bool { return wrong.ledger.Due() })
		c.pass(5 * c.election())
		c.require("that it never served, and no alarm", !p.ready && !c.corruptIsRaised())
		c.write(leader, 1, 0)
		c.read(followers[1])
	})
}

func TestWrongValueWithNoMajorityRaisesCorrupt(t *testing.T) {
	script(t, 3, budget, func(c *cluster, leader *member, followers []*member) {
		wrong, away := followers[0], followers[1]
		c.tamper(wrong)
		away.losePower()
		c.pass(tick)
		wrong.start()
		// This goes past all that the third has vouched for. A write to the same key would mend the member.
		leader.process.submit(&pb.InternalRaftRequest{Put: c.newPut(1, 0)}, auth.Root)
		c.expect("the alarm", 5*c.election(), c.corruptIsRaised)
		c.pass(c.election())
		ours, theirs := leader.process.read(), wrong.process.read()
		c.pass(tick)
		c.require("two members that run, and give no data", ours.refused != nil && theirs.refused != nil && !wrong.ledger.Due())

		away.start()
		c.expect("a verdict", 3*c.election(), func() bool { return wrong.ledger.Due() && !leader.process.Disputed() })
		c.require("an alarm that waits for the operator", c.corruptIsRaised())
		leader.process.submit(alarm(pb.AlarmRequest_DEACTIVATE, pb.AlarmType_CORRUPT), auth.Root)
		c.pass(5 * c.election())
		c.require("no new alarm", !c.corruptIsRaised())
	})
}

func TestSetBackMemberIsCaughtWhenItsWitnessReturns(t *testing.T) {
	for name, direct := range map[string]bool{"by the witness": true, "through the member that could not tell": false} {
		t.Run(name, func(t *testing.T) {
			script(t, 3, budget, func(c *cluster, witness *member, followers []*member) {
				setBack, unaware := followers[0], followers[1]
				unaware.losePower()
				old := setBack.copy()
				c.write(witness, 3, 0)
				c.pass(c.election())
				witness.losePower()

				// The two could now elect a leader and go another way, which nothing can prevent. They only greet.
				c.tap = func(*raftpb.Message) bool { return false }
				c.swapDirectory(setBack, "set back", func() { setBack.directory = old })
				unaware.start()
				c.pass(3 * c.election())
				c.require("that nobody can tell", !setBack.ledger.Due() && unaware.process.connected[setBack.process])

				// The witness first hears of the member's new run from the other.
				for _, m := range followers {
					c.cut(setBack.id, m.id, forever)
					c.cut(m.id, setBack.id, forever)
				}
				c.cut(setBack.id, witness.id, forever)
				c.cut(witness.id, setBack.id, forever)
				witness.start()
				c.pass(c.election())
				if direct {
					c.cut(witness.id, setBack.id, 0)
				} else {
					c.cut(unaware.id, setBack.id, 0)
				}
				c.expect("the member to stop", c.election(), func() bool { return setBack.ledger.Due() })
			})
		})
	}
}
