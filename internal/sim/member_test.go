package sim

import (
	"cmp"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"testing/synctest"
	"time"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/repair"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/node"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// A directory is all that a member has on its disks.
type directory struct {
	history.Directory
	drives   []*drive
	backends backends
	records  uint64 // that the log has synced
	// witnessed is how many records of each peer's log this one durably knows of, by the simulation's own count.
	witnessed map[ID]uint64
}

// A member is one machine: its data directory, and the process that may be running on it.
type member struct {
	c  *cluster
	id ID
	// address is the ID that the machine first had. A repair gives it a new member, at the same address.
	address ID
	directory
	ledger  repair.Ledger
	process *process
	patient *patient // runs in place of a process

	// Each is the time until which that part does nothing. A stalled log has no working directory.
	logStalled, backendStalled, applierStalled millis
	// slowSync is added to every sync of the log.
	slowSync millis

	flipped     bool // a bit of the log has been flipped
	flipPending bool // and the member has not started since
	diskLost    bool // its second disk, and the member has not started since
	impostor    bool // its directory is not the one that its peers knew, so none may hear it
	tampered    bool // its data is wrong, so it may be found out
	force       bool // --force-new-cluster
	lost        bool // it never runs again
	foreign     bool // it has stopped for being of another history
	dismissed   bool // the operator has asked for its removal
	drawn       bool // a patient has asked for its ID
	succeeded   bool // a member with a new ID has its machine
}

func (c *cluster) newMember() *member {
	m := &member{c: c, id: ID(len(c.members) + 1), address: ID(len(c.members) + 1)}
	c.members = append(c.members, m)
	return m
}

func (m *member) self() membership.Member {
	return membership.Member{ID: m.id, Name: m.address.String(), PeerURLs: peerRecord(m.address).PeerURLs, ClientURLs: []string{"sim://client"}}
}

func (m *member) logOptions() wal.Options {
	o := wal.Options{FS: drives{all: m.drives}, Dir: "0", ID: uint64(m.id), SegmentBytes: m.c.segmentBytes, From: wal.LastOnly}
	if m.c.failover {
		o.FailoverDir, o.Moved = "1", func(_, to string) { m.c.note("log moved to directory "+to, m.id) }
	}
	return o
}

// create gives the member a new directory. Its log is empty unless it is a founder.
func (m *member) create(founding []*raftpb.Entry, rows []schema.Row) {
	m.directory = directory{
		Directory: history.Directory{Member: m.id, Origin: ID(m.c.rng.Uint64()), History: 1},
		drives:    []*drive{newDrive()}, backends: backends{1: {rows: rows, flushed: rows}}, witnessed: map[ID]uint64{},
	}
	if m.c.failover {
		// With these times the two directories never finish at the same instant, so their order is fixed.
		m.drives = append(m.drives, newDrive())
		m.drives[0].syncTakes, m.drives[1].syncTakes = 1000003, 1414219
	}
	at, _ := describeState(rows)
	commit := at.Index + raftlog.Index(len(founding))
	must(wal.Create(m.logOptions(), wal.State{Term: raftlog.Term(min(1, commit)), Commit: commit, Generation: 1}, founding))
}

func (m *member) flags() history.Flags {
	return history.Flags{Self: m.self(), Force: m.force, SameURL: func(a, b string) bool { return a == b }}
}

// open recovers a node from the member's directory, as far as a real start goes before it checks its flags.
func (m *member) open() (*process, error) {
	c := m.c
	log, contents, err := wal.Open(m.logOptions())
	if err != nil {
		return nil, err
	}
	if !m.recovered(contents.Records) {
		return nil, disk.Damaged("0", "its last record is gone, as only the simulation can tell")
	}
	tokens, err := auth.NewTokens("simple", time.Minute, c.clock)
	must(err)
	p := &process{member: m, log: log, impostor: m.impostor, connected: map[*process]bool{}, met: map[ID]uint64{}, holders: map[string]auth.Holder{}}
	p.Node, err = node.Open(node.Config{
		Self: m.self(), Repaired: m.ledger.Case != nil && m.ledger.Case.NewID == m.id, SeeksPromotion: m.ledger.Case != nil && m.ledger.Case.Voter,
		Directory: m.Directory, Machine: machine.Config{LeaseTTLMin: 1, LearnersMax: c.learnersMax, RecentBytes: c.recentBytes, Tokens: tokens},
		Heartbeat: tick.duration(), ElectionTimeout: c.election().duration(),
		BacklogBytes: c.backlogBytes, PendingBytes: c.pendingBytes, RequestBytesMax: 1 << 20,
		FlushEntries: c.flushEntries, CatchUpEntries: c.catchUpEntries,
		RetainPeriod: c.retainPeriod.duration(), RetainRevisions: c.retainRevisions,
		StrangersKeptOut: func(authEnabled bool) bool { return authEnabled }, Observe: p.observe, Recorder: p.newUploader(),
		StoreMemory: cmp.Or(c.storeMemory, 1<<30), Steps: c.steps, Random: c.rng.Uint64, Logger: slog.New(slog.DiscardHandler),
	}, p, m.backends, log, contents)
	if err != nil {
		return nil, errors.Join(err, log.Close())
	}
	p.sponsor = p.newSponsor()
	if contents.Commit < p.Applied().Index {
		c.note("commit index raised", m.id)
	}
	maps.DeleteFunc(m.backends, func(generation wal.Generation, _ *backend) bool { return generation != contents.Generation })
	return p, nil
}

func (m *member) start() {
	c := m.c
	if m.process != nil || m.patient != nil || m.lost {
		return
	} else if m.review() {
		m.beginRepair()
		return
	}
	p, err := m.open()
	if err == nil {
		if moved, err := history.CheckFlags(p.Stored(), m.flags()); moved || err != nil {
			failf("member %d does not fit its own flags: %v", m.id, err)
		}
		m.process, err = p, p.Begin(m.force)
		if c.failover {
			synctest.Wait()
		}
	}
	switch {
	case err == nil:
		c.note("start", m.id)
		m.records, m.flipPending, m.diskLost = p.log.Records(), false, false
		p.run()
	case errors.Is(err, errPowerCut):
		c.note("power cut in recovery", m.id)
		m.crash(c.upTo(tick))
	default:
		m.failed(err)
	}
}

// recovered checks that the log has kept every synced record. The one exception is a last record
// that was damaged before another sealed it, and the member must then be replaced.
func (m *member) recovered(records uint64) bool {
	switch {
	case records >= m.records:
		m.records = records
		return true
	case !m.flipped:
		failf("member %d synced %d records, and recovered %d", m.id, m.records, records)
	}
	m.c.note("damage to the unsealed record", m.id)
	return false
}

// failed ends a member that has stopped itself, which only one that deserves it may do.
func (m *member) failed(err error) {
	c := m.c
	damage, damaged := errors.AsType[*disk.Damage](err)
	switch {
	case damaged && damage.Path == statePath:
		c.note("damage to the state found", m.id)
	case damaged && m.flipped:
		c.note("damage refused", m.id)
	case errors.Is(err, history.ErrUnfit) && (m.impostor || m.tampered || c.history.membership.Replaced(m.id)):
		c.note("found unfit", m.id)
	case errors.Is(err, history.ErrForeign) && m.Restored:
		c.note("found foreign", m.id)
		m.kill()
		m.lost, m.foreign = true, true
		return
	default:
		failf("member %d stops: %v", m.id, err)
	}
	if !m.openCase(err) {
		failf("member %d cannot be repaired of this: %v", m.id, err)
	}
}

func (m *member) logged() wal.Contents {
	contents, err := wal.Read(m.logOptions())
	must(err)
	return contents
}

// lastLogged returns the last entry in the member's log, and the commit index there.
func (m *member) lastLogged() (last, commit raftlog.Index) {
	contents := m.logged()
	if n := len(contents.Entries); n > 0 {
		last = raftlog.PositionOf(contents.Entries[n-1]).Index
	}
	return max(last, contents.Commit), contents.Commit
}

// kill ends the process. What it wrote to the log stays in the page cache.
func (m *member) kill() {
	p := m.process
	m.process, m.patient = nil, nil
	for _, d := range m.drives {
		d.locked(func() { d.off = true })
		d.thaw()
	}
	if p != nil {
		p.Stop()
		_ = p.log.Close() // it reports the writes that were cut short
	}
	for _, d := range m.drives {
		d.off, d.fuse = false, 0
	}
	for _, generation := range slices.Sorted(maps.Keys(m.backends)) {
		m.backends[generation].crash(m.c.rng)
	}
}

func (m *member) losePower() {
	m.kill()
	for _, d := range m.drives {
		d.losePower(m.c.rng)
	}
	m.logStalled, m.backendStalled, m.applierStalled = 0, 0, 0
}

// crash cuts the power or, less often, kills the process, and starts the member again later.
func (m *member) crash(downFor millis) {
	if m.c.chance(0.2) {
		m.c.note("kill", m.id)
		m.kill()
	} else {
		m.c.note("power cut", m.id)
		m.losePower()
	}
	m.c.after(downFor, m.start)
}

// restart stops the member cleanly. Its second disk may then be lost, which must not matter.
func (m *member) restart() {
	c, p := m.c, m.process
	if p == nil || m.flipped || m.directoryIsStalled() {
		return
	}
	c.note("clean stop", m.id)
	err := p.Finish()
	if m.kill(); err == nil && c.failover && c.chance(0.5) {
		c.note("second disk lost", m.id)
		m.diskLost = true
		lost := m.drives[1]
		m.drives[1] = newDrive()
		m.drives[1].syncTakes = lost.syncTakes
	} else if errors.Is(err, errPowerCut) {
		m.losePower()
	} else {
		must(err)
	}
	c.after(c.aWhile(), m.start)
}

// lightFuse makes the power fail within the log's next few calls to a disk.
func (m *member) lightFuse() {
	d, calls := oneOf(m.c.rng, m.drives...), 1+m.c.rng.IntN(oneOf(m.c.rng, 2, 30))
	d.locked(func() { d.fuse = calls })
}

// stallDisk stops all writes. To a member, a full disk is a long one of these.
func (m *member) stallDisk(d millis) { m.logStalled, m.backendStalled = m.c.now+d, m.c.now+d }

func (m *member) directoryIsStalled() bool {
	return slices.ContainsFunc(m.drives, func(d *drive) bool { return d.stall != nil })
}

// stallDirectory stops one of the log's two directories, if both are working.
func (m *member) stallDirectory(d millis) {
	if m.process == nil || m.directoryIsStalled() {
		return
	}
	stalled := oneOf(m.c.rng, m.drives...)
	stalled.locked(func() { stalled.stall = make(chan struct{}) })
	m.c.after(d, func() {
		stalled.thaw()
		time.Sleep(oneOf(m.c.rng, 0, time.Minute)) // the log goes back only after a while
		synctest.Wait()
	})
}
