package consensus

import (
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"go.etcd.io/raft/v3/tracker"

	"github.com/plinthdb/plinth/internal/format/raftlog"
)

// feedBytesMax is how far the feed runs ahead of the commit index that a follower last named.
const feedBytesMax = 16 << 20

// A follower whose disk has stalled acknowledges nothing, so Raft's flow control soon stops sending
// to it, and its reads and watches would stop too. It therefore names its commit index in its
// heartbeat answers, and the leader feeds it committed entries from there as ordinary appends.
type follower struct {
	heardAt ticks
	ackedAt ticks // when it last acknowledged an entry that it had not before
	acked   Index

	reportedCommit Index // its commit index; zero unless it has asked for the feed
	reportedAt     ticks // when reportedCommit last moved
	fed            Index
	// lost means that an append has gone missing since it asked. Until then the feed repeats nothing
	// that has been sent another way: on a slow link that is still coming, and repeats would crowd it out.
	lost     bool
	probedAt ticks
}

// heard notes a follower's answer in this term, and reports whether it is fit for the library.
func (d *Driver) heard(m *raftpb.Message) bool {
	id := ID(m.GetFrom())
	if !d.isMember(id) || indexOf(m) > d.tail.last() || !d.reads.echoes(m.Context) {
		return false
	}
	f := d.followers[id]
	if f == nil {
		f = &follower{}
		d.followers[id] = f
	}
	f.heardAt = d.ticks
	switch index := indexOf(m); {
	case m.GetType() == raftpb.MsgAppResp:
		if !m.GetReject() && index > f.acked {
			f.acked, f.ackedAt = index, d.ticks
		}
		d.answeredFromLog(m)
	case index != f.reportedCommit:
		if f.reportedCommit == 0 || f.fed < index {
			f.fed = index
		}
		f.reportedCommit, f.reportedAt, f.lost = index, d.ticks, f.lost && index != 0
	case d.ticks > f.reportedAt+1: // what was fed has been lost
		f.fed, f.reportedAt, f.lost = index, d.ticks, index != 0 && index < d.hard.Commit
	}
	return true
}

func (d *Driver) feed() {
	asked := false
	for _, f := range d.followers {
		asked = asked || d.wantsFeed(f)
	}
	if !asked {
		return
	}
	d.eachFollower(func(id ID, pr tracker.Progress) {
		f := d.followers[id]
		flowing := pr.State == tracker.StateReplicate && !pr.MsgAppFlowPaused
		hasAll := flowing && Index(pr.Next) > d.hard.Commit // flow control still lets everything through
		if hasAll || !d.wantsFeed(f) {
			return
		}
		if !f.lost {
			f.fed = max(f.fed, min(d.sentThrough(id, pr), d.hard.Commit))
		}
		for f.fed >= d.tail.base && f.fed < d.hard.Commit && d.tail.bytes(f.reportedCommit, f.fed) < feedBytesMax {
			prevTerm, _ := d.tail.term(f.fed)
			entries, _ := d.tail.limited(f.fed+1, d.hard.Commit+1, messageBytesMax)
			d.host.Send(d.appendAfter(raftlog.Position{Index: f.fed, Term: prevTerm}, id, entries))
			f.fed = lastIndex(entries)
		}
	})
}

// sentThrough returns the last entry that has been sent to a follower other than by the feed, or zero if that is not known.
func (d *Driver) sentThrough(id ID, pr tracker.Progress) Index {
	if pr.State == tracker.StateReplicate {
		return Index(pr.Next) - 1
	} else if c := d.catchUps[id]; c != nil && c.phase == fromLog {
		return c.sent.Index
	}
	return 0
}

func (d *Driver) appendAfter(prev raftlog.Position, to ID, entries []*raftpb.Entry) *raftpb.Message {
	return &raftpb.Message{
		Type: raftpb.MsgApp.Enum(), From: field(d.ID), To: field(to), Term: field(d.hard.Term),
		Index: field(prev.Index), LogTerm: field(prev.Term), Entries: entries, Commit: field(d.hard.Commit),
	}
}

func (d *Driver) wantsFeed(f *follower) bool {
	return f != nil && f.reportedCommit != 0 && f.fed < d.hard.Commit && d.active(f)
}

func (d *Driver) active(f *follower) bool {
	return f != nil && d.ticks-f.heardAt <= ticks(d.ElectionTicks)
}

// repeatsProbe thins out the appends with which the library probes a stalled follower: it sends the
// same entries again after every heartbeat, and every round of reads is a heartbeat.
func (d *Driver) repeatsProbe(m *raftpb.Message) bool {
	f := d.followers[ID(m.GetTo())]
	if f == nil || indexOf(m) >= f.reportedCommit {
		return false
	}
	repeats := f.probedAt == d.ticks
	f.probedAt = d.ticks
	return repeats
}

// skipCommitted starts an append at the commit index, since the library ignores the whole of one
// that starts below it. The feed and Raft's own appends may overlap.
func skipCommitted(m *raftpb.Message, commit Index) *raftpb.Message {
	if indexOf(m) >= commit || len(m.Entries) == 0 || lastIndex(m.Entries) <= commit {
		return m
	}
	skip := commit - indexOf(m)
	return &raftpb.Message{
		Type: m.Type, From: m.From, To: m.To, Term: m.Term, Commit: m.Commit,
		Index: field(commit), LogTerm: m.Entries[skip-1].Term, Entries: m.Entries[skip:],
	}
}

// TailBytes is the most that a driver keeps in memory, of stored entries, for followers that are away.
func TailBytes(backlogBytes int64) int64 { return min(catchUpBytesMax, backlogBytes) }

// trim drops stored entries from memory, but for those that followers may need.
func (d *Driver) trim() {
	through := min(d.progress.Stored, d.released)
	if len(d.conf.Voters)+len(d.conf.Learners) == 1 {
		d.tail.trim(through)
		return
	}
	keep := max(through-min(through, Index(d.CatchUpEntries)), d.tail.reach(through, TailBytes(d.BacklogBytes)))
	if d.leading() {
		furthest := d.tail.reach(through, d.BacklogBytes)
		d.eachFollower(func(id ID, pr tracker.Progress) {
			needs := Index(pr.Next) - 1
			if pr.State == tracker.StateReplicate {
				needs = Index(pr.Match)
			}
			// A follower whose disk has stalled does not answer a new leader before its first heartbeat.
			awaited := d.followers[id] == nil && id != d.ID && d.ticks-d.roleSince <= ticks(d.ElectionTicks)
			if (awaited || d.active(d.followers[id]) || pr.State == tracker.StateSnapshot) && needs >= furthest {
				keep = min(keep, needs)
			}
		})
	}
	d.tail.trim(min(keep, through))
}

// maybeHandOver gives up a stalled leadership, but only when staying has a cost. A stalled member
// cannot vote, so the handover itself would end in an outage unless the other voters alone are a
// quorum whose disks have just been seen to work.
func (d *Driver) maybeHandOver() {
	if !d.leading() || d.node.BasicStatus().LeadTransferee != raft.None {
		return
	}
	costly := d.status.BacklogBytes > d.BacklogBytes/2 || d.snapshotWanted+1 >= d.ticks
	if !d.stuck() || !costly {
		return
	}
	healthy, best := 0, d.Successor()
	for id := range d.voters {
		// A leader that refuses proposals gets no new acknowledgements, so having them all counts too.
		if f := d.followers[id]; d.active(f) && f.reportedCommit == 0 && (d.ticks-f.ackedAt <= 2 || f.acked == d.tail.last()) {
			healthy++
		}
	}
	if healthy > len(d.conf.Voters)/2 && best != 0 {
		d.TransferLeadership(best)
	}
}

// Successor returns the voter that is fittest to take over from this leader, or zero.
func (d *Driver) Successor() (best ID) {
	for id := range d.voters {
		f := d.followers[id]
		if f != nil && d.ticks-f.heardAt <= 2 && f.reportedCommit == 0 && (best == 0 || f.acked > d.followers[best].acked) {
			best = id
		}
	}
	return best
}

// TransferLeadership asks a voter to take over from this leader. Proposals wait meanwhile.
func (d *Driver) TransferLeadership(to ID) {
	if d.leading() {
		d.node.TransferLeader(uint64(to))
	}
}

// CaughtUp reports whether a follower of this leader has nine tenths of its log, as etcd asks
// of a learner before it is promoted, and needs no snapshot for the rest.
func (d *Driver) CaughtUp(id ID) bool {
	f := d.followers[id]
	return d.leading() && d.active(f) && f.acked >= max(d.tail.base, d.hard.Commit-d.hard.Commit/10)
}
