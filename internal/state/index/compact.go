package index

import (
	"github.com/plinthdb/plinth/internal/format/keyspace"
)

// A succession is a version that has replaced another, or is a delete.
type succession struct {
	cell    *Cell
	version *Version
}

// successions is a queue. It grows and shrinks by whole chunks, so it is never copied.
type successions [][]succession

func (q *successions) push(s succession) {
	const chunkLength = 512
	if n := len(*q); n == 0 || len((*q)[n-1]) == cap((*q)[n-1]) {
		*q = append(*q, make([]succession, 0, chunkLength))
	}
	last := &(*q)[len(*q)-1]
	*last = append(*last, s)
}

// popThrough takes the first succession, unless there is none or it came after rev.
func (q *successions) popThrough(rev keyspace.Revision) (s succession, ok bool) {
	if len(*q) == 0 || (*q)[0][0].version.Rev > rev {
		return s, false
	}
	first := &(*q)[0]
	s, (*first)[0], *first = (*first)[0], succession{}, (*first)[1:]
	if len(*first) == 0 {
		*first, *q = nil, (*q)[1:]
	}
	return s, true
}

// Compact drops some of the history that no read at rev or later can see, and hands each dropped
// version to dropped. It visits only keys that have something to drop, so the cost follows what is
// removed and not the size of the index. It looks at no more than limit of them, and reports whether
// there are more. Call it until there are none, before going on to a later revision.
func (w *Writer) Compact(rev keyspace.Revision, limit int, dropped func(*Version)) (more bool) {
	for range limit {
		s, ok := w.lingering.popThrough(rev - 1)
		if !ok {
			if s, ok = w.superseding.popThrough(rev); !ok {
				return false
			}
		}
		// One trim drops all that the key has to give, so its other successions are done already.
		if v := s.version; v.Dropped() || v.Live() && v.older.Load() == nil {
			continue
		}
		if s.cell.trim(rev, func(v *Version) { w.bytes -= versionBytes; w.changes.Add(1); dropped(v) }) {
			w.removeCell(s.cell.Key)
		} else if v := s.version; !v.Live() && !v.Dropped() {
			w.lingering.push(s)
		}
	}
	return true
}

func (w *Writer) removeCell(key string) {
	w.bytes, w.keys = w.bytes-cellBytes-int64(len(key)), w.keys-1
	w.mu.Lock()
	defer w.mu.Unlock()
	w.root = w.own(w.root)
	w.remove(w.root, key)
	for len(w.root.children) == 1 {
		w.root = w.root.children[0]
	}
}
