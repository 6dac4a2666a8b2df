package wal

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs/atomicfs"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/disk"
)

// Contents is what a log holds.
type Contents struct {
	State
	Entries []*raftpb.Entry // consecutive
}

// Read returns a closed log's contents, and changes nothing.
func Read(o Options) (Contents, error) { return newLog(o).recover(false) }

// A finding is what the segments of a log hold.
type finding struct {
	records []record
	// durable is the highest sequence number that a segment header vouches for, and witness is that segment.
	durable uint64
	witness string
}

// recover reads the lanes. With settle it also syncs them: a killed process may have left a
// record that is whole in the page cache, and not yet on disk.
func (l *Log) recover(settle bool) (contents Contents, err error) {
	var found finding
	for _, lane := range l.lanes {
		if err := lane.read(&found, settle); err != nil {
			return contents, err
		}
	}
	records := found.records
	slices.SortStableFunc(records, func(a, b record) int { return cmp.Compare(a.seq, b.seq) })
	records = slices.CompactFunc(records, func(a, b record) bool { return a.seq == b.seq })
	dir := l.lanes[0].dir
	if len(records) == 0 {
		return contents, disk.Damaged(dir, "the log has no record with a valid checksum")
	}
	l.last = records[len(records)-1]
	l.last.entries = nil
	if err := l.checkLanes(); err != nil {
		return contents, err
	}
	if l.last.seq < found.durable {
		return contents, disk.Damaged(dir, "record %d, synced before %s was made, is missing or fails its checksum", found.durable, found.witness)
	}

	want := l.last.keepFrom
	for _, r := range records {
		if r.seq < l.last.keepFrom {
			continue
		}
		if r.seq != want {
			return contents, disk.Damaged(dir, "records %d to %d are missing or fail their checksums; a segment may have been deleted", want, r.seq-1)
		}
		want++
		l.mark(&r)
		if contents.Entries, err = Extend(contents.Entries, r.entries); err != nil {
			return contents, disk.Damaged(dir, "record %d: %v", r.seq, err)
		}
	}
	contents.State = l.last.State
	return contents, nil
}

// Extend appends entries to log, in place of any that they overlap or precede.
func Extend(log, entries []*raftpb.Entry) ([]*raftpb.Entry, error) {
	if len(log) == 0 || len(entries) == 0 {
		return append(log, entries...), nil
	}
	first, next := log[0].GetIndex(), entries[0].GetIndex()
	if last := log[len(log)-1].GetIndex(); next > last+1 {
		return nil, fmt.Errorf("entry %d follows entry %d", next, last)
	}
	return append(log[:max(next, first)-first], entries...), nil
}

// checkLanes makes sure that each directory is as new as the other remembers it.
func (l *Log) checkLanes() error {
	if l.last.heads[1] != 0 && len(l.lanes) == 1 {
		return fmt.Errorf("the log in %s has a second directory, which may hold acknowledged writes: "+
			"pass it as --wal-failover-dir, or stop using it with `plinth retire-failover`", l.lanes[0].dir)
	}
	for i, lane := range l.lanes {
		if lane.head() < l.last.heads[i] {
			return fmt.Errorf("%s is missing, empty or an old copy: it should reach segment %d, and may lack acknowledged writes; "+
				"mount the right disk there", lane.dir, l.last.heads[i])
		}
	}
	return nil
}

func (l *lane) read(found *finding, settle bool) error {
	names, err := l.fs.List(l.dir)
	if errors.Is(err, fs.ErrNotExist) && l.number > 0 {
		return nil // checkLanes knows whether it should be there
	} else if err != nil {
		return fmt.Errorf("read the log: %w", err)
	}
	marked, err := atomicfs.ReadMarker(l.fs, l.dir, headMarker)
	if err != nil {
		return err
	}
	head, _ := strconv.ParseUint(marked, 10, 64) // with no marker, no segment is complete
	slices.Sort(names)
	for _, name := range names {
		number, err := strconv.ParseUint(strings.TrimSuffix(name, ".log"), 10, 64)
		if err != nil || name != segmentName(number) {
			continue
		}
		data, err := disk.ReadFile(l.fs, l.path(number))
		if err != nil {
			return err
		}
		if number > head {
			// A crash cut its making short, so it holds no record; or else the marker is wrong.
			header, _ := parseSegmentHeader(data)
			if _, _, used := payloadAt(data, header.salt, segmentHeaderBytes); used {
				return disk.Damaged(l.path(number), "the segment is newer than the marker file beside it says")
			}
			continue
		}
		if err := l.readSegment(number, data, found); err != nil {
			return err
		}
	}
	if l.head() != head {
		return disk.Damaged(l.path(head), "the newest segment of the log is missing")
	}
	if settle && head > 0 {
		return l.settle()
	}
	return nil
}

func (l *lane) settle() error {
	file, err := l.fs.OpenReadWrite(l.path(l.head()), "")
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close(), disk.SyncDir(l.fs, l.dir))
}

func (l *lane) readSegment(number uint64, data []byte, found *finding) error {
	path := l.path(number)
	header, ok := parseSegmentHeader(data)
	switch {
	case !ok:
		return disk.Damaged(path, "the segment's header fails its checksum")
	case header.log != l.log:
		return fmt.Errorf("%s belongs to the log of another member or data directory; check --wal-dir and --wal-failover-dir", path)
	case header.lane != l.number:
		return fmt.Errorf("%s is in the wrong place: the log's first and second directories are swapped", path)
	case header.number != number:
		return disk.Damaged(path, "the file holds segment %d", header.number)
	}
	if header.firstSeq > found.durable+1 {
		found.durable, found.witness = header.firstSeq-1, path
	}
	seg := segment{number: number}
	err := eachPayload(path, data, header.salt, func(seq uint64, payload []byte) error {
		r, err := parseRecord(seq, payload)
		found.records, seg.lastSeq = append(found.records, r), seq
		return err
	})
	l.segments = append(l.segments, seg)
	return err
}

// eachPayload visits a segment's records up to the first bad one. That one is a torn tail, which
// was never acknowledged, only if no valid record follows: a record is synced before the next is written.
func eachPayload(path string, data []byte, salt uint32, visit func(seq uint64, payload []byte) error) error {
	offset := segmentHeaderBytes
	for {
		seq, payload, ok := payloadAt(data, salt, offset)
		if !ok {
			break
		}
		if err := visit(seq, payload); err != nil {
			return disk.Damaged(path, "the record at offset %d: %v", offset, err)
		}
		offset += recordHeaderBytes + aligned(len(payload))
	}
	for later := offset + alignment; later < len(data); later += alignment {
		if _, _, ok := payloadAt(data, salt, later); ok {
			return disk.Damaged(path, "the record at offset %d fails its checksum, and a later one shows that it was synced", offset)
		}
	}
	return nil
}
