package backend

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

// A Wreck is a store that may be damaged, read from its tables without Pebble's help. Nothing is written.
//
// Skipping a bad block is not enough. It may have held a newer version of a key or its delete, so
// that what lies beneath would pass for current. So a Wreck keeps the holes that damage has left,
// and says of everything whether one could hide it. The key bucket and the outline bucket list the
// same versions in different files: while either is sound at some revision, it is known which key changed there.
type Wreck struct {
	// Damage has a sentence for each damaged file.
	Damage []string
	// Bytes is the size of the sound records.
	Bytes int64
	// Position is the state's. Unless PositionSure, the state may stand at any later one.
	Position     raftlog.Position
	PositionSure bool
	// CompactionSure says that the marks of compaction are the newest, so that the history after them is whole.
	CompactionSure bool
	// Revision is the highest that is known to have been reached. Like Blind, it is final once Rows has ended.
	Revision keyspace.Revision
	// Blind is the highest revision at which a change may be missing, of a key that is not known. It is zero if none is.
	Blind keyspace.Revision

	fs        disk.FS
	tables    []*wreckTable
	holes     []hole
	outlined  bool
	limit     keyspace.Revision // see schema.LocalRevision
	compacted keyspace.Revision
}

const noLimit = keyspace.Revision(math.MaxInt64)

// EmptyWreck returns the store of a member that has applied no entry.
func EmptyWreck() *Wreck { return &Wreck{PositionSure: true, CompactionSure: true} }

// OpenWreck reads all of the store in dir once, to find what is damaged.
func OpenWreck(ctx context.Context, fsys disk.FS, dir string, progress func(share float64)) (*Wreck, error) {
	w := &Wreck{fs: fsys, limit: noLimit}
	everything := hole{"", "\xff", math.MaxUint64}
	names, err := fsys.List(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	tables, err := liveTables(fsys, dir)
	if err != nil && !unreadable(err) {
		return nil, err
	} else if err != nil {
		// Pebble removes a table as soon as it has no use for it, so those that are there are the live ones.
		w.Damage, tables = append(w.Damage, fmt.Sprintf("%s: %v", dir, err)), map[string]*wreckTable{}
		for _, name := range names {
			if kindOf(name) == tableFile {
				tables[name] = &wreckTable{whole: everything}
			}
		}
		if len(tables) == 0 {
			w.holes = append(w.holes, everything)
		}
	}
	for i, name := range slices.Sorted(maps.Keys(tables)) {
		t := tables[name]
		t.path = fsys.PathJoin(dir, name)
		if err := cmp.Or(ctx.Err(), w.survey(t)); err != nil {
			return nil, err
		}
		progress(float64(i+1) / float64(len(tables)))
	}
	return w, w.readMarks()
}

func (w *Wreck) survey(t *wreckTable) error {
	var last []byte
	err := t.scan(w.fs, func(r tableRecord) bool {
		w.Bytes += int64(len(r.key) + len(r.value))
		if last = append(last[:0], r.key...); t.first == "" {
			t.first = string(r.key)
		}
		return true
	}, func(h hole) { t.holes = append(t.holes, h) })
	t.last, w.tables, w.holes = string(last), append(w.tables, t), append(w.holes, t.holes...)
	if len(t.holes) > 0 && t.first == "" {
		w.Damage = append(w.Damage, t.path+": none of it can be read")
	} else if len(t.holes) > 0 {
		w.Damage = append(w.Damage, t.path+": a part of it cannot be read")
	} else if _, bad := dataBlocks(w.fs, t.path); bad != nil {
		w.Damage = append(w.Damage, t.path+": its index cannot be read, but its rows can")
	}
	return err
}

// readMarks reads the rows that say how to read the rest.
func (w *Wreck) readMarks() (err error) {
	m := w.merge(schema.BucketLocal, schema.BucketMeta)
	defer m.close()
	written := map[string]pebble.SeqNum{}
	sure := func(bucket schema.Bucket, name string) bool {
		key := append([]byte{byte(bucket)}, name...)
		return !w.hidden(key, written[string(key)])
	}
	for ; m.key != nil && err == nil; m.advance() {
		written[string(m.key)] = m.seq
		var mark keyspace.RevisionKey
		var rev uint64
		switch row := m.row(); {
		case row.Removed:
		case string(row.Key) == schema.MetaScheduledCompact, string(row.Key) == schema.MetaFinishedCompact:
			mark, err = keyspace.ParseRevisionKey(row.Value)
			w.compacted = max(w.compacted, mark.Rev)
		case string(row.Key) == schema.LocalRevision:
			if rev, err = schema.ParseUint64(row.Value); sure(row.Bucket, schema.LocalRevision) {
				w.limit = keyspace.Revision(rev)
			}
		case bytes.Equal(row.Key, outlinedRow.Key):
			w.outlined = true
		default:
			err = w.Position.Load(row)
		}
		w.Revision = max(w.Revision, w.compacted, keyspace.Revision(rev))
	}
	w.PositionSure = sure(schema.BucketMeta, schema.MetaIndex) && sure(schema.BucketMeta, schema.MetaTerm) && sure(schema.BucketLocal, schema.LocalRevision)
	w.CompactionSure = sure(schema.BucketMeta, schema.MetaScheduledCompact)
	// The row that says so is written once, and may be lost. Only a member that has all its outlines writes a revision.
	if w.outlined = w.outlined || w.limit != noLimit; !w.outlined {
		w.holes = append(w.holes, hole{string(rune(schema.BucketOutline)), string(rune(schema.BucketOutline + 1)), math.MaxUint64})
	}
	return cmp.Or(err, m.err)
}

func (r tableRecord) row() schema.Row {
	return schema.Row{Bucket: schema.Bucket(r.key[0]), Key: r.key[1:], Value: r.value, Removed: r.removed}
}

// hidden reports whether a hole may hold a record of key that is not older than seq.
func (w *Wreck) hidden(key []byte, seq pebble.SeqNum) bool {
	return slices.ContainsFunc(w.holes, func(h hole) bool { return h.from <= string(key) && string(key) < h.to && h.newest >= seq })
}

// Whole reports whether the rows of some buckets are all there, and all the newest.
func (w *Wreck) Whole(from, through schema.Bucket) bool {
	return !slices.ContainsFunc(w.holes, func(h hole) bool { return h.from < string(rune(through+1)) && h.to > string(rune(from)) })
}

// Rows yields the state as DB.Rows does, as far as it is sound. A version whose value is lost comes
// as its row of the outline bucket, in the place that its row of the key bucket would have.
func (w *Wreck) Rows() schema.Rows {
	return func(yield func(schema.Row, error) bool) {
		m := w.merge(schema.BucketMeta, schema.BucketLease)
		defer m.close()
		for ; m.key != nil; m.advance() {
			if !m.removed && !yield(m.row(), nil) {
				return
			}
		}
		err := m.err
		if err == nil {
			err = w.versions(func(row schema.Row) bool { return yield(row, nil) })
		}
		if err != nil {
			yield(schema.Row{}, err)
		}
	}
}

// versions goes through the key bucket and the outline bucket side by side.
func (w *Wreck) versions(visit func(schema.Row) bool) error {
	rows, outlines := w.merge(schema.BucketKey, schema.BucketKey), w.merge(schema.BucketOutline, schema.BucketOutline)
	defer rows.close()
	defer outlines.close()
	reached := max(w.compacted, 1)
	reach := func(rev keyspace.Revision) { // every revision since the compaction has changed something
		if rev > reached+1 && w.CompactionSure {
			w.Blind = max(w.Blind, rev-1)
		}
		reached = max(reached, rev)
	}
	for (rows.key != nil || outlines.key != nil) && rows.err == nil && outlines.err == nil {
		row, outline := rows.tableRecord, outlines.tableRecord
		if row.key != nil && outline.key != nil {
			if order := bytes.Compare(row.key[1:], outline.key[1:]); order < 0 {
				outline = tableRecord{}
			} else if order > 0 {
				row = tableRecord{}
			}
		}
		key := row.key
		if key == nil {
			key = outline.key
		}
		at, err := keyspace.ParseRevisionKey(key[1:])
		if err != nil {
			return err
		} else if at.Rev > w.limit {
			break
		}
		version, exists, err := w.version(at, row, outline)
		if err != nil {
			return err
		}
		if exists {
			if reach(at.Rev); !visit(version) {
				return nil
			}
		}
		if row.key != nil {
			rows.advance()
		}
		if outline.key != nil {
			outlines.advance()
		}
	}
	w.Revision = max(w.Revision, reached)
	reach(w.Revision + 1)
	w.Blind = max(w.Blind, w.lastDoubleHole())
	return cmp.Or(rows.err, outlines.err)
}

// version makes one row of a version's two records, of which one may be absent.
func (w *Wreck) version(at keyspace.RevisionKey, row, outline tableRecord) (_ schema.Row, exists bool, _ error) {
	hasRow, hasOutline := row.key != nil && !row.removed, outline.key != nil && !outline.removed
	if !hasRow && !hasOutline {
		return schema.Row{}, false, nil
	}
	if hasRow != hasOutline {
		// The two are written and removed together, so a hole hides either the other's writing or this one's removal.
		present, other, otherBucket := row, outline, schema.BucketOutline
		if hasOutline {
			present, other, otherBucket = outline, row, schema.BucketKey
		}
		switch {
		case other.removed && other.seq > present.seq && w.hidden(present.key, present.seq):
			return schema.Row{}, false, nil
		case w.hidden(at.Append([]byte{byte(otherBucket)}), other.seq):
		case w.hidden(present.key, present.seq):
			return schema.Row{}, false, nil
		default: // without a manifest, a table may be missing or left over
			w.Blind = max(w.Blind, at.Rev)
		}
	}
	if !hasOutline {
		return row.row(), true, nil
	}
	o, err := schema.ParseOutline(outline.value)
	switch {
	case err != nil:
		return schema.Row{}, false, err
	case at.Tombstone:
		return schema.Row{Bucket: schema.BucketKey, Key: outline.key[1:], Value: (&keyspace.KeyValue{Key: o.Key}).Encode()}, true, nil
	case hasRow && schema.Digest(row.value) == o.Digest:
		return row.row(), true, nil
	case o.Size == 0: // the mark of a restore
		return schema.Row{Bucket: schema.BucketKey, Key: outline.key[1:]}, true, nil
	}
	return outline.row(), true, nil
}

// lastDoubleHole returns the highest revision at which both a row and its outline may be lost, or zero.
func (w *Wreck) lastDoubleHole() (last keyspace.Revision) {
	for _, a := range w.holes {
		from, to := a.revisions(schema.BucketKey)
		if from >= to {
			continue
		}
		for _, b := range w.holes {
			otherFrom, otherTo := b.revisions(schema.BucketOutline)
			if end := min(to, otherTo); max(from, otherFrom) < end {
				rev := noLimit // for a hole with no end
				if at, err := keyspace.ParseRevisionKey(bytes.TrimSuffix([]byte(end), []byte("\x00"))); err == nil {
					rev = at.Rev
				} else if at, err := keyspace.ParseRevisionKey([]byte(end)); err == nil {
					rev = at.Rev
				}
				last = max(last, min(rev, w.Revision))
			}
		}
	}
	return last
}

// revisions returns the part of a hole that is in bucket, without the bucket's byte.
func (h hole) revisions(bucket schema.Bucket) (from, to string) {
	within := func(key string) string {
		switch {
		case key == "" || key[0] < byte(bucket):
			return ""
		case key[0] > byte(bucket):
			return "\xff"
		}
		return key[1:]
	}
	return within(h.from), within(h.to)
}
