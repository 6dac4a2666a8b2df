package undo

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"

	"github.com/plinthdb/plinth/internal/backup/archive"
	"github.com/plinthdb/plinth/internal/format/keyspace"
)

// A Backup is an unbroken stretch of one timeline, as a Past.
//
// A backup is ordered by revision, so finding any key means replaying from a base. The keys that
// one replay finds are kept for the next call, with their values in a spool.
type Backup struct {
	timeline *archive.Timeline
	stretch  archive.Stretch
	damaged  func(error)
	state    *state // nil until the first call of Keys
}

// A state is the keys of a span at one revision.
type state struct {
	span   keyspace.Span
	at     keyspace.Revision
	keys   map[string]ticket
	sorted []string
	values *spool
}

// OpenBackup returns the stretch that holds a target, by default the last, and the target's revision or zero.
// damaged is told of each base that is left out.
func OpenBackup(ctx context.Context, timeline *archive.Timeline, target archive.Target, damaged func(error)) (_ *Backup, moment keyspace.Revision, _ error) {
	b := &Backup{timeline: timeline, damaged: damaged}
	if stretches, _ := timeline.Stretches(); target.Rev == 0 && target.Time == 0 && len(stretches) > 0 {
		b.stretch = stretches[len(stretches)-1]
		return b, 0, nil
	}
	err := b.read(b.planTo(target), func(plan archive.Plan) (bool, error) {
		if moment = target.Rev; moment != 0 {
			return false, nil
		}
		reached, err := plan.KeyRows(ctx, func(archive.KeyRow) bool { return true })
		moment = reached.Rev
		return false, err
	})
	if err != nil {
		return nil, 0, err
	} else if !b.chooseStretch(moment) {
		return nil, 0, fmt.Errorf("timeline %s has a gap at revision %d", timeline.ID, moment)
	}
	return b, moment, nil
}

// Close frees what b keeps. It may be nil.
func (b *Backup) Close() {
	if b != nil && b.state != nil {
		b.state.values.close()
	}
}

// Bounds implements Past.
func (b *Backup) Bounds(context.Context, keyspace.Span) (oldest, newest keyspace.Revision, _ error) {
	return b.stretch.From.Rev, b.stretch.To.Rev, nil
}

// Keys implements Past.
func (b *Backup) Keys(ctx context.Context, span keyspace.Span, at keyspace.Revision, detail Detail) iter.Seq2[keyspace.KeyValue, error] {
	return func(yield func(keyspace.KeyValue, error) bool) {
		s, err := b.stateOf(ctx, span, at)
		if err != nil {
			yield(keyspace.KeyValue{}, err)
			return
		}
		first, _ := slices.BinarySearch(s.sorted, span.From)
		for _, key := range s.sorted[first:] {
			if !span.EndsAfter(key) {
				return
			}
			kv := &keyspace.KeyValue{Key: []byte(key)}
			if detail == Whole {
				kv, err = s.get(key)
			}
			if err != nil {
				yield(keyspace.KeyValue{}, err)
				return
			} else if !yield(*kv, nil) {
				return
			}
		}
	}
}

func (b *Backup) stateOf(ctx context.Context, span keyspace.Span, at keyspace.Revision) (*state, error) {
	if s := b.state; s != nil && s.at == at {
		if s.span.From <= span.From && (s.span.To == "" || span.To != "" && span.To <= s.span.To) {
			return s, nil
		}
		span = keyspace.Span{} // a caller that asks for two spans will ask for more
	}
	err := b.read(b.planTo(archive.Target{Rev: at}), func(plan archive.Plan) (bool, error) {
		// An earlier state may still be in use, and its file is closed when that is collected.
		s := newState(span, at)
		if err := s.replay(ctx, plan, func(Change) bool { return true }); err != nil {
			s.values.close()
			return false, err
		}
		s.sorted, b.state = slices.Sorted(maps.Keys(s.keys)), s
		return false, nil
	})
	return b.state, err
}

// Changes implements Past.
func (b *Backup) Changes(ctx context.Context, span keyspace.Span, from, through keyspace.Revision) iter.Seq2[Change, error] {
	return func(yield func(Change, error) bool) {
		choose := func() (archive.Plan, error) { return b.timeline.PlanThrough(from, through) }
		err := b.read(choose, func(plan archive.Plan) (passedOn bool, err error) {
			s := newState(span, from)
			defer s.values.close()
			err = s.replay(ctx, plan, func(c Change) bool {
				passedOn = passedOn || c.Mod >= from
				return c.Mod < from || yield(c, nil)
			})
			return passedOn, err
		})
		if err != nil {
			yield(Change{}, err)
		}
	}
}

func newState(span keyspace.Span, at keyspace.Revision) *state {
	return &state{span: span, at: at, keys: map[string]ticket{}, values: newSpool(spoolMemoryBytes)}
}

// get returns nil if there is no such key.
func (s *state) get(key string) (*keyspace.KeyValue, error) {
	t, found := s.keys[key]
	if !found {
		return nil, nil
	}
	encoded, err := s.values.get(t)
	if err != nil {
		return nil, err
	}
	kv, err := keyspace.ParseKeyValue(encoded)
	return &kv, err
}

// replay takes the state through a plan, and shows visit each change within its span. Those from s.at onward have Previous.
func (s *state) replay(ctx context.Context, plan archive.Plan, visit func(Change) bool) error {
	var failure error
	_, err := plan.KeyRows(ctx, func(row archive.KeyRow) bool {
		kv, err := keyspace.ParseKeyValue(row.Value)
		if failure = err; err != nil || len(kv.Key) == 0 || !s.span.Contains(string(kv.Key)) {
			return err == nil
		}
		c, err := s.take(row, kv)
		if err != nil {
			failure = fmt.Errorf("revision %d: %w", row.At.Rev, err)
		}
		return err == nil && visit(c)
	})
	return errors.Join(err, failure)
}

func (s *state) take(row archive.KeyRow, kv keyspace.KeyValue) (c Change, err error) {
	key := string(kv.Key)
	c = Change{KeyValue: kv, Deleted: row.At.Tombstone}
	c.Key, c.Value, c.Mod = slices.Clone(kv.Key), slices.Clone(kv.Value), row.At.Rev
	if row.Time != 0 {
		c.Time = row.Time.Time()
	}
	if row.At.Rev >= s.at {
		if c.Previous, err = s.get(key); err != nil {
			return c, err
		}
	}
	if c.Deleted {
		delete(s.keys, key)
		return c, nil
	}
	s.keys[key], err = s.values.put(row.Value)
	return c, err
}
