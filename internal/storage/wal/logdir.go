package wal

import (
	"errors"
	"fmt"
	"sync"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/plinthdb/plinth/internal/storage/disk"
)

// A logDir is the segments in one directory. It syncs each record before it writes the next, so
// only its last record can be torn. It never appends to a segment of an earlier run.
//
// It writes whole blocks over blocks that have been written before, and leaves all else to its
// stock. So a sync needs neither a read nor the file system's journal, which waits for everybody's data.
type logDir struct {
	place
	stock stock

	mu       sync.Mutex // held to change segments, and by Scrub to read it
	segments []segment  // those that have been begun, oldest first

	file   vfs.File // the last of segments, once this run has begun one
	offset int
	// buffer starts at a block's edge, in memory and in the file. It holds what the file has from
	// there to offset, and then the record that load has put in it, if any.
	buffer []byte
	wrote  extent // the last record written
}

// A place is one of a log's directories. It never changes.
type place struct {
	fs           disk.FS
	dir          string
	log, number  uint64
	segmentBytes int
}

type segment struct {
	segmentHeader
	lastSeq uint64
	end     int // of its last durable record
}

func newLogDir(p place) *logDir { return &logDir{place: p, stock: newStock(p)} }

func segmentName(number uint64) string { return fmt.Sprintf("%016d.log", number) }

func (p place) path(number uint64) string { return p.fs.PathJoin(p.dir, segmentName(number)) }

// blockBytes is the unit of writing. It is less than a disk's only for the tiny segments of tests.
func (p place) blockBytes() int { return min(disk.BlockBytes, aligned(p.segmentBytes/8)) }

func (p place) wholeBlocks(n int) int {
	return (n + p.blockBytes() - 1) / p.blockBytes() * p.blockBytes()
}

// head returns the number of the newest segment that has been begun.
func (l *logDir) head() uint64 {
	if len(l.segments) == 0 {
		return 0
	}
	return l.segments[len(l.segments)-1].number
}

// load copies the record for the next write.
func (l *logDir) load(r *record) {
	// The record may move to another segment, behind its header, and is padded to a block's edge.
	need := len(l.buffer) + r.bytesMax() + segmentHeaderBytes + disk.BlockBytes
	if oversized := cap(l.buffer) > max(4*need, l.segmentBytes/4); oversized || cap(l.buffer) < need {
		l.buffer = append(disk.AlignedBytes(need + need/2)[:0], l.buffer...)
	}
	l.buffer = r.appendTo(l.buffer)
}

// write makes the loaded record durable, and then gives up the segments that it makes needless.
func (l *logDir) write(seq, keepFrom uint64) error {
	size := len(l.buffer) - l.offset%l.blockBytes()
	if room := int(l.segments[len(l.segments)-1].size); l.offset > segmentHeaderBytes && l.offset+size > room {
		// Segments that are waited for double in size, so the first waits are short and there are few.
		next, err := l.stock.take(max(2*room, l.segmentBytes/16, segmentHeaderBytes+size))
		if err == nil {
			err = l.begin(next)
		}
		if err != nil {
			return err
		}
	}
	current, carried := l.segments[len(l.segments)-1], len(l.buffer)-size
	setHeaderChecksum(l.buffer[carried:], current.salt, l.offset)
	blocks := l.buffer[:l.wholeBlocks(len(l.buffer))]
	clear(blocks[len(l.buffer):])
	if _, err := l.file.WriteAt(blocks, int64(l.offset-carried)); err != nil {
		return fmt.Errorf("write %s: %w", l.path(current.number), err)
	}
	if err := l.file.SyncData(); err != nil {
		return fmt.Errorf("sync %s: %w", l.path(current.number), err)
	}
	l.wrote = extent{l, current.number, current.salt, l.offset, l.offset + size}
	l.offset = l.wrote.end
	l.buffer = append(l.buffer[:0], l.buffer[len(l.buffer)-l.offset%l.blockBytes():]...)

	l.mu.Lock()
	defer l.mu.Unlock()
	l.segments[len(l.segments)-1] = segment{current.segmentHeader, seq, l.offset}
	for l.needless(keepFrom) {
		l.stock.retire(l.segments[0])
		l.segments = l.segments[1:]
	}
	return nil
}

func (l *logDir) needless(keepFrom uint64) bool {
	return len(l.segments) > 1 && l.segments[0].lastSeq < keepFrom
}

// begin makes next the segment that takes records, the loaded one first.
func (l *logDir) begin(next spare) error {
	err := l.closeFile()
	loaded, carried := l.buffer[l.offset%l.blockBytes():], segmentHeaderBytes%l.blockBytes()
	if cap(l.buffer) == 0 {
		l.buffer = disk.AlignedBytes(disk.BlockBytes)
	}
	l.buffer = l.buffer[:carried+len(loaded)]
	copy(l.buffer[carried:], loaded)
	copy(l.buffer, next.header.encode()[segmentHeaderBytes-carried:])
	l.file, l.offset = next.file, segmentHeaderBytes
	l.mu.Lock()
	defer l.mu.Unlock()
	l.segments = append(l.segments, segment{segmentHeader: next.header, end: l.offset})
	return err
}

func (l *logDir) closeFile() error {
	if l.file == nil {
		return nil
	}
	file := l.file
	l.file = nil
	return file.Close()
}

func (l *logDir) close() error { return errors.Join(l.stock.close(), l.closeFile()) }
