package wal

import (
	"encoding/binary"
	"errors"
	"hash/crc32"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
)

// A segment is a header, then records at multiples of alignment, then zeros or what an earlier use
// of the file has left. Numbers are little-endian, and each checksum is a CRC-32C.
//
//	segment header  checksum:4 salt:4 magic:8 log:8 place:8 segment:8 firstSeq:8 size:8
//	record header   checksum:4 payloadChecksum:4 payloadLength:8 seq:8
//	payload         term:8 vote:8 commit:8 generation:8 keepFrom:8 head0:8 head1:8 firstIndex:8 entry... [note]
//	entry           term:uvarint type:1 length:uvarint data
//	note            an entry of term 0 and type 255; format 1 had none
//
// A record header's checksum is seeded with the segment's secret salt and the record's offset,
// so that neither a stored value nor a record of an earlier use can pass for a record.
const (
	segmentHeaderBytes = 56
	recordHeaderBytes  = 24
	payloadFixedBytes  = 64
	alignment          = 8
	kindNote           = 255
	magic              = "plinthlg"
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	le         = binary.LittleEndian
)

// State is what a member must remember beside its entries. Every record repeats it, so that
// any record may be the first one left after a cut.
type State struct {
	Term   raftlog.Term
	Vote   membership.ID
	Commit raftlog.Index
	// Generation names the backend that the entries follow. Installing a snapshot starts a
	// new one, and the record that first names it is the moment of the switch.
	Generation Generation
}

// A Generation numbers a member's backends. Each snapshot that it installs becomes a new one.
type Generation uint64

// A record is one group commit.
type record struct {
	seq uint64 // counts records across segments and directories, from 1
	State
	keepFrom uint64 // the first record that recovery needs
	// heads holds a lower bound on each directory's newest begun segment, or zero for a directory not in use.
	// It is how one directory shows that the other is missing or stale.
	heads   [2]uint64
	entries []*raftpb.Entry // consecutive; they replace any earlier entry from their first index on
	note    []byte          // replaces any earlier one
}

// appendTo appends the record, but for its header's checksum, which setHeaderChecksum adds.
func (r *record) appendTo(b []byte) []byte {
	start := len(b)
	b = append(b, make([]byte, recordHeaderBytes)...)
	var firstIndex uint64
	if len(r.entries) > 0 {
		firstIndex = r.entries[0].GetIndex()
	}
	for _, n := range [...]uint64{uint64(r.Term), uint64(r.Vote), uint64(r.Commit), uint64(r.Generation), r.keepFrom, r.heads[0], r.heads[1], firstIndex} {
		b = le.AppendUint64(b, n)
	}
	for _, e := range r.entries {
		b = append(binary.AppendUvarint(b, e.GetTerm()), byte(e.GetType()))
		b = append(binary.AppendUvarint(b, uint64(len(e.Data))), e.Data...)
	}
	if r.note != nil {
		b = append(binary.AppendUvarint(append(b, 0, kindNote), uint64(len(r.note))), r.note...)
	}
	header, payload := b[start:], b[start+recordHeaderBytes:]
	le.PutUint32(header[4:], crc32.Checksum(payload, castagnoli))
	le.PutUint64(header[8:], uint64(len(payload)))
	le.PutUint64(header[16:], r.seq)
	return append(b, make([]byte, aligned(len(payload))-len(payload))...)
}

// bytesMax returns a size that the encoded record does not pass.
func (r *record) bytesMax() int {
	const entryOverhead = 2*binary.MaxVarintLen64 + 1
	size := recordHeaderBytes + payloadFixedBytes + entryOverhead + len(r.note) + alignment
	for _, e := range r.entries {
		size += entryOverhead + len(e.Data)
	}
	return size
}

func aligned(n int) int { return (n + alignment - 1) / alignment * alignment }

func headerChecksum(header []byte, salt uint32, offset int) uint32 {
	return crc32.Update(salt^uint32(offset), castagnoli, header[4:recordHeaderBytes])
}

func setHeaderChecksum(encoded []byte, salt uint32, offset int) {
	le.PutUint32(encoded, headerChecksum(encoded, salt, offset))
}

// payloadAt returns the payload of the record at offset, if a whole and valid one is there.
func payloadAt(segment []byte, salt uint32, offset int) (seq uint64, payload []byte, ok bool) {
	return payloadOf(segment[min(offset, len(segment)):], salt, offset)
}

// payloadOf is payloadAt for the rest of a segment from offset on.
func payloadOf(rest []byte, salt uint32, offset int) (seq uint64, payload []byte, ok bool) {
	if len(rest) < recordHeaderBytes {
		return 0, nil, false
	}
	length := le.Uint64(rest[8:])
	if length < payloadFixedBytes || length > uint64(len(rest)-recordHeaderBytes) || le.Uint32(rest) != headerChecksum(rest, salt, offset) {
		return 0, nil, false
	}
	payload = rest[recordHeaderBytes:][:length]
	return le.Uint64(rest[16:]), payload, le.Uint32(rest[4:]) == crc32.Checksum(payload, castagnoli)
}

var errMalformed = errors.New("malformed entry")

// parseFixed returns a record without its entries and its note.
func parseFixed(seq uint64, payload []byte) record {
	word := func(i int) uint64 { return le.Uint64(payload[8*i:]) }
	state := State{raftlog.Term(word(0)), membership.ID(word(1)), raftlog.Index(word(2)), Generation(word(3))}
	return record{seq: seq, State: state, keepFrom: word(4), heads: [2]uint64{word(5), word(6)}}
}

// parseRecord returns a record whose entries and note share the payload's bytes.
func parseRecord(seq uint64, payload []byte) (record, error) {
	r := parseFixed(seq, payload)
	for index, b := le.Uint64(payload[payloadFixedBytes-8:]), payload[payloadFixedBytes:]; len(b) > 0; index++ {
		term, n := binary.Uvarint(b)
		if n <= 0 || n == len(b) {
			return r, errMalformed
		}
		kind := raftpb.EntryType(b[n])
		b = b[n+1:]
		length, n := binary.Uvarint(b)
		if n <= 0 || length > uint64(len(b)-n) {
			return r, errMalformed
		}
		data := b[n:][:length]
		b = b[n+int(length):]
		switch {
		case kind != kindNote:
			r.entries = append(r.entries, &raftpb.Entry{Index: new(index), Term: new(term), Type: kind.Enum(), Data: data})
		case len(b) > 0:
			return r, errMalformed
		default:
			r.note = data
		}
	}
	return r, nil
}

type segmentHeader struct {
	salt               uint32
	log, place, number uint64
	// firstSeq is zero in a spare. The first segment of a run is begun as it is made, and every
	// record before its firstSeq was durable then.
	firstSeq uint64
	size     uint64 // of the file when it was made
}

func (h segmentHeader) encode() []byte {
	b := append(le.AppendUint32(make([]byte, 4, segmentHeaderBytes), h.salt), magic...)
	for _, n := range [...]uint64{h.log, h.place, h.number, h.firstSeq, h.size} {
		b = le.AppendUint64(b, n)
	}
	le.PutUint32(b, crc32.Checksum(b[4:], castagnoli))
	return b
}

func parseSegmentHeader(b []byte) (h segmentHeader, ok bool) {
	if len(b) < segmentHeaderBytes || string(b[8:16]) != magic || le.Uint32(b) != crc32.Checksum(b[4:segmentHeaderBytes], castagnoli) {
		return h, false
	}
	return segmentHeader{le.Uint32(b[4:]), le.Uint64(b[16:]), le.Uint64(b[24:]), le.Uint64(b[32:]), le.Uint64(b[40:]), le.Uint64(b[48:])}, true
}
