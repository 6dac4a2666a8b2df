package sim

import (
	"errors"

	"github.com/plinthdb/plinth/internal/replication/repair"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/node"
)

func (c *cluster) cut(from, to ID, d millis) { c.cutUntil[[2]ID{from, to}] = c.now + d }

func (c *cluster) isCut(from, to ID) bool { return c.cutUntil[[2]ID{from, to}] > c.now }

// carry takes something over the network, and reports false if it is lost on the way.
func (c *cluster) carry(from, to ID, mayRepeat bool, arrive func(*process)) bool {
	if int(to) > len(c.members) || c.isCut(from, to) || c.chance(c.loss) {
		return false
	}
	for again := true; again; again = mayRepeat && c.chance(c.duplication) {
		takes := 1 + c.upTo(c.networkTakes)
		if c.chance(c.delay) {
			takes += c.upTo(oneOf(c.rng, tick, 3*c.election()))
		}
		c.after(takes, func() {
			if p := c.members[to-1].process; p != nil {
				p.receive(arrive)
			}
		})
	}
	return c.members[to-1].process != nil
}

func (p *process) receive(arrive func(*process)) {
	if now := p.c.now; p.suspendedUntil <= now {
		arrive(p)
	} else if now < p.deafFrom {
		p.after(0, func() { arrive(p) })
	}
}

// meet does what the transport does with the greeting on a request or an answer.
func (p *process) meet(peer *process, g *history.Greeting) bool {
	if p.Newborn() && p.Listed(peer.Cluster().Members) != nil {
		return false
	}
	_, known := p.Cluster().Member(peer.id)
	if p.Meet(peer.id, g) != nil {
		return false
	}
	if known && g != nil && !peer.impostor {
		p.met[peer.id] = max(p.met[peer.id], g.Records)
	}
	return true
}

// dial opens a stream to each peer that has none, if the way is clear in both directions.
func (p *process) dial() {
	c := p.c
	for _, vacancy := range repair.Awaited(p.Cluster().Membership, c.clock()) {
		p.request(vacancy.Last().ID, true, false, func(*process) {})
	}
	for _, m := range p.Cluster().Members {
		if m.ID == p.id || int(m.ID) > len(c.members) {
			continue
		}
		switch peer := c.members[m.ID-1].process; {
		case peer == nil:
			p.Tried(m.ID)
		case p.connected[peer], peer.suspendedUntil > c.now, c.isCut(p.id, m.ID), c.isCut(m.ID, p.id):
		default:
			accepted := peer.meet(p, overTheWire(p.Greet(m.ID)))
			p.connected[peer] = p.meet(peer, peer.Greet(p.id)) && accepted
			if err := p.Meet(peer.id, peer.Greet(p.id)); errors.Is(err, history.ErrOtherHistory) {
				p.Foreign(peer.id, err)
			}
		}
	}
}

func overTheWire(g *history.Greeting) *history.Greeting {
	g, err := history.ParseGreeting(g.String())
	must(err)
	return g
}

// request carries something to a peer, over their stream if there is one, and else with a greeting.
func (p *process) request(to ID, greet, mayRepeat bool, arrive func(*process)) bool {
	var g *history.Greeting
	var reader *process
	if int(to) <= len(p.c.members) {
		reader = p.c.members[to-1].process
	}
	if greet = greet || reader == nil || !reader.connected[p]; greet {
		g = p.Greet(to)
	}
	return p.c.carry(p.id, to, mayRepeat, func(peer *process) {
		if !greet && peer == reader || greet && peer.meet(p, g) {
			arrive(peer)
		}
	})
}

func (p *process) Report(to ID, r history.Report) {
	p.request(to, true, false, func(peer *process) {
		peer.Reported(p.id, r)
		if !peer.ready {
			peer.serve()
		}
	})
}

func (p *process) Send(m *raftpb.Message) {
	if m.GetType() == raftpb.MsgSnap {
		p.sendSnapshot(m, p.Applied().Index)
	} else if !p.send(m) && p.c.chance(0.3) { // the transport does not notice every loss
		p.Unreachable(ID(m.GetTo()))
	}
}

func (p *process) send(m *raftpb.Message) bool {
	c := p.c
	c.mix(m.GetFrom(), m.GetTo(), uint64(m.GetType()), m.GetTerm(), m.GetIndex(), m.GetCommit())
	if *printEvents {
		c.logf("%.200s", raft.DescribeMessage(m, func([]byte) string { return "" }))
	}
	if c.tap != nil && !c.tap(m) {
		return true
	}
	var size int64
	for _, e := range m.Entries {
		size += int64(len(e.Data)) + entryOverhead
	}
	c.largestAppend = max(c.largestAppend, size)
	// The real transport repeats nothing. Raft bears repeats of all but proposals and, in etcd 3.6, reads.
	mayRepeat := m.GetType() != raftpb.MsgProp && (m.GetType() != raftpb.MsgReadIndex || !c.readsByID)
	return p.request(ID(m.GetTo()), false, mayRepeat, func(peer *process) {
		if peer.Admit(p.id, m) != nil {
			return
		}
		if p.impostor && !peer.impostor {
			failf("member %d hears %v from member %d, whose directory it should know to be the wrong one", peer.id, m.GetType(), p.id)
		}
		peer.step(shallowCopy(m))
	})
}

func (p *process) step(m *raftpb.Message) {
	if m.GetType() == raftpb.MsgReadIndex && p.c.readsByID && p.leads() {
		p.forwardedRead(m)
		return
	}
	p.messages = append(p.messages, m)
	p.Wake(node.Loop)
}

// shallowCopy is as good as a decoded message: the library changes a message's fields, but not its entries.
func shallowCopy(m *raftpb.Message) *raftpb.Message {
	return &raftpb.Message{
		Type: m.Type, From: m.From, To: m.To, Term: m.Term, LogTerm: m.LogTerm, Index: m.Index, Commit: m.Commit,
		Entries: m.Entries, Reject: m.Reject, RejectHint: m.RejectHint, Context: m.Context,
	}
}

// sendSnapshot sends the backend's rows, once it holds the entry at atLeast.
func (p *process) sendSnapshot(asked *raftpb.Message, atLeast raftlog.Index) {
	c, to := p.c, ID(asked.GetTo())
	if !p.HasStored(atLeast) || p.backendStalled > c.now {
		p.after(tick/2, func() { p.sendSnapshot(asked, atLeast) })
		return
	}
	_, generation := p.Backend()
	rows := p.backends[generation].rows
	at, members := describeState(rows)
	m := node.SnapshotMessage(asked, at, members, "")
	var receiver *process
	var arrived bool
	p.request(to, true, false, func(peer *process) {
		if peer.Admit(p.id, m) == nil && peer.receiveSnapshot(m, rows, func() { arrived = true }) {
			receiver = peer
		}
	})
	var await func()
	await = func() {
		if receiver != nil && receiver.alive() && !arrived {
			p.after(tick, await)
		} else {
			p.SnapshotSent(asked, arrived)
		}
	}
	p.after(2*tick, await)
}

func (p *process) receiveSnapshot(m *raftpb.Message, rows []schema.Row, done func()) (taken bool) {
	receipt, err := p.BeginReceipt(m)
	if err != nil {
		return false
	}
	p.afterStall(p.c.upTo(p.c.snapshotTakes), &p.backendStalled, func() {
		must(receipt.Store(yieldRows(rows)))
		receipt.Offer()
		p.ambush()
		p.await(func() bool {
			settled, refused := receipt.Settled()
			if refused {
				must(receipt.Discard())
			}
			if settled {
				receipt.End()
				done()
			}
			return settled
		})
	})
	return true
}
