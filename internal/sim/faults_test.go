package sim

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/replication/consensus"
	"github.com/plinthdb/plinth/internal/replication/node"
	"github.com/plinthdb/plinth/internal/state/auth"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"
)

const (
	troubleLasts = 70 * tick
	// healWithin is generous, since split votes can go on for a while by chance.
	healWithin = 1000 * tick
	membersMax = 7
)

func anySettings(rng *rand.Rand) settings {
	return settings{
		founders:       oneOf(rng, 1, 1, 3, 3, 3, 3, 3, 5),
		learnersMax:    oneOf(rng, 1, 2),
		electionTicks:  oneOf(rng, 4, 5, 10),
		backlogBytes:   oneOf[int64](rng, 2<<10, 8<<10, 1<<20),
		catchUpEntries: oneOf[uint64](rng, 0, 3, 1000),
		pendingBytes:   oneOf[int64](rng, 64<<10, 1<<20),
		flushEntries:   oneOf[uint64](rng, 1, 8, 1000),
		steps:          node.StepSizes{Entries: oneOf(rng, 1, 3, 256), BatchBytes: oneOf(rng, 1, 200, 1<<20), PurgeRows: oneOf(rng, 1, 3, 4096), KeptLogBytes: oneOf[int64](rng, 0, 1<<20, 1<<20)},
		retainPeriod:   oneOf(rng, 0, 0, 0, 2*second),
		auth:           rng.IntN(3) == 0,
		crowded:        rng.IntN(5) == 0,
		segmentBytes:   oneOf(rng, 1024, 4096),
		storeMemory:    oneOf[int64](rng, 1, 1, 0),
		recentBytes:    oneOf(rng, 0, 1<<10, 1<<20),
		failover:       rng.IntN(5) == 0,
		readsByID:      rng.IntN(3) == 0,
		networkTakes:   oneOf[millis](rng, 1, 5, 30),
		syncTakes:      oneOf[millis](rng, 2, 20, 80),
		applyTakes:     oneOf[millis](rng, 0, 5, 60),
		backendTakes:   oneOf[millis](rng, 10, 150),
		snapshotTakes:  oneOf(rng, 2*tick, 20*tick),
		flushEvery:     oneOf(rng, tick, 10*tick, 50*tick),
	}
}

// troubleThenHeal is one seed's run. Each has only some kinds of fault, so that those get room to matter.
func troubleThenHeal(c *cluster) {
	c.weather = weather{
		loss: oneOf(c.rng, 0, 0, 0.02, 0.15), duplication: oneOf(c.rng, 0, 0.1), delay: oneOf(c.rng, 0, 0.01, 0.1), ambush: oneOf(c.rng, 0, 0.2, 0.5),
	}
	faults := slices.DeleteFunc([]func(*member){
		c.partition, c.partition, c.stall, c.stall, c.powerCut, (*member).lightFuse, (*member).restart, c.blackout, c.suspend, c.transfer,
	}, func(func(*member)) bool { return c.chance(0.4) })
	lasts := troubleLasts
	// A lost member and a change of membership together may rightly cost the quorum.
	if c.founders >= 3 && c.chance(0.3) {
		harms := []func(*member){c.damage, c.damageState, c.wipe}
		faults = append(faults, oneOf(c.rng, harms...), oneOf(c.rng, harms...), oneOf(c.rng, harms...))
		lasts *= 2 // so that the other faults hit every step of a repair
	} else if c.founders >= 3 && c.chance(0.3) {
		mistake := oneOf(c.rng, c.empty, c.setBack, c.setBack, c.restore)
		faults = append(faults, mistake, mistake, mistake, mistake, c.clone)
	} else if c.founders == 1 || c.chance(0.5) {
		faults = append(faults, c.reconfigure, c.reconfigure, c.reconfigure)
	}
	if c.failover {
		faults = append(faults, c.stallDirectory, c.stallDirectory, c.stallDirectory)
	}
	if c.chance(0.1) { // the schemes then run their course
		c.weather, faults = weather{}, nil
	}
	c.logf("%+v", c.weather)
	c.planSchemes()
	faultEvery := oneOf(c.rng, 4*tick, 12*tick)
	for nextFault := c.upTo(2 * c.election()); c.now < lasts; c.pass(c.upTo(oneOf(c.rng, 2, 20, 2*tick))) {
		m := oneOf(c.rng, c.machines()...)
		if p := m.process; p != nil && p.ready {
			p.after(0, p.anyRequest)
		}
		if c.now >= nextFault && len(faults) > 0 {
			if leader := c.leader(); leader != nil && c.chance(0.3) {
				m = leader
			}
			oneOf(c.rng, faults...)(m)
			nextFault = c.now + c.upTo(faultEvery)
		}
	}
	c.heal()
}

func (p *process) anyRequest() {
	switch n := p.c.rng.IntN(20); {
	case n < 10:
		p.anyWrite()
	case n < 13 && p.leads():
		p.renew(p.c.recentLeases()...)
	case n < 14 && p.leads() && len(p.c.leases) > 0:
		p.timeToLive(oneOf(p.c.rng, p.c.recentLeases()...))
	case n < 19:
		p.read()
	default:
		p.checkState()
	}
}

func (c *cluster) aWhile() millis { return c.upTo(oneOf(c.rng, 3*tick, c.election(), 4*c.election())) }

// partition cuts a member off from some or all of the others, in one direction or both.
func (c *cluster) partition(m *member) {
	c.note("partition", m.id)
	d, ways, all := c.aWhile(), 1+c.rng.IntN(3), c.chance(0.6)
	for _, other := range c.members {
		if !all && c.chance(0.5) {
			continue
		}
		if ways&1 != 0 {
			c.cut(m.id, other.id, d)
		}
		if ways&2 != 0 {
			c.cut(other.id, m.id, d)
		}
	}
}

func (c *cluster) stall(m *member) {
	switch c.rng.IntN(6) {
	case 0:
		c.note("applier stall", m.id)
		m.applierStalled = c.now + c.aWhile()
	case 1:
		c.note("backend stall", m.id)
		m.backendStalled = c.now + c.aWhile()
	case 2:
		c.note("log stall", m.id)
		m.logStalled = c.now + c.aWhile()
	case 3:
		c.note("full disk", m.id)
		m.stallDisk(troubleLasts / 2)
	default:
		c.note("disk stall", m.id)
		m.stallDisk(c.aWhile())
	}
}

func (c *cluster) stallDirectory(m *member) { m.stallDirectory(c.aWhile()) }

func (c *cluster) powerCut(m *member) { m.crash(c.aWhile()) }

func (c *cluster) blackout(*member) {
	for _, m := range c.machines() {
		m.crash(c.upTo(3 * tick))
	}
}

func (c *cluster) suspend(m *member) {
	if m.process != nil {
		m.process.suspend(2*c.election()+c.upTo(2*c.election()), c.upTo(c.election()), c.chance(0.7))
	}
}

// suspend pauses the process for long enough to be deposed. It wakes to old messages and new reads, in any order.
func (p *process) suspend(lasts, deafAfter millis, newsIsLate bool) {
	c := p.c
	c.note("suspension", p.id)
	p.deafFrom, p.suspendedUntil = c.now+deafAfter, c.now+lasts
	if newsIsLate { // of its successor
		c.after(p.suspendedUntil-c.now-1, func() {
			for _, other := range c.members {
				c.cut(other.id, p.id, 3*tick)
			}
		})
	}
	c.after(p.suspendedUntil-c.now-2*tick, func() { // its successor has made what it knows stale
		if next := c.leader(); next != nil && next.process != p && next.process.ready {
			q := next.process
			q.after(0, func() { q.put(0); q.renew(c.recentLeases()...) })
		}
	})
	for range 8 {
		c.after(p.suspendedUntil-c.now, func() { p.after(c.upTo(tick), func() { p.read(); p.renew(c.recentLeases()...) }) })
	}
}

func (c *cluster) transfer(to *member) {
	if leader := c.leader(); leader != nil {
		c.note("transfer", to.id)
		leader.process.Call(func(d *consensus.Driver) { d.TransferLeadership(to.id) })
	}
}

// damage flips a bit of the log while the power is off.
func (c *cluster) damage(m *member) {
	if !c.mayHarm(m) {
		return
	}
	c.note("flipped bit", m.id)
	m.losePower()
	// A second flip could hide the record that vouches for the first.
	if !m.flipPending {
		oneOf(c.rng, m.drives...).flipBit(c.rng)
	}
	m.flipped, m.flipPending = true, true
	c.after(c.upTo(tick), m.start)
}

// reconfigure asks any member for a change. A removed member goes on running, which is the harder case.
func (c *cluster) reconfigure(m *member) {
	p, conf := m.process, c.history.membership.ConfState()
	switch n := c.rng.IntN(10); {
	case p == nil || len(conf.Voters) == 0:
	case n < 3 && len(conf.Learners) > 0:
		p.changeMember(raftpb.ConfChangeAddNode, ID(oneOf(c.rng, conf.Learners...)), true)
	case n < 4 && c.chance(0.3):
		p.changeMember(raftpb.ConfChangeUpdateNode, oneOf(c.rng, c.members...).id, false)
	case n < 7 && len(c.members) < membersMax:
		p.add(oneOf(c.rng, raftpb.ConfChangeAddLearnerNode, raftpb.ConfChangeAddLearnerNode, raftpb.ConfChangeAddNode))
	default:
		leaving := oneOf(c.rng, c.current()...)
		leaving.dismissed = true
		p.changeMember(raftpb.ConfChangeRemoveNode, leaving.id, false)
	}
}

// heal ends every fault. Each member must then repair itself if need be, write and read, and end in the same state.
func (c *cluster) heal() {
	c.logf("heal")
	c.weather = weather{}
	clear(c.cutUntil)
	for _, m := range c.members {
		m.logStalled, m.backendStalled, m.applierStalled, m.slowSync = 0, 0, 0, 0
		for _, d := range m.drives {
			d.locked(func() { d.fuse = 0 })
		}
		m.start()
	}
	for began := c.now; !c.repaired() || !c.everyoneServes() || !c.leasesEnd() || !c.converges(); {
		if c.now > began+10*c.election() && c.leader() == nil && c.stranded() {
			c.note("stranded", 0)
			return
		} else if c.now > began+10*c.election() && c.leader() == nil && c.noMajority() {
			c.note("repairs wait for a majority", 0)
			return
		} else if c.now > began+healWithin {
			failf("no progress after healing:%s", c.describe())
		}
	}
	for _, m := range c.machines() {
		if listed, _ := c.history.membership.Member(m.id); m.drawn && (listed.ID == 0 || listed.IsLearner) {
			failf("member %d has been repaired, and does not vote:%s", m.id, c.describe())
		}
	}
	for _, m := range c.current() {
		m.process.checkState()
		m.process.watchToTheEnd()
		if got := m.process.Cluster().ConfState(); got.Equivalent(c.history.membership.ConfState()) != nil {
			failf("member %d ends with the membership %v", m.id, got)
		}
	}
}

// stranded reports a dead end that Raft has in etcd too: of two voters, one has committed its own removal
// and stepped down, before the other learnt of that and with entries that the other lacks.
func (c *cluster) stranded() bool {
	return slices.ContainsFunc(c.current(), func(m *member) bool {
		if m.process == nil {
			return false
		}
		voters := m.process.Cluster().Voters()
		return len(voters) == 2 && slices.Contains(voters, m.id) && slices.ContainsFunc(voters, func(id ID) bool {
			other := c.members[id-1]
			if other.process == nil {
				return false
			}
			theirs, _ := other.lastLogged()
			ours, _ := m.lastLogged()
			return slices.Contains(other.process.Cluster().Removed, id) && theirs > ours
		})
	})
}

func (c *cluster) everyoneServes() bool {
	c.pass(tick)
	// One at a time, since the smallest budget has no room for all at once.
	return !slices.ContainsFunc(c.current(), func(m *member) bool {
		if m.process == nil || !m.process.ready || c.leader() == nil {
			return true
		}
		for _, kind := range slices.Sorted(maps.Keys(c.history.alarms)) {
			m.process.submit(alarm(pb.AlarmRequest_DEACTIVATE, kind), auth.Root)
		}
		w, r := m.process.put(0), m.process.read()
		return !c.within(8*tick, func() bool { return w.acknowledged && !w.denied && r.served })
	})
}

// leasesEnd reports whether every short lease has expired, now that nobody renews them.
func (c *cluster) leasesEnd() bool {
	return c.within(5*tick, func() bool {
		for _, lease := range c.history.leases {
			if lease.ended == 0 && lease.promised < c.now+3*second {
				return false
			}
		}
		return true
	})
}

// converges reports whether every member soon has the whole history applied and stored.
func (c *cluster) converges() bool {
	for range 10 {
		if c.pass(tick / 2); !slices.ContainsFunc(c.current(), func(m *member) bool {
			return m.process == nil || !m.process.HasStored(raftlog.Index(len(c.history.entries))) || m.process.Status().Behind
		}) {
			return true
		}
	}
	return false
}

func (c *cluster) describe() (text string) {
	for _, m := range c.members {
		if m.ledger.Case != nil && !m.succeeded {
			text += fmt.Sprintf("\n%d: %+v", m.id, *m.ledger.Case)
		}
		if p := m.process; p != nil {
			conf := p.Cluster().ConfState()
			text += fmt.Sprintf("\n%d: %+v, ready %v, applied %d, flushed %d, voters %v, learners %v",
				m.id, *p.Status(), p.ready, p.Applied().Index, p.Flushed(), conf.Voters, conf.Learners)
		}
	}
	return text
}
