package mvcc

import (
	"encoding/binary"
	"math"

	"github.com/plinthdb/plinth/internal/format/schema"

	"github.com/cespare/xxhash/v2"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/host/invariant"
	"github.com/plinthdb/plinth/internal/host/wake"
	"github.com/plinthdb/plinth/internal/state/index"
)

// A Writer changes the keys of one member. It belongs to the applier.
//
// Changes go into the index at once, under a revision that no published View has reached, so
// readers pass over them. Publish then shows them all with one atomic store. The Writer leaves
// the values in an answer for the caller to fetch. It reads the disk itself only where a value
// decides the outcome, in a comparison of values or with ignore_value, and that value is cold.
type Writer struct {
	*Reader
	next   View // the view that is being built
	index  *index.Writer
	leases Leases
	sweep  sweep
	err    error

	unpublished    int // how many of next.recent no view has shown
	forgotten      int // how many changes have left next.recent since it was last copied
	recentBytes    int // the weight of next.recent
	recentBytesMax int
}

// NewWriter returns a writer that has no view until it is restored. It keeps superseded values in
// memory up to about recentBytesMax, so that watchers and paged lists seldom need the backend.
func NewWriter(leases Leases, recentBytesMax int) *Writer {
	s := &Writer{Reader: &Reader{changed: wake.NewBell()}, leases: leases, recentBytesMax: recentBytesMax}
	s.SetMemory(math.MaxInt64)
	return s
}

// Fingerprint sums up every current key-value, the revision and the compaction, published or not.
func (s *Writer) Fingerprint() uint64 {
	var words [24]byte
	binary.LittleEndian.PutUint64(words[0:], s.next.digest)
	binary.LittleEndian.PutUint64(words[8:], uint64(s.next.Rev))
	binary.LittleEndian.PutUint64(words[16:], uint64(s.next.Compacted))
	return xxhash.Sum64(words[:])
}

// supersede accounts for v taking the place of old, which may be nil.
func (view *View) supersede(old, v *index.Version) {
	view.Bytes += int64(v.Size() + versionOverhead)
	if v.Live() {
		view.digest, view.CurrentBytes = view.digest+v.Digest, view.CurrentBytes+int64(v.Size())
	}
	if old.Live() {
		view.digest, view.CurrentBytes = view.digest-old.Digest, view.CurrentBytes-int64(old.Size())
	}
}

// Err returns why a value that a write needed could not be read. That write has then been applied
// wrongly, so nothing more may be applied or published.
func (s *Writer) Err() error { return s.err }

// Trim takes the cache some way towards its budget, and reports whether there is more to do.
func (s *Writer) Trim() (more bool) {
	s.limitCache(0)
	return s.next.cache.Trim()
}

// Fold takes the folding of cold keys through about so many leaves of the index, and reports whether it had any to do.
// It publishes, so it is for when every change has been published.
func (s *Writer) Fold(leaves int) (worked bool) {
	if s.unpublished > 0 {
		invariant.Broken("keys would be folded beside %d unpublished changes", s.unpublished)
	}
	worked, folded := s.index.Fold(leaves, !s.next.cache.Fits(s.next.CurrentBytes))
	if folded > 0 {
		s.next.cache.Lose() // WarmUp may have just given one of them its value
	}
	if worked {
		s.Publish(0)
	}
	return worked
}

func (s *Writer) limitCache(stored keyspace.Revision) {
	const (
		leasedKeyBytes = 48 // in its lease's set
		changeBytes    = 32
	)
	s.next.IndexBytes = s.index.Bytes() + s.next.leasedKeys*leasedKeyBytes + int64(len(s.next.recent))*changeBytes
	s.next.SparedBytes = s.index.SparedBytes()
	s.next.cache.SetLimits(cacheBudget(s.memory.Load(), s.next.IndexBytes, s.next.CurrentBytes), stored)
}

// cacheBudget returns the cache's part of the store's memory.
//
// Every collection marks the whole index, and the less memory is free, the more often it does. If the
// values cannot all stay anyway, requests gain more from fewer collections than from a larger cache.
// However large the index, some room is left for the hottest keys.
func cacheBudget(memory, indexBytes, currentBytes int64) int64 {
	budget := memory - indexBytes
	if excess := currentBytes - budget; excess > 0 {
		budget -= min(excess, indexBytes/2)
	}
	return max(budget, memory/16)
}

// Rev returns the applier's revision, which may not be published yet.
func (s *Writer) Rev() keyspace.Revision { return s.next.Rev }

// Publish makes all changes so far visible to readers, and returns those that are new.
// The backend holds every revision up to stored, so older values may leave memory.
func (s *Writer) Publish(stored keyspace.Revision) []Change {
	fresh := s.next.recent[len(s.next.recent)-s.unpublished:]
	s.unpublished = 0
	s.limitCache(stored)
	for len(s.next.recent) > 0 {
		c := s.next.recent[0]
		// A revision leaves whole, so that a watcher never finds a part of one.
		midRevision := c.New.Rev < s.next.recentFrom
		mayLeave := s.recentBytes > s.recentBytesMax && c.New.Rev <= stored
		if !midRevision && !mayLeave {
			break
		}
		if c.Old != nil {
			s.next.cache.Release(c.Old)
		}
		s.recentBytes -= c.weight()
		s.next.recent, s.next.recentFrom = s.next.recent[1:], c.New.Rev+1
		s.forgotten++
	}
	if s.forgotten > len(s.next.recent) { // the array would keep their versions alive
		s.next.recent, s.forgotten = append([]Change(nil), s.next.recent...), 0
	}
	s.next.cache.Trim()
	if invariant.Audit {
		s.audit()
	}
	view := s.next
	view.tree = s.index.Snapshot()
	s.view.Store(&view)
	if len(fresh) > 0 {
		s.changed.Ring()
	}
	return fresh
}

// audit works out afresh what the writer keeps up step by step. It leaves out large stores, where
// doing so at every publish would make a test run for hours.
func (s *Writer) audit() {
	const bytesMax = 64 << 10
	if s.next.Bytes > bytesMax {
		return
	}
	s.index.Audit()
	var digest uint64
	var current int64
	whole := s.next.cache.Complete()
	s.index.Ascend(keyspace.Span{}, index.Latest, func(_ *index.Cell, v *index.Version) bool {
		digest, current = digest+v.Digest, current+int64(v.Size())
		if whole && v.StandIn() {
			invariant.Broken("the cache is taken to be complete, but revision %d is folded", v.Rev)
		}
		if data := v.Data(); data != nil && schema.Digest(data) != v.Digest {
			invariant.Broken("the cache holds %d wrong bytes for revision %d", len(data), v.Rev)
		}
		return true
	})
	if digest != s.next.digest || current != s.next.CurrentBytes {
		invariant.Broken("the keys' digest and size at revision %d are %x and %d, but were kept up as %x and %d", s.next.Rev, digest, current, s.next.digest, s.next.CurrentBytes)
	}
}
