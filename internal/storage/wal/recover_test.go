package wal

import (
	"errors"
	"hash/crc32"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/plinthdb/plinth/internal/format/fuzztest"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/disk/disktest"
)

func TestFlippedBitInASealedLog(t *testing.T) {
	for _, failover := range []string{"", second} {
		w := newWriter(t, 1, failover, 512)
		w.fill(4)
		w.cut = 4
		w.log.Cut(raftlog.Index(w.cut))
		w.fill(3)
		w.seal()
		paths, noticed := w.fs.Files(t, first, ".log"), 0
		if failover != "" {
			paths = append(paths, w.fs.Files(t, second, ".log")...)
		}
		for _, path := range paths {
			for offset := range w.fs.Read(t, path) {
				bit := 8*offset + w.rng.IntN(8)
				w.fs.Flip(t, path, bit)
				if contents, err := Read(w.o); err != nil {
					refused(t, err, "checksum", path)
					noticed++
				} else if !w.matches(contents) {
					t.Fatalf("bit %d of %s changed the log silently", bit, path)
				}
				w.fs.Flip(t, path, bit)
			}
		}
		if noticed < 500 {
			t.Fatalf("only %d flips were noticed", noticed)
		}
	}
}

func TestScrubFindsDamageInEveryRecord(t *testing.T) {
	w := newWriter(t, 1, "", 512)
	w.fill(5) // not sealed
	w.tend()
	d := w.log.dirs[0]
	for _, seg := range append(d.listed(), d.stock.listed()[0]) {
		path := d.path(seg.number)
		data := w.fs.Read(t, path)
		for offset, b := range data[:seg.end] {
			w.fs.Flip(t, path, 8*offset)
			if err := w.log.Scrub(w.fs); err != nil || b != 0 { // a zero may be padding
				refused(t, err, "checksum", path)
			}
			w.fs.Flip(t, path, 8*offset)
		}
	}
	must(t, w.log.Scrub(w.fs))
	must(t, w.fs.Remove(d.path(2)))
	refused(t, w.log.Scrub(w.fs), "missing", d.path(2))
}

func TestTornTailIsAccepted(t *testing.T) {
	w := newWriter(t, 1, "", 2<<10)
	w.append(1)
	d, before := w.log.dirs[0], w.model
	path, start := d.path(d.head()), d.offset
	w.append(2)
	whole := w.fs.Read(t, path)
	for at := start; at < d.offset; at++ {
		for _, lost := range [][2]int{{at, d.offset}, {start, at + 1}} {
			torn, fs := slices.Clone(whole), w.fs.Cut(0, 0)
			clear(torn[lost[0]:lost[1]])
			must(t, disk.WriteFile(fs, path, torn))
			w.recovers(disktest.Crash[promise]{FS: fs, Promised: promise{before, w.model}})
		}
	}
}

func TestDeletedOrShortenedFileIsNoticed(t *testing.T) {
	w := newWriter(t, 1, "", 512)
	w.fill(12)
	w.seal()
	paths := w.fs.Files(t, first, "")
	if len(paths) < 5 {
		t.Fatalf("only %v", paths)
	}
	for _, path := range paths {
		fs := w.fs.Cut(0, 0)
		if data := fs.Read(t, path); len(data) > 0 {
			must(t, disk.WriteFile(fs, path, data[:segmentHeaderBytes]))
			_, _, err := Open(w.on(fs))
			refused(t, err, path, "restore a snapshot")
		}
		must(t, fs.Remove(path))
		_, _, err := Open(w.on(fs))
		refused(t, err, "missing", "restore a snapshot")
	}
}

func TestSegmentThatTheDiskCannotReadIsDamaged(t *testing.T) {
	w := newWriter(t, 1, "", 512)
	w.seal()
	w.fs.Hook(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpFileRead {
			return syscall.EIO
		}
		return nil
	})
	if _, err := Read(w.o); !errors.Is(err, disk.ErrDamaged) {
		t.Fatalf("got %v", err)
	}
}

// FuzzSegment reads the input as a segment, and again as the payload of a record with valid checksums.
func FuzzSegment(f *testing.F) {
	w := newWriter(f, 1, "", 512)
	w.fill(2)
	for _, path := range w.fs.Files(f, first, ".log") {
		data := w.fs.Read(f, path)
		f.Add(data)
		header, _ := parseSegmentHeader(data)
		eachPayload(data, header.salt, func(_ uint64, payload []byte) { f.Add(payload) })
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		header := segmentHeader{salt: 1, log: 7, number: 1, firstSeq: 1}.encode()
		framed := (&record{seq: 1}).appendTo(nil)[:recordHeaderBytes]
		le.PutUint32(framed[4:], crc32.Checksum(input, castagnoli))
		le.PutUint64(framed[8:], uint64(len(input)))
		setHeaderChecksum(framed, 1, segmentHeaderBytes)
		for _, data := range [][]byte{input, slices.Concat(header, input), slices.Concat(header, framed, input)} {
			fs := vfs.NewMem()
			must(t, errors.Join(disk.MakeDir(fs, first), disk.WriteFile(fs, first+"/"+segmentName(1), slices.Clone(data)), disk.WriteFile(fs, first+"/head-1", nil)))
			var contents Contents
			var err error
			fuzztest.BoundedStateless(t, len(data), func() { contents, err = Read(Options{FS: fs, Dir: first, ID: 7}) })
			for i, e := range contents.Entries {
				if err == nil && e.GetIndex() != contents.Entries[0].GetIndex()+uint64(i) {
					t.Fatalf("entry %d is at place %d", e.GetIndex(), i)
				}
			}
		}
	})
}

func TestDamageMattersOnlyInASegmentThatIsNeeded(t *testing.T) {
	w := newWriter(t, 1, "", 1<<10)
	w.fill(30)
	w.churn(1, w.tend)
	w.fill(10)
	w.churn(1, func() {})
	w.fill(10)
	w.append(0)
	d := w.log.dirs[0]
	if len(d.stock.retired) < 2 {
		t.Fatalf("only %d segments are retired", len(d.stock.retired))
	}
	for _, offset := range []int{20, segmentHeaderBytes + 30} {
		for _, seg := range d.stock.retired {
			fs := w.fs.Cut(0, 0)
			fs.Flip(t, d.path(seg.number), 8*offset)
			w.recovers(disktest.Crash[promise]{FS: fs, Promised: *w.promise.Load()})
			if slices.Contains(fs.Files(t, first, ".log"), d.path(seg.number)) {
				t.Errorf("%s is still there", d.path(seg.number))
			}
		}
		for _, seg := range d.segments[:len(d.segments)-1] {
			fs := w.fs.Cut(0, 0)
			fs.Flip(t, d.path(seg.number), 8*offset)
			_, err := Read(w.on(fs))
			refused(t, err, d.path(seg.number), "checksum")
		}
	}
}

func TestPowerCutsInARowWithChangingSegmentSizes(t *testing.T) {
	for seed := range uint64(2) {
		synctest.Test(t, func(t *testing.T) {
			w := newWriter(t, seed, []string{"", second}[seed%2], 2<<10)
			for range 10 {
				crashes := w.crashes(percents, func() {
					must(t, w.log.Close())
					w.o.SegmentBytes = []int{2 << 10, 2 << 10, 3001, 40001}[w.rng.IntN(4)]
					w.open()
					for range 6 {
						w.step()
						synctest.Wait()
					}
					must(t, w.log.Close())
				})
				c := crashes[w.rng.IntN(len(crashes))]
				w.fs, w.o.FS = c.FS, c.FS
				log, contents, err := Open(w.o)
				must(t, err)
				if w.log, w.model = log, c.Promised.writing; !w.matches(contents) {
					w.model = c.Promised.acked
				}
				if !w.matches(contents) {
					t.Fatalf("seed %d: power cut before %+v: got %+v, want %+v", seed, c.Before, contents.State, w.State)
				}
				w.promise.Store(&promise{w.model, w.model})
			}
		})
	}
}
