package sim

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/plinthdb/plinth/internal/storage/disk"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/replication/node"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// A backend stands in for Pebble: sorted rows, which a crash takes back to some batch at or after the last flush.
type backend struct {
	rows      []schema.Row // never changed in place, so an old slice is an old state
	unflushed [][]schema.Row
	flushed   []schema.Row
	closed    bool
	damaged   bool
}

var errClosed = errors.New("the backend is closed")

func compareRows(a, b schema.Row) int {
	return cmp.Or(cmp.Compare(a.Bucket, b.Bucket), bytes.Compare(a.Key, b.Key))
}

func (b *backend) crash(rng *rand.Rand) {
	if n := len(b.unflushed); n > 0 && rng.IntN(2) == 0 { // Pebble also flushes unasked
		b.flushed = b.unflushed[rng.IntN(n)]
	}
	b.rows, b.unflushed = b.flushed, nil
}

func (b *backend) Get(at keyspace.RevisionKey) ([]byte, error) {
	if b.closed {
		return nil, errClosed
	}
	if i, found := slices.BinarySearchFunc(b.rows, schema.Row{Bucket: schema.BucketKey, Key: at.Append(nil)}, compareRows); found {
		return b.rows[i].Value, nil
	}
	return nil, nil
}

func (b *backend) Scan(from, to keyspace.Revision, visit func(keyspace.RevisionKey, []byte) bool) error {
	if b.closed {
		return errClosed
	}
	first, _ := slices.BinarySearchFunc(b.rows, schema.Row{Bucket: schema.BucketKey, Key: keyspace.RevisionKey{Rev: from}.Append(nil)}, compareRows)
	for _, row := range b.rows[first:] {
		at, err := keyspace.ParseRevisionKey(row.Key)
		if err != nil || at.Rev >= to || !visit(at, row.Value) {
			return err
		}
	}
	return nil
}

func (b *backend) ScanOutline(from, to keyspace.Revision, visit func(keyspace.RevisionKey, *schema.Outline) bool) error {
	return b.Scan(from, to, func(at keyspace.RevisionKey, value []byte) bool {
		outline, err := schema.OutlineOf(at, value)
		must(err)
		return visit(at, &outline)
	})
}

// state returns the rows without those of a write that is only partly there.
func (b *backend) state() []schema.Row {
	rev := uint64(math.MaxInt64)
	return slices.DeleteFunc(slices.Clone(b.rows), func(row schema.Row) bool {
		if row.Bucket == schema.BucketLocal {
			rev, _ = schema.ParseUint64(row.Value)
			return true
		}
		at, _ := keyspace.ParseRevisionKey(row.Key)
		return row.Bucket == schema.BucketKey && uint64(at.Rev) > rev
	})
}

func (b *backend) Rows() schema.Rows { return yieldRows(b.state()) }

func (b *backend) RowsAfter(rev keyspace.Revision) schema.Rows {
	return yieldRows(slices.DeleteFunc(b.state(), func(row schema.Row) bool {
		at, _ := keyspace.ParseRevisionKey(row.Key)
		return row.Bucket == schema.BucketKey && at.Rev <= rev
	}))
}

func (b *backend) Outline() schema.Rows {
	rows := b.state()
	for i, row := range rows {
		if at, _ := keyspace.ParseRevisionKey(row.Key); row.Bucket == schema.BucketKey {
			outline, err := schema.OutlineOf(at, row.Value)
			must(err)
			rows[i] = schema.Row{Bucket: schema.BucketOutline, Key: row.Key, Value: outline.Append(nil)}
		}
	}
	return yieldRows(rows)
}

func yieldRows(rows []schema.Row) schema.Rows {
	return func(yield func(schema.Row, error) bool) {
		for _, row := range rows {
			if !yield(row, nil) {
				return
			}
		}
	}
}

func (b *backend) NewBatch() node.Batch { return &batch{to: b} }

func (b *backend) Flush() error {
	b.flushed, b.unflushed = b.rows, nil
	return nil
}

func (b *backend) Reclaim([]keyspace.RevisionKey, int64) error { return nil }

func (b *backend) Close() error {
	b.closed = true
	return nil
}

// describeState reads what a snapshot's message says of the rows that go with it.
func describeState(rows []schema.Row) (at raftlog.Position, members membership.Membership) {
	for _, row := range rows {
		must(errors.Join(at.Load(row), members.Load(row)))
	}
	return at, members
}

type batch struct {
	to    *backend
	rows  []schema.Row
	bytes int
}

func (b *batch) Add(row schema.Row) {
	row.Key, row.Value = bytes.Clone(row.Key), bytes.Clone(row.Value)
	b.rows, b.bytes = append(b.rows, row), b.bytes+len(row.Key)+len(row.Value)
}

func (b *batch) Bytes() int { return b.bytes }

func (b *batch) Commit() error {
	rows := slices.Clone(b.to.rows)
	for _, row := range b.rows {
		switch i, found := slices.BinarySearchFunc(rows, row, compareRows); {
		case found && row.Removed:
			rows = slices.Delete(rows, i, i+1)
		case found:
			rows[i] = row
		case !row.Removed:
			rows = slices.Insert(rows, i, row)
		}
	}
	b.to.rows, b.to.unflushed = rows, append(b.to.unflushed, rows)
	b.rows, b.bytes = nil, 0
	return nil
}

// backends is a member's node.Disk.
type backends map[wal.Generation]*backend

func (all backends) OpenBackend(generation wal.Generation) (node.Backend, error) {
	if all[generation] == nil {
		return nil, fmt.Errorf("generation %d of the backend is gone", generation)
	}
	if all[generation].damaged {
		return nil, disk.Damaged(statePath, "a start has found it")
	}
	all[generation].closed = false
	return all[generation], nil
}

func (all backends) CreateBackend(generation wal.Generation, rows schema.Rows) error {
	made := &backend{}
	batch := made.NewBatch()
	for row := range rows {
		batch.Add(row)
	}
	all[generation] = made
	return errors.Join(batch.Commit(), made.Flush())
}

func (all backends) RemoveBackend(generation wal.Generation) error {
	delete(all, generation)
	return nil
}
