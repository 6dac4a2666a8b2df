package sim

import (
	"errors"
	"maps"
	"slices"
	"testing/synctest"

	"github.com/plinthdb/plinth/internal/replication/repair"

	"github.com/plinthdb/plinth/internal/backup/upload"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/replication/consensus"
	"github.com/plinthdb/plinth/internal/replication/node"
	"github.com/plinthdb/plinth/internal/serve/watch"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// entryOverhead is what the driver counts for an entry or a held message, beside its data.
const entryOverhead = 160

// A process is one run of a member: the real node, with the simulation as its node.Host. Where
// package replica has a goroutine call a step, here an event does, after a delay that the seed picks.
type process struct {
	*member
	*node.Node
	log *wal.Log
	// impostor is the member's, as of this start. An earlier process's messages may still be on their way.
	impostor bool

	awake    [node.Workers]bool // an event for the worker is pending
	ticked   bool
	messages []*raftpb.Message
	failure  error
	// A suspended process does nothing, as in a paused virtual machine. Its sockets soon fill.
	suspendedUntil, deafFrom millis
	crashesInAPurge          bool
	pausesBeforeAnswering    bool // a follower's read, if it confirms reads by ID

	connected map[*process]bool // the two have met, so their messages carry no greeting
	met       map[ID]uint64     // what will be witnessed once the log has written another record

	sponsor   *repair.Sponsor
	borrower  ID
	lentUntil millis

	ready    bool
	waiting  []func() (done bool) // clients' calls
	uploader *upload.Uploader
	watches  *watch.Hub
	watcher  *watcher
	holders  map[string]auth.Holder // of the calls that were opened with each token
	byID     readsByID
	status   consensus.Status // as last checked
	replayed int64            // what may be left of the backlog at the start: all that the backend had not flushed
}

func (p *process) alive() bool { return p.process == p }
func (p *process) leads() bool { return p.Leading() != 0 }

func (p *process) after(wait millis, do func()) { p.afterStall(wait, new(millis), do) }

// afterStall is after for work that also waits for a stall to end.
func (p *process) afterStall(wait millis, stalledUntil *millis, do func()) {
	c := p.c
	c.after(wait, func() {
		switch {
		case !p.alive():
		case p.suspendedUntil > c.now:
			p.afterStall(p.suspendedUntil-c.now+c.upTo(tick), stalledUntil, do)
		case *stalledUntil > c.now:
			p.afterStall(min(*stalledUntil-c.now, tick), stalledUntil, do)
		default:
			do()
		}
	})
}

// every calls do about once in each period.
func (p *process) every(period millis, stalledUntil *millis, do func()) {
	var again func()
	again = func() {
		p.afterStall(period-2+p.c.upTo(4), stalledUntil, again)
		do()
	}
	p.afterStall(p.c.upTo(period), stalledUntil, again)
}

func (p *process) run() {
	c, never := p.c, new(millis)
	if !p.impostor && !p.tampered {
		p.checkState()
	}
	p.watches = watch.NewHub(p.KV, watch.Config{
		QueueMax: oneOf(c.rng, 1, 4, 1000), FragmentBytes: oneOf(c.rng, 200, 1<<20), Pool: memory.NewPool(1 << 30),
		OutlineBytes: oneOf[int64](c.rng, 400, 4000, 1<<20), ChainSteps: oneOf(c.rng, 0, 1, 20),
	})
	p.Start()
	p.runUploader()
	p.dial()
	p.every(tick, never, func() {
		p.ticked = true
		p.Wake(node.Loop)
		p.dial()
	})
	p.every(tick, never, func() { p.Duties(c.clock()) })
	p.every(3*tick, &p.backendStalled, func() {
		_, err := p.KV.WarmUp(oneOf(c.rng, 1, 1<<20))
		must(err)
	})
	p.every(oneOf[millis](c.rng, tick/4, tick, 10*tick), &p.logStalled, p.log.Tend) // a power cut here shows at a later record
	p.every(10*tick, &p.applierStalled, p.Tidy)
	p.every(c.flushEvery, &p.backendStalled, func() { p.flush(true) })
}

func (p *process) Wake(w node.Worker) {
	c := p.c
	if p.awake[w] {
		return
	}
	p.awake[w] = true
	step := func(takes millis, stalledUntil *millis, step func()) {
		p.afterStall(c.upTo(takes), stalledUntil, func() {
			p.awake[w] = false
			step()
		})
	}
	switch w {
	case node.Loop:
		step(1, new(millis), p.turn)
	case node.LogWriter:
		p.logStalled = max(p.logStalled, c.now+p.slowSync)
		step(c.syncTakes, &p.logStalled, p.writeLog)
	case node.LogReader:
		step(c.syncTakes, &p.logStalled, p.readLog)
	case node.Applier:
		step(c.applyTakes, &p.applierStalled, p.apply)
	case node.Writer:
		step(c.backendTakes, &p.backendStalled, p.writeBehind)
	case node.Flusher:
		step(c.backendTakes, &p.backendStalled, func() { p.flush(false) })
	case node.Purger:
		step(c.backendTakes, &p.backendStalled, p.purge)
	}
}

func (p *process) turn() {
	messages, ticked := p.messages, p.ticked
	p.messages, p.ticked = nil, false
	if p.Turn(p.c.clock(), ticked, messages); p.failure != nil {
		p.failed(p.failure)
		return
	}
	p.checkStatus()
	p.serve()
}

func (p *process) writeLog() {
	c := p.c
	wrote, err := p.WriteLog()
	if c.failover {
		synctest.Wait()
	}
	if errors.Is(err, errPowerCut) {
		c.note("power cut in a record", p.id)
		if p.crash(c.upTo(c.election())); c.chance(c.ambush) {
			p.lightFuse()
		}
		return
	}
	if must(err); wrote {
		p.records = p.log.Records()
		maps.Copy(p.witnessed, p.met)
	}
}

func (p *process) readLog() {
	read, err := p.ReadLog()
	if must(err); read {
		p.c.note("log read for a follower", p.id)
	}
}

func (p *process) apply() {
	_, before := p.Backend()
	worked := true
	for more := true; more && worked; more = p.c.chance(0.9) {
		var err error
		if worked, err = p.Apply(p.c.clock()); errors.Is(err, disk.ErrDamaged) { // a snapshot, before it was installed
			p.failed(err)
			return
		}
		must(err)
	}
	if _, after := p.Backend(); after != before {
		p.c.note("snapshot installed", p.id)
		p.checkState()
		p.ambush()
	}
	if worked {
		p.Wake(node.Applier)
	}
	p.serve()
}

func (p *process) writeBehind() {
	waiting, err := p.WriteBehind()
	if must(err); waiting {
		p.after(5, func() { p.Wake(node.Writer) })
	}
}

func (p *process) flush(periodic bool) {
	_, err := p.Flush(p.c.clock(), periodic)
	must(err)
}

func (p *process) purge() {
	worked, err := p.Purge(p.c.clock())
	if must(err); worked {
		p.c.seen["step of a purge"]++
		p.Wake(node.Purger)
		if p.c.chance(0.1) {
			p.ambush()
		}
		if p.crashesInAPurge && p.c.chance(0.3) { // the backend flushes unasked, so a crash can leave a purge at any step
			backend, _ := p.Backend()
			must(backend.Flush())
			p.crash(p.c.upTo(tick))
		}
	}
}

// serve does what the goroutines of waiting clients would.
func (p *process) serve() {
	if !p.ready {
		if p.ready, _ = p.Arrive(p.c.clock()); p.ready {
			p.c.note("ready", p.id)
			p.c.history.arrived(p)
			p.Auth.MarkCurrent()
		}
	}
	if p.Whole() {
		p.ledger.Close()
	}
	if p.Disputed() && !p.impostor && !p.c.anyTampered() && !p.c.history.membership.Replaced(p.id) {
		failf("member %d doubts its state for no reason", p.id)
	}
	waiting := p.waiting
	p.waiting = nil
	for _, done := range waiting {
		if !done() {
			p.waiting = append(p.waiting, done)
		}
	}
	if p.ready && !p.Disputed() && p.c.chance(0.3) {
		p.watch()
	}
}

func (p *process) await(done func() bool) {
	if !done() {
		p.waiting = append(p.waiting, done)
	}
}

func (p *process) ClusterChanged(*machine.Cluster) {}

func (p *process) Retire(old node.Backend, generation wal.Generation) {
	p.afterStall(p.c.upTo(p.c.backendTakes), &p.backendStalled, func() {
		p.KV.FinishAll()
		must(errors.Join(old.Close(), p.backends.RemoveBackend(generation)))
	})
}

func (p *process) Fail(err error) { p.failure = err }

func (p *process) observe(entries []*raftpb.Entry) {
	if !p.impostor && p.c.history.applied(p.c, p.id, entries) && slices.ContainsFunc(entries, isConfChange) {
		p.c.membershipChanged(p.Cluster())
		p.ambush()
	}
}

func isConfChange(e *raftpb.Entry) bool { return e.GetType() == raftpb.EntryConfChange }

func (p *process) checkStatus() {
	c, old, s := p.c, p.status, *p.Status()
	if p.status = s; s == old {
		return
	}
	if *printEvents {
		c.logf("%d: %+v", p.id, s)
	}
	if s.Term != old.Term || s.Leader != old.Leader {
		p.byID = readsByID{}
		if p.leads() {
			c.history.elected(p)
			c.note("election", p.id)
			p.ambush()
		}
	}
	if s.Overloaded && !old.Overloaded {
		c.note("overload", p.id)
	}
	// Beyond the budget there may be a budget each of uncommitted and of held entries, one append,
	// the leader's own entries, and the answers to votes, which are never dropped.
	if old == (consensus.Status{}) || s.BacklogBytes < p.replayed {
		p.replayed = s.BacklogBytes
	}
	if limit := p.replayed + 3*c.backlogBytes + 2*c.largestAppend + 96*entryOverhead; s.BacklogBytes > limit {
		failf("member %d has a backlog of %d bytes, on a budget of %d", p.id, s.BacklogBytes, c.backlogBytes)
	}
}

// ambush may cut the power soon, since the moments at which that does harm are too short to hit by chance.
func (p *process) ambush() {
	if c := p.c; c.chance(c.ambush) {
		p.after(c.upTo(oneOf(c.rng, 0, c.networkTakes, 2*c.syncTakes)), func() { p.crash(c.upTo(2 * tick)) })
	}
}
