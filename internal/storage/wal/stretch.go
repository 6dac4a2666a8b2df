package wal

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"sort"
	"sync"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

// stretchBytes is the size past which a stretch takes no more records.
const stretchBytes = 1 << 20

// An extent is where some whole records lie.
type extent struct {
	dir         *logDir
	segment     uint64
	salt        uint32
	offset, end int
}

// A stretch is adjacent records whose entries follow each other, so that it holds none twice.
type stretch struct {
	extent
	// first ≤ last. The records may hold earlier entries, since cut, and later ones, since replaced.
	first, last raftlog.Index
	before      int64 // the size of all earlier stretches, those that are gone included
}

func (s stretch) after() int64 { return s.before + int64(s.end-s.offset) }

// stretches says where each entry of the log is. It costs under a hundred bytes of memory for
// each megabyte, so a log may be far larger than memory. Its lock is never held over a call to a disk.
type stretches struct {
	mu  sync.Mutex
	all []stretch // each starts at the entry after the last of the one before
}

// add notes a durable record.
func (s *stretches) add(at extent, entries []*raftpb.Entry) {
	if len(entries) == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	next := stretch{extent: at, first: raftlog.PositionOf(entries[0]).Index, last: raftlog.PositionOf(entries[len(entries)-1]).Index}
	for len(s.all) > 0 && s.all[len(s.all)-1].first >= next.first {
		s.all = s.all[:len(s.all)-1]
	}
	if len(s.all) > 0 {
		last := &s.all[len(s.all)-1]
		adjacent := last.dir == at.dir && last.segment == at.segment && last.end == at.offset
		if adjacent && last.last < next.first && last.end-last.offset < min(stretchBytes, at.dir.segmentBytes/4) {
			last.end, last.last = at.end, next.last
			return
		}
		last.last, next.before = min(last.last, next.first-1), last.after()
	}
	s.all = append(s.all, next)
}

// cut forgets the entries below index.
func (s *stretches) cut(index raftlog.Index) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.all = s.all[s.searchLocked(index):]; len(s.all) > 0 {
		s.all[0].first = max(s.all[0].first, index)
	}
}

// searchLocked returns the place of the first stretch that reaches index.
func (s *stretches) searchLocked(index raftlog.Index) int {
	return sort.Search(len(s.all), func(i int) bool { return s.all[i].last >= index })
}

func (s *stretches) find(index raftlog.Index) (_ stretch, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := s.searchLocked(index); i < len(s.all) && s.all[i].first <= index {
		return s.all[i], true
	}
	return stretch{}, false
}

// bounds returns the first entry and the last, or zeros.
func (s *stretches) bounds() (first, last raftlog.Index) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.all) == 0 {
		return 0, 0
	}
	return s.all[0].first, s.all[len(s.all)-1].last
}

// Bytes returns about how much of the disk the log's entries take.
// Any goroutine may call it, and it waits for no disk.
func (l *Log) Bytes() int64 {
	s := &l.stretches
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.all) == 0 {
		return 0
	}
	return s.all[len(s.all)-1].after() - s.all[0].before
}

// Reach returns the lowest entry from which the log takes about bytesMax up to another entry, or
// up to its end if that comes sooner. It is zero if the log has no entries.
// Any goroutine may call it, and it waits for no disk.
func (l *Log) Reach(through raftlog.Index, bytesMax int64) raftlog.Index {
	s := &l.stretches
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.all) == 0 {
		return 0
	}
	end := min(s.searchLocked(through), len(s.all)-1)
	return s.all[sort.Search(end, func(i int) bool { return s.all[end].before-s.all[i].before <= bytesMax })].first
}

// ErrNotHeld means that an entry has been cut, or replaced by a snapshot, or is not yet durable.
var ErrNotHeld = errors.New("the log does not hold the entry")

// Entries reads the entry at from, and those after it that come with the same read of the disk:
// about a megabyte, or one large record. Any goroutine may call it.
func (l *Log) Entries(from raftlog.Index) ([]*raftpb.Entry, error) {
	s, found := l.stretches.find(from)
	if !found {
		return nil, ErrNotHeld
	}
	entries, err := s.read(from)
	if err == nil {
		return entries, nil
	}
	if now, found := l.stretches.find(from); !found || now.dir != s.dir || now.segment != s.segment {
		return nil, ErrNotHeld // the segment has been retired meanwhile, and removed or written over
	} else if errors.Is(err, fs.ErrNotExist) {
		return nil, disk.Damaged(s.dir.path(s.segment), "the segment is missing")
	}
	return nil, err
}

func (s stretch) read(from raftlog.Index) (entries []*raftpb.Entry, _ error) {
	path := s.dir.path(s.segment)
	file, err := s.dir.fs.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	data := make([]byte, s.end-s.offset)
	if n, err := file.ReadAt(data, int64(s.offset)); n < len(data) && errors.Is(err, io.EOF) {
		return nil, disk.Damaged(path, "the file has been cut to less than %d bytes", s.end)
	} else if n < len(data) {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	for offset := s.offset; offset < s.end; {
		seq, payload, ok := payloadOf(data[offset-s.offset:], s.salt, offset)
		if !ok {
			return nil, disk.Damaged(path, "the record at offset %d fails its checksum", offset)
		}
		r, err := parseRecord(seq, payload)
		if err != nil {
			return nil, disk.Damaged(path, "the record at offset %d: %v", offset, err)
		}
		entries = append(entries, r.entries...)
		offset += recordHeaderBytes + aligned(len(payload))
	}
	entries = slices.DeleteFunc(entries, func(e *raftpb.Entry) bool {
		index := raftlog.PositionOf(e).Index
		return index < from || index > s.last
	})
	for _, e := range entries { // one that lives long must not keep the whole stretch in memory
		e.Data = bytes.Clone(e.Data)
	}
	return entries, nil
}

// Load reads every entry from the given one on. It always includes the log's last entry, by which
// the caller can tell a log that ends too soon. It must not run beside Append or Cut.
func (l *Log) Load(from raftlog.Index) (all []*raftpb.Entry, _ error) {
	first, last := l.stretches.bounds()
	for next := min(max(from, first), last); last != 0 && next <= last; {
		entries, err := l.Entries(next)
		if err != nil {
			return nil, err
		}
		all, next = append(all, entries...), next+raftlog.Index(len(entries))
	}
	return all, nil
}
