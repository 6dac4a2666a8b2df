package wal

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"slices"
	"syscall"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/storage/disk"
)

// Contents is what a log holds.
type Contents struct {
	State
	Entries []*raftpb.Entry // consecutive; see Options.From
	Note    []byte          // see Log.SetNote; nil if there is none
	Records uint64          // see Log.Records
}

// Read returns a closed log's contents, and changes nothing.
func Read(o Options) (Contents, error) { return newLog(o).recover(false) }

// A finding is what the segments of a log hold.
type finding struct {
	last record // without its entries; its seq is zero if there is none
	// durable is the highest sequence number that a segment header vouches for, and witness is that segment.
	durable uint64
	witness string
	torn    []tear
}

// A tear is a segment that ends in a bad record, after the record numbered after or before any.
type tear struct {
	path  string
	after uint64
}

// blame returns the file most likely to have held a record that is missing, or else dir.
func (f *finding) blame(dir string, seq uint64) string {
	best := tear{path: dir}
	for _, t := range f.torn {
		if t.after < seq && t.after >= best.after {
			best = t
		}
	}
	return best.path
}

// recover reads the directories. With settle it also syncs them: a killed process may have left a
// record that is whole in the page cache, and not yet on disk.
func (l *Log) recover(settle bool) (contents Contents, err error) {
	var found finding
	for _, d := range l.dirs {
		if err := d.read(&found, settle); err != nil {
			return contents, err
		}
	}
	dir := l.dirs[0].dir
	if l.last = found.last; l.last.seq == 0 {
		return contents, disk.Damaged(found.blame(dir, math.MaxUint64), "the log has no record with a valid checksum")
	}
	if err := l.checkDirs(); err != nil {
		return contents, err
	}
	if l.last.seq < found.durable {
		return contents, disk.Damaged(found.blame(dir, found.durable), "record %d, synced before %s was made, is missing or fails its checksum", found.durable, found.witness)
	}
	if err := l.replay(&found); err != nil {
		return contents, err
	}
	contents.State, contents.Note, contents.Records = l.last.State, l.note, l.last.seq
	contents.Entries, err = l.Load(l.options.From)
	return contents, err
}

// checkDirs makes sure that each directory is as new as the other remembers it.
func (l *Log) checkDirs() error {
	if l.last.heads[1] != 0 && len(l.dirs) == 1 {
		return fmt.Errorf("the log in %s has a second directory, which may hold acknowledged writes: "+
			"pass it as --wal-failover-dir, or stop using it with `plinth retire-failover`", l.dirs[0].dir)
	}
	for i, d := range l.dirs {
		if d.head() < l.last.heads[i] {
			return disk.Damaged(d.dir, "it is missing, empty or an old copy: it should reach segment %d, and may lack acknowledged writes; "+
				"if its disk is not mounted, mount it", l.last.heads[i])
		}
	}
	return nil
}

func (l *logDir) read(found *finding, settle bool) error {
	numbers, marked, err := l.segmentFiles()
	if errors.Is(err, fs.ErrNotExist) && l.number > 0 {
		return nil // checkDirs knows whether it should be there
	} else if err != nil {
		return fmt.Errorf("read the log: %w", err)
	}
	l.stock.newest = marked // with no mark, no segment is complete

	opening, damage := map[uint64]uint64{}, map[uint64]error{} // by segment
	for _, number := range numbers {
		if seq, err := l.readFile(number, marked, found); errors.Is(err, disk.ErrDamaged) {
			damage[number] = err
		} else if err != nil {
			return err
		} else if seq != 0 {
			opening[number] = seq
		}
	}
	// Retired segments may stay for long, and nothing scrubs them. Damage to one loses nothing, and
	// a later segment that opens at or before the first needed record proves that it was retired.
	var neededFrom uint64
	for number, seq := range opening {
		if seq <= found.last.keepFrom {
			neededFrom = max(neededFrom, number)
		}
	}
	for _, number := range slices.Sorted(maps.Keys(damage)) {
		if number > neededFrom {
			return damage[number]
		}
		l.stock.retire(segment{segmentHeader: segmentHeader{number: number}}) // without a size, it is never reused
	}
	if missing := missingAfter(l.head(), marked, numbers); missing != 0 {
		return disk.Damaged(l.path(missing), "a segment at the end of the log is missing")
	}
	if settle && marked > 0 {
		return l.settle()
	}
	return nil
}

// readFile reads one segment, and returns the number of its first record, or zero.
func (l *logDir) readFile(number, marked uint64, found *finding) (opening uint64, _ error) {
	data, err := disk.ReadFile(disk.Uncached(l.fs), l.path(number))
	if errors.Is(err, syscall.EIO) {
		return 0, disk.Damaged(l.path(number), "%v", err)
	} else if err != nil {
		return 0, err
	}
	header, _ := parseSegmentHeader(data)
	if seq, _, used := payloadAt(data, header.salt, segmentHeaderBytes); used && header.number == number {
		opening = seq
	}
	switch {
	case number <= marked:
		return opening, l.readSegment(number, data, found)
	case opening != 0:
		return 0, disk.Damaged(l.path(number), "the segment is newer than the file %sN beside it says, or that file is missing", headPrefix)
	default:
		return 0, nil // a crash cut its making short
	}
}

func (l *logDir) settle() error {
	file, err := l.fs.OpenReadWrite(l.path(l.head()), "")
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close(), disk.SyncDir(l.fs, l.dir))
}

func (l *logDir) checkHeader(number uint64, data []byte) (header segmentHeader, err error) {
	path := l.path(number)
	header, ok := parseSegmentHeader(data)
	switch {
	case !ok:
		err = disk.Damaged(path, "the segment's header fails its checksum")
	case header.log != l.log:
		err = fmt.Errorf("%s belongs to the log of another member or data directory; check --wal-dir and --wal-failover-dir", path)
	case header.place != l.number:
		err = fmt.Errorf("%s is in the wrong place: the log's first and second directories are swapped", path)
	case header.number != number:
		err = disk.Damaged(path, "the file holds segment %d", header.number)
	case uint64(len(data)) < header.size:
		err = disk.Damaged(path, "the file has been cut from %d bytes to %d", header.size, len(data))
	}
	return header, err
}

// readSegment takes the records up to the first bad one. That one is a torn tail, which was never
// acknowledged, only if no valid record follows: a record is synced before the next is written.
func (l *logDir) readSegment(number uint64, data []byte, found *finding) error {
	path := l.path(number)
	header, err := l.checkHeader(number, data)
	if err != nil {
		return err
	}
	if header.firstSeq > found.durable+1 {
		found.durable, found.witness = header.firstSeq-1, path
	}
	seg := segment{segmentHeader: header}
	seg.end = eachPayload(data, header.salt, func(seq uint64, payload []byte) {
		if seg.lastSeq = seq; seq > found.last.seq {
			found.last = parseFixed(seq, payload)
		}
	})
	rest := data[min(seg.end, len(data)):]
	if !allZeros(rest) {
		for later := seg.end + alignment; later < len(data); later += alignment {
			if _, _, ok := payloadAt(data, header.salt, later); ok {
				return disk.Damaged(path, "the record at offset %d fails its checksum, and a later one shows that it was synced", seg.end)
			}
		}
	}
	after := max(seg.lastSeq, max(header.firstSeq, 1)-1)
	if after == 0 && len(l.segments) > 0 {
		after = l.segments[len(l.segments)-1].lastSeq
	}
	if begun := seg.lastSeq > 0 || header.firstSeq > 0; begun {
		l.segments = append(l.segments, seg)
	} else {
		l.stock.retire(seg)
	}
	// Each write ends in zeros up to a block's edge. Beyond that is what an earlier use has left.
	if !allZeros(rest[:min(len(rest), recordHeaderBytes)]) {
		found.torn = append(found.torn, tear{path, after})
	}
	return nil
}

func allZeros(b []byte) bool { return bytes.Count(b, []byte{0}) == len(b) }

// eachPayload visits a segment's records up to the first bad one, and returns that one's offset.
func eachPayload(data []byte, salt uint32, visit func(seq uint64, payload []byte)) (offset int) {
	for offset = segmentHeaderBytes; ; {
		seq, payload, ok := payloadAt(data, salt, offset)
		if !ok {
			return offset
		}
		visit(seq, payload)
		offset += recordHeaderBytes + aligned(len(payload))
	}
}
