package backend

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sort"
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/sstable"
	"github.com/cockroachdb/pebble/v2/sstable/block"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/plinthdb/plinth/internal/format/keyspace"
)

const (
	// tablesOpenMax bounds the shortcut's file descriptors. It is enough for about 60 GiB.
	tablesOpenMax = 8192
	// Buffers are kept for buffersKept reads at once, unless a value has made them larger than bufferBytesMax.
	buffersKept, bufferBytesMax = 16, 64 << 10
)

// A shortcut reads rows of the key bucket straight from Pebble's tables, into buffers that are used again.
//
// Without cgo, each block that Pebble itself reads is garbage, many times the size of a small value.
// Every collection marks the whole index, so a list of cold values would cost the square of the store's size.
type shortcut struct {
	stale   atomic.Bool // Pebble has made a table since levels was listed
	buffers chan *block.BufferPool

	mu        sync.Mutex // never held while waiting for the disk
	levels    [][]listedTable
	open      map[uint64]*openTable // by file number
	deletions uint64                // counts the calls of forget
}

// A listedTable is one of a level's tables, which are in the order of their first keys.
type listedTable struct {
	number      uint64
	first, last []byte
	reach       []byte // the greatest last key so far; only in level 0 is that another table's
}

type openTable struct {
	*sstable.Reader
	users atomic.Int32 // the shortcut is one, until it forgets the table
}

func (t *openTable) release() {
	if t.users.Add(-1) == 0 {
		_ = t.Close() // it was only read
	}
}

// Guess is a cheaper Get that is nearly always right. It may miss a row, and it may return one that
// has been removed or written anew, so the caller must check the result and fall back on Get.
// The result is in buffer, if that has the room.
func (s *DB) Guess(at keyspace.RevisionKey, buffer []byte) []byte {
	if s.use() != nil {
		return nil
	}
	defer s.done()
	// Listing costs by the size of the store, and most rows are still where the last list has them.
	key := keyRow(at)
	value := s.search(key, buffer)
	if value == nil && s.shortcut.stale.Load() && s.shortcut.stale.Swap(false) {
		s.shortcut.list(s.db)
		value = s.search(key, buffer)
	}
	return value
}

func (s *DB) search(key, buffer []byte) []byte {
	c := &s.shortcut
	c.mu.Lock()
	levels := c.levels
	c.mu.Unlock()
	// A row is written once and then sinks. What lies above it is mostly the removals of its neighbours.
	for _, level := range slices.Backward(levels) {
		i := sort.Search(len(level), func(i int) bool { return bytes.Compare(level[i].first, key) > 0 })
		for i--; i >= 0 && bytes.Compare(level[i].reach, key) >= 0; i-- {
			if bytes.Compare(level[i].last, key) < 0 {
				continue
			}
			if value := s.readTable(level[i].number, key, buffer); value != nil {
				return value
			}
		}
	}
	return nil
}

func (c *shortcut) list(db *pebble.DB) {
	tables, err := db.SSTables(pebble.WithKeyRangeFilter(keyBucket.Start, keyBucket.End))
	if err != nil { // one has just been deleted
		c.stale.Store(true)
		return
	}
	levels := make([][]listedTable, len(tables))
	for i, infos := range tables {
		for _, t := range infos {
			levels[i] = append(levels[i], listedTable{number: uint64(t.BackingSSTNum), first: t.Smallest.UserKey, last: t.Largest.UserKey})
		}
		slices.SortFunc(levels[i], func(a, b listedTable) int { return bytes.Compare(a.first, b.first) })
		var reach []byte
		for j := range levels[i] {
			if t := &levels[i][j]; bytes.Compare(t.last, reach) > 0 {
				reach = t.last
			}
			levels[i][j].reach = reach
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.levels = levels
}

// readTable returns nil after any error too, which Get will then meet and report.
func (s *DB) readTable(number uint64, key, buffer []byte) (value []byte) {
	table := s.acquire(number)
	if table == nil {
		return nil
	}
	defer table.release()
	var buffers *block.BufferPool
	select {
	case buffers = <-s.shortcut.buffers:
	default:
		buffers = &block.BufferPool{}
		buffers.Init(4)
	}
	it, err := table.NewPointIter(context.Background(), sstable.IterOptions{
		Env: sstable.ReadEnv{Block: block.ReadEnv{BufferPool: buffers}}, ReaderProvider: sstable.MakeTrivialReaderProvider(table.Reader),
	})
	if err == nil {
		if row := it.SeekGE(key, 0); row != nil && row.Kind() != pebble.InternalKeyKindDelete && bytes.Equal(row.K.UserKey, key) {
			if stored, _, err := row.Value(nil); err == nil {
				value = append(buffer[:0], stored...)
			}
		}
		_ = it.Close()
	}
	if len(value) <= bufferBytesMax {
		select {
		case s.shortcut.buffers <- buffers:
			return value
		default:
		}
	}
	buffers.Release()
	return value
}

// acquire returns a table that the caller must release, or nil.
func (s *DB) acquire(number uint64) *openTable {
	c := &s.shortcut
	c.mu.Lock()
	table, deletions, full := c.open[number], c.deletions, len(c.open) >= tablesOpenMax
	if table != nil {
		table.users.Add(1)
	}
	c.mu.Unlock()
	if table != nil || full {
		return table
	}
	reader, err := s.openTable(number)
	if err != nil {
		return nil
	}
	table = &openTable{Reader: reader}
	table.users.Add(1)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open[number] == nil && c.deletions == deletions { // a file that is kept open keeps its space
		table.users.Add(1)
		c.open[number] = table
	}
	return table
}

func (s *DB) openTable(number uint64) (*sstable.Reader, error) {
	file, err := s.options.FS.Open(s.options.FS.PathJoin(s.options.Dir, fmt.Sprintf("%06d.sst", number)), vfs.RandomReadsOption)
	if err != nil {
		return nil, err
	}
	readable, err := sstable.NewSimpleReadable(file)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	reader, err := sstable.NewReader(context.Background(), readable, s.tableOptions)
	if err != nil {
		return nil, errors.Join(err, readable.Close())
	}
	return reader, nil
}

// forget is told of a table whose file has been deleted.
func (c *shortcut) forget(number uint64) {
	c.stale.Store(true)
	c.mu.Lock()
	table := c.open[number]
	delete(c.open, number)
	c.deletions++
	c.mu.Unlock()
	if table != nil {
		table.release()
	}
}

// close is for when Pebble is closed, and no call is under way.
func (c *shortcut) close() {
	for number := range c.open {
		c.forget(number)
	}
	for len(c.buffers) > 0 {
		(<-c.buffers).Release()
	}
}
