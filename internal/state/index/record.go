package index

import (
	"encoding/binary"
	"unsafe"

	"github.com/plinthdb/plinth/internal/format/keyspace"
)

// foldedKeyBytesMax keeps a leaf's records within the reach of a uint16, and cheap to write anew.
const foldedKeyBytesMax = 512

// records holds the folded keys of one leaf, in bytes that the collector need not look at. It never changes.
// A record is the key's length and bytes, then its only version's numbers as varints, and then the digest.
type records struct {
	bytes []byte
	count int                // of the records in bytes; those that no slot needs any more are waste
	at    [fanout + 1]uint16 // where each slot's record begins, if the slot is empty
}

func appendRecord(b []byte, key string, v *Version) []byte {
	b = append(binary.LittleEndian.AppendUint16(b, uint16(len(key))), key...)
	for _, n := range [...]int64{int64(v.Rev), int64(v.Rev - v.Create), v.Number, int64(v.Sub), int64(v.Size())} {
		b = binary.AppendUvarint(b, uint64(n))
	}
	return binary.LittleEndian.AppendUint64(b, v.Digest)
}

// key returns a string that keeps all the records alive, and what follows it.
func (r *records) key(slot int) (key string, rest []byte) {
	b := r.bytes[r.at[slot]:]
	length := int(binary.LittleEndian.Uint16(b))
	return unsafe.String(&b[2], length), b[2+length:]
}

func (r *records) rev(slot int) keyspace.Revision {
	_, rest := r.key(slot)
	rev, _ := binary.Uvarint(rest)
	return keyspace.Revision(rev)
}

// read fills in a new version, and returns its key.
func (r *records) read(slot int, v *Version) string {
	key, rest := r.key(slot)
	var numbers [5]uint64
	for i := range numbers {
		n, length := binary.Uvarint(rest)
		numbers[i], rest = n, rest[length:]
	}
	v.Rev, v.Create, v.Number = keyspace.Revision(numbers[0]), keyspace.Revision(numbers[0]-numbers[1]), int64(numbers[2])
	v.Sub, v.Digest = uint32(numbers[3]), binary.LittleEndian.Uint64(rest)
	v.state.Store(uint32(numbers[4]) << flagBits)
	return key
}

// standIn returns a cell that is not the index's own.
func (r *records) standIn(slot int) *Cell {
	var both struct {
		Cell
		version Version
	}
	both.Key = r.read(slot, &both.version)
	both.version.data.Store(&standInMark)
	both.newest.Store(&both.version)
	return &both.Cell
}

// moved returns the records of a leaf whose slots from one position on have moved to another. Nil stays nil.
func (r *records) moved(from, to int) *records {
	if r == nil {
		return nil
	}
	moved := *r
	copy(moved.at[to:], r.at[from:])
	return &moved
}
