package mvcc

import (
	"math"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/state/index"
)

// A RangeResult answers a RangeRequest.
type RangeResult struct {
	Rev   keyspace.Revision // the store's, whichever revision was read
	KVs   [][]byte          // encoded; they must not be modified
	Count int64
	More  bool

	pending
	unsorted *pb.RangeRequest // if KVs is in key order until finish sorts it
	cold     coldValues       // KVs is nil there until finish has run
	lent     []*block         // which hold some of KVs
	keep     bool             // the values are current and few, so they count as being in use
	last     string           // the key of the last of KVs
	next     string           // the first key that a limit left out, if More
}

// A finder searches the index, for a view or for a transaction in the applier.
type finder struct {
	tree index.Tree
	values
	rev, compacted keyspace.Revision
	counts         *countMemo // nil in the applier, whose revision is not final
	err            error      // of reading a value that a comparison needed
}

func (s *Reader) finder(v *View) finder {
	return finder{tree: v.tree, values: v.values, rev: v.Rev, compacted: v.Compacted, counts: &s.counts}
}

// revisionOf returns the revision that r asks for.
func (f *finder) revisionOf(r *pb.RangeRequest) (keyspace.Revision, error) {
	switch rev := keyspace.Revision(r.Revision); {
	case rev <= 0:
		return f.rev, nil
	case rev > f.rev:
		return 0, rpctypes.ErrGRPCFutureRev
	case rev < f.compacted:
		return 0, rpctypes.ErrGRPCCompacted
	default:
		return rev, nil
	}
}

// each visits the keys that a request's key and range_end name and that hold a value at rev.
func (f *finder) each(key, end []byte, rev keyspace.Revision, visit func(*index.Cell, *index.Version) bool) {
	if len(end) > 0 {
		f.tree.Ascend(keyspace.SpanOf(key, end), rev, visit)
		return
	}
	cell := f.tree.Find(key)
	if v := cell.At(rev); v.Live() {
		visit(cell, v)
	}
}

func within(rev keyspace.Revision, lowest, highest int64) bool {
	return int64(rev) >= lowest && (highest == 0 || int64(rev) <= highest)
}

// manyKeys is where a read stops being one of hot keys, and becomes a list.
const manyKeys = 32

func passesFilters(r *pb.RangeRequest, v *index.Version) bool {
	return within(v.Rev, r.MinModRevision, r.MaxModRevision) && within(v.Create, r.MinCreateRevision, r.MaxCreateRevision)
}

func needsValues(r *pb.RangeRequest) bool {
	return !r.KeysOnly || r.SortTarget == pb.RangeRequest_VALUE
}

// Size says how many keys r would now collect at most, and how many of their bytes it would fetch
// from the backend. It keeps nothing, so that a caller can make room first.
func (s *Reader) Size(r *pb.RangeRequest) (keys, fetchedBytes int64) {
	view := s.View()
	f := s.finder(view)
	rev, err := f.revisionOf(r)
	if err != nil || r.CountOnly {
		return 0, 0
	}
	if keys = 1; len(r.RangeEnd) > 0 {
		keys = f.count(keyspace.SpanOf(r.Key, r.RangeEnd), rev)
	}
	if r.Limit > 0 && r.SortTarget != pb.RangeRequest_VALUE {
		keys = min(keys, r.Limit)
	}
	if allInMemory := view.cache.Complete() && rev+1 >= view.recentFrom; allInMemory || !needsValues(r) {
		return keys, 0
	}
	var seen, largest int64
	f.each(r.Key, r.RangeEnd, rev, func(_ *index.Cell, v *index.Version) bool {
		if !passesFilters(r, v) {
			return true
		}
		if v.Data() == nil {
			fetchedBytes, largest = fetchedBytes+int64(v.Size()), max(largest, int64(v.Size()))
		}
		seen++
		return seen < keys || !inKeyOrder(r) // a sort may pick any of them
	})
	return keys, min(fetchedBytes, keys*largest)
}

// add appends a version to the result, and returns how many bytes that is.
func (result *RangeResult) add(r *pb.RangeRequest, c *index.Cell, v *index.Version) int {
	result.last = c.Key
	if !needsValues(r) {
		stub := (&keyspace.KeyValue{Key: []byte(c.Key), Create: v.Create, Mod: v.Rev, Version: v.Number}).Encode()
		result.KVs = append(result.KVs, stub)
		return len(stub)
	}
	data := v.Data()
	if data == nil {
		result.cold = append(result.cold, coldValue{len(result.KVs), v})
	}
	result.KVs = append(result.KVs, data)
	return v.Size()
}

// collect finds the versions that r names at rev. Where no sort is needed it stops at the limit,
// or once it holds bytesMax.
func (f *finder) collect(r *pb.RangeRequest, rev keyspace.Revision, bytesMax int) *RangeResult {
	result, limit := &RangeResult{Rev: f.rev}, math.MaxInt
	switch {
	case r.CountOnly && len(r.RangeEnd) > 0:
		result.Count = f.count(keyspace.SpanOf(r.Key, r.RangeEnd), rev)
		return result
	case r.Limit > 0 && inKeyOrder(r):
		limit = int(r.Limit)
	case r.Limit > 0 && r.SortTarget != pb.RangeRequest_VALUE && !r.CountOnly:
		return f.collectFirst(r, rev)
	case !inKeyOrder(r):
		result.unsorted = r
	}
	var few [manyKeys]*index.Version
	f.each(r.Key, r.RangeEnd, rev, func(c *index.Cell, v *index.Version) bool {
		if r.CountOnly || !passesFilters(r, v) {
			result.Count++
			return true
		}
		switch n := len(result.KVs); {
		case n == limit || bytesMax <= 0:
			result.More, result.next = true, c.Key
			return false
		case n < manyKeys:
			few[n] = v
		case n == manyKeys && bytesMax > math.MaxInt/2: // growing it step by step would cost several times its size
			result.KVs = slices.Grow(result.KVs, max(0, min(limit, int(f.count(keyspace.SpanOf(r.Key, r.RangeEnd), rev)))-manyKeys))
		}
		bytesMax -= result.add(r, c, v)
		result.Count++
		return true
	})
	// A page of a longer list does not count, however short it is.
	if result.keep = len(result.KVs) <= manyKeys && rev == f.rev && !result.More && needsValues(r); result.keep {
		for _, v := range few[:len(result.KVs)] {
			v.Use()
		}
	}
	if result.More {
		f.countRest(keyspace.SpanOf(r.Key, r.RangeEnd), rev, result)
	}
	return result
}

// countRest completes the count of a result that has stopped early.
func (f *finder) countRest(span keyspace.Span, rev keyspace.Revision, result *RangeResult) {
	total := f.count(span, rev)
	if unfiltered := result.Count == int64(len(result.KVs)); unfiltered && f.counts != nil {
		// Clients ask for the next page from just after the last key.
		f.counts.put(keyspace.Span{From: result.last + "\x00", To: span.To}, rev, total-result.Count)
	}
	result.Count = total
}

func (r *RangeResult) finish(from values) error { return r.finishUsing(from, nil) }

func (r *RangeResult) finishUsing(from values, earlier *RangeResult) error {
	missing := r.cold
	if earlier != nil && !r.keep {
		missing = r.takeValues(earlier)
	}
	if len(missing) > manyKeys {
		r.lent = append(r.lent, missing.lend(r.KVs)...)
	}
	if err := missing.read(from, r.KVs, r.keep); err != nil {
		return err
	}
	if r.unsorted != nil {
		r.cold = nil // their places are about to change
		return r.sort(r.unsorted)
	}
	return nil
}

// Range answers r from the current view.
func (s *Reader) Range(r *pb.RangeRequest) (*RangeResult, error) {
	return s.rangeUpTo(r, math.MaxInt, nil)
}

// RangeUsing is Range that takes what cold values it can from an earlier result, which may be nil, and is of no use afterwards.
func (s *Reader) RangeUsing(r *pb.RangeRequest, earlier *RangeResult) (*RangeResult, error) {
	return s.rangeUpTo(r, math.MaxInt, earlier)
}

// NextPage returns what a client that lists page by page will ask for after request, which r answers. That is nil at the end.
func (r *RangeResult) NextPage(request *pb.RangeRequest) *pb.RangeRequest {
	if !r.More || !inKeyOrder(request) {
		return nil
	}
	next := proto.CloneOf(request)
	next.Key = append([]byte(r.last), 0)
	return next
}

func (s *Reader) rangeUpTo(r *pb.RangeRequest, bytesMax int, earlier *RangeResult) (*RangeResult, error) {
	for {
		view := s.View()
		f := s.finder(view)
		rev, err := f.revisionOf(r)
		if err != nil {
			return nil, err
		}
		result := f.collect(r, rev, bytesMax)
		switch err = result.finishUsing(view.values, earlier); {
		case s.outdated(view, rev):
			earlier = nil
		case err != nil:
			return nil, err // the result has holes
		default:
			return result, nil
		}
	}
}

// RangeStream answers r, which must ask for no order and no filter, in chunks of about chunkBytes
// at one revision. Only the last chunk has Rev, Count and More.
func (s *Reader) RangeStream(r *pb.RangeRequest, chunkBytes int, send func(*RangeResult) error) error {
	rest := &pb.RangeRequest{Key: r.Key, RangeEnd: r.RangeEnd, Limit: r.Limit, Revision: r.Revision, KeysOnly: r.KeysOnly, CountOnly: r.CountOnly}
	var first *RangeResult
	for {
		chunk, err := s.rangeUpTo(rest, chunkBytes, nil)
		if err != nil {
			return err
		}
		if first == nil {
			first = chunk
			if rest.Revision <= 0 {
				rest.Revision = int64(chunk.Rev)
			}
		}
		rest.Limit -= int64(len(chunk.KVs))
		if !chunk.More || r.Limit > 0 && rest.Limit == 0 {
			return send(&RangeResult{Rev: first.Rev, KVs: chunk.KVs, Count: first.Count, More: chunk.More})
		}
		if err := send(&RangeResult{KVs: chunk.KVs}); err != nil {
			return err
		}
		rest.Key = []byte(chunk.next)
	}
}
