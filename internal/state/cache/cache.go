// Package cache owns the values that are in memory. The disk bounds the store; this only makes it fast.
package cache

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/host/invariant"
	"github.com/plinthdb/plinth/internal/state/index"
)

const (
	// slabBytes is above the allocator's largest size class, so a slab takes whole pages.
	slabBytes = 64 << 10
	// A value above smallBytesMax has an allocation of its own, or it would waste much of a slab's end.
	smallBytesMax = slabBytes / 4
	// entryBytes is a value's place in its slab's list.
	entryBytes = 8
	// stepsAlways is how many slabs one Trim may visit beside those that pay for new ones. It takes about a millisecond.
	stepsAlways = 16
)

// A Cache holds encoded key-values for the versions of one index. It is safe for concurrent use.
//
// A reader does not go through it: a version points straight at its bytes. The cache decides only
// where those bytes lie, and when they leave.
//
// Values are packed into slabs of one size. If each had an allocation of its own, a few survivors
// would pin the pages of one size class, which the next values, of another size, could not use.
// A slab's bytes are never written twice. Instead the survivors of a slab are copied to the newest
// one, and the collector frees it once the last reader has let go. So readers need no lock and no count.
//
// The slabs form a ring, and Trim visits the oldest. While there is room it only packs, and nothing
// leaves. Past the budget, a value stays only if it has been read since the last visit. Long lists
// neither count as reads nor bring values in, so they cannot push out the hot keys.
type Cache struct {
	// incomplete is set from when a current value may be missing until the next fill has brought all back.
	incomplete atomic.Bool
	held       atomic.Int64 // all that the slabs and the large values take; changed under mu

	mu      sync.Mutex
	ring    []*slab // the full ones, oldest first
	open    *slab
	budget  int64
	stored  keyspace.Revision // no later value may leave, as the backend does not have it yet
	garbage int64             // the part of held that released values still take
	credit  int               // visits that new slabs have paid for
	losses  uint64            // counts the times that incomplete was set
}

type slab struct {
	bytes    []byte           // nil until it has a small value
	versions []*index.Version // whose values were put here; those that have been released too
	weight   int              // of those values, the large ones too
	newest   keyspace.Revision
}

// New returns an empty cache, with no limit until SetLimits.
func New() *Cache { return &Cache{open: &slab{}, budget: math.MaxInt64} }

// Bytes returns how much memory the cache holds.
func (c *Cache) Bytes() int64 { return c.held.Load() }

// SetLimits says how much the cache may hold, and up to which revision the backend has every value.
func (c *Cache) SetLimits(budget int64, stored keyspace.Revision) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.budget, c.stored = budget, max(c.stored, stored)
}

// Put encodes a new version's value, and returns the encoding.
func (c *Cache) Put(v *index.Version, kv *keyspace.KeyValue) []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	data := kv.Append(c.place(v))
	v.SetData(data)
	return data
}

// Fill brings back a copy of a value that has been read from the backend.
func (c *Cache) Fill(v *index.Version, data []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(data) != v.Size() {
		invariant.Broken("the value of revision %d has %d bytes in the backend, and %d in the index", v.Rev, len(data), v.Size())
	}
	if v.Data() == nil && !v.Dropped() && !v.StandIn() {
		if !v.OfferData(append(c.place(v), data...)) { // it has just been folded
			c.disown(v)
		}
		c.trim(0)
	}
}

// place enters a version in the open slab, and returns an empty slice with room for just its value.
func (c *Cache) place(v *index.Version) []byte {
	size := v.Size()
	s := c.enter(v)
	if size > smallBytesMax {
		c.held.Add(int64(size))
		return make([]byte, 0, size)
	}
	if s.bytes == nil {
		s.bytes = make([]byte, 0, slabBytes)
		c.held.Add(slabBytes)
	}
	from := len(s.bytes)
	s.bytes = s.bytes[:from+size]
	return s.bytes[from : from : from+size]
}

func (c *Cache) enter(v *index.Version) *slab {
	size := v.Size()
	fits := size > smallBytesMax || len(c.open.bytes)+size <= slabBytes
	// Large values count too, so that one visit never decides about very much.
	if !fits || c.open.weight >= 16*slabBytes {
		c.closeSlab()
	}
	s := c.open
	s.versions, s.weight, s.newest = append(s.versions, v), s.weight+size, max(s.newest, v.Rev)
	c.held.Add(entryBytes)
	return s
}

func (c *Cache) closeSlab() {
	const visitsPerSlab = 8
	if full := c.open; len(full.versions) > 0 {
		c.ring, c.credit = append(c.ring, full), c.credit+visitsPerSlab
		c.open = &slab{versions: make([]*index.Version, 0, len(full.versions))}
	}
}

// Release lets go of a value that is no longer current. The backend must have it.
func (c *Cache) Release(v *index.Version) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if v.Data() != nil {
		c.evict(v)
		c.garbage += wasteOf(v)
	}
}

// disown accounts for a place that v has not taken.
func (c *Cache) disown(v *index.Version) {
	if c.garbage += wasteOf(v); v.Size() > smallBytesMax {
		c.held.Add(-int64(v.Size()))
	}
}

// wasteOf returns what a released value takes until its slab is visited. The list keeps the version itself alive.
func wasteOf(v *index.Version) int64 {
	const versionBytes = 64
	if v.Size() > smallBytesMax {
		return entryBytes + versionBytes
	}
	return entryBytes + int64(v.Size())
}

func (c *Cache) evict(v *index.Version) {
	if v.Rev > c.stored {
		invariant.Broken("the value of revision %d would leave memory, but the backend ends at revision %d", v.Rev, c.stored)
	}
	if v.SetData(nil); v.Size() > smallBytesMax {
		c.held.Add(-int64(v.Size()))
	}
}
