package backend

import (
	"bytes"
	"sync"

	"github.com/cockroachdb/pebble/v2"
)

const (
	// settleBytesMin is the size from which a table is worth keeping as it is. Smaller ones are better merged, or there would be too many files.
	settleBytesMin = 3 << 20
	// settleQueueMax bounds the tables that wait. Pebble deals with any others in its own way.
	settleQueueMax = 16
)

// A settler spares new tables of key rows from being written twice.
//
// Key rows come in ascending order, so such a table overlaps no other, and can leave level 0 by a
// mere note in the manifest. But Pebble does that only for one table at a time, and left alone it
// takes many together and rewrites them. So it is asked to compact each one by itself.
type settler struct {
	mu      sync.Mutex
	highest []byte // the last key row that has been flushed; nil before the first flush
	queue   []pebble.KeyRange
	running bool
}

// noteFlushed is called under Pebble's lock, so it must not wait.
func (s *DB) noteFlushed(tables []pebble.TableInfo) {
	t := &s.settler
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, table := range tables {
		first, last := table.Smallest.UserKey, table.Largest.UserKey
		if !bytes.HasPrefix(first, keyBucket.Start) || !bytes.HasPrefix(last, keyBucket.Start) {
			continue
		}
		// A table that reaches further back holds a purge's removals, and to compact it would rewrite all that it spans.
		onlyNew := t.highest != nil && bytes.Compare(first, t.highest) > 0
		if onlyNew && table.Size >= settleBytesMin && len(t.queue) < settleQueueMax && bytes.Compare(first, last) < 0 {
			t.queue = append(t.queue, pebble.KeyRange{Start: bytes.Clone(first), End: bytes.Clone(last)})
		}
		if bytes.Compare(last, t.highest) > 0 {
			t.highest = bytes.Clone(last)
		}
	}
	if len(t.queue) > 0 && !t.running && s.use() == nil {
		t.running = true
		go s.settle()
	}
}

func (s *DB) settle() {
	defer s.done()
	for table, ok := s.settler.next(); ok && s.closing.Err() == nil; table, ok = s.settler.next() {
		_ = s.db.Compact(s.closing, table.Start, table.End, false) // a failure also comes as a background error
	}
}

func (t *settler) next() (table pebble.KeyRange, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.running = len(t.queue) > 0; t.running {
		table, t.queue = t.queue[0], t.queue[1:]
	}
	return table, t.running
}
