package wal

import (
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/disk/disktest"
)

// tend does every chore.
func (w *writer) tend() {
	for _, d := range w.log.dirs {
		for d.stock.tend() {
		}
	}
}

// churn writes records, and keeps only the last few.
func (w *writer) churn(records int, between func()) {
	for range records {
		w.cut = max(w.cut, w.next-min(w.next, 4))
		w.log.Cut(raftlog.Index(w.cut))
		w.append(2)
		between()
	}
}

// A ledger is a file system that knows which bytes of each file have been written and synced before.
type ledger struct {
	disk.FS
	synced map[string]int // the length of each file that has no hole
	// strict fails the test at every call that a file system would have to put in its journal.
	strict  func(call, path string)
	created int
}

type ledgerFile struct {
	vfs.File
	ledger  *ledger
	path    string
	written int
}

func (l *ledger) Create(path string, category vfs.DiskWriteCategory) (vfs.File, error) {
	l.strict("create", path)
	if strings.HasSuffix(path, ".log") {
		l.created++
	}
	file, err := l.FS.Create(path, category)
	return &ledgerFile{file, l, path, 0}, err
}

func (l *ledger) OpenReadWrite(path string, category vfs.DiskWriteCategory, _ ...vfs.OpenOption) (vfs.File, error) {
	file, err := l.FS.OpenReadWrite(path, category)
	return &ledgerFile{file, l, path, l.synced[path]}, err
}

func (l *ledger) Rename(from, to string) error {
	l.strict("rename", from)
	l.synced[to] = l.synced[from]
	return l.FS.Rename(from, to)
}

func (l *ledger) Remove(path string) error { l.strict("remove", path); return l.FS.Remove(path) }

func (l *ledger) OpenDir(path string) (vfs.File, error) {
	l.strict("sync", path)
	return l.FS.OpenDir(path)
}

func (f *ledgerFile) WriteAt(p []byte, at int64) (int, error) {
	if end := int(at) + len(p); end > f.ledger.synced[f.path] || at%disk.BlockBytes != 0 || len(p)%disk.BlockBytes != 0 {
		f.ledger.strict("a write to a new block, or a part of one, in", f.path)
	}
	if int(at) <= f.written {
		f.written = max(f.written, int(at)+len(p))
	}
	return f.File.WriteAt(p, at)
}

func (f *ledgerFile) Sync() error {
	f.ledger.strict("fsync", f.path)
	f.ledger.synced[f.path] = f.written
	return f.File.Sync()
}

func TestNoRecordNeedsTheJournal(t *testing.T) {
	for _, failover := range []string{"", second} {
		synctest.Test(t, func(t *testing.T) {
			w := newWriter(t, 1, failover, 96<<10)
			must(t, w.log.Close())
			allow := func(string, string) {}
			forbid := func(call, path string) { t.Errorf("a record waited for %s %s", call, path) }
			fs := &ledger{FS: w.fs, synced: map[string]int{}, strict: allow}
			w.o.FS = fs
			w.open()
			tend := func() {
				synctest.Wait()
				fs.strict = allow
				w.tend()
				fs.strict = forbid
			}
			tend()
			for range 40 { // the log grows, and then stays as it is
				w.append(2)
				tend()
			}
			w.churn(5, tend)
			created, head := fs.created, w.log.dirs[0].head()
			w.churn(200, tend)
			if segments := w.log.dirs[0].head() - head; segments < 20 || fs.created > created+len(w.log.dirs) {
				t.Errorf("%d files were made for %d segments", fs.created-created, segments)
			}
			fs.strict = allow
			w.seal()
			w.open()
		})
	}
}

func TestLogThatOutrunsItsSpareStillOverwrites(t *testing.T) {
	w := newWriter(t, 1, "", 1<<20)
	must(t, w.log.Close())
	fs := &ledger{FS: w.fs, synced: map[string]int{}, strict: func(string, string) {}}
	w.o.FS = fs
	w.open()
	d, sizes := w.log.dirs[0], []uint64{}
	for len(sizes) < 6 { // nobody tends it
		head := d.head()
		w.append(1)
		if written := fs.synced[d.path(d.head())]; d.offset > written {
			t.Fatalf("a record ends at %d, and only %d bytes had been written before", d.offset, written)
		} else if d.head() != head {
			sizes = append(sizes, d.segments[len(d.segments)-1].size>>10)
		}
	}
	if want := []uint64{128, 256, 512, 1024, 1024, 1024}; !slices.Equal(sizes, want) {
		t.Errorf("the segments have %v KiB, want %v", sizes, want)
	}
	w.seal()
	w.open()
}

func TestRecordsOfAnEarlierUseAreNotTaken(t *testing.T) {
	w := newWriter(t, 1, "", 1<<10)
	for range 200 { // records of one size, so that old ones lie where new ones would
		w.log.last.keepFrom = w.log.last.seq
		w.append(0)
		w.tend()
		for _, percent := range percents {
			if contents, err := Read(w.on(w.fs.Cut(percent, 1))); err != nil || contents.Records != w.log.Records() {
				t.Fatalf("recovered %d records of %d: %v", contents.Records, w.log.Records(), err)
			}
		}
	}
}

func TestSegmentDeletedBeforeASpareIsNoticed(t *testing.T) {
	w := newWriter(t, 1, "", 512)
	w.fill(12)
	w.tend()
	paths := w.fs.Files(t, first, ".log")
	for _, path := range paths[len(paths)-2:] {
		fs := w.fs.Cut(0, 0)
		must(t, fs.Remove(path))
		_, err := Read(w.on(fs))
		refused(t, err, path, "missing")
		wreck, err := OpenWreck(t.Context(), w.on(fs))
		if must(t, err); wreck.EndsAt(raftlog.Index(w.next)) {
			t.Errorf("salvage is sure of the log's end without %s", path)
		}
	}
	wreck, err := OpenWreck(t.Context(), w.o)
	if must(t, err); !wreck.EndsAt(raftlog.Index(w.next-1)) || len(wreck.Damage) > 0 {
		t.Errorf("salvage takes a spare for damage: %q", wreck.Damage)
	}
}

func TestOldCopyWhoseSpareHasSinceBeenUsedIsNoticed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWriter(t, 1, second, 1<<10)
		w.tend()
		earlier, head := w.fs.Cut(0, 0), w.log.dirs[1].head()
		for synctest.Wait(); w.log.dirs[1].head() == head; synctest.Wait() {
			w.append(0)
		}
		w.seal()
		w.fs.Replace(t, second, earlier, second)
		_, err := Read(w.o)
		refused(t, err, second, "old copy")
	})
}

func TestReaderOfASegmentThatIsUsedAgainSeesNoDamage(t *testing.T) {
	w := newWriter(t, 1, "", 1<<10)
	w.churn(20, w.tend)
	w.fs.Hook(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpFileReadAt {
			w.fs.Hook(nil)
			w.churn(60, w.tend)
		}
		return nil
	})
	if _, err := w.log.Entries(raftlog.Index(w.next - 1)); !errors.Is(err, ErrNotHeld) {
		t.Fatalf("got %v", err)
	}
}

func TestStalledChoreHoldsNoRecordWhileTheSegmentHasRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWriter(t, 1, "", 4<<10)
		w.fs.Hook(func(op errorfs.Op) error {
			if op.Kind == errorfs.OpFileSync {
				time.Sleep(time.Second)
			}
			return nil
		})
		w.log.TendInBackground(0)
		synctest.Wait()
		began := time.Now()
		if w.append(1); time.Since(began) != 0 {
			t.Errorf("a record waited %v for a spare that it did not need", time.Since(began))
		}
		w.fill(30) // these outrun the stock, and wait for it
		w.seal()
		w.open()
	})
}

func TestFailedChoreIsFinal(t *testing.T) {
	w := newWriter(t, 1, "", 256)
	w.fs.Hook(func(op errorfs.Op) error {
		if disktest.IsSync(op) {
			return syscall.EIO
		}
		return nil
	})
	w.tend()
	w.fs.Hook(nil)
	var err error
	for i := 0; err == nil && i < 10; i++ {
		err = w.log.Append(w.State, nil)
	}
	refused(t, err, syscall.EIO.Error())
}

type nearlyFull struct{ disk.FS }

func (nearlyFull) GetDiskUsage(string) (vfs.DiskUsage, error) {
	return vfs.DiskUsage{AvailBytes: 1}, nil
}

func TestRoomThatTheStockTakesIsBounded(t *testing.T) {
	for _, full := range []bool{false, true} {
		w := newWriter(t, 1, "", 1<<10)
		must(t, w.log.Close())
		want := retiredMax + 1
		if full {
			w.o.FS, want = nearlyFull{w.fs}, 1
		}
		w.open()
		w.fill(100)
		w.churn(1, w.tend)
		if extra := len(w.fs.Files(t, first, ".log")) - len(w.log.dirs[0].segments); extra != want {
			t.Errorf("nearly full %t: %d files beside the log's, want %d", full, extra, want)
		}
	}
}

func TestScrubOfASpareInADirectoryThatIsJoining(t *testing.T) {
	w := newWriter(t, 1, "", 1<<10)
	w.seal()
	w.o.FailoverDir = second
	log, _, err := Open(w.o)
	must(t, errors.Join(err, disk.MakeDir(w.fs, second)))
	_, err = log.dirs[1].stock.first(log.Records() + 1) // the start has got no further
	must(t, err)
	log.Tend()
	must(t, log.Scrub(w.fs))
}

func TestSalvageFindsNoDamageAfterAPowerCut(t *testing.T) {
	for seed := range uint64(3) {
		w := newWriter(t, seed, "", 2<<10)
		for _, c := range w.crashes([]int{50}, func() {
			for i := range 40 {
				if w.step(); i%10 == 9 { // segments of another size go out of turn
					w.o.SegmentBytes ^= 1 << 10
					w.reopenOn(w.fs)
				}
			}
		}) {
			contents, err := Read(w.on(c.FS))
			must(t, err)
			wreck, err := OpenWreck(t.Context(), w.on(c.FS))
			if must(t, err); len(wreck.Damage) > 0 || wreck.State != contents.State {
				t.Fatalf("power cut before %+v: state %+v, want %+v; damage %q", c.Before, wreck.State, contents.State, wreck.Damage)
			}
			if len(contents.Entries) == 0 {
				continue
			}
			got := model{State: wreck.State}
			for e, err := range wreck.Entries(raftlog.PositionOf(contents.Entries[0]).Index - 1) {
				must(t, err)
				got.entries = append(got.entries, e)
			}
			if !got.matches(contents) {
				t.Fatalf("power cut before %+v: salvage and recovery find different entries", c.Before)
			}
		}
	}
}
