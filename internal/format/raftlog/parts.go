package raftlog

import pb "go.etcd.io/etcd/api/v3/etcdserverpb"

// parts is the memory for one transaction's compares and operations. The library would give each
// of them up to three allocations of its own.
type parts struct {
	compares stock[compareParts]
	ranges   stock[opParts[pb.RequestOp_RequestRange, pb.RangeRequest]]
	puts     stock[opParts[pb.RequestOp_RequestPut, pb.PutRequest]]
	deletes  stock[opParts[pb.RequestOp_RequestDeleteRange, pb.DeleteRangeRequest]]
}

type compareParts struct {
	compare pb.Compare
	version pb.Compare_Version
	create  pb.Compare_CreateRevision
	mod     pb.Compare_ModRevision
}

type opParts[Choice, Request any] struct {
	op      pb.RequestOp
	choice  Choice
	request Request
}

// elementsKept bounds what a decoder holds on to after a large transaction.
const elementsKept = 256

// reuse empties a transaction that was decoded into p, so that both can take another.
func (p *parts) reuse(r *pb.TxnRequest) {
	*r = pb.TxnRequest{Compare: emptied(r.Compare), Success: emptied(r.Success), Failure: emptied(r.Failure)}
	p.compares, p.ranges, p.puts, p.deletes = emptied(p.compares), emptied(p.ranges), emptied(p.puts), emptied(p.deletes)
}

// emptied clears the elements, which would otherwise keep an old entry's bytes alive.
func emptied[Slice ~[]Element, Element any](s Slice) Slice {
	if cap(s) > elementsKept {
		return nil
	}
	clear(s)
	return s[:0]
}

// A stock hands out zero values from an array. When that is used up, it leaves it to those who point into it, and starts a larger one.
type stock[T any] []T

func (s *stock[T]) next() *T {
	if len(*s) == cap(*s) {
		*s = make([]T, 0, max(1, 2*cap(*s)))
	}
	*s = (*s)[:len(*s)+1]
	return &(*s)[len(*s)-1]
}
