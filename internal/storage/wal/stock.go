package wal

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/plinthdb/plinth/internal/host/trickle"
	"github.com/plinthdb/plinth/internal/host/wake"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

const (
	// retiredMax bounds the segments that wait to be used again. The log gives up several at each cut.
	retiredMax = 4
	// A disk with room for fewer segments than this gets none ahead of need, and keeps none for later.
	roomySegments = 6
)

// A stock makes a directory's segments and disposes of them, which is all the work that needs the
// file system's journal. Whoever calls tend keeps one spare ready, so that the writer only has to
// take it. A writer that finds none makes it, or waits for the one under way,
// which may be cut short for it. Either way every block that it gets has been written before.
//
// A spare is a retired segment under a new number and salt, or else a new file that is filled with
// zeros. It is part of the log before it takes a record: durable, and marked as the newest.
type stock struct {
	place
	chores wake.Bell // rung when tend may have something to do
	// enough is set while somebody waits for a spare: to the size at which it is to be cut short.
	enough atomic.Int64
	// growing is set while a new file is made, which may wait for room.
	growing atomic.Bool

	working chan struct{} // holds a token while a segment is made
	newest  uint64        // the marked segment; it belongs to the holder of the token

	mu      sync.Mutex // never held over a call to a disk
	ready   *spare
	retired []segment // no longer read or written
	started bool      // this run has made a segment; until then recovery needs the retired ones too
	cramped bool      // the last try at a spare found no room, whatever the disk says that it has
	err     error     // the first; after a failed sync, one that succeeds proves nothing
}

// A spare is an open segment that has no records.
type spare struct {
	file   vfs.File
	header segmentHeader
}

func newStock(p place) stock {
	return stock{place: p, chores: wake.NewBell(), working: make(chan struct{}, 1)}
}

// first makes the segment with which a run begins. Every record before firstSeq must be durable.
func (s *stock) first(firstSeq uint64) (spare, error) {
	s.working <- struct{}{}
	defer func() { <-s.working }()
	made, err := s.create(firstSeq, min(s.segmentBytes, firstSegmentBytes))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.started = err == nil
	s.chores.Ring()
	return made, err
}

// take returns the next segment. If it has to wait for one, enough bytes will do.
func (s *stock) take(enough int) (spare, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ready == nil {
		s.mu.Unlock()
		s.enough.Store(int64(enough))
		err := s.prepare()
		s.enough.Store(0)
		s.mu.Lock()
		s.err = cmp.Or(s.err, err)
	}
	if s.err != nil {
		return spare{}, s.err
	}
	taken := *s.ready
	s.ready = nil
	s.chores.Ring()
	return taken, nil
}

// retire takes a segment that the log no longer needs.
func (s *stock) retire(old segment) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.retired = append(s.retired, old)
	s.chores.Ring()
}

// reusable leaves out a file that one large record has made longer than a segment.
func (s *stock) reusable(old segment) bool {
	return old.size == uint64(s.segmentBytes) && old.end <= s.segmentBytes
}

func (s *stock) roomy() bool {
	usage, err := s.fs.GetDiskUsage(s.dir)
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.cramped && (err != nil || usage.AvailBytes >= roomySegments*uint64(s.segmentBytes))
}

// tend does one chore, and reports whether there was one. An error comes from the next take.
func (s *stock) tend() (worked bool) {
	roomy := s.roomy()
	s.mu.Lock()
	idle := !s.started || s.err != nil
	wanted := s.ready == nil && (roomy || slices.ContainsFunc(s.retired, s.reusable))
	s.mu.Unlock()
	switch {
	case idle:
		return false
	case wanted:
		_ = s.prepare() // no record needs the room yet
		return true
	case roomy:
		return s.removeOne(retiredMax)
	default:
		return s.removeOne(0)
	}
}

// relieve gives up the retired segments if the disk has filled since the last chore. It runs beside
// tend, which may itself be waiting for their room.
func (s *stock) relieve() {
	s.mu.Lock()
	held := len(s.retired)
	s.mu.Unlock()
	switch {
	case held == 0:
	case len(s.working) == 0:
		s.chores.Ring()
	case s.growing.Load() && s.enough.Load() > 0, !s.roomy(): // the free space does not show a user's quota
		for s.removeOne(0) {
		}
	}
}

// removeOne removes a retired segment that is of no use, or else one of more than keep.
func (s *stock) removeOne(keep int) (removed bool) {
	old, found := s.pick(func(old segment) bool { return !s.reusable(old) || len(s.retired) > keep })
	if !found {
		return false
	}
	if err := s.fs.Remove(s.path(old.number)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.err = cmp.Or(s.err, err)
	}
	return true
}

// pick takes the oldest retired segment that fits. It calls fits with mu held.
func (s *stock) pick(fits func(segment) bool) (_ segment, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.retired, fits)
	if i < 0 || !s.started || s.err != nil {
		return segment{}, false
	}
	old := s.retired[i]
	s.retired = slices.Delete(s.retired, i, i+1)
	return old, true
}

// prepare returns once there is a spare, or s.err is set, or else with an errNoRoom.
func (s *stock) prepare() error {
	s.working <- struct{}{}
	defer func() { <-s.working }()
	s.mu.Lock()
	settled := s.ready != nil || s.err != nil
	s.mu.Unlock()
	if settled {
		return nil
	}
	var made spare
	err := fs.ErrNotExist
	if old, found := s.pick(s.reusable); found {
		made, err = s.reuse(old)
	}
	if errors.Is(err, fs.ErrNotExist) {
		s.growing.Store(true)
		made, err = s.create(0, s.segmentBytes)
		s.growing.Store(false)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cramped = errors.Is(err, errNoRoom); s.cramped {
		return err
	}
	if s.err = cmp.Or(s.err, err); err == nil {
		s.ready = &made
	}
	return nil
}

// errNoRoom means that a disk was found full before the segment was synced or marked, so another try is safe.
var errNoRoom = errors.New("no room for a segment of the log")

// abandon removes the unmarked segment that a full disk has cut short. It leaves any other error as it is.
func (s *stock) abandon(header segmentHeader, err error) error {
	if !disk.IsFull(err) {
		return err
	}
	_ = s.fs.Remove(s.path(header.number)) // or else the next try replaces it
	return fmt.Errorf("%w: %w", errNoRoom, err)
}

func (s *stock) nextHeader(salt uint32, firstSeq uint64, size int) segmentHeader {
	return segmentHeader{salt: salt, log: s.log, place: s.number, number: s.newest + 1, firstSeq: firstSeq, size: uint64(size)}
}

// create writes all of a new file, so that no record meets a full disk or changes the size, and so that
// a shorter file is known to be damaged. Nothing is preallocated, since one that is cut short would keep that room.
func (s *stock) create(firstSeq uint64, size int) (spare, error) {
	header := s.nextHeader(rand.Uint32(), firstSeq, size)
	file, err := s.fs.Create(s.path(header.number), vfs.WriteCategoryUnspecified)
	if err != nil {
		return spare{}, s.abandon(header, err)
	}
	return s.finish(spare{file, header}, 0)
}

// reuse leaves the old records in the file. None can pass for a new one, since the checksum of
// a record's header differs with the salt, and the file never gets the same salt twice.
func (s *stock) reuse(old segment) (spare, error) {
	header := s.nextHeader(old.salt+1, 0, s.segmentBytes)
	// The new name must be durable first: under the old one, the new header would be damage.
	if err := disk.Rename(s.fs, s.path(old.number), s.path(header.number)); err != nil {
		return spare{}, err
	}
	file, err := s.fs.OpenReadWrite(s.path(header.number), vfs.WriteCategoryUnspecified)
	if err != nil {
		return spare{}, err
	}
	return s.finish(spare{file, header}, old.end)
}

// finish makes a file part of the log. Its blocks up to written are known to have been written.
func (s *stock) finish(made spare, written int) (spare, error) {
	if s.blockBytes() == disk.BlockBytes {
		disk.BypassCache(made.file)
	}
	err := s.abandon(made.header, s.fill(&made, written))
	if err == nil {
		err = errors.Join(made.file.Sync(), disk.SyncDir(s.fs, s.dir))
	}
	if err == nil {
		err = s.markHead(made.header.number)
	}
	if err != nil {
		return spare{}, errors.Join(fmt.Errorf("create %s: %w", s.path(made.header.number), err), made.file.Close())
	}
	s.newest = made.header.number
	return made, nil
}

// fill writes zeros from an offset on, and then the header, with the size that they have reached.
func (s *stock) fill(made *spare, from int) error {
	const waitedForStepBytes = 4 << 20 // no record can queue behind it
	size := s.wholeBlocks(int(made.header.size))
	zeros := disk.AlignedBytes(min(size, trickle.StepBytes))
	for at := s.wholeBlocks(from); at < size; {
		end := size
		if enough := int(s.enough.Load()); enough > 0 {
			if end = min(size, s.wholeBlocks(enough)); at >= end {
				made.header.size = uint64(at)
				break
			} else if step := min(end-at, waitedForStepBytes); step > len(zeros) {
				zeros = disk.AlignedBytes(step)
			}
		}
		n, err := made.file.WriteAt(zeros[:min(len(zeros), end-at)], int64(at))
		if at += n; err == nil {
			_, err = made.file.SyncTo(int64(at)) // or the page cache would hand the disk all of it at once
		}
		if err != nil {
			return err
		}
	}
	copy(zeros, made.header.encode())
	_, err := made.file.WriteAt(zeros[:s.wholeBlocks(segmentHeaderBytes)], 0)
	return err
}

// close removes the retired segments. The spare stays, since it is marked as the newest.
func (s *stock) close() error {
	for s.removeOne(0) {
	}
	s.mu.Lock()
	ready, err := s.ready, s.err
	s.ready = nil
	s.mu.Unlock()
	if ready == nil {
		return err
	}
	return errors.Join(err, ready.file.Close())
}
