package mvcc

import (
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/protofield"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/state/index"
)

// A PutResult answers a PutRequest.
type PutResult struct {
	Rev  keyspace.Revision
	Prev []byte // encoded

	pending
	cold *index.Version // if Prev is still to be read
}

func (r *PutResult) finish(from values) (err error) {
	if r.cold != nil {
		r.Prev, err = from.fetch(r.cold)
	}
	return err
}

// A DeleteResult answers a DeleteRangeRequest.
type DeleteResult struct {
	Rev     keyspace.Revision
	Deleted int64
	Prev    [][]byte // encoded

	pending
	cold coldValues
}

func (r *DeleteResult) finish(from values) error { return r.cold.read(from, r.Prev, false) }

// A revisionWriter makes the changes of one revision. Its finder sees them at once.
type revisionWriter struct {
	finder
	keys    *Writer
	changes uint32
	anyCold bool // the result lacks a value
}

func (s *Writer) writer() revisionWriter {
	return revisionWriter{finder: finder{tree: s.index.Tree, values: s.next.values, rev: s.next.Rev, compacted: s.next.Compacted}, keys: s}
}

// done ends the revision. Whoever wants its result must then call Finish or Abandon.
func (w *revisionWriter) done(result Result) {
	if w.err != nil {
		w.keys.err = fmt.Errorf("read a value that the write after revision %d depends on: %w", w.keys.View().Rev, w.err)
	} else if w.anyCold {
		w.keys.unfinished.add(result, w.values)
	}
}

// Put applies r.
func (s *Writer) Put(r *pb.PutRequest) (*PutResult, error) {
	w := s.writer()
	if err := w.checkPut(r); err != nil {
		return nil, err
	}
	result := w.put(r, true)
	w.done(result)
	return result, nil
}

// DeleteRange applies r.
func (s *Writer) DeleteRange(r *pb.DeleteRangeRequest) *DeleteResult {
	w := s.writer()
	result := w.deleteRange(r, true)
	w.done(result)
	return result
}

// DeleteKeys deletes keys, in the order given, in one revision.
func (s *Writer) DeleteKeys(keys []string) {
	w := s.writer()
	s.next.recent = slices.Grow(s.next.recent, len(keys))
	for _, key := range keys {
		if cell := w.tree.Get(key); cell.At(index.Latest).Live() {
			w.delete(cell)
		}
	}
}

func (w *revisionWriter) checkPut(r *pb.PutRequest) error {
	if r.Lease != 0 && !w.keys.leases.Exists(r.Lease) {
		return rpctypes.ErrGRPCLeaseNotFound
	}
	if (r.IgnoreValue || r.IgnoreLease) && !w.tree.Find(r.Key).At(index.Latest).Live() {
		return rpctypes.ErrGRPCKeyNotFound
	}
	return nil
}

func (w *revisionWriter) put(r *pb.PutRequest, resultWanted bool) *PutResult {
	result := &PutResult{Rev: w.revisionForChange()}
	kv := keyspace.KeyValue{Key: r.Key, Value: r.Value, Create: result.Rev, Mod: result.Rev, Version: 1, Lease: r.Lease}
	cell := w.tree.Find(r.Key)
	if old := cell.At(index.Latest); old.Live() {
		kv.Create, kv.Version = old.Create, old.Number+1
		if r.IgnoreValue {
			kv.Value = w.valueOf(old)
		}
		if r.IgnoreLease {
			kv.Lease = old.Lease
		}
		if r.PrevKv && resultWanted {
			if result.Prev = old.Data(); result.Prev == nil {
				result.cold, w.anyCold = old, true
			}
		}
	}
	v := index.NewVersion(keyspace.RevisionKey{Rev: result.Rev, Sub: w.changes}, &schema.Outline{Create: kv.Create, Version: kv.Version, Lease: kv.Lease, Size: kv.Size()})
	v.Digest = schema.Digest(w.cache.Put(v, &kv))
	w.change(cell, r.Key, v)
	return result
}

func (w *revisionWriter) deleteRange(r *pb.DeleteRangeRequest, resultWanted bool) *DeleteResult {
	result := &DeleteResult{}
	var doomed []*index.Cell
	if len(r.RangeEnd) > 0 { // growing it step by step would cost several times its size
		doomed = make([]*index.Cell, 0, w.tree.Count(keyspace.SpanOf(r.Key, r.RangeEnd), index.Latest))
	}
	w.each(r.Key, r.RangeEnd, index.Latest, func(c *index.Cell, v *index.Version) bool {
		if cap(doomed) > manyKeys {
			c = w.keys.index.UnfoldInRange(c)
			v = c.At(index.Latest)
		}
		doomed = append(doomed, c)
		if r.PrevKv && resultWanted {
			data := v.Data()
			if data == nil {
				result.cold, w.anyCold = append(result.cold, coldValue{len(result.Prev), v}), true
			}
			result.Prev = append(result.Prev, data)
		}
		return true
	})
	w.keys.next.recent = slices.Grow(w.keys.next.recent, len(doomed))
	for _, cell := range doomed {
		w.delete(cell)
	}
	result.Rev, result.Deleted = w.rev, int64(len(doomed))
	return result
}

// delete costs less memory than the key did, however long that is. One entry may delete every key,
// and cannot be refused, so the cache makes room as it goes.
func (w *revisionWriter) delete(cell *index.Cell) {
	const deletesPerTrim = 1024
	at := keyspace.RevisionKey{Rev: w.revisionForChange(), Sub: w.changes}
	w.change(cell, nil, index.NewVersion(at, &schema.Outline{Size: protofield.SizeBytes(len(cell.Key))}))
	if w.changes%deletesPerTrim == 0 {
		w.keys.Trim()
	}
}

func (w *revisionWriter) revisionForChange() keyspace.Revision {
	if w.changes == 0 {
		return w.rev + 1
	}
	return w.rev
}

// change makes v the newest version of a key. The key itself is needed only if it has no cell yet.
func (w *revisionWriter) change(cell *index.Cell, key []byte, v *index.Version) {
	s := w.keys
	w.rev, cell = v.Rev, s.index.Unfold(cell)
	change := Change{New: v}
	if old := cell.At(w.rev - 1); old.Live() {
		change.Old = old
	}
	newest := cell.At(index.Latest)
	change.Key = s.index.Add(cell, key, v).Key
	s.next.supersede(newest, v)
	s.next.moveLease(s.leases, change.Key, newest, v)
	w.tree = s.index.Tree
	w.changes++

	s.next.Rev = w.rev
	s.next.recent = append(s.next.recent, change)
	s.recentBytes += change.weight()
	s.unpublished++
}

// moveLease tells leases if v has another one than old, which may be nil.
func (view *View) moveLease(leases Leases, key string, old, v *index.Version) {
	var from int64
	if old != nil {
		from = old.Lease
	}
	if from == v.Lease {
		return
	}
	leases.Move(key, from, v.Lease)
	if from == 0 {
		view.leasedKeys++
	} else if v.Lease == 0 {
		view.leasedKeys--
	}
}
