package api

import (
	"slices"

	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/plinthdb/plinth/internal/mvcc"
	"github.com/plinthdb/plinth/internal/watch"
	"github.com/plinthdb/plinth/internal/wire"
)

// codec is protobuf, but for messages that are encoded already.
type codec struct{ metrics *metrics }

var protobuf = encoding.GetCodecV2(proto.Name)

func (codec) Name() string { return proto.Name }

func (c codec) Marshal(v any) (data mem.BufferSlice, err error) {
	if m, ok := v.(*message); ok {
		data = m.buffers()
	} else {
		data, err = protobuf.Marshal(v)
	}
	c.metrics.sentBytes.Add(float64(data.Len()))
	return data, err
}

func (c codec) Unmarshal(data mem.BufferSlice, v any) (err error) {
	c.metrics.receivedBytes.Add(float64(data.Len()))
	if in, ok := v.(*incomingWrite); ok {
		in.encoded, err = wire.DecodeWrite(data, in.request)
		return err
	}
	return protobuf.Unmarshal(data, v)
}

const (
	// A message of up to smallBytes is one buffer. A larger one refers to the store's own copy of
	// each key-value of at least referBytes, and so costs little memory however long a client takes over it.
	smallBytes, referBytes = 4 << 10, 96
	// bytesPerKey is the most that a key then costs: its place in the result, and either a copy or two pieces.
	bytesPerKey = 24 + referBytes
)

// A message is an encoded response.
type message struct {
	pieces mem.BufferSlice
	size   int
	keys   int
	refers bool   // to the store's key-values, instead of copying them
	sent   func() // see whenSent

	tail  []byte            // not yet in pieces
	boxes []mem.SliceBuffer // pieces point here, which spares each an allocation

	// Most messages are one piece, and need no allocation for it.
	onlyPiece [1]mem.Buffer
	onlyBox   [1]mem.SliceBuffer
}

func newMessage(size, keys int) *message {
	m := &message{size: size, keys: keys, tail: make([]byte, 0, min(size, smallBytes))}
	m.pieces, m.boxes, m.refers = m.onlyPiece[:0], m.onlyBox[:0], size > smallBytes
	if m.refers {
		pieces := 2*min(keys, size/referBytes) + size/smallBytes + 2
		m.pieces, m.boxes = make(mem.BufferSlice, 0, pieces), make([]mem.SliceBuffer, 0, pieces)
	}
	return m
}

// pages lends buffers for answers the size of a list's page, which gRPC sends about a tenth faster
// as one piece than as a thousand. When all are lent, such answers are made of pieces after all.
type pages chan []byte

const pageBytes, pagesMax = 1 << 20, 8

func newPages() pages {
	p := make(pages, pagesMax)
	for range pagesMax {
		p <- nil // made on first use
	}
	return p
}

func (p pages) newMessage(size, keys int) *message {
	if size <= smallBytes || size > pageBytes || keys < size/smallBytes {
		return newMessage(size, keys)
	}
	select {
	case page := <-p:
		m := &message{size: size, keys: keys, tail: slices.Grow(page, pageBytes)}
		page = m.tail
		m.whenSent(func() { p <- page })
		return m
	default:
		return newMessage(size, keys)
	}
}

func (m *message) endPiece() {
	if len(m.tail) > 0 {
		m.addPiece(m.tail)
		m.tail = m.tail[len(m.tail):]
	}
}

func (m *message) addPiece(data []byte) {
	m.boxes = append(m.boxes, data)
	m.pieces = append(m.pieces, &m.boxes[len(m.boxes)-1])
}

func (m *message) int(field protowire.Number, n int64) { m.tail = wire.AppendInt(m.tail, field, n) }

func (m *message) open(field protowire.Number, size int) {
	m.tail = wire.AppendLength(m.tail, field, size)
}

func (m *message) keyValue(field protowire.Number, data []byte) {
	if len(data) == 0 {
		return
	}
	if m.refers && cap(m.tail)-len(m.tail) < 2*referBytes {
		m.endPiece()
		m.tail = make([]byte, 0, smallBytes)
	}
	if m.open(field, len(data)); !m.refers || len(data) < referBytes {
		m.tail = append(m.tail, data...)
		return
	}
	m.endPiece()
	m.addPiece(data)
}

// A header is a ResponseHeader. An operation within a transaction has only its revision.
type header struct{ cluster, member, rev, term int64 }

func (s *Server) encodedHeader() header {
	return header{cluster: int64(s.replica.ClusterID()), member: int64(s.replica.ID()), term: int64(s.replica.Status().Term)}
}

func (h header) at(rev wire.Revision) header { h.rev = int64(rev); return h }

func (h header) size() int {
	return wire.SizeInt(h.cluster) + wire.SizeInt(h.member) + wire.SizeInt(h.rev) + wire.SizeInt(h.term)
}

func (m *message) header(h header) {
	m.open(1, h.size())
	m.int(1, h.cluster)
	m.int(2, h.member)
	m.int(3, h.rev)
	m.int(4, h.term)
}

func number(b bool) int64 {
	if b {
		return 1
	}
	return 0
}

func sizeKeyValues(kvs [][]byte) (size int) {
	for _, kv := range kvs {
		size += wire.SizeBytes(len(kv))
	}
	return size
}

func (s *Server) encodeResult(result mvcc.Result) *message {
	h := s.encodedHeader()
	m := s.pages.newMessage(sizeResult(result, h))
	m.result(result, h)
	m.endPiece()
	return m
}

// sizeResult must mirror message.result.
func sizeResult(result mvcc.Result, h header) (size, keys int) {
	switch r := result.(type) {
	case *mvcc.RangeResult:
		if size = sizeKeyValues(r.KVs) + wire.SizeInt(number(r.More)) + wire.SizeInt(r.Count); r.Rev != 0 {
			size += wire.SizeMessage(h.at(r.Rev).size())
		}
		return size, len(r.KVs)
	case *mvcc.PutResult:
		return wire.SizeMessage(h.at(r.Rev).size()) + wire.SizeBytes(len(r.Prev)), 1
	case *mvcc.DeleteResult:
		return wire.SizeMessage(h.at(r.Rev).size()) + wire.SizeInt(r.Deleted) + sizeKeyValues(r.Prev), len(r.Prev)
	case *mvcc.TxnResult:
		size = wire.SizeMessage(h.at(r.Rev).size()) + wire.SizeInt(number(r.Succeeded))
		for _, op := range r.Ops {
			opSize, opKeys := sizeResult(op, header{})
			size, keys = size+wire.SizeMessage(wire.SizeMessage(opSize)), keys+opKeys
		}
	}
	return size, keys
}

func (m *message) result(result mvcc.Result, h header) {
	switch r := result.(type) {
	case *mvcc.RangeResult:
		if r.Rev != 0 {
			m.header(h.at(r.Rev))
		}
		for _, kv := range r.KVs {
			m.keyValue(2, kv)
		}
		m.int(3, number(r.More))
		m.int(4, r.Count)
	case *mvcc.PutResult:
		m.header(h.at(r.Rev))
		m.keyValue(2, r.Prev)
	case *mvcc.DeleteResult:
		m.header(h.at(r.Rev))
		m.int(2, r.Deleted)
		for _, kv := range r.Prev {
			m.keyValue(3, kv)
		}
	case *mvcc.TxnResult:
		m.header(h.at(r.Rev))
		m.int(2, number(r.Succeeded))
		for _, op := range r.Ops {
			size, _ := sizeResult(op, header{})
			m.open(3, wire.SizeMessage(size))
			m.open(responseOpField(op), size)
			m.result(op, header{})
		}
	}
}

func responseOpField(op mvcc.Result) protowire.Number {
	switch op.(type) {
	case *mvcc.RangeResult:
		return 1
	case *mvcc.PutResult:
		return 2
	case *mvcc.DeleteResult:
		return 3
	}
	return 4
}

// encodeChunk returns a RangeStreamResponse.
func (s *Server) encodeChunk(chunk *mvcc.RangeResult) *message {
	h := s.encodedHeader()
	size, keys := sizeResult(chunk, h)
	m := newMessage(wire.SizeMessage(size), keys)
	m.open(1, size)
	m.result(chunk, h)
	m.endPiece()
	return m
}

func sizeEvent(e watch.Event) int {
	return wire.SizeInt(number(e.Deleted)) + wire.SizeBytes(len(e.KV)) + wire.SizeBytes(len(e.Prev))
}

func (s *Server) encodeWatchResponse(r *watch.Response) *message {
	const fixedBytesMax = 80 // of the header and the other fields
	size := fixedBytesMax + len(r.Reason)
	for _, e := range r.Events {
		size += wire.SizeMessage(sizeEvent(e))
	}
	m := newMessage(size, 2*len(r.Events))
	m.header(s.encodedHeader().at(r.Rev))
	m.int(2, r.ID)
	m.int(3, number(r.Created))
	m.int(4, number(r.Canceled))
	m.int(5, int64(r.CompactRev))
	m.tail = wire.AppendBytes(m.tail, 6, []byte(r.Reason))
	m.int(7, number(r.Fragment))
	for _, e := range r.Events {
		m.open(11, sizeEvent(e))
		m.int(1, number(e.Deleted))
		m.keyValue(2, e.KV)
		m.keyValue(3, e.Prev)
	}
	m.endPiece()
	return m
}
