package compare

import (
	"fmt"
	"math/rand/v2"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/test/harness"
)

// A generator makes requests, valid and invalid, over a key space small enough for them to collide.
type generator struct {
	*rand.Rand
	revision, compacted int64
}

func (g *generator) oneIn(n int) bool { return g.IntN(n) == 0 }

func (g *generator) key() []byte {
	if g.oneIn(200) {
		return nil
	}
	key := make([]byte, 1+g.IntN(3))
	for i := range key {
		key[i] = "\x00ab\xff"[g.IntN(4)]
	}
	return key
}

func (g *generator) rangeEnd(oneKeyIn int) []byte {
	switch {
	case !g.oneIn(oneKeyIn):
		return nil
	case g.oneIn(3):
		return []byte{0}
	}
	return g.key()
}

func (g *generator) value() []byte {
	if g.oneIn(10) {
		return nil
	}
	return fmt.Append(nil, g.IntN(20))
}

func (g *generator) lease() int64 { return 1 + g.Int64N(4) }

// nearRevision returns a revision in, at the edge of, or just outside the retained history.
func (g *generator) nearRevision() int64 {
	if g.oneIn(3) {
		return max(0, []int64{g.compacted, g.revision}[g.IntN(2)]+g.Int64N(3)-1)
	}
	return g.compacted + g.Int64N(g.revision-g.compacted+1)
}

func (g *generator) maybeRevision(n int) int64 {
	if g.oneIn(n) {
		return g.nearRevision()
	}
	return 0
}

func (g *generator) put() *pb.PutRequest {
	r := &pb.PutRequest{Key: g.key(), Value: g.value(), PrevKv: g.oneIn(2), IgnoreValue: g.oneIn(25), IgnoreLease: g.oneIn(25)}
	if r.IgnoreValue && !g.oneIn(5) {
		r.Value = nil
	}
	if g.oneIn(5) {
		r.Lease = g.lease()
	}
	return r
}

func (g *generator) delete() *pb.DeleteRangeRequest {
	return &pb.DeleteRangeRequest{Key: g.key(), RangeEnd: g.rangeEnd(10), PrevKv: g.oneIn(2)}
}

// plainRange sorts by key alone, since etcd leaves the order of ties open.
func (g *generator) plainRange() *pb.RangeRequest {
	return &pb.RangeRequest{
		Key: g.key(), RangeEnd: g.rangeEnd(2), Limit: g.Int64N(2) * g.Int64N(8), Revision: g.maybeRevision(3),
		KeysOnly: g.oneIn(6), CountOnly: g.oneIn(8), SortOrder: pb.RangeRequest_SortOrder(g.IntN(2) * g.IntN(3)),
		MinModRevision: g.maybeRevision(12), MaxModRevision: g.maybeRevision(12),
		MinCreateRevision: g.maybeRevision(12), MaxCreateRevision: g.maybeRevision(12),
	}
}

func (g *generator) compare() *pb.Compare {
	c := &pb.Compare{Key: g.key(), RangeEnd: g.rangeEnd(6), Result: pb.Compare_CompareResult(g.IntN(4))}
	switch g.IntN(5) {
	case 0:
		c.Target, c.TargetUnion = pb.Compare_VERSION, &pb.Compare_Version{Version: g.Int64N(3)}
	case 1:
		c.Target, c.TargetUnion = pb.Compare_CREATE, &pb.Compare_CreateRevision{CreateRevision: g.maybeRevision(2)}
	case 2:
		c.Target, c.TargetUnion = pb.Compare_MOD, &pb.Compare_ModRevision{ModRevision: g.maybeRevision(2)}
	case 3:
		c.Target, c.TargetUnion = pb.Compare_VALUE, &pb.Compare_Value{Value: g.value()}
	case 4:
		c.Target, c.TargetUnion = pb.Compare_LEASE, &pb.Compare_Lease{Lease: g.lease() - 1}
	}
	return c
}

// soundTxn leaves out the overlaps of a put and a delete that etcd fails to refuse: those with
// an open-ended delete, and those inside a nested transaction. etcd can lose data on them.
func (g *generator) soundTxn() *pb.TxnRequest {
	for {
		r := g.txn(2)
		if !hidesOverlap(r.Success) && !hidesOverlap(r.Failure) {
			return r
		}
	}
}

func hidesOverlap(top []*pb.RequestOp) bool {
	all := slices.Clone(top)
	for i := 0; i < len(all); i++ {
		nested := all[i].GetRequestTxn()
		all = slices.Concat(all, nested.GetSuccess(), nested.GetFailure())
	}
	for i, a := range all {
		for j, b := range all {
			put, del := a.GetRequestPut(), b.GetRequestDeleteRange()
			if put == nil || del == nil {
				continue
			}
			key, from, to := string(put.Key), string(del.Key), string(del.RangeEnd)
			openEnded, nested := to == "\x00", max(i, j) >= len(top)
			if covered := key >= from && (openEnded || key < to || to == "" && key == from); covered && (openEnded || nested) {
				return true
			}
		}
	}
	return false
}

func (g *generator) txn(depth int) *pb.TxnRequest {
	r := &pb.TxnRequest{Success: g.ops(depth), Failure: g.ops(depth)}
	for range g.IntN(3) {
		r.Compare = append(r.Compare, g.compare())
	}
	return r
}

func (g *generator) ops(depth int) (ops []*pb.RequestOp) {
	for range g.IntN(4) {
		switch n := g.IntN(10); {
		case n < 4:
			ops = append(ops, harness.PutOp(g.put()))
		case n < 6:
			ops = append(ops, &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: g.delete()}})
		case n < 9 || depth == 0:
			ops = append(ops, harness.RangeOp(g.plainRange()))
		default:
			ops = append(ops, &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: g.txn(depth - 1)}})
		}
	}
	return ops
}

func (g *generator) watch(start int64) *pb.WatchCreateRequest {
	r := &pb.WatchCreateRequest{Key: g.key(), RangeEnd: g.rangeEnd(1), PrevKv: g.oneIn(2), StartRevision: start}
	if g.oneIn(4) {
		r.RangeEnd = nil
	}
	if g.oneIn(4) {
		r.Filters = append(r.Filters, pb.WatchCreateRequest_FilterType(g.IntN(2)))
	}
	return r
}
