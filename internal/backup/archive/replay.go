package archive

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/pb/leasepb"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
)

// ErrForked means that two objects of one timeline tell of different histories.
var ErrForked = errors.New("it does not go on from the object before it, so two clusters have written to this timeline")

// errStopped ends a replay whose reader has had enough.
var errStopped = errors.New("stopped")

// A KeyRow is one put or delete. Its Value is valid only during the call that it is given to.
type KeyRow struct {
	At    keyspace.RevisionKey
	Value []byte
	Time  Millis // zero in a base or a bridge
}

// A replay takes a plan's objects in turn. The keys' rows only ever grow in number, so they are
// handed on as they come. All other rows are few and change in place, so they are kept until the end.
type replay struct {
	target Target
	visit  func(KeyRow) bool
	others map[rowName][]byte
	at     Point // of the state so far; within a bridge, it has only Rev
	done   bool
}

type rowName struct {
	bucket schema.Bucket
	key    string
}

func (p Plan) replay(ctx context.Context, visit func(KeyRow) bool) (*replay, error) {
	r := &replay{target: p.target, visit: visit, others: map[rowName][]byte{}}
	if err := p.checkJoins(ctx); err != nil {
		return r, err
	}
	var arrived func(int)
	if read, total := 0, float64(p.Bytes()); p.Progress != nil {
		arrived = func(n int) { read += n; p.Progress(float64(read) / total) }
	}
	return r, p.archive.read(ctx, p.Objects, arrived, func(d *decoder) error {
		if d.Kind != Base && d.After.Index == r.at.Index && !d.After.Same(r.at) {
			return ErrForked
		} else if d.Kind == Changes {
			return r.takeChanges(d)
		}
		return r.takeState(d)
	})
}

// checkJoins looks at each bridge that begins before the object before it ends. Changes have a
// fingerprint for the entry at which they are joined, but a bridge has one only for its end, so it takes
// a replay to show that the two are of one history. They seldom overlap.
func (p Plan) checkJoins(ctx context.Context) error {
	for i, o := range p.Objects {
		if p.joined || o.Kind != Bridge || o.After.Index == p.Objects[i-1].Last.Index {
			continue
		}
		err := Plan{Objects: p.Objects[:i+1], archive: p.archive, joined: true}.checkFingerprint(ctx)
		if errors.Is(err, errFingerprint) {
			return &ObjectError{o, ErrForked}
		} else if err != nil {
			return err
		}
	}
	return nil
}

// KeyRows visits every put and delete up to the target, in order, and returns the moment that it reached.
// It begins with the history that the base holds. After an error, what it has visited is void.
func (p Plan) KeyRows(ctx context.Context, visit func(KeyRow) bool) (Moment, error) {
	r, err := p.replay(ctx, visit)
	if errors.Is(err, errStopped) {
		err = nil
	}
	return Moment{r.at.Rev, r.at.Time}, err
}

// Rows yields the state at the target: first the keys, and then the other buckets. It sets reached before the latter.
func (p Plan) Rows(ctx context.Context, reached *Point) schema.Rows {
	return func(yield func(schema.Row, error) bool) {
		var key []byte
		r, err := p.replay(ctx, func(row KeyRow) bool {
			key = row.At.Append(key[:0])
			return yield(schema.Row{Bucket: schema.BucketKey, Key: key, Value: row.Value}, nil)
		})
		if err != nil {
			_ = errors.Is(err, errStopped) || yield(schema.Row{}, err)
			return
		}
		*reached = r.at
		for _, row := range (raftlog.Position{Index: r.at.Index, Term: r.at.Term}).Rows() {
			r.keep(row)
		}
		for _, name := range slices.SortedFunc(maps.Keys(r.others), rowName.compare) {
			if !yield(schema.Row{Bucket: name.bucket, Key: []byte(name.key), Value: r.others[name]}, nil) {
				return
			}
		}
	}
}

func (n rowName) compare(other rowName) int {
	return cmp.Or(cmp.Compare(n.bucket, other.bucket), cmp.Compare(n.key, other.key))
}

func (r *replay) keep(row schema.Row) {
	if name := (rowName{row.Bucket, string(row.Key)}); row.Removed {
		delete(r.others, name)
	} else {
		r.others[name] = bytes.Clone(row.Value)
	}
}

func (r *replay) wants(next Point) bool {
	switch t := r.target; {
	case t.Rev != 0:
		return r.at.Rev < t.Rev
	case t.Time != 0:
		return next.Time <= t.Time
	default:
		return t.index == 0 || next.Index <= t.index
	}
}

func (r *replay) takeChanges(d *decoder) error {
	for taking := false; ; {
		next, err := d.next()
		switch {
		case err != nil:
			return err
		case next.isEntry && next.point.Index == r.at.Index && !next.point.Same(r.at):
			return ErrForked
		case next.isEntry:
			fresh := next.point.Index > r.at.Index
			r.done = r.done || fresh && !r.wants(next.point)
			if taking = fresh && !r.done; taking {
				r.at = next.point
			}
		case !taking:
		case next.row.Bucket != schema.BucketKey:
			r.keep(next.row)
		default:
			at, err := keyspace.ParseRevisionKey(next.row.Key)
			if err != nil {
				return malformed("%v", err)
			} else if !r.visit(KeyRow{at, next.row.Value, r.at.Time}) {
				return errStopped
			}
		}
	}
}

// takeState takes a base or a bridge. If the target lies within a bridge, the users stay as they were at its start.
func (r *replay) takeState(d *decoder) error {
	after, partly := r.at.Rev, r.target.Rev != 0 && r.target.Rev < d.Last.Rev
	// The base's rows are still there, so its mark of how far they have been purged must stay.
	purged := rowName{schema.BucketMeta, schema.MetaFinishedCompact}
	if partly {
		r.at.Rev, r.at.Fingerprint = r.target.Rev, 0
	} else {
		r.at = d.Last
		maps.DeleteFunc(r.others, func(name rowName, _ []byte) bool { return name != purged })
	}
	for {
		next, err := d.next()
		if err != nil {
			return err
		}
		if row := next.row; row.Bucket != schema.BucketKey {
			isPurged := rowName{row.Bucket, string(row.Key)} == purged
			if d.Kind == Base || row.Bucket == schema.BucketLease || !partly && !isPurged {
				r.keep(row)
			}
			continue
		}
		at, err := keyspace.ParseRevisionKey(next.row.Key)
		if err != nil {
			return malformed("%v", err)
		} else if at.Rev <= after || at.Rev > r.at.Rev {
			continue
		}
		if partly {
			if err := r.supplyLease(next.row.Value); err != nil {
				return malformed("revision %d: %v", at.Rev, err)
			}
		}
		if !r.visit(KeyRow{At: at, Value: next.row.Value}) {
			return errStopped
		}
	}
}

// supplyLease makes up for a lease that began and ended within a bridge. Without it, its keys would never expire.
func (r *replay) supplyLease(value []byte) error {
	const seconds = 60
	kv, err := keyspace.ParseKeyValue(value)
	name := rowName{schema.BucketLease, string(schema.Uint64(uint64(kv.Lease)))}
	if err == nil && kv.Lease != 0 && r.others[name] == nil {
		r.others[name], err = proto.Marshal(&leasepb.Lease{ID: kv.Lease, TTL: seconds})
	}
	return err
}
