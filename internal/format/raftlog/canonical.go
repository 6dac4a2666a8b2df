package raftlog

import (
	"math"
	"slices"
	"unicode/utf8"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/encoding/protowire"
)

// A canonical message is, byte for byte, what the library would write for it, and has no nested
// transaction. The functions here decode one without reflection, and without copying its keys and
// values. They report false for anything else, which is then left to the library.
//
// Nothing looser may be logged as it was sent, since members' decoders differ on it: etcd 3.6 takes
// a range_end that is present and empty for "every key from here on".

// fields is what is left of a message. Its methods take the first field only if it is the one asked for.
type fields []byte

func (f *fields) after(number protowire.Number, kind protowire.Type) (rest []byte, ok bool) {
	tag, n := protowire.ConsumeVarint(*f)
	if n < 0 || tag != protowire.EncodeTag(number, kind) || n != protowire.SizeTag(number) {
		return nil, false
	}
	return (*f)[n:], true
}

func (f *fields) varint(number protowire.Number) (int64, bool) {
	rest, ok := f.after(number, protowire.VarintType)
	value, n := protowire.ConsumeVarint(rest)
	if !ok || n != protowire.SizeVarint(value) {
		return 0, false
	}
	*f = rest[n:]
	return int64(value), true
}

func (f *fields) message(number protowire.Number) ([]byte, bool) {
	rest, ok := f.after(number, protowire.BytesType)
	value, n := protowire.ConsumeBytes(rest)
	if !ok || n != protowire.SizeBytes(len(value)) {
		return nil, false
	}
	*f = rest[n:]
	return slices.Clip(value), true
}

// upTo takes a number from 1 to most. The library leaves a zero out.
func (f *fields) upTo(number protowire.Number, most uint64) int64 {
	rest := *f
	if value, _ := rest.varint(number); value != 0 && uint64(value) <= most {
		*f = rest
		return value
	}
	return 0
}

func (f *fields) int(number protowire.Number) int64 { return f.upTo(number, math.MaxUint64) }

func (f *fields) enum(number protowire.Number) int64 { return f.upTo(number, math.MaxInt32) }

func (f *fields) bool(number protowire.Number) bool { return f.upTo(number, 1) != 0 }

func (f *fields) bytes(number protowire.Number) []byte {
	rest := *f
	if value, _ := rest.message(number); len(value) > 0 {
		*f = rest
		return value
	}
	return nil
}

func canonicalHeader(f fields, h *pb.RequestHeader) bool {
	*h = pb.RequestHeader{ID: uint64(f.int(1)), Username: string(f.bytes(2)), AuthRevision: uint64(f.int(3))}
	return len(f) == 0 && utf8.ValidString(h.Username)
}

func canonicalPut(f fields, r *pb.PutRequest) bool {
	*r = pb.PutRequest{Key: f.bytes(1), Value: f.bytes(2), Lease: f.int(3), PrevKv: f.bool(4), IgnoreValue: f.bool(5), IgnoreLease: f.bool(6)}
	return len(f) == 0
}

func canonicalDelete(f fields, r *pb.DeleteRangeRequest) bool {
	*r = pb.DeleteRangeRequest{Key: f.bytes(1), RangeEnd: f.bytes(2), PrevKv: f.bool(3)}
	return len(f) == 0
}

func canonicalRange(f fields, r *pb.RangeRequest) bool {
	*r = pb.RangeRequest{Key: f.bytes(1), RangeEnd: f.bytes(2), Limit: f.int(3), Revision: f.int(4)}
	return len(f) == 0
}

func canonicalTxn(f fields, r *pb.TxnRequest, p *parts) bool {
	for body, ok := f.message(1); ok; body, ok = f.message(1) {
		c := p.compares.next()
		if !canonicalCompare(body, c) {
			return false
		}
		r.Compare = append(r.Compare, &c.compare)
	}
	return canonicalBranch(&f, 2, &r.Success, p) && canonicalBranch(&f, 3, &r.Failure, p) && len(f) == 0
}

func canonicalBranch(f *fields, number protowire.Number, branch *[]*pb.RequestOp, p *parts) bool {
	for body, ok := f.message(number); ok; body, ok = f.message(number) {
		op, canonical := canonicalOp(body, p)
		if !canonical {
			return false
		}
		*branch = append(*branch, op)
	}
	return true
}

func canonicalCompare(f fields, p *compareParts) bool {
	c, ok := &p.compare, false
	c.Result, c.Target, c.Key = pb.Compare_CompareResult(f.enum(1)), pb.Compare_CompareTarget(f.enum(2)), f.bytes(3)
	if p.version.Version, ok = f.varint(4); ok {
		c.TargetUnion = &p.version
	} else if p.create.CreateRevision, ok = f.varint(5); ok {
		c.TargetUnion = &p.create
	} else if p.mod.ModRevision, ok = f.varint(6); ok {
		c.TargetUnion = &p.mod
	}
	return len(f) == 0
}

func canonicalOp(f fields, p *parts) (_ *pb.RequestOp, canonical bool) {
	if body, ok := f.message(1); ok {
		r := p.ranges.next()
		r.op.Request, r.choice.RequestRange = &r.choice, &r.request
		return &r.op, len(f) == 0 && canonicalRange(body, &r.request)
	} else if body, ok := f.message(2); ok {
		r := p.puts.next()
		r.op.Request, r.choice.RequestPut = &r.choice, &r.request
		return &r.op, len(f) == 0 && canonicalPut(body, &r.request)
	} else if body, ok := f.message(3); ok {
		r := p.deletes.next()
		r.op.Request, r.choice.RequestDeleteRange = &r.choice, &r.request
		return &r.op, len(f) == 0 && canonicalDelete(body, &r.request)
	}
	return nil, false
}
