package mvcc

import (
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/plinthdb/plinth/internal/index"
	"github.com/plinthdb/plinth/internal/wire"
)

// A Purge lists the rows that a compaction has made unreachable, in no order.
// Surviving versions lie between them, so they cannot be removed as one range.
type Purge struct {
	Rev   wire.Revision
	Rows  []wire.RevisionKey
	Bytes int64
}

// sweep is the progress of a compaction through the index.
type sweep struct {
	done  wire.Revision // the last compaction to have been swept whole
	purge *Purge        // of the compaction under way, or nil
	from  string        // the key at which it goes on
}

// Compact makes the revisions before rev unreadable. Sweep then frees them.
func (s *Store) Compact(rev wire.Revision, edits *wire.Edits) error {
	switch {
	case rev <= s.next.Compacted:
		return rpctypes.ErrGRPCCompacted
	case rev > s.next.Rev:
		return rpctypes.ErrGRPCFutureRev
	}
	s.next.Compacted = rev
	edits.Put(wire.BucketMeta, []byte(wire.MetaScheduledCompact), wire.RevisionKey{Rev: rev}.Append(nil))
	return nil
}

// NeedsSweep reports whether a published compaction has yet to be swept. Only a published one
// may be, since readers learn from the view that history is going.
func (s *Store) NeedsSweep() bool { return s.sweep.done < s.View().Compacted }

// Swept returns the last compaction that has been swept whole.
func (s *Store) Swept() wire.Revision { return s.sweep.done }

// Sweep takes a compaction through at most limit keys, so that writes need not wait for all of it.
// It returns nil until it reaches the last key. Call it only while NeedsSweep is true.
func (s *Store) Sweep(limit int) *Purge {
	if s.sweep.purge == nil {
		s.sweep.purge = &Purge{Rev: s.View().Compacted}
	}
	purge := s.sweep.purge
	var more bool
	s.sweep.from, more = s.index.Compact(purge.Rev, s.sweep.from, limit, func(v *index.Version) {
		purge.Rows = append(purge.Rows, v.RowKey())
		purge.Bytes += int64(v.Size())
		s.next.Bytes -= int64(v.Size() + versionOverhead)
	})
	if more {
		return nil
	}
	s.sweep = sweep{done: purge.Rev}
	return purge
}
