// Package mvcc owns the keys and their history: views, ranges, transactions, compaction and the hash.
//
// One goroutine, the applier, calls the methods of the Writer. Every other goroutine has only the
// Reader, which answers from the last published View. Keys and revisions are always in memory.
// A value is in the cache, or else whoever wants it waits for the Backend.
package mvcc

import (
	"sync/atomic"

	"github.com/plinthdb/plinth/internal/format/protofield"
	"github.com/plinthdb/plinth/internal/format/schema"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/host/wake"
	"github.com/plinthdb/plinth/internal/state/index"
)

// An Backend holds the rows of the key bucket that have been written behind the applier.
type Backend interface {
	// Get returns a row's value, which the caller owns, or nil if there is no such row.
	Get(keyspace.RevisionKey) ([]byte, error)
	// Scan visits the rows of revisions from up to, not including, to, until visit returns false.
	// The value is valid only during the call.
	Scan(from, to keyspace.Revision, visit func(at keyspace.RevisionKey, value []byte) bool) error
	// ScanOutline is Scan that reads no values.
	ScanOutline(from, to keyspace.Revision, visit func(at keyspace.RevisionKey, o *schema.Outline) bool) error
}

// Leases is what the keys need to know about leases, and to tell them.
type Leases interface {
	Exists(id int64) bool
	// Move records that key has left one lease for another. Zero is no lease.
	Move(key string, from, to int64)
}

// A Change is one put or delete.
type Change struct {
	Key string
	New *index.Version
	Old *index.Version // the value that the key held at the revision before, or nil
}

// AppendDelete appends the row that stands for a delete, which is in the cache no more than in the index.
func (c Change) AppendDelete(b []byte) []byte {
	return append(protofield.AppendLength(b, 1, len(c.Key)), c.Key...)
}

// weight is the memory that the change keeps alive while it is recent.
func (c Change) weight() int {
	if c.Old == nil {
		return versionOverhead
	}
	return versionOverhead + c.Old.Size()
}

// versionOverhead is what the index spends on a version beside its bytes, roughly.
const versionOverhead = 128

// NeverCompacted is the compaction revision of a store that has all its history.
const NeverCompacted keyspace.Revision = -1

// A View is the store at one revision. It never changes, though its values may come and go from memory.
type View struct {
	Rev       keyspace.Revision
	Compacted keyspace.Revision
	// Bytes is the size of every version in history. It follows the data, and not what the
	// disk has yet to give back, so that it can be held against a quota.
	Bytes int64
	// CurrentBytes is the size of the values that are current, and IndexBytes about what the keys
	// and their versions take in memory without any value.
	CurrentBytes, IndexBytes int64
	// SparedBytes is the part of IndexBytes that is only set aside, since keys are folded.
	SparedBytes int64

	// digest is the sum of the digests of every key's current version. A sum can be kept up in
	// constant time, and comes out the same in whatever order the keys were written or loaded.
	digest     uint64
	leasedKeys int64

	tree index.Tree
	values

	// recent holds every change from revision recentFrom to Rev, whose old values are
	// not released yet. The backend holds all earlier ones. Successive views share one array, to which
	// the applier only appends.
	recent     []Change
	recentFrom keyspace.Revision
}

// Keys returns the number of keys that hold a value.
func (v *View) Keys() int64 { return v.tree.Count(keyspace.Span{From: firstKey}, v.Rev) }

// A Reader answers questions about the keys, from any goroutine. It cannot change them.
//
// It takes no lock: each call loads the last published View and works from that. A View does not
// keep its history alive, so a call that read old revisions looks again afterwards, and starts
// over if a compaction or a snapshot has overtaken it.
type Reader struct {
	view       atomic.Pointer[View]
	counts     countMemo
	unfinished unfinished
	memory     atomic.Int64 // for the index and the cache together
	warming    warming
	changed    wake.Bell
}

// Changed rings when a view with other keys has been published. It is for one listener, the watches.
func (s *Reader) Changed() wake.Bell { return s.changed }

// View returns the last published view.
func (s *Reader) View() *View { return s.view.Load() }

// outdated reports whether what was just read from v at rev may be wrong or missing,
// because a compaction has passed rev or a snapshot has replaced the backend.
func (s *Reader) outdated(v *View, rev keyspace.Revision) bool {
	now := s.View()
	return rev < now.Compacted || now.backend != v.backend
}
