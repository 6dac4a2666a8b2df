// Package machine owns the replicated state, and applies log entries to it.
//
// Applying is deterministic, does no I/O, and matches etcd entry for entry, because members of both
// kinds may share one log. Nothing local, such as a quota or a full disk, may change its outcome.
package machine

import (
	"math"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/host/invariant"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/state/lease"
	"github.com/plinthdb/plinth/internal/state/mvcc"
)

// Config is a machine's settings. As in etcd, members must agree on the first two.
type Config struct {
	LeaseTTLMin int64 // seconds
	LearnersMax int
	RecentBytes int // see mvcc.NewWriter
	Tokens      *auth.Tokens
}

// LeaseTTLMin returns etcd's shortest lease for an election timeout, in seconds.
func LeaseTTLMin(electionTimeout time.Duration) int64 {
	return int64(math.Ceil(1.5 * electionTimeout.Seconds()))
}

// A Machine is the replicated state. One goroutine, the applier, calls Restore, Apply and Sweep.
// Any goroutine may read the parts.
type Machine struct {
	KV     *mvcc.Writer
	Leases *lease.Table
	Auth   *auth.Registry
	Docket Docket

	config  Config
	cluster atomic.Pointer[Cluster]

	applied raftlog.Position
	digests digests
	ends    []entryEnd // the last batch's, to be used again
	decoder raftlog.EntryDecoder
}

// New returns a machine that must be restored before it is used.
func New(config Config) *Machine {
	leases := lease.NewTable(config.LeaseTTLMin)
	return &Machine{KV: mvcc.NewWriter(leases, config.RecentBytes), Leases: leases, Auth: auth.New(config.Tokens), config: config}
}

// Cluster returns the members, version and alarms as of the last applied entry.
func (m *Machine) Cluster() *Cluster { return m.cluster.Load() }

// A Batch is the effect of applying some entries: what must be written behind, and who must be told.
type Batch struct {
	raftlog.Position // of the last entry
	Rev              keyspace.Revision
	Edits            schema.Edits
	Changes          []mvcc.Change // the new rows of the key bucket
	Purge            *mvcc.Purge   // rows to remove once everything before this batch is stored

	Outcomes    []Outcome
	ConfChanges []ConfChange // those that were accepted
	// Fingerprints holds the state's fingerprint after each entry. The next Apply overwrites it.
	Fingerprints []Fingerprint
	// Err means that an entry could not be applied. Nothing has been published, and the member must stop.
	Err error

	ends []entryEnd // as Fingerprints
}

// An entryEnd is where one entry's share of a batch ends.
type entryEnd struct {
	term  raftlog.Term
	rev   keyspace.Revision
	edits int
}

// Entries yields the rows, position and fingerprint of each entry by itself. It is for the time before
// the next Apply, and each batch that it yields is valid only during the call.
func (b *Batch) Entries(yield func(*Batch) bool) {
	var one Batch
	edits, changes := 0, b.Changes
	for i, end := range b.ends {
		n := 0
		for n < len(changes) && changes[n].New.Rev <= end.rev {
			n++
		}
		at := raftlog.Position{Index: b.Index - raftlog.Index(len(b.ends)-1-i), Term: end.term}
		one = Batch{Position: at, Rev: end.rev, Edits: b.Edits[edits:end.edits], Changes: changes[:n], Fingerprints: b.Fingerprints[i : i+1]}
		if edits, changes = end.edits, changes[n:]; !yield(&one) {
			return
		}
	}
}

// Rows yields the rows that the batch puts and removes, but for its Purge.
func (b *Batch) Rows(yield func(schema.Row) bool) {
	for _, row := range b.Edits {
		if !yield(row) {
			return
		}
	}
	b.KeyRows(yield)
}

// KeyRows is Rows for the key bucket alone. It is for the time before they are stored, when the cache must hold them all.
func (b *Batch) KeyRows(yield func(schema.Row) bool) {
	var key, deleted []byte
	for _, c := range b.Changes {
		value := c.New.Data()
		if !c.New.Live() {
			deleted = c.AppendDelete(deleted[:0])
			value = deleted
		} else if value == nil {
			invariant.Broken("the value of revision %d has left memory before it was stored", c.New.Rev)
		}
		key = c.New.RowKey().Append(key[:0])
		if !yield(schema.Row{Bucket: schema.BucketKey, Key: key, Value: value}) {
			return
		}
	}
}

// An Outcome answers one request.
type Outcome struct {
	RequestID uint64
	Index     raftlog.Index // of its entry
	Err       error
	Rev       keyspace.Revision // the store's, just after the request
	KV        mvcc.Result       // for a put, delete or transaction
	Response  proto.Message     // for a lease grant, alarm or auth call; it has no header
	Cluster   *Cluster          // for a change of membership
}

// A ConfChange is a change of membership that Raft must now adopt.
type ConfChange struct {
	Index  raftlog.Index
	Change *raftpb.ConfChange
}

// An ApplyContext is what applying needs to know about this member. It has no effect on replicated state.
type ApplyContext struct {
	Now     time.Time
	Stored  keyspace.Revision           // the backend holds every revision up to this one
	Awaited func(requestID uint64) bool // whether anybody here wants the request's Outcome
}

// Apply applies consecutive committed entries and publishes the result.
func (m *Machine) Apply(entries []*raftpb.Entry, o ApplyContext) *Batch {
	b := &Batch{Fingerprints: m.digests.scratch[:0], ends: m.ends[:0]}
	for i, e := range entries {
		at := raftlog.PositionOf(e)
		if at.Index != m.applied.Index+1 {
			invariant.Broken("apply: got entry %+v after %+v", at, m.applied)
		}
		if at.Term != m.applied.Term {
			m.Leases.EndTerm(m.applied.Term)
		}
		m.applied = at
		var out Outcome
		switch {
		case e.GetType() == raftpb.EntryConfChange:
			out = m.applyConfChange(e.Data, b)
		case e.GetType() == raftpb.EntryNormal && len(e.Data) > 0:
			out = m.applyRequest(e.Data, o, b)
		}
		if b.Err = m.KV.Err(); b.Err != nil {
			return b
		}
		if out.RequestID != 0 {
			out.Index, out.Rev = at.Index, m.KV.Rev()
			b.Outcomes = append(slices.Grow(b.Outcomes, len(entries)-i), out)
		}
		b.Fingerprints = append(b.Fingerprints, m.Fingerprint())
		b.ends = append(b.ends, entryEnd{at.Term, m.KV.Rev(), len(b.Edits)})
	}
	m.digests.scratch, m.ends = b.Fingerprints, b.ends
	return m.publish(b, o.Stored)
}

// Sweep takes a compaction through some more keys. Call it while KV.NeedsSweep is true.
func (m *Machine) Sweep(stored keyspace.Revision) *Batch {
	const keysPerStep = 1024 // about a millisecond, for which writes wait
	return m.publish(&Batch{Purge: m.KV.Sweep(keysPerStep)}, stored)
}

func (m *Machine) publish(b *Batch, stored keyspace.Revision) *Batch {
	b.Position, b.Rev, b.Changes = m.applied, m.KV.Rev(), m.KV.Publish(stored)
	return b
}

// applyRequest returns an outcome with no RequestID if nobody waits for it.
func (m *Machine) applyRequest(data []byte, o ApplyContext, b *Batch) (out Outcome) {
	r, err := m.decoder.Decode(data)
	if err != nil {
		return out // etcd 3.5 logged member attributes as v2 requests, which later versions skip too
	}
	if id := max(r.ID, r.Header.GetID()); o.Awaited(id) {
		out.RequestID = id
	}
	if out.Err = m.admit(r); out.Err == nil {
		out.Err = m.execute(r, o.Now, &out, &b.Edits)
	} else if r.LeaseRevoke != nil {
		m.Leases.Reprieve(r.LeaseRevoke.ID, o.Now)
	}
	if out.Err != nil && r.Txn != nil {
		m.reviewRefusal(r)
	}
	return out
}

func (m *Machine) execute(r *pb.InternalRaftRequest, now time.Time, out *Outcome, edits *schema.Edits) (err error) {
	switch {
	case r.Put != nil:
		r.Put.PrevKv = r.Put.PrevKv && out.RequestID != 0
		out.KV, err = result(m.KV.Put(r.Put))
	case r.Txn != nil:
		out.KV, err = result(m.KV.Txn(r.Txn, out.RequestID != 0))
	case r.DeleteRange != nil:
		r.DeleteRange.PrevKv = r.DeleteRange.PrevKv && out.RequestID != 0
		out.KV = m.KV.DeleteRange(r.DeleteRange)
	case r.Compaction != nil:
		err = m.KV.Compact(keyspace.Revision(r.Compaction.Revision), edits)
	case r.LeaseGrant != nil:
		granted := &pb.LeaseGrantResponse{ID: r.LeaseGrant.ID}
		granted.TTL, err = m.Leases.Grant(r.LeaseGrant.ID, r.LeaseGrant.TTL, m.applied.Term, now, edits)
		if err == nil {
			m.digests.leases += leaseDigest(r.LeaseGrant.ID)
		}
		out.Response = granted
	case r.LeaseRevoke != nil:
		var keys []string
		keys, err = m.Leases.Revoke(r.LeaseRevoke.ID, edits)
		if err == nil {
			m.digests.leases -= leaseDigest(r.LeaseRevoke.ID)
		}
		m.KV.DeleteKeys(keys)
	case r.LeaseCheckpoint != nil:
		m.Leases.Checkpoint(r.LeaseCheckpoint.Checkpoints, m.applied.Term, edits)
	case r.Alarm != nil:
		cluster := m.Cluster().clone()
		out.Response = &pb.AlarmResponse{Alarms: cluster.applyAlarm(r.Alarm, edits)}
		m.cluster.Store(cluster)
	case r.ClusterMemberAttrSet != nil, r.ClusterVersionSet != nil, r.DowngradeInfoSet != nil:
		cluster := m.Cluster().clone()
		cluster.applySetting(r, edits)
		m.cluster.Store(cluster)
	default:
		out.Response, _, err = m.Auth.Apply(r, uint64(m.applied.Index), edits)
	}
	return err
}

// result keeps a nil pointer out of an Outcome, where it would pass for a result.
func result[R mvcc.Result](r R, err error) (mvcc.Result, error) {
	if err != nil {
		return nil, err
	}
	return r, nil
}
