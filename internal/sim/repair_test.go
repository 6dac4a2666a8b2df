package sim

import (
	"errors"
	"maps"
	"slices"
	"testing/synctest"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/node"
	"github.com/plinthdb/plinth/internal/replication/repair"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// statePath is where damage to a backend is said to be.
const statePath = "state"

// A patient is a process that has a repair to do, and no node. It does what package server does around a repair.Patient.
type patient struct {
	*member
	repair.Patient
	shown []string // the proofs at its address
}

func (p *patient) after(wait millis, do func()) {
	p.c.after(wait, func() {
		if p.patient == p {
			do()
		}
	})
}

// openCase stops a member for a repair, and reports false if its failure is none that a repair mends.
func (m *member) openCase(failure error) bool {
	found, repairable := repair.Diagnose(failure, func(path string) bool { return path == statePath })
	if !repairable {
		return false
	}
	m.kill()
	found.Cluster, found.Files = 1, m.files(0)
	for _, other := range m.c.machines() {
		if other.address != m.address {
			found.Peers = append(found.Peers, peerRecord(other.address).PeerURLs...)
		}
	}
	m.ledger.Open(found)
	m.c.after(m.c.upTo(tick), m.start)
	return true
}

func (m *member) files(generation wal.Generation) repair.Files {
	return repair.Files{Member: m.Member, Origin: m.Origin, History: m.History, Generation: generation}
}

// review reports whether a repair is still due.
func (m *member) review() (due bool) {
	var generation wal.Generation
	if m.ledger.Due() && m.ledger.Case.Kind == repair.State {
		if contents, err := wal.Read(m.logOptions()); err == nil && m.recovered(contents.Records) {
			generation = contents.Generation
		} else {
			m.ledger.Case.Kind = repair.Member
		}
	}
	m.ledger.Review(m.c.clock(), m.files(generation))
	return m.ledger.Due()
}

func (m *member) beginRepair() {
	c := m.c
	c.note("repair resumed or begun", m.id)
	p := &patient{member: m, Patient: repair.Patient{Ledger: &m.ledger, Self: m.self(), Secret: [2]uint64{c.rng.Uint64()}, DrawID: func() ID {
		drawn := c.newMember()
		drawn.address, drawn.drawn, drawn.lost = m.address, true, true
		return drawn.id
	}}}
	m.patient = p
	p.plead()
}

// at returns the member that now has a peer URL.
func (c *cluster) at(url string) *member {
	machines := c.machines()
	return machines[slices.IndexFunc(machines, func(m *member) bool { return m.self().PeerURLs[0] == url })]
}

// plead is one round. It ends with the first reply that settles it, or else after a while.
func (p *patient) plead() {
	c := p.c
	plea, waitsFor := p.Plea(c.clock())
	if waitsFor != "" {
		failf("member %d waits: %s", p.id, waitsFor)
	}
	p.shown = plea.Proofs(p.Ledger.Case.Peers)
	var replies []repair.Reply
	over := false
	end := func() {
		if !over {
			over = true
			p.obey(replies)
		}
	}
	for _, url := range p.Ledger.Case.Peers {
		to := c.at(url)
		c.carry(p.id, to.id, true, func(sponsor *process) {
			sponsor.hear(plea.For(url), func(answer repair.Answer) {
				if c.isCut(to.id, p.id) || c.chance(c.loss) {
					return
				}
				p.after(1+c.upTo(c.networkTakes), func() {
					if replies = append(replies, repair.Reply{URL: url, Answer: answer}); replies[len(replies)-1].Settles() {
						end()
					}
				})
			})
		})
	}
	p.after(c.election()/2, end)
}

// hear does what package cluster does around a repair.Hearing.
func (p *process) hear(plea repair.Plea, answer func(repair.Answer)) {
	c := p.c
	var provenAt string
	for _, url := range p.sponsor.Addresses(plea) {
		if m := c.at(url); m.patient != nil && slices.Contains(m.patient.shown, plea.Proof()) && !c.isCut(p.id, m.id) {
			provenAt = url
		}
	}
	hearing := p.sponsor.Hear(plea, provenAt)
	p.await(func() bool {
		a, done := hearing.Step(c.clock())
		if !done {
			return false
		}
		defer hearing.Close()
		if c.seen["plea answered "+string(a.Verdict)]++; a.Verdict != repair.Fetch {
			c.logf("%d answers %+v with %s: %s", p.id, plea, a.Verdict, a.Reason)
			answer(a)
			return true
		}
		p.borrower, p.lentUntil = plea.Member, c.now+3*c.snapshotTakes+c.election()
		applied := p.Applied().Index
		p.await(func() bool {
			if _, generation := p.Backend(); p.HasStored(applied) {
				a.Loan = ID(len(c.loans))
				c.loans = append(c.loans, p.backends[generation].rows)
				answer(a)
			}
			return p.HasStored(applied)
		})
		return true
	})
}

func (p *process) newSponsor() *repair.Sponsor {
	return &repair.Sponsor{
		Node: p.Node, Cluster: 1, History: p.History, LearnersMax: p.c.learnersMax, ElectionTimeout: p.c.election().duration(),
		Borrower: func() ID {
			if p.c.now > p.lentUntil || p.Silence(p.borrower) < p.c.election().duration() {
				return 0
			}
			return p.borrower
		},
	}
}

func (p *patient) obey(replies []repair.Reply) {
	c := p.c
	reply, err := p.Decide(replies)
	switch {
	case errors.Is(err, repair.ErrRemoved) && p.dismissed:
		c.note("removal stands", p.id)
		p.kill()
		p.lost = true
	case errors.Is(err, history.ErrForeign) && p.Restored:
		p.failed(err)
	case err != nil:
		failf("member %d gives its repair up: %v", p.id, err)
	case reply.Verdict == repair.Wait:
		p.after(c.upTo(tick), p.plead)
	case c.chance(c.ambush):
		p.crash(c.aWhile())
	case reply.Verdict == repair.Join:
		p.after(c.upTo(c.syncTakes), p.join)
	default:
		p.after(c.upTo(c.snapshotTakes), func() { p.graft(c.loans[reply.Loan]) })
	}
}

// join hands the machine over to the member with the new ID.
func (p *patient) join() {
	c := p.c
	successor := c.members[p.Ledger.Case.NewID-1]
	if !successor.drawn || successor.drives != nil {
		failf("member %d has lost its log, and could vote again under that ID", successor.id)
	}
	c.note("joined under a new ID", successor.id)
	p.kill()
	successor.create(nil, nil)
	p.lost, p.succeeded, successor.lost, successor.ledger = true, true, false, p.Ledger.Clone()
	c.after(c.upTo(tick), successor.start)
}

func (p *patient) graft(rows []schema.Row) {
	c := p.c
	log, before, err := wal.Open(p.logOptions())
	if err == nil {
		generation := before.Generation + 1
		p.backends[generation] = &backend{rows: rows, flushed: rows}
		at, _ := describeState(rows)
		err = errors.Join(node.Graft(p.Directory, log, before, generation, at), log.Close())
		synctest.Wait()
	}
	if errors.Is(err, errPowerCut) {
		c.note("power cut in a graft", p.id)
		p.crash(c.upTo(tick))
		return
	}
	must(err)
	if after := p.logged(); after.Term < before.Term || after.Term == before.Term && after.Vote != before.Vote {
		failf("member %d has forgotten its vote for %d in term %d", p.id, before.Vote, before.Term)
	}
	c.note("state grafted", p.id)
	p.records, p.tampered = log.Records(), false
	p.crash(c.upTo(tick)) // the ledger has yet to hear of it
}

// machines returns one member for each server: the one whose ID it has now.
func (c *cluster) machines() []*member {
	return slices.DeleteFunc(slices.Clone(c.members), func(m *member) bool { return m.succeeded || m.drawn && m.drives == nil })
}

// isSound reports whether the member can count towards a majority without a repair.
func (m *member) isSound() bool {
	damaged := slices.ContainsFunc(slices.Collect(maps.Values(m.backends)), func(b *backend) bool { return b.damaged })
	return !m.lost && !m.impostor && !m.flipPending && !damaged && !m.ledger.Due()
}

// mayHarm keeps most seeds within what repairs itself, and lets a few go one member further.
func (c *cluster) mayHarm(m *member) bool {
	ailing := slices.DeleteFunc(c.machines(), func(other *member) bool { return other == m || other.isSound() && other.ledger.Case == nil })
	return len(ailing) < (c.founders-1)/2 || len(ailing) < 2 && c.chance(0.1)
}

// wipe empties a directory. At its start the member learns from a peer that it has run before.
func (c *cluster) wipe(m *member) {
	if !c.mayHarm(m) {
		return
	}
	c.note("wiped", m.id)
	m.kill()
	m.wipe()
}

func (m *member) wipe() {
	m.create(nil, nil)
	m.Directory, m.ledger, m.lost, m.impostor, m.flipPending = history.Directory{}, repair.Ledger{}, false, false, false
	m.openCase(history.Unfit(m.self(), history.Emptied))
}

// damageState spoils the backend. A scrub finds that some time later, or else the next start.
func (c *cluster) damageState(m *member) {
	if !c.mayHarm(m) || m.ledger.Due() {
		return
	}
	c.note("state damaged", m.id)
	for _, b := range m.backends {
		b.damaged = true
	}
	if p := m.process; p != nil {
		p.after(c.upTo(c.election()), func() {
			if _, generation := p.Backend(); p.backends[generation].damaged {
				p.failed(disk.Damaged(statePath, "a scrub has found it"))
			}
		})
	}
}

// noMajority reports whether, in some member's view, too few voters are sound for any repair to begin.
func (c *cluster) noMajority() bool {
	views := []membership.Membership{c.history.membership.Membership}
	for _, m := range c.machines() {
		if m.process != nil {
			views = append(views, m.process.Cluster().Membership)
		}
	}
	if len(views[0].Members) == 0 {
		views[0] = membership.Membership{}
		for id := range ID(c.founders) {
			views[0].Set(peerRecord(id + 1))
		}
	}
	return slices.ContainsFunc(views, func(view membership.Membership) bool {
		voters := view.Voters()
		sound := slices.DeleteFunc(slices.Clone(voters), func(id ID) bool { return !c.members[id-1].isSound() })
		return len(voters) > 0 && len(sound) <= len(voters)/2
	})
}

// repaired reports whether every server that should be a member is whole. The operator only
// empties a directory that has stopped for being of another history.
func (c *cluster) repaired() bool {
	for _, m := range c.machines() {
		if m.foreign {
			m.foreign = false
			m.wipe()
		}
	}
	ailing := slices.ContainsFunc(c.machines(), func(m *member) bool {
		return !m.dismissed && (!m.isSound() || m.ledger.Case != nil || c.history.membership.Replaced(m.id))
	})
	if ailing {
		c.pass(tick)
	}
	return !ailing
}
