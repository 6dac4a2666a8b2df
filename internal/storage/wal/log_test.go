package wal

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/storage/disk/disktest"
)

var (
	must, refused = disktest.Must, disktest.Refused
	percents      = []int{0, 50, 100}
)

const first, second = "/a/log", "/b/log"

// A model is what a log must hold: its state, and at least its entries from cut on.
type model struct {
	State
	entries []*raftpb.Entry
	cut     uint64
	next    uint64
}

func (m model) matches(c Contents) bool {
	want := slices.DeleteFunc(slices.Clone(m.entries), func(e *raftpb.Entry) bool { return e.GetIndex() < m.cut })
	same := func(a, b *raftpb.Entry) bool {
		return a.GetIndex() == b.GetIndex() && a.GetTerm() == b.GetTerm() && a.GetType() == b.GetType() && bytes.Equal(a.Data, b.Data)
	}
	n := len(c.Entries)
	return c.State == m.State && len(want) <= n && n <= len(m.entries) && slices.EqualFunc(c.Entries, m.entries[len(m.entries)-n:], same)
}

// A promise is the last acknowledged model, and the one that is being written.
type promise struct{ acked, writing model }

// A writer drives a log and its model.
type writer struct {
	t   testing.TB
	fs  *disktest.FS
	o   Options
	log *Log
	rng *rand.Rand
	model
	promise atomic.Pointer[promise]
}

func newWriter(t testing.TB, seed uint64, failover string, segmentBytes int) *writer {
	w := &writer{t: t, fs: disktest.New(), rng: rand.New(rand.NewPCG(seed, 1)), model: model{State: State{Term: 1, Generation: 1}, next: 1}}
	w.o = Options{FS: w.fs, Dir: first, FailoverDir: failover, ID: 7, SegmentBytes: segmentBytes}
	w.promise.Store(&promise{w.model, w.model})
	must(t, Create(w.o, w.State, nil))
	w.open()
	return w
}

func (w *writer) on(fs *disktest.FS) Options {
	o := w.o
	o.FS = fs
	return o
}

func (w *writer) open() {
	w.t.Helper()
	log, contents, err := Open(w.o)
	must(w.t, err)
	if w.log = log; !w.matches(contents) {
		w.t.Fatalf("opened %+v, want %+v", contents, w.model)
	}
	must(w.t, log.Append(contents.State, nil)) // as a start does
}

func (w *writer) append(count int) {
	w.t.Helper()
	var entries []*raftpb.Entry
	for range count {
		data := bytes.Repeat([]byte{byte(1 + w.rng.IntN(255))}, w.rng.IntN(w.o.SegmentBytes/6))
		entries = append(entries, &raftpb.Entry{Index: new(w.next), Term: new(uint64(w.Term)), Type: raftpb.EntryType(w.rng.IntN(2)).Enum(), Data: data})
		w.next++
	}
	if count > 0 {
		w.entries = slices.DeleteFunc(slices.Clone(w.entries), func(e *raftpb.Entry) bool { return e.GetIndex() >= entries[0].GetIndex() })
		w.entries = append(w.entries, entries...)
	}
	acked := w.promise.Load().acked
	acked.cut = w.cut
	if acked.Generation != w.Generation {
		acked.cut = w.promise.Load().acked.cut
	}
	w.promise.Store(&promise{acked, w.model})
	must(w.t, w.log.Append(w.State, entries))
	w.promise.Store(&promise{w.model, w.model})
}

func (w *writer) fill(records int) {
	for range records {
		w.append(2)
	}
}

func (w *writer) seal() {
	w.append(0)
	must(w.t, w.log.Close())
}

// step does one of the things that a member does to its log.
func (w *writer) step() {
	if w.rng.IntN(2) == 0 {
		w.log.Tend()
	}
	switch n := w.rng.IntN(16); {
	case n < 2 && w.next > w.cut+3 && len(w.entries) > 3:
		w.Term, w.Vote, w.next = w.Term+1, membership.ID(w.rng.Uint64()), w.next-3
		w.append(1)
	case n < 5 && len(w.entries) > 0:
		w.cut = max(w.cut, w.next-min(w.next, uint64(1+w.rng.IntN(6))))
		w.Commit = raftlog.Index(w.cut)
		w.log.Cut(raftlog.Index(w.cut))
		w.append(0)
	case n == 5:
		w.Generation, w.entries, w.next = w.Generation+1, nil, w.next+100
		w.cut = w.next
		w.append(w.rng.IntN(2))
	case n == 6:
		must(w.t, w.log.Close())
		w.open()
	default:
		w.append(1 + w.rng.IntN(8))
	}
}

func (w *writer) crashes(percents []int, run func()) []disktest.Crash[promise] {
	return disktest.Crashes(w.fs, percents, func() promise { return *w.promise.Load() }, run)
}

// recovers checks a crash, and that the log then takes and keeps another record.
func (w *writer) recovers(c disktest.Crash[promise]) {
	w.t.Helper()
	o := w.on(c.FS)
	log, contents, err := Open(o)
	if err != nil || !c.Promised.acked.matches(contents) && !c.Promised.writing.matches(contents) {
		w.t.Fatalf("power cut before %+v: got %+v with %d entries, %v; want %+v", c.Before, contents.State, len(contents.Entries), err, c.Promised.acked.State)
	}
	want := model{State: contents.State, entries: contents.Entries}
	want.Term++
	must(w.t, log.Append(want.State, nil))
	must(w.t, log.Close())
	if contents, err := Read(w.on(c.Cut(0, 0))); err != nil || !want.matches(contents) {
		w.t.Fatalf("power cut before %+v: the record after recovery is lost: %v", c.Before, err)
	}
}

// stall holds each call that changes dir, until the returned function is called.
func stall(fs *disktest.FS, dir string) (thaw func()) {
	thawed := make(chan struct{})
	fs.Hook(func(op errorfs.Op) error {
		if strings.HasPrefix(op.Path, dir) && op.Kind.ReadOrWrite() == errorfs.OpIsWrite {
			<-thawed
		}
		return nil
	})
	return func() { close(thawed); synctest.Wait() }
}

func TestPowerCutAtEveryStep(t *testing.T) {
	for seed := range uint64(2) {
		w := newWriter(t, seed, "", 12<<10)
		for _, c := range w.crashes(percents, func() {
			for range 40 {
				w.step()
			}
			w.seal()
		}) {
			w.recovers(c)
		}
	}
}

func TestPowerCutAtEveryStepOfTwoLanes(t *testing.T) {
	for seed := range uint64(2) {
		synctest.Test(t, func(t *testing.T) {
			w := newWriter(t, seed, second, 6<<10)
			var slow atomic.Int32 // the directory whose syncs take a second
			var moves int
			w.o.Moved = func(string, string) { moves++ }
			w.o.FS = errorfs.Wrap(w.fs, errorfs.InjectorFunc(func(op errorfs.Op) error {
				if disktest.IsSync(op) && strings.HasPrefix(op.Path, []string{first, second, "neither"}[slow.Load()]) {
					time.Sleep(time.Second)
				}
				return nil
			}))
			for _, c := range w.crashes(percents, func() {
				w.seal()
				w.open()
				for i := range 36 {
					slow.Store(int32(i / 4 % 3))
					w.step()
					time.Sleep(time.Duration(w.rng.IntN(600)) * time.Millisecond)
				}
				w.seal()
			}) {
				w.o.Moved = nil
				w.recovers(c)
			}
			if moves < 2 {
				t.Fatalf("the log moved %d times", moves)
			}
		})
	}
}

func TestPowerCutDuringRecovery(t *testing.T) {
	for _, failover := range []string{"", second} {
		w := newWriter(t, 1, "", 2<<10)
		w.o.FailoverDir = failover // it joins during the recovery
		for _, c := range w.crashes([]int{50}, func() { w.fill(6) }) {
			for _, again := range disktest.Crashes(c.FS, percents, func() promise { return c.Promised }, func() {
				log, contents, err := Open(w.on(c.FS))
				must(t, err)
				must(t, log.Append(contents.State, nil))
				must(t, log.Close())
			}) {
				w.recovers(again)
			}
		}
	}
}

func TestRecordSeenAfterAKillSurvivesAPowerCut(t *testing.T) {
	w := newWriter(t, 1, "", 4<<10)
	w.fs.Hook(func(op errorfs.Op) error {
		if disktest.IsSync(op) {
			return syscall.EINTR // the process dies between the write and the sync
		}
		return nil
	})
	w.Term++
	refused(t, w.log.Append(w.State, nil), "sync")
	w.fs.Hook(nil)
	w.open()
	if contents, err := Read(w.on(w.fs.Cut(0, 0))); err != nil || !w.matches(contents) {
		t.Fatalf("got %+v, %v", contents, err)
	}
}

func TestFailedSyncIsFinal(t *testing.T) {
	for failing := 1; failing < 12; failing++ {
		w := newWriter(t, 1, "", 256)
		syncs := 0
		w.fs.Hook(func(op errorfs.Op) error {
			if disktest.IsSync(op) {
				if syncs++; syncs == failing {
					return syscall.EIO
				}
			}
			return nil
		})
		for w.log.Append(w.State, nil) == nil {
			if syncs >= failing {
				t.Fatalf("a record was acknowledged after sync %d failed", failing)
			}
		}
		refused(t, w.log.Append(w.State, nil), syscall.EIO.Error())
		_ = w.log.Close() // it may tell of the failure again
	}
}

func TestCutRemovesSegments(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWriter(t, 1, second, 1<<10)
		w.fill(30)
		thaw := stall(w.fs, first)
		w.fill(30)
		thaw()
		w.cut = w.next - 1
		w.log.Cut(raftlog.Index(w.cut))
		w.seal()
		for _, dir := range []string{first, second} {
			if left := w.fs.Files(t, dir, ".log"); len(left) > 2 {
				t.Errorf("left %v", left)
			}
		}
		w.open()
	})
}

func TestCrashLoopTakesLittleSpace(t *testing.T) {
	w := newWriter(t, 1, "", defaultSegmentBytes)
	for range 10 {
		w.open()
		w.tend()
	}
	size := 0
	for _, path := range w.fs.Files(t, first, ".log") {
		size += len(w.fs.Read(t, path))
	}
	if size > defaultSegmentBytes+1<<20 {
		t.Fatalf("ten starts took %d bytes", size)
	}
}

func TestFailoverAndFailback(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWriter(t, 1, second, 4<<10)
		var moves []string
		w.log.options.Moved = func(_, to string) { moves = append(moves, to) }
		thaw := stall(w.fs, first)
		began := time.Now()
		w.fill(20)
		if took := time.Since(began); took != failoverAfter {
			t.Errorf("the writes took %v", took)
		}
		time.Sleep(2 * failbackAfter)
		began = time.Now()
		if w.fill(20); time.Since(began) != 0 {
			t.Error("a write waited for a disk that was still stalled")
		}
		w.recovers(disktest.Crash[promise]{FS: w.fs.Cut(0, 0), Promised: *w.promise.Load()})
		thaw()
		time.Sleep(2 * failbackAfter)
		w.fill(3)
		if !slices.Equal(moves, []string{second, first}) {
			t.Errorf("moved to %v", moves)
		}
		w.seal()
		w.open()
	})
}

func TestFasterSecondDiskIsNoReasonToMove(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWriter(t, 1, second, 4<<10)
		w.log.options.Moved = func(_, to string) { t.Errorf("moved to %s", to) }
		w.fs.Hook(func(op errorfs.Op) error {
			if disktest.IsSync(op) && strings.HasPrefix(op.Path, first) {
				time.Sleep(time.Millisecond)
			}
			return nil
		})
		for range 20 {
			w.append(0)
			w.append(1)
		}
		w.seal()
	})
}

// afterFailover returns a sealed log whose last entries are only in its second directory, and an
// earlier copy of its files from the same run.
func afterFailover(t *testing.T) (w *writer, earlier *disktest.FS) {
	w = newWriter(t, 1, second, 8<<10)
	w.append(1)
	earlier = w.fs.Cut(0, 0)
	w.append(1)
	thaw := stall(w.fs, first)
	w.append(1)
	w.append(1)
	thaw()
	w.seal()
	return w, earlier
}

func TestWrongSecondDirectory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, earlier := afterFailover(t)
		for name, c := range map[string]struct {
			change func(*disktest.FS, *Options)
			says   string
		}{
			"not passed":  {func(_ *disktest.FS, o *Options) { o.FailoverDir = "" }, "--wal-failover-dir"},
			"missing":     {func(fs *disktest.FS, _ *Options) { must(t, fs.RemoveAll(second)) }, second + ": it is missing"},
			"swapped":     {func(_ *disktest.FS, o *Options) { o.Dir, o.FailoverDir = second, first }, "swapped"},
			"stale":       {func(fs *disktest.FS, _ *Options) { fs.Replace(t, second, earlier, second) }, "old copy"},
			"stale first": {func(fs *disktest.FS, _ *Options) { fs.Replace(t, first, earlier, first) }, "old copy"},
			"another's":   {func(_ *disktest.FS, o *Options) { o.ID++ }, "another member"},
		} {
			t.Log(name)
			fs := w.fs.Cut(0, 0)
			o := w.on(fs)
			c.change(fs, &o)
			_, _, err := Open(o)
			refused(t, err, c.says)
		}
		w.open()
		w.seal()
		w.fs.Replace(t, second, earlier, second) // from an earlier run
		_, _, err := Open(w.o)
		refused(t, err, second, "old copy")
	})
}

func TestPowerCutAtEveryStepOfRetireFailover(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, _ := afterFailover(t)
		for _, c := range w.crashes(percents, func() { must(t, RetireFailover(w.o)) }) {
			alone := w.on(c.FS)
			alone.FailoverDir = ""
			if contents, err := Read(alone); err != nil {
				refused(t, err, "--wal-failover-dir")
			} else if !w.matches(contents) {
				t.Fatalf("power cut before %+v: the first directory alone lacks entries", c.Before)
			}
			w.recovers(c)
		}
		w.o.FailoverDir = ""
		w.open()
		w.fill(3)
		w.seal()
		w.o.FailoverDir = second // its old records must not come back
		w.open()
	})
}

func TestScrubBesideTheWriter(t *testing.T) {
	for _, failover := range []string{"", second} {
		t.Run(fmt.Sprintf("failover=%t", failover != ""), func(t *testing.T) {
			w := newWriter(t, 1, failover, 1<<10)
			w.log.TendInBackground(0)
			var done atomic.Bool
			var scrubbing sync.WaitGroup
			scrubbing.Go(func() {
				for !done.Load() {
					if err := w.log.Scrub(w.fs); err != nil {
						t.Error(err)
						return
					}
				}
			})
			for range 300 {
				w.append(2)
				w.log.Cut(raftlog.Index(w.next - 2))
			}
			done.Store(true)
			scrubbing.Wait()
			w.seal()
		})
	}
}
