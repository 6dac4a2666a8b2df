// Package consensus owns the Raft driver: what to write, send and apply, and when a read may be
// answered. Entries are bytes to it. It does no I/O and reads no clock, so one seed can replay
// a whole cluster.
//
// The driver applies an entry as soon as it is committed, ahead of the local disk: a committed
// entry is durable on a quorum. It still acknowledges and votes only behind its own syncs.
package consensus

import (
	"math"
	"slices"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/host/invariant"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

const (
	messageBytesMax = 1 << 20
	// The window is wide so that a follower whose disk pauses seldom needs the feed.
	windowMessages, windowBytes = 4096, 32 << 20
	catchUpBytesMax             = 64 << 20
	// patienceElections is how many election timeouts a call waits for a leader.
	patienceElections = 3
)

// A Driver is one member's part in Raft. It is for one goroutine, which calls Advance after any other calls.
//
// The library assumes that a member applies only what its own disk holds. The driver applies
// sooner, so it tracks more positions in the log than the library does. From oldest to newest:
//
//	cut ≤ Flushed ≤ Stored ≤ durable ≤ handed = Commit ≤ tail.last
//	                released ≤ durable, and Stored ≤ Applied ≤ handed
//
// The log on disk keeps everything from cut, so that a crash, which takes the backend back to
// Flushed, loses nothing. The backend stops at durable, so that it is never ahead of the log after
// a crash. The applier is handed all that is committed, even beyond durable. The library is told
// only of released, which is both applied and durable, as it expects. While a snapshot is being
// installed, handed jumps to its index and the applier waits until the log names it.
type Driver struct {
	Config
	host  Host
	node  *raft.RawNode
	tail  tail
	ticks ticks // since start; every time below is on this clock

	// These mirror the library as of its last Ready, which is taken after every step.
	hard   HardState
	leader ID
	role   raft.StateType
	conf   *raftpb.ConfState
	// confIndex is the last snapshot's index. Changes up to it are in conf, whether or not the applier has met them.
	confIndex Index

	handed   Index // the last entry given to the applier
	durable  Index
	progress Progress
	// applying holds the library's own apply requests, which cover only entries synced here.
	// Each is answered once the applier has passed it, and released is then the library's applied index.
	applying []*raftpb.Message
	released Index

	writes    writeQueue
	candidacy candidacy
	proposals proposals
	reads     reads
	logRead   logRead
	followers map[ID]*follower // what a leader knows beyond the library's Progress
	roleSince ticks            // when the role or the leader last changed
	catchUps  map[ID]*catchUp  // empty unless it leads

	leaderSeen     ticks // when there last was one
	storedAt       ticks // when the backend last moved, or had nothing to do
	snapshotWanted ticks // when a follower last needed one
	status         Status
}

// New starts a driver from what the disk holds.
func New(config Config, from Recovered, host Host) (*Driver, error) {
	d := &Driver{
		Config: config, host: host, hard: from.HardState, conf: from.Conf, ticks: 1,
		handed: from.Stored.Index, durable: from.Stored.Index, released: from.Stored.Index,
		progress: Progress{from.Stored.Index, from.Stored.Index, from.Stored.Index},
	}
	if err := d.restoreTail(from); err != nil {
		return nil, err
	}
	// The commit index is not synced each time that it moves, so the backend may be ahead of it.
	d.hard.Commit = max(d.hard.Commit, from.Stored.Index)
	d.writes.written, d.writes.synced = d.hard, d.hard
	var err error
	d.node, err = raft.NewRawNode(&raft.Config{
		ID: uint64(config.ID), ElectionTick: config.ElectionTicks, HeartbeatTick: 1, Logger: config.Logger,
		Storage: storage{d}, Applied: uint64(from.Stored.Index), AsyncStorageWrites: true,
		PreVote: true, CheckQuorum: true, StepDownOnRemoval: true,
		MaxSizePerMsg: messageBytesMax, MaxInflightMsgs: windowMessages, MaxInflightBytes: windowBytes,
		// The library's own limits are released only behind the local disk, so the driver keeps the budget instead.
		MaxCommittedSizePerReady: math.MaxUint64,
	})
	if err != nil {
		return nil, err
	}
	for range config.ElectionTicks - 2 { // a cluster that starts together need not wait a whole timeout
		d.node.Tick()
	}
	return d, nil
}

// restoreTail keeps the entries that the backend holds already too, since a follower may need them.
func (d *Driver) restoreTail(from Recovered) error {
	if _, err := raftlog.After(from.Entries, from.Stored, from.Commit); err != nil {
		return err
	}
	switch entries := from.Entries; {
	case len(entries) == 0 || indexOf(entries[0]) > from.Stored.Index:
		d.tail.reset(from.Stored.Index, from.Stored.Term)
		d.tail.append(entries)
	case indexOf(entries[0]) == 1:
		d.tail.reset(0, 0)
		d.tail.append(entries)
	default: // the first serves only to give the term of the entry before the rest
		d.tail.reset(indexOf(entries[0]), termOf(entries[0]))
		d.tail.append(entries[1:])
	}
	return nil
}

func (d *Driver) leading() bool { return d.role == raft.StateLeader }

// Tick advances the clock by one heartbeat interval.
func (d *Driver) Tick() {
	d.ticks++
	if d.electionClockRuns() {
		d.node.Tick()
		d.ready()
	}
	d.keepLog()
	d.sealIfIdle()
	d.trim()
	d.maybeHandOver()
	if d.stalled() && !d.leading() && len(d.reads.queue) == 0 {
		d.Read(func(Index, error) {}) // only a read shows that it is starved, and its clients may all be watchers
	}
}

func (d *Driver) step(m *raftpb.Message) {
	_ = d.node.Step(m) // it only refuses a response from a stranger
	d.ready()
}

// StepSnapshot takes a MsgSnap whose state the host has already made durable as the given
// generation, and reports whether Raft wants it. If so, a Record and then a Task will name it.
func (d *Driver) StepSnapshot(m *raftpb.Message, generation wal.Generation) bool {
	d.writes.offered = generation
	d.step(m)
	wanted := d.writes.offered == 0
	d.writes.offered = 0
	return wanted
}

// Unreachable reports that a message to a peer was dropped.
func (d *Driver) Unreachable(id ID) { d.node.ReportUnreachable(uint64(id)) }

// Reconfigure reports a change of membership that the applier has accepted.
// It must come before the Progress that covers its index.
func (d *Driver) Reconfigure(index Index, change *raftpb.ConfChange) {
	if index > d.confIndex {
		d.conf = d.node.ApplyConfChange(change)
		d.ready()
	}
}

// Progressed reports how far the host has got.
func (d *Driver) Progressed(p Progress) {
	if p.Flushed > p.Stored || p.Stored > d.durable || p.Applied > d.handed {
		invariant.Broken("progress is %+v, with entry %d durable and entry %d handed to the applier", p, d.durable, d.handed)
	}
	if p.Stored != d.progress.Stored || p.Stored >= d.durable {
		d.storedAt = d.ticks
	}
	d.progress = p
}

// stuck reports whether the log or the backend has stopped. They may be on different disks.
// The store gets longer, since it also pauses under load.
func (d *Driver) stuck() bool { return d.stalled() || d.ticks-d.storedAt > ticks(d.ElectionTicks) }

// Advance does all the work that the calls since the last one have made possible.
func (d *Driver) Advance() {
	d.ready()
	d.releaseApplied()
	if d.role == raft.StateFollower && d.onlyVoter() && d.released >= d.hard.Commit {
		_ = d.node.Campaign()
		d.ready()
	}
	d.submitProposals()
	d.startReads()
	d.feed()
	d.sendFromLog()
	d.startWrite()
	d.publish()
}

func (d *Driver) onlyVoter() bool { return len(d.conf.Voters) == 1 && d.isVoter(d.ID) }

func (d *Driver) releaseApplied() {
	for len(d.applying) > 0 && lastIndex(d.applying[0].Entries) <= d.progress.Applied {
		request := d.applying[0]
		d.applying[0], d.applying = nil, d.applying[1:]
		d.released = max(d.released, lastIndex(request.Entries))
		d.step(request.Responses[0])
	}
}

// ready takes the library's output, until there is none.
func (d *Driver) ready() {
	for d.node.HasReady() {
		rd := d.node.Ready()
		d.mirror(&rd)
		job := job{HardState: d.hard, entries: rd.Entries}
		if !raft.IsEmptySnap(rd.Snapshot) {
			d.beginInstall(rd.Snapshot.Metadata, &job)
		}
		d.tail.append(rd.Entries)
		if rd.SoftState != nil && d.leading() {
			d.proposals.pendingConfIndex = d.tail.last() - 1 // any entry of an earlier term may be a change
		}
		for _, m := range rd.Messages {
			switch m.GetType() {
			case raftpb.MsgStorageAppend:
				d.holdAnswers(m.Responses, &job)
			case raftpb.MsgVote:
				// The library sends this at once, and two other votes elect a member without its own.
				// It could then lose power, forget the term, and lead it a second time.
				job.responses = append(job.responses, m)
				d.candidacy.asking(m)
			case raftpb.MsgStorageApply:
				d.applying, d.durable = append(d.applying, m), max(d.durable, lastIndex(m.Entries))
			}
		}
		d.publish()
		// A restart must not forget that a change was committed: the old members may be gone by then.
		job.mustSync = d.handCommitted() || rd.MustSync || job.generation != 0
		for _, m := range rd.Messages {
			if !raft.IsLocalMsgTarget(m.GetTo()) && m.GetType() != raftpb.MsgVote {
				d.send(m)
			}
		}
		for _, state := range rd.ReadStates {
			d.confirmReads(state)
		}
		d.enqueue(job)
	}
}

func (d *Driver) mirror(rd *raft.Ready) {
	if !raft.IsEmptyHardState(rd.HardState) {
		d.hard = HardState{Term(rd.GetTerm()), ID(rd.GetVote()), Index(rd.GetCommit())}
	}
	if rd.SoftState != nil {
		d.leader, d.role, d.roleSince = ID(rd.Lead), rd.RaftState, d.ticks
		if d.leader != 0 {
			d.candidacy = candidacy{}
		}
		d.storedAt = d.ticks // members whose stores have all stopped must not pass the leadership round at once
		d.followers, d.reads.sentAt, d.reads.heartbeatMax = map[ID]*follower{}, 0, 0
		d.catchUps = map[ID]*catchUp{}
	}
}

// handCommitted gives the applier what has been committed, and reports whether that changes the membership.
func (d *Driver) handCommitted() (changesConf bool) {
	if d.writes.installing > 0 || d.handed >= d.hard.Commit {
		return false
	}
	entries := d.tail.slice(d.handed, d.hard.Commit)
	d.handed = d.hard.Commit
	d.host.Apply(Task{Entries: entries})
	return slices.ContainsFunc(entries, isConfChange)
}

func isConfChange(e *raftpb.Entry) bool { return e.GetType() != raftpb.EntryNormal }

func (d *Driver) send(m *raftpb.Message) {
	switch m.GetType() {
	case raftpb.MsgPreVote:
		if d.stalled() { // it could not sync its vote, and would only unseat whoever wins instead
			return
		}
	case raftpb.MsgHeartbeatResp:
		if d.writes.busy && d.ticks > d.writes.since && !d.status.Overloaded {
			m.Index = field(d.hard.Commit) // asks for the feed; etcd ignores the field
		}
	case raftpb.MsgHeartbeat:
		d.reads.noteHeartbeat(m.Context)
	case raftpb.MsgSnap:
		if !d.needsSnapshot(m) {
			return
		}
	case raftpb.MsgApp:
		if d.repeatsProbe(m) {
			return
		}
	}
	d.host.Send(m)
}

func (d *Driver) publish() {
	if d.leader != 0 {
		d.leaderSeen = d.ticks
	}
	s := Status{
		Term: d.hard.Term, Leader: d.leader, Commit: d.hard.Commit, Durable: d.durable,
		SoleVoter: d.soleVoter(), NoLeader: d.ticks-d.leaderSeen > d.patience(),
		BacklogBytes: d.writes.bytes + d.tail.bytes(d.progress.Stored, d.durable),
	}
	// Entries that are synced but not committed do not count: only more appends can settle those.
	s.Overloaded = s.BacklogBytes > d.BacklogBytes || d.status.Overloaded && s.BacklogBytes > d.BacklogBytes/2
	s.Behind = !d.leading() && (s.Overloaded || d.starved())
	if s != d.status {
		d.status = s
		d.host.Publish(s)
	}
}

func (d *Driver) patience() ticks { return ticks(patienceElections * d.ElectionTicks) }
