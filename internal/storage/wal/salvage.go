package wal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"iter"
	"math"
	"slices"
	"syscall"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/raftlog"
)

// A Wreck is a log that may be damaged. It has every sound record that the segments hold: those
// after a bad one, and those that the log had given up but not yet removed. Nothing is written.
type Wreck struct {
	// State is that of the last sound record, or zero if there is none.
	State
	// Damage has a sentence for each thing that is wrong.
	Damage []string

	stretches stretches
	last      record           // without its entries
	lastEntry raftlog.Position // zero if there is none
	endLost   bool             // records may be missing after last
	trailing  uint64           // the records missing since lastEntry that may have held entries
}

// A run is sound records that follow each other, both in a segment and by their numbers.
type run struct {
	extent
	first, last uint64
}

// OpenWreck reads all of a log. Options.ID may be zero if it is not known.
func OpenWreck(ctx context.Context, o Options) (*Wreck, error) {
	w := &Wreck{}
	dirs := newLog(o).dirs
	var runs []run
	var heads [2]uint64
	var vouched uint64
	for i, d := range dirs {
		found, begun, firstSeq, err := w.surveyDir(ctx, d)
		if err != nil {
			return nil, err
		}
		runs, heads[i], vouched = append(runs, found...), begun, max(vouched, firstSeq)
	}
	slices.SortFunc(runs, func(a, b run) int { return cmp.Compare(a.first, b.first) })
	if err := w.follow(runs); err != nil {
		return nil, err
	}
	switch w.State = w.last.State; {
	case len(runs) == 0:
		w.loseEnd("%s holds no record of the log: if the member has a --wal-dir, pass it", o.Dir)
	case w.last.heads[1] != 0 && len(dirs) == 1:
		w.loseEnd("%s is only a part of the log: pass the member's --wal-failover-dir", o.Dir)
	case heads[0] < w.last.heads[0] || heads[1] < w.last.heads[1]:
		w.loseEnd("%s or %s is empty or an old copy", o.Dir, o.FailoverDir)
	case vouched > w.last.seq+1:
		w.loseEnd("%s: the records after number %d cannot be read", o.Dir, w.last.seq)
	}
	return w, nil
}

func (w *Wreck) loseEnd(format string, args ...any) {
	w.endLost, w.Damage = true, append(w.Damage, fmt.Sprintf(format, args...))
}

// surveyDir finds the sound records of one directory, and the newest segment that has been begun.
func (w *Wreck) surveyDir(ctx context.Context, d *logDir) (runs []run, begun, vouched uint64, _ error) {
	numbers, marked, err := d.segmentFiles()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, 0, 0, err
	}
	var unread uint64 // the newest segment that may hold more than was found
	for _, number := range numbers {
		found, header, whole, err := w.survey(d, number, number <= marked)
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return nil, 0, 0, err
		}
		runs, vouched = append(runs, found...), max(vouched, header.firstSeq)
		if number > marked && header.number != number {
			continue // a crash cut its making short
		}
		if len(found) > 0 || header.firstSeq > 0 {
			begun = number
		}
		if !whole && number <= marked {
			unread = number
		}
	}
	if missing := missingAfter(begun, marked, numbers); missing != 0 {
		w.loseEnd("%s: a segment at the end of the log is missing", d.path(missing))
	} else if unread >= max(begun, 1) {
		w.loseEnd("%s: a segment at the end of the log cannot be read to its end", d.path(unread))
	}
	return runs, begun, vouched, nil
}

// survey finds the sound records of one segment.
func (w *Wreck) survey(d *logDir, number uint64, finished bool) (runs []run, _ segmentHeader, whole bool, _ error) {
	path := d.path(number)
	data, whole, err := d.readLeniently(extent{segment: number, end: math.MaxInt})
	if err != nil {
		return nil, segmentHeader{}, false, err
	}
	header, sound := parseSegmentHeader(data)
	if sound && d.log != 0 && header.log != d.log {
		return nil, header, false, fmt.Errorf("%s belongs to the log of another member or data directory", path)
	} else if !sound {
		header.salt = saltOf(data)
	}
	if !sound && finished {
		w.Damage = append(w.Damage, path+": the segment's header fails its checksum")
	}
	for offset := segmentHeaderBytes; offset < len(data); {
		seq, payload, ok := payloadAt(data, header.salt, offset)
		if !ok {
			offset += alignment
			continue
		}
		end := offset + recordHeaderBytes + aligned(len(payload))
		if n := len(runs) - 1; n >= 0 && runs[n].end == offset && runs[n].last+1 == seq {
			runs[n].end, runs[n].last = end, seq
		} else {
			runs = append(runs, run{extent{d, number, header.salt, offset, end}, seq, seq})
		}
		offset = end
	}
	return runs, header, whole && uint64(len(data)) >= header.size && (sound || len(runs) > 0), nil
}

// saltOf returns the salt with which the header of a segment's first record would be sound. It runs
// the checksum backwards. The record's other checksum, and every later record, then confirm it or not.
func saltOf(data []byte) uint32 {
	if len(data) < segmentHeaderBytes+recordHeaderBytes {
		return 0
	}
	header := data[segmentHeaderBytes:][:recordHeaderBytes]
	sum := ^le.Uint32(header)
	for _, b := range slices.Backward(header[4:]) {
		for range 8 {
			if sum>>31 == 1 {
				sum = (sum^crc32.Castagnoli)<<1 | 1
			} else {
				sum <<= 1
			}
		}
		sum ^= uint32(b)
	}
	return ^sum ^ segmentHeaderBytes
}

// readLeniently reads as much of an extent as the file has, with zeros for the pages that the disk refuses.
func (l *logDir) readLeniently(at extent) (data []byte, whole bool, _ error) {
	const pageBytes = 4096
	file, err := l.fs.Open(l.path(at.segment))
	if err != nil {
		return nil, false, err
	}
	defer func() { _ = file.Close() }() // it was only read
	info, err := file.Stat()
	if err != nil {
		return nil, false, err
	}
	data, whole = make([]byte, max(min(at.end, int(info.Size()))-at.offset, 0)), true
	for done := 0; done < len(data); {
		n, err := file.ReadAt(data[done:], int64(at.offset+done))
		if done += n; done < len(data) && !errors.Is(err, syscall.EIO) && !errors.Is(err, io.EOF) {
			return nil, false, fmt.Errorf("read %s: %w", l.path(at.segment), err)
		} else if done < len(data) {
			done, whole = done+pageBytes-(at.offset+done)%pageBytes, false
		}
	}
	return data, whole, nil
}

// follow goes through the records in order, and notes where the entries are that no later record has replaced.
func (w *Wreck) follow(runs []run) error {
	type gap struct {
		before uint64
		text   string
	}
	var gaps []gap
	var previous extent
	for _, run := range runs {
		if run.last <= w.last.seq {
			continue
		}
		path := run.dir.path(run.segment)
		data, _, err := run.dir.readLeniently(run.extent)
		if err != nil {
			return err
		}
		for at := run.extent; at.offset < run.end; at.offset = at.end {
			seq, payload, ok := payloadOf(data[min(at.offset-run.offset, len(data)):], at.salt, at.offset)
			if !ok {
				return fmt.Errorf("%s does not read the same twice: copy the directory to a sound disk, and salvage the copy", path)
			}
			if at.end = at.offset + recordHeaderBytes + aligned(len(payload)); seq <= w.last.seq {
				continue
			}
			r, err := parseRecord(seq, payload)
			if err != nil {
				return fmt.Errorf("%s: the record at offset %d: %w", path, at.offset, err)
			}
			if missing := seq - w.last.seq - 1; missing > 0 {
				gaps = append(gaps, gap{seq, fmt.Sprintf("%s: records %d to %d, before offset %d, cannot be read", path, w.last.seq+1, seq-1, at.offset)})
				beside := previous.dir == at.dir && previous.segment == at.segment
				if onlySeals := beside && uint64(at.offset-previous.end) == missing*(recordHeaderBytes+payloadFixedBytes); !onlySeals {
					w.skip(missing, r.Term)
				}
			}
			w.take(r, at)
			previous = at
		}
	}
	for _, g := range gaps {
		if g.before > w.last.keepFrom {
			w.Damage = append(w.Damage, g.text)
		}
	}
	return nil
}

// skip passes over missing records, which come before one of the given term. If another leader has
// come since the last entry, they may have replaced whatever was not committed.
func (w *Wreck) skip(missing uint64, term raftlog.Term) {
	w.trailing += missing
	if w.lastEntry.Term == term || w.lastEntry.Index <= w.last.Commit {
		return
	}
	all := slices.DeleteFunc(w.stretches.all, func(s stretch) bool { return s.first > w.last.Commit })
	if len(all) > 0 {
		all[len(all)-1].last = min(all[len(all)-1].last, w.last.Commit)
	}
	w.stretches.all = all
}

func (w *Wreck) take(r record, at extent) {
	if r.Generation != w.last.Generation {
		w.stretches.all, w.lastEntry = nil, raftlog.Position{}
	}
	if n := len(r.entries); n > 0 {
		w.stretches.add(at, r.entries)
		w.lastEntry, w.trailing = raftlog.PositionOf(r.entries[n-1]), 0
	}
	r.entries, r.note = nil, nil
	w.last = r
}

// Disown is for a log whose backend has been replaced by a record that is lost. None of its entries apply to the new one.
func (w *Wreck) Disown() { w.stretches.all, w.endLost = nil, true }

// Entries yields the entries after the given one, in order. Their indexes skip those that are lost.
func (w *Wreck) Entries(after raftlog.Index) iter.Seq2[*raftpb.Entry, error] {
	return func(yield func(*raftpb.Entry, error) bool) {
		for _, s := range w.stretches.all {
			if s.last <= after {
				continue
			}
			entries, err := s.read(max(s.first, after+1))
			if err != nil {
				yield(nil, err)
				return
			}
			for _, e := range entries {
				if !yield(e, nil) {
					return
				}
			}
		}
	}
}

// EndsAt reports whether the log is sure to have held nothing after an entry, which is the last of
// Entries or, if that is later, the last that the backend holds.
func (w *Wreck) EndsAt(last raftlog.Index) bool {
	// A backend that goes beyond the sound entries has those of the record that is missing.
	accounted := w.trailing == 0 || w.trailing == 1 && last > w.lastEntry.Index
	return !w.endLost && accounted && last >= max(w.Commit, w.lastEntry.Index)
}
