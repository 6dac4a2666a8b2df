package mvcc

import (
	"fmt"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/state/cache"
	"github.com/plinthdb/plinth/internal/state/index"
)

// A Loader rebuilds the index from rows, beside a writer that goes on serving its old state.
type Loader struct {
	index  *index.Writer
	leases Leases
	view   View
	purged keyspace.Revision
	// replaced is the writer whose state this one will take the place of, or nil if it has none.
	replaced *Writer
	memory   int64 // its limit when the load began
	roomMade int64 // the size of the index when its cache last gave way
}

// NewLoader returns a loader that reports each key's lease to leases.
func NewLoader(leases Leases) *Loader {
	keys := index.NewWriter()
	view := View{Rev: 1, Compacted: NeverCompacted, values: values{unfolder: keys.Unfolder(), cache: cache.New()}}
	return &Loader{index: keys, leases: leases, view: view, purged: NeverCompacted}
}

// Replacing says which writer will be restored from l, on whose goroutine the load must then run.
// Both indexes are in memory until it ends. So they share their keys, and the old cache gives up
// its values as the new index needs the room.
func (l *Loader) Replacing(s *Writer) *Loader {
	if s.index != nil {
		l.replaced, l.memory = s, s.memory.Load()
	}
	return l
}

const roomStepBytes = 64 << 10

func (l *Loader) makeRoom() {
	s := l.replaced
	l.roomMade = l.index.Bytes()
	// A later limit may count the new index already, so it is not taken off that one.
	room := min(l.memory-l.index.Bytes(), s.memory.Load()) - s.next.IndexBytes
	s.next.cache.SetLimits(max(room, 0), 0)
	for more := true; more; {
		before := s.next.cache.Bytes()
		more = s.next.cache.Trim() && s.next.cache.Bytes() < before // values in use may all stay
	}
}

// Add takes the next row of the meta bucket, or of either the outline or the key bucket. It keeps no value.
func (l *Loader) Add(row schema.Row) error {
	if row.Bucket == schema.BucketMeta {
		return l.addMark(string(row.Key), row.Value)
	}
	at, err := keyspace.ParseRevisionKey(row.Key)
	if err != nil {
		return err
	}
	var outline schema.Outline
	if row.Bucket == schema.BucketOutline {
		outline, err = schema.ParseOutline(row.Value)
	} else {
		outline, err = schema.OutlineOf(at, row.Value)
	}
	if err != nil {
		return err
	}
	cell, version := l.index.Find(outline.Key), index.NewVersion(at, &outline)
	old := cell.At(index.Latest)
	if l.replaced != nil {
		if cell == nil {
			cell = l.index.CellLike(l.replaced.index.Find(outline.Key))
		}
		if l.index.Bytes() >= l.roomMade+roomStepBytes {
			l.makeRoom()
		}
	}
	cell = l.index.Add(cell, outline.Key, version)
	l.view.supersede(old, version)
	l.view.moveLease(l.leases, cell.Key, old, version)
	l.view.Rev = max(l.view.Rev, at.Rev)
	return nil
}

func (l *Loader) addMark(name string, value []byte) error {
	if name != schema.MetaScheduledCompact && name != schema.MetaFinishedCompact {
		return nil
	}
	mark, err := keyspace.ParseRevisionKey(value)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if name == schema.MetaFinishedCompact {
		l.purged = mark.Rev
	}
	l.view.Compacted, l.view.Rev = max(l.view.Compacted, mark.Rev), max(l.view.Rev, mark.Rev)
	return nil
}

// Restore replaces the writer's state with what l has loaded from backend, and publishes it.
// A compaction that was under way is taken up again by Sweep.
func (s *Writer) Restore(l *Loader, backend Backend) {
	s.index, s.next = l.index, l.view
	s.next.backend, s.next.recentFrom = backend, l.view.Rev+1
	s.unpublished, s.recentBytes = 0, 0
	s.sweep = sweep{done: l.purged, resumed: l.purged < l.view.Compacted}
	if l.view.CurrentBytes > 0 {
		s.next.cache.BeginRefill() // WarmUp does it
	}
	s.Publish(l.view.Rev)
	s.changed.Ring()
}
