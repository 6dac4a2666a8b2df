package offline

import (
	"cmp"
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/storage/backend"
)

// A salvageReplay applies what it can of the log to a salvage's backend, and casts doubt for the rest.
type salvageReplay struct {
	*salvage
	machine *machine.Machine
	batch   *backend.Batch
	applied raftlog.Position // entries are numbered anew, since the machine takes no gaps
	written keyspace.Revision
	decoder raftlog.EntryDecoder
	gapped  bool // entries are lost
}

func (s *salvage) replay(ctx context.Context) (_ *machine.Machine, err error) {
	r := &salvageReplay{salvage: s, machine: Rules{}.newMachine(), batch: s.state.NewBatch()}
	r.machine.KV.SetMemory(replayMemory)
	if r.applied, err = r.machine.Restore(s.state.Outline(), s.state); err != nil {
		return nil, err
	}
	r.written = r.machine.KV.Rev()
	r.judgeStored()
	last := s.stored.Position.Index
	for e, err := range s.log.Entries(last) {
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return nil, err
		}
		// Only a backend whose position is not sure can be behind the start of a sound log.
		index := raftlog.PositionOf(e).Index
		if index != last+1 && (s.stored.PositionSure || len(s.log.Damage) > 0) {
			err = r.gap("Entries %d to %d of the log are lost.", last+1, index-1)
		}
		if last = index; err == nil {
			err = r.take(e)
		}
		if err != nil {
			return nil, err
		}
	}
	if !s.log.EndsAt(last) {
		if err := r.gap("Any entries of the log after %d are lost.", last); err != nil {
			return nil, err
		}
	}
	return r.machine, r.finish()
}

// judgeStored sets out from what the damage to the backend leaves open.
func (r *salvageReplay) judgeStored() {
	if r.doubts.all = r.stored.Blind; r.stored.Blind > 0 {
		r.trust = approximate
		r.lose("Writes up to revision %d are lost, and it is not known to which keys.", r.stored.Blind)
	}
	if !r.stored.Whole(schema.BucketLease, schema.BucketLease) {
		r.trust = approximate
		r.lose("Leases may be lost.")
	}
	if !r.stored.PositionSure || !r.stored.Whole(schema.BucketAlarm, schema.BucketAuthRoles) {
		r.trust = none
	}
}

// gap stands for entries that are lost, which may have changed any key.
func (r *salvageReplay) gap(format string, args ...any) error {
	r.lose(format+" It is not known which keys, leases or users they changed.", args...)
	r.doubts.all, r.trust, r.gapped = r.machine.KV.Rev(), max(r.trust, approximate), true
	// Authentication can be turned on only once there are users.
	policy := r.machine.Auth.Policy()
	if users, err := policy.UserList(policy.Identity("")); !policy.Enabled() && err == nil && len(users.Users) > 0 {
		return r.doubtAuth("entries of the log are lost, and may have turned authentication on")
	}
	return nil
}

func (r *salvageReplay) take(e *raftpb.Entry) error {
	request := requestOf(e, &r.decoder)
	if r.gapped && !r.machine.Auth.Policy().Enabled() && (request.Header.GetAuthRevision() > 1 || request.AuthEnable != nil) {
		if err := r.doubtAuth("entries of the log are lost, and later ones show that there were users"); err != nil {
			return err
		}
	}
	if r.lost.decide(request) {
		r.trust = max(r.trust, approximate)
	}
	if r.trust != exact {
		r.doubts.cast(request, r.machine.KV.Rev()) // even if it is applied, since this state may refuse what the real one took
		if !r.canApply(request) || e.GetType() != raftpb.EntryNormal {
			return nil
		}
	}
	r.applied = raftlog.Position{Index: r.applied.Index + 1, Term: raftlog.PositionOf(e).Term}
	e.Index = new(uint64(r.applied.Index))
	batch := r.machine.Apply([]*raftpb.Entry{e}, machine.ApplyContext{Now: time.Now(), Stored: r.written, Awaited: func(uint64) bool { return false }})
	if batch.Err != nil {
		return batch.Err
	}
	for row := range batch.Rows {
		if err := r.add(row); err != nil {
			return err
		}
	}
	if request.LeaseRevoke == nil { // which takes keys that a write in doubt may have moved to another lease
		for _, change := range batch.Changes {
			delete(r.doubts.keys, change.Key)
		}
	}
	if r.batch.Bytes() < backend.BatchBytesMax/2 && !r.machine.KV.NeedsSweep() {
		return nil
	}
	return r.commit()
}

// canApply is for a state that is not exact. A revision then means something else than it did, so no compaction is applied.
func (r *salvageReplay) canApply(request *pb.InternalRaftRequest) bool {
	return r.trust == approximate && request.Compaction == nil && unconditionalPut(request.Put) && unconditional(request.Txn)
}

func (r *salvageReplay) add(row schema.Row) error {
	r.lost.see(row)
	r.bytes += int64(len(row.Key) + len(row.Value))
	if r.batch.Add(row); r.batch.Bytes() < backend.BatchBytesMax {
		return nil
	}
	return r.batch.Commit()
}

func (r *salvageReplay) commit() error {
	if err := sweep(r.machine, r.add); err != nil {
		return err
	}
	r.written = r.machine.KV.Rev()
	return r.batch.Commit()
}

// finish leaves one version of each key, unless the history is whole.
func (r *salvageReplay) finish() error {
	keys := r.machine.KV
	rows := schema.Edits{}
	for _, row := range (raftlog.Position{Index: r.applied.Index, Term: max(r.applied.Term, r.log.Term, 1)}).Rows() {
		rows = append(rows, row)
	}
	if r.doubts.any() || !r.stored.CompactionSure || r.lost.pastReadable(keys.View().Compacted) || r.anyLostNow() {
		rev := max(keys.Rev(), r.stored.Revision)
		r.lose("The history before revision %d is left out.", rev)
		_ = keys.Compact(keys.Rev(), &rows) // it refuses only what has been done
		keys.Publish(r.written)
		if err := r.commit(); err != nil {
			return err
		}
		// etcd takes its revision from these marks if the last versions are left out.
		mark := keyspace.RevisionKey{Rev: rev}.Append(nil)
		rows = append(rows, metaRow(schema.MetaScheduledCompact, mark), metaRow(schema.MetaFinishedCompact, mark))
	} else if err := r.commit(); err != nil {
		return err
	}
	for _, row := range rows {
		r.batch.Add(row)
	}
	return r.batch.Commit()
}

func (r *salvageReplay) anyLostNow() bool {
	for key := range r.lost.byKey {
		if r.lost.current(key) {
			return true
		}
	}
	return false
}
