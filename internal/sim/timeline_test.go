package sim

import (
	"bytes"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// A modelLease is a lease that has been granted.
type modelLease struct {
	promised millis // no client has been told that it could end sooner
	expired  millis // when the cluster ended it unasked; zero if it has not
	ended    millis // in either way
}

// A timeline is the one order of events on which all members and clients must agree. It takes each
// entry from the first member to apply it, and works out its effect on a model of its own.
type timeline struct {
	entries    []*raftpb.Entry
	revisions  []revision // by number
	compacted  keyspace.Revision
	leases     map[int64]*modelLease
	auth       permissions
	alarms     map[pb.AlarmType]bool // those that are raised
	membership *machine.Cluster
	writes     map[uint64]*write // by their requests' IDs
	leaders    map[raftlog.Term]*process
	hashes     map[[2]keyspace.Revision]uint32

	// shown is the highest revision that a client has been given. Since revisions order all
	// operations, they are linearizable if none takes effect before what was shown when it began.
	shown   keyspace.Revision
	shownBy map[ID]keyspace.Revision
}

func newTimeline() timeline {
	return timeline{
		revisions: make([]revision, 2), leases: map[int64]*modelLease{}, membership: &machine.Cluster{}, writes: map[uint64]*write{},
		alarms: map[pb.AlarmType]bool{}, leaders: map[raftlog.Term]*process{}, hashes: map[[2]keyspace.Revision]uint32{}, shownBy: map[ID]keyspace.Revision{},
	}
}

func (h *timeline) rev() keyspace.Revision { return keyspace.Revision(len(h.revisions) - 1) }

func (h *timeline) show(by ID, rev keyspace.Revision) {
	h.shown, h.shownBy[by] = max(h.shown, rev), max(h.shownBy[by], rev)
}

// arrived checks that a member which begins to serve is not behind what it served before.
func (h *timeline) arrived(p *process) {
	if rev := p.KV.View().Rev; rev < h.shownBy[p.id] || p.impostor {
		failf("member %d begins to serve at revision %d, after showing %d; impostor: %v", p.id, rev, h.shownBy[p.id], p.impostor)
	}
}

func (h *timeline) elected(p *process) {
	if other := h.leaders[p.status.Term]; other != nil {
		failf("term %d is led twice: by member %d, and then by member %d", p.status.Term, other.id, p.id)
	}
	// Leading it twice takes a power cut and a race after this, which few seeds have.
	switch logged, err := wal.Read(p.logOptions()); {
	case errors.Is(err, disk.ErrDamaged) && p.flipped:
		// A start passes over a flipped bit in a retired segment, but a later reading may no longer
		// be able to tell that it is retired. The member would then be replaced, and lead nothing again.
	case err != nil:
		must(err)
	case logged.Term < p.status.Term:
		failf("member %d leads term %d with term %d on its disk, so it could lead it again", p.id, p.status.Term, logged.Term)
	}
	h.leaders[p.status.Term] = p
}

// applied reports whether the last of the entries is new to the timeline.
func (h *timeline) applied(c *cluster, member ID, entries []*raftpb.Entry) (fresh bool) {
	for _, e := range entries {
		if fresh = int(e.GetIndex()) > len(h.entries); fresh {
			h.entries = append(h.entries, e)
			h.commit(c, e)
		} else if first := h.entries[e.GetIndex()-1]; first.GetTerm() != e.GetTerm() || !bytes.Equal(first.Data, e.Data) {
			failf("histories differ: member %d applies entry %d of term %d, which was of term %d", member, e.GetIndex(), e.GetTerm(), first.GetTerm())
		}
	}
	return fresh
}

func (h *timeline) commit(c *cluster, e *raftpb.Entry) {
	r := &pb.InternalRaftRequest{}
	if isConfChange(e) || proto.Unmarshal(e.Data, r) != nil {
		return
	}
	w := h.writes[r.Header.GetID()]
	if w == nil { // the cluster's own
		w = &write{}
	} else if w.committed || w.refused != nil {
		failf("write %x is committed, after taking effect at revision %d or being refused (%v)", r.Header.ID, w.rev, w.refused)
	}
	w.committed, w.denied = true, h.execute(c, r, w)
	w.rev = h.rev()
}

// execute is the model of the state machine.
func (h *timeline) execute(c *cluster, r *pb.InternalRaftRequest, w *write) (denied bool) {
	now := &h.revisions[h.rev()]
	writes, grows := r.Put != nil || r.DeleteRange != nil || r.Txn != nil, r.Put != nil || r.Txn != nil || r.LeaseGrant != nil
	changes := writes || grows || r.Compaction != nil || r.LeaseRevoke != nil
	switch {
	case changes && h.alarms[pb.AlarmType_CORRUPT], grows && h.alarms[pb.AlarmType_NOSPACE]:
		c.seen["refused under an alarm"]++
		return true
	case writes && h.auth.deny(r):
		c.seen["write denied"]++
		return true
	case r.Put != nil:
		if lease := h.leases[r.Put.Lease]; r.Put.Lease != 0 && (lease == nil || lease.ended != 0) {
			return true
		}
		h.change(putOf(r.Put))
	case r.DeleteRange != nil:
		h.change(deletesOf(r.DeleteRange)...)
	case r.Txn != nil:
		return h.txn(r.Txn, now.holds(r.Txn.Compare[0]))
	case r.Compaction != nil:
		denied = r.Compaction.Revision <= int64(h.compacted)
		h.compacted = max(h.compacted, keyspace.Revision(r.Compaction.Revision))
	case r.LeaseGrant != nil:
		h.leases[r.LeaseGrant.ID] = &modelLease{promised: w.began + millis(r.LeaseGrant.TTL)*second}
	case r.LeaseRevoke != nil:
		if h.auth.isAnonymous(r) && slices.Contains(now.leases[:], r.LeaseRevoke.ID) {
			return true
		}
		return h.endLease(c, r.LeaseRevoke.ID, w.request == nil)
	case r.Alarm.GetAction() == pb.AlarmRequest_ACTIVATE:
		h.alarms[r.Alarm.Alarm] = true
	case r.Alarm.GetAction() == pb.AlarmRequest_DEACTIVATE:
		delete(h.alarms, r.Alarm.Alarm)
	default:
		return h.auth.execute(r, raftlog.Index(len(h.entries)))
	}
	return denied
}

func (h *timeline) txn(r *pb.TxnRequest, succeeds bool) (denied bool) {
	ops := r.Failure
	if succeeds {
		ops = r.Success
	}
	var changes []change
	for _, op := range ops {
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestPut:
			changes = append(changes, putOf(op.RequestPut))
		case *pb.RequestOp_RequestDeleteRange:
			changes = append(changes, deletesOf(op.RequestDeleteRange)...)
		case *pb.RequestOp_RequestRange:
			if op.RequestRange.Revision < int64(h.compacted) {
				return true
			}
		}
	}
	h.change(changes...)
	return false
}

func putOf(r *pb.PutRequest) change { return change{keyNumber(r.Key), string(r.Value), r.Lease} }

func deletesOf(r *pb.DeleteRangeRequest) (deletes []change) {
	for _, key := range keysIn(r.Key, r.RangeEnd) {
		deletes = append(deletes, change{key: key})
	}
	return deletes
}

func (h *timeline) change(changes ...change) {
	next := h.revisions[h.rev()]
	next.changes = nil
	for _, c := range changes {
		next.change(c, h.rev()+1)
	}
	if len(next.changes) > 0 {
		h.revisions = append(h.revisions, next)
	}
}

func (h *timeline) endLease(c *cluster, id int64, expired bool) (denied bool) {
	lease := h.leases[id]
	if lease == nil || lease.ended != 0 {
		return true
	}
	if lease.ended = c.now; expired {
		lease.expired = c.now
		c.seen["lease expired"]++
		lease.check(id)
	}
	var deletes []change
	for key, held := range h.revisions[h.rev()].leases {
		if held == id {
			deletes = append(deletes, change{key: key})
		}
	}
	h.change(deletes...)
	return false
}

func (l *modelLease) check(id int64) {
	if l.expired != 0 && l.expired < l.promised {
		failf("lease %d expired at %d ms, but was promised until %d ms", id, l.expired, l.promised)
	}
}

// renewed takes the answer to a renewal that began at some time.
func (h *timeline) renewed(c *cluster, id int64, began millis, ttl int64) {
	if ttl <= 0 {
		return
	}
	lease := h.leases[id]
	if lease == nil {
		failf("lease %d is renewed, but was never granted", id)
	}
	c.seen["lease renewed"]++
	lease.promised = max(lease.promised, began+millis(ttl)*second)
	lease.check(id)
}

func (h *timeline) acknowledged(w *write, out machine.Outcome) {
	if !w.committed || out.Rev != w.rev || out.Rev < w.shownBefore || (out.Err != nil) != w.denied {
		failf("%v began after revision %d and belongs at %d (denied: %v), but is answered with %d (%v)", w.request, w.shownBefore, w.rev, w.denied, out.Rev, out.Err)
	}
	w.acknowledged, h.shown = true, max(h.shown, out.Rev)
}

func (h *timeline) refused(w *write, err error) {
	if w.refused = err; w.committed {
		failf("%v took effect at revision %d, but is refused: %v", w.request, w.rev, err)
	}
}
