package raftlog

import (
	"errors"
	"unicode/utf8"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/protofield"
)

// The fields of an InternalRaftRequest that nearly every entry is made of.
const (
	fieldPut, fieldDelete, fieldTxn protowire.Number = 4, 5, 6
	fieldHeader                     protowire.Number = 100
)

// A Write is a client's put, delete or transaction, encoded as an InternalRaftRequest that still
// lacks its header. The client's own bytes go to the log, so the request is never encoded again.
type Write []byte

// ErrTooManyElements is DecodeWrite's refusal of a transaction.
var ErrTooManyElements = errors.New("the transaction has too many compares and operations")

// DecodeWrite decodes what a client sent into a PutRequest, DeleteRangeRequest or TxnRequest,
// which then refers to the Write. A compare or operation can take a hundred times its size once
// decoded, so a transaction may have only elementsMax of them over all its depths.
func DecodeWrite(sent mem.BufferSlice, into proto.Message, elementsMax int) (Write, error) {
	size := sent.Len()
	w := beginWrite(fieldTxn, size)
	body := w[len(w):][:size]
	sent.CopyTo(body)
	var field protowire.Number
	var canonical bool
	switch r := into.(type) {
	case *pb.PutRequest:
		field, canonical = fieldPut, canonicalPut(body, r)
	case *pb.DeleteRangeRequest:
		field, canonical = fieldDelete, canonicalDelete(body, r)
	case *pb.TxnRequest:
		if size/2 > elementsMax && elementsLeft(body, elementsMax) < 0 { // each has two bytes at least
			return nil, ErrTooManyElements
		}
		field, canonical = fieldTxn, canonicalTxn(body, r, &parts{})
	}
	if canonical {
		return protofield.AppendLength(w[:0], field, size)[:len(w)+size], nil
	}
	// A field of the wrong type counts as unknown here, but would stop an etcd 3.6 that shares the log.
	if err := (proto.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(body, into); err != nil {
		return nil, err
	}
	// Budgets count an entry's length, so it must not keep the buffer of a request that was padded.
	return proto.MarshalOptions{}.MarshalAppend(beginWrite(field, proto.Size(into)), into)
}

// elementsLeft takes an encoded transaction's compares and operations off an allowance, and stops once that is negative.
func elementsLeft(txn []byte, left int) int {
	const fieldCompare, fieldFailure, fieldNestedTxn = 1, 3, 4
	for number, element := range protofield.SizedFields(txn) {
		if number <= fieldFailure {
			left--
		}
		if left < 0 {
			break
		} else if number == fieldCompare || number > fieldFailure {
			continue
		}
		for kind, nested := range protofield.SizedFields(element) {
			if kind == fieldNestedTxn {
				left = elementsLeft(nested, left)
			}
		}
	}
	return left
}

func beginWrite(field protowire.Number, size int) []byte {
	const headerRoom = 32 // enough unless the user has a long name
	return protofield.AppendLength(make([]byte, 0, protofield.SizeMessage(size)+headerRoom), field, size)
}

var errUserName = errors.New("the user's name is not valid UTF-8")

// Entry completes w, once, and returns the data of its log entry.
func (w Write) Entry(id uint64, user string, authRevision uint64) ([]byte, error) {
	if !utf8.ValidString(user) {
		return nil, errUserName
	}
	b := protowire.AppendTag(w, fieldHeader, protowire.BytesType)
	b = protowire.AppendVarint(b, uint64(protofield.SizeInt(int64(id))+protofield.SizeBytes(len(user))+protofield.SizeInt(int64(authRevision))))
	return protofield.AppendInt(protofield.AppendBytes(protofield.AppendInt(b, 1, int64(id)), 2, []byte(user)), 3, int64(authRevision)), nil
}

// An EntryDecoder decodes the requests in log entries. It is for one goroutine.
type EntryDecoder struct {
	request pb.InternalRaftRequest
	header  pb.RequestHeader
	put     pb.PutRequest
	txn     pb.TxnRequest
	parts   parts
}

// Decode returns the request in an entry's data, to which it may refer.
// The next call overwrites the request with all its parts, but for a range that asks for a sort.
func (d *EntryDecoder) Decode(data []byte) (*pb.InternalRaftRequest, error) {
	d.parts.reuse(&d.txn)
	d.request = pb.InternalRaftRequest{Header: &d.header}
	r, f, canonical := &d.request, fields(data), false
	if body, ok := f.message(fieldPut); ok {
		r.Put = &d.put
		canonical = canonicalPut(body, r.Put)
	} else if body, ok := f.message(fieldTxn); ok {
		r.Txn = &d.txn
		canonical = canonicalTxn(body, r.Txn, &d.parts)
	}
	if header, ok := f.message(fieldHeader); ok && canonical && len(f) == 0 && canonicalHeader(header, r.Header) {
		return r, nil
	}
	return r, proto.Unmarshal(data, r)
}
