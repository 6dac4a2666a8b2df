// Package index owns the in-memory history of every key: a counted B+tree whose leaves point to
// chains of versions, or hold cold keys folded into bytes. One goroutine writes; any number read, without locks.
package index

import (
	"sync/atomic"
	"unsafe"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
)

// A Version is one state of one key. Its exported fields never change. It is 64 bytes, and is all
// that a key's history costs in memory once its value has left for the disk.
type Version struct {
	Rev    keyspace.Revision
	Create keyspace.Revision
	Number int64 // puts since the key was created; 0 marks a delete
	Lease  int64
	Digest uint64 // see schema.Outline
	Sub    uint32

	// state holds the size of the encoded key-value above the flags, and data its first byte while
	// it is in memory. They are split because a slice cannot be replaced atomically.
	state atomic.Uint32
	data  atomic.Pointer[byte]
	older atomic.Pointer[Version]
}

const (
	flagUsed    = 1 << iota // read since the cache last looked
	flagDropped             // by a compaction
	flagBits    = iota
)

// NewVersion returns the version for a row of the key bucket, without its value.
func NewVersion(at keyspace.RevisionKey, o *schema.Outline) *Version {
	v := &Version{Rev: at.Rev, Sub: at.Sub, Create: o.Create, Number: o.Version, Lease: o.Lease, Digest: o.Digest}
	v.state.Store(uint32(o.Size) << flagBits)
	return v
}

// Live reports whether v holds a value. A nil version does not.
func (v *Version) Live() bool { return v != nil && v.Number != 0 }

// RowKey names the version's row.
func (v *Version) RowKey() keyspace.RevisionKey {
	return keyspace.RevisionKey{Rev: v.Rev, Sub: v.Sub, Tombstone: v.Number == 0}
}

// Size is the length of the encoded key-value, in memory or not.
func (v *Version) Size() int { return int(v.state.Load() >> flagBits) }

// Data returns the encoded key-value, or nil if it is not in memory, as a delete's never is.
// The bytes never change, and stay valid for as long as the caller keeps them.
func (v *Version) Data() []byte {
	if p := v.data.Load(); p != nil && p != &standInMark {
		return unsafe.Slice(p, v.Size())
	}
	return nil
}

// SetData says where in memory the encoded key-value is, or with nil that it has left. It is for the cache.
func (v *Version) SetData(data []byte) { v.data.Store(unsafe.SliceData(data)) }

// OfferData is SetData for a value that was not in memory, and reports whether v took it. A stand-in takes none.
func (v *Version) OfferData(data []byte) bool {
	return v.data.CompareAndSwap(nil, unsafe.SliceData(data))
}

// Use notes that the value has been read. It writes to memory only the first time.
func (v *Version) Use() {
	if v.state.Load()&flagUsed == 0 {
		v.state.Or(flagUsed)
	}
}

// TakeUse reports whether the value has been read since the last call.
func (v *Version) TakeUse() bool { return v.state.And(^uint32(flagUsed))&flagUsed != 0 }

// Dropped reports whether a compaction has taken the version out of the index.
func (v *Version) Dropped() bool { return v.state.Load()&flagDropped != 0 }

// standInMark is where the data of every stand-in points. So a version either takes a value or is folded, and never both.
var standInMark byte

// StandIn reports whether v only speaks for a folded key, and is not the index's own. See Unfolder.
func (v *Version) StandIn() bool { return v != nil && v.data.Load() == &standInMark }

// A Cell holds one key's versions, newest first. It is shared by every snapshot of the tree,
// so an update copies no node; a reader skips the versions that are newer than its revision.
type Cell struct {
	Key    string
	newest atomic.Pointer[Version] // never nil
}

// At returns the key's version at rev, which may be a delete, or nil. A nil cell has none.
func (c *Cell) At(rev keyspace.Revision) *Version {
	if c == nil {
		return nil
	}
	v := c.newest.Load()
	for v != nil && v.Rev > rev {
		v = v.older.Load()
	}
	return v
}

// trim drops the versions that no read at rev or later can see, and reports whether none is left.
// A delete made at exactly rev stays, so that a watch from rev sees it.
func (c *Cell) trim(rev keyspace.Revision, dropped func(*Version)) (empty bool) {
	var kept *Version
	v := c.newest.Load()
	for v != nil && v.Rev > rev {
		kept, v = v, v.older.Load()
	}
	if v != nil && (v.Live() || v.Rev == rev) {
		kept, v = v, v.older.Load()
	}
	if v == nil {
		return false
	}
	if kept != nil {
		kept.older.Store(nil)
	}
	// The links are cut, so that whoever still holds one version does not keep all the older ones alive.
	for ; v != nil; v = v.older.Swap(nil) {
		v.state.Or(flagDropped)
		dropped(v)
	}
	return kept == nil
}
