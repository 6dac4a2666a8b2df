// Package wal owns the Raft log on disk: checksummed segments that hold one record
// per group commit. It is read at start-up, and for followers that need entries which have left memory.
//
// The log may have a second directory. A record whose directory stalls is written again on
// the other, and recovery merges the two by sequence number.
package wal

import (
	"cmp"
	"errors"
	"io/fs"
	"math"
	"slices"
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

// Options say where a log is.
type Options struct {
	FS           disk.FS
	Dir          string
	FailoverDir  string // empty for none
	ID           uint64 // tells this log's segments from any other's
	SegmentBytes int    // zero for the default
	// From leaves the entries below it out of the Contents, but for the last: see Log.Load.
	From raftlog.Index
	// Moved, if set, is told when records start to go to the other directory.
	Moved func(from, to string)
}

// LastOnly is the From of a caller that will Load what it needs, once it knows what that is.
const LastOnly = raftlog.Index(math.MaxUint64)

const (
	defaultSegmentBytes = 16 << 20
	// A run starts with a small segment, so that it can on a nearly full disk, and a crash loop fills none.
	firstSegmentBytes = 64 << 10
	// failoverAfter is well above a healthy sync, and well below what a client notices.
	failoverAfter = 50 * time.Millisecond
	// failbackAfter spaces the tries of a disk that has stalled, each of which may cost failoverAfter.
	failbackAfter = 5 * time.Second
	// marksMax bounds the marks of a long log. With fewer of them, it is only cut in larger steps.
	marksMax = 1 << 16
)

// A Log appends records. It is for one goroutine, except where a method says otherwise.
//
// Each record is synced before the next is written, so only the last can be torn, and any valid
// record after a bad one proves damage. Each also says from which record on the log is still
// needed, so giving up the front of the log is as atomic as adding to its end.
//
// After an error the Log refuses every record: what a failed sync has left on disk is unknown.
type Log struct {
	last      record // without its entries
	dirs      []*logDir
	marks     []mark // of the records from last.keepFrom on that hold entries
	options   Options
	stretches stretches
	scattered bool // recovery needed a record that only the second directory has
	// note is the last one set, and noteSeq the record that holds it, or zero if none does yet.
	note    []byte
	noteSeq uint64
	started bool  // this run has made its segments
	err     error // the first

	// Only with two directories. A busy directory belongs to the goroutine that writes to it.
	active  int
	movedAt time.Time
	busy    [2]bool
	since   [2]time.Time // when each became busy
	written chan outcome

	stopTending func() // nil unless TendInBackground has been called
}

// A mark says that no record up to seq holds an entry above highest.
type mark struct{ seq, highest uint64 }

type outcome struct {
	place int
	seq   uint64
	err   error
}

func newLog(o Options) *Log {
	l := &Log{options: o, written: make(chan outcome, 2)}
	for i, dir := range []string{o.Dir, o.FailoverDir} {
		if dir != "" {
			l.dirs = append(l.dirs, newLogDir(place{fs: o.FS, dir: dir, log: o.ID, number: uint64(i), segmentBytes: cmp.Or(o.SegmentBytes, defaultSegmentBytes)}))
		}
	}
	return l
}

// Create makes a log that holds state and entries, in an empty directory, and closes it.
func Create(o Options, state State, entries []*raftpb.Entry) error {
	o.FailoverDir = "" // it joins when the log is opened
	l := newLog(o)
	l.last.keepFrom = 1
	return errors.Join(l.start(state, entries), l.Close())
}

// Open reads a log, and readies it for more records. It adds none, so a start that is refused
// afterwards leaves the log's count of records as it was.
func Open(o Options) (*Log, Contents, error) {
	l := newLog(o)
	contents, err := l.recover(true)
	if err != nil {
		return nil, contents, err
	}
	return l, contents, nil
}

// RetireFailover makes a closed log whole in its first directory, and removes the second.
func RetireFailover(o Options) error { return retireFailover(o, 0) }

// retireFailover leaves out the entries below cut, if it has to copy any.
func retireFailover(o Options, cut raftlog.Index) error {
	o.From = cut
	l := newLog(o)
	contents, err := l.recover(true)
	if err != nil {
		return err
	}
	l.dirs, l.last.heads[1] = l.dirs[:1], 0
	if !l.scattered {
		contents.Entries = nil // the first directory has every record already
	} else {
		l.last.keepFrom = l.last.seq + 1
		contents.Entries = slices.DeleteFunc(contents.Entries, func(e *raftpb.Entry) bool { return raftlog.PositionOf(e).Index < cut })
	}
	if err := errors.Join(l.start(contents.State, contents.Entries), l.Close()); err != nil {
		return err
	}
	// Were the old segments to stay, that disk could later pass for one that has taken its place.
	// The rename keeps a crash from leaving a part of them, which would look like damage.
	retired := o.FailoverDir + ".retired"
	if err := o.FS.RemoveAll(retired); err != nil {
		return err
	}
	if err := disk.Rename(o.FS, o.FailoverDir, retired); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return o.FS.RemoveAll(retired)
}

// start gives each directory a new segment, and writes the same first record to each.
func (l *Log) start(state State, entries []*raftpb.Entry) error {
	for i, d := range l.dirs {
		if err := disk.MakeDir(d.fs, d.dir); err != nil {
			return err
		}
		first, err := d.stock.first(l.last.seq + 1)
		if err == nil {
			err = d.begin(first)
		}
		if err != nil {
			return err
		}
		l.last.heads[i] = d.head()
	}
	l.started = true
	r := l.next(state, entries)
	for _, d := range l.dirs {
		d.load(&r)
		if err := d.write(r.seq, r.keepFrom); err != nil {
			return err
		}
	}
	l.stretches.add(l.dirs[0].wrote, entries)
	return nil
}

// Append makes state and entries durable, together or not at all. The entries replace any earlier
// ones from their first index on; a new generation replaces all earlier ones.
//
// Until another record follows it, damage to a record cannot be told from a torn write.
// So a caller that goes idle, or stops, appends one without entries.
func (l *Log) Append(state State, entries []*raftpb.Entry) error {
	if l.err == nil {
		l.err = l.append(state, entries)
	}
	return l.err
}

func (l *Log) append(state State, entries []*raftpb.Entry) error {
	if !l.started {
		return l.start(state, entries)
	}
	// Writes that have ended are taken in first, so that the record names the segments that they reached.
	for len(l.written) > 0 {
		if err := l.collect(<-l.written); err != nil {
			return err
		}
	}
	r := l.next(state, entries)
	if len(l.dirs) > 1 {
		return l.appendToEither(&r)
	}
	d := l.dirs[0]
	d.load(&r)
	if err := d.write(r.seq, r.keepFrom); err != nil {
		return err
	}
	l.stretches.add(d.wrote, entries)
	return nil
}

func (l *Log) next(state State, entries []*raftpb.Entry) record {
	l.last.seq++
	if state.Generation != l.last.Generation {
		l.last.keepFrom, l.marks = l.last.seq, nil
		l.stretches.cut(math.MaxUint64)
	}
	l.last.State = state
	r := l.last
	r.entries = entries
	if l.noteSeq < r.keepFrom { // it is new, or the record that held it has been given up
		r.note, l.noteSeq = l.note, r.seq
	}
	l.mark(&r)
	return r
}

func (l *Log) mark(r *record) {
	if len(r.entries) == 0 {
		return
	}
	highest := r.entries[len(r.entries)-1].GetIndex()
	if len(l.marks) > 0 {
		highest = max(highest, l.marks[len(l.marks)-1].highest)
	}
	if len(l.marks) == marksMax {
		for i := range marksMax / 2 {
			l.marks[i] = l.marks[2*i+1]
		}
		l.marks = l.marks[:marksMax/2]
	}
	l.marks = append(l.marks, mark{r.seq, highest})
}

// SetNote has the next record carry a few bytes, which the log then keeps until they are replaced.
// They cost no sync of their own, and a copy of the log is never older or newer than its note.
func (l *Log) SetNote(note []byte) { l.note, l.noteSeq = note, 0 }

// Records returns how many records the log has ever held. Only a log that is set back counts less than it did.
func (l *Log) Records() uint64 { return l.last.seq }

// Cut gives up the entries below index, which the backend must hold durably.
// Their segments are retired when the next record is written.
func (l *Log) Cut(index raftlog.Index) {
	l.stretches.cut(index)
	for len(l.marks) > 0 && l.marks[0].highest < uint64(index) {
		l.last.keepFrom, l.marks = l.marks[0].seq+1, l.marks[1:]
	}
}

// appendToEither returns as soon as either directory holds r.
//
// The record goes to the active directory first. If that has not finished after failoverAfter, it
// goes to the other too, and whichever finishes first becomes the active one. A write that has
// stalled is never cancelled: its directory stays busy until the write returns, and takes nothing
// meanwhile. So each directory has gaps, and recovery fills them from the other.
func (l *Log) appendToEither(r *record) error {
	first := l.active
	if first == 1 && time.Since(l.movedAt) > failbackAfter {
		first, l.movedAt = 0, time.Now()
	}
	var sent [2]bool
	patience := failoverAfter
	if l.busy[first] { // with a record that the other directory finished sooner, which need not mean a stall
		patience -= time.Since(l.since[first])
	}
	stalled := patience <= 0
	timer := time.NewTimer(patience)
	defer timer.Stop()
	for {
		for i, d := range l.dirs {
			if sent[i] || l.busy[i] { // a busy one belongs to its goroutine
				continue
			}
			// A directory at rest also gets the record if that lets it remove old segments, or if it has
			// no entries: an old copy of either directory then shows as a gap before the other's last record.
			if i == first || stalled || len(r.entries) == 0 || d.needless(r.keepFrom) {
				sent[i], l.busy[i], l.since[i] = true, true, time.Now()
				d.load(r)
				go func(seq, keepFrom uint64) { l.written <- outcome{i, seq, d.write(seq, keepFrom)} }(r.seq, r.keepFrom)
			}
		}
		select {
		case <-timer.C:
			stalled = true
		case done := <-l.written:
			if err := l.collect(done); err != nil {
				return err
			}
			if done.seq != r.seq {
				continue
			}
			if done.place != l.active && (stalled || done.place == first) {
				if l.options.Moved != nil {
					l.options.Moved(l.dirs[l.active].dir, l.dirs[done.place].dir)
				}
				l.active, l.movedAt = done.place, time.Now()
			}
			l.stretches.add(l.dirs[done.place].wrote, r.entries)
			return nil
		}
	}
}

func (l *Log) collect(done outcome) error {
	l.busy[done.place], l.last.heads[done.place] = false, l.dirs[done.place].head()
	return done.err
}

// Finish seals the log with one more record, and closes it. All of it is then in the first
// directory, so a member that has stopped cleanly does not depend on its second disk.
// The backend must durably hold the entries up to flushed.
func (l *Log) Finish(flushed raftlog.Index) error {
	if err := errors.Join(l.Append(l.last.State, nil), l.Close()); err != nil || len(l.dirs) == 1 {
		return err
	}
	return retireFailover(l.options, flushed)
}

// Close waits for any write that is still stalled, and closes the files.
func (l *Log) Close() (err error) {
	for l.busy[0] || l.busy[1] {
		err = errors.Join(err, l.collect(<-l.written))
	}
	if l.stopTending != nil {
		l.stopTending()
	}
	for _, d := range l.dirs {
		err = errors.Join(err, d.close())
	}
	return err
}
