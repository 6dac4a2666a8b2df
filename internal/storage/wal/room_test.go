package wal

import (
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/disk/disktest"
)

// A gauge is a file system that says it is nearly full while told to.
type gauge struct {
	disk.FS
	low atomic.Bool
}

func (g *gauge) GetDiskUsage(string) (vfs.DiskUsage, error) {
	if g.low.Load() {
		return vfs.DiskUsage{AvailBytes: 1}, nil
	}
	return vfs.DiskUsage{AvailBytes: 1 << 40}, nil
}

// reopenOn starts another run, on a file system that wraps the writer's.
func (w *writer) reopenOn(fs disk.FS) {
	must(w.t, w.log.Close())
	w.o.FS = fs
	w.open()
}

func TestEverySyncOfARecordIsMonitored(t *testing.T) {
	w := newWriter(t, 1, "", 1<<10)
	monitor := &disk.Monitor{FS: w.fs}
	w.reopenOn(monitor)
	w.fs.Hook(func(op errorfs.Op) error {
		if disktest.IsSync(op) && len(monitor.Calls()) == 0 {
			t.Fatalf("a stall of %s would go unseen", op.Path)
		}
		return nil
	})
	w.churn(40, w.tend)
}

func TestRecordInAReusedSegmentWaitsForRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWriter(t, 1, "", 1<<10)
		full := false
		w.reopenOn(&disk.Monitor{FS: w.fs, NoSpace: func(string) bool { full = false; return true }})
		w.fs.Hook(func(op errorfs.Op) error {
			if op.Kind == errorfs.OpFileWriteAt && full {
				return syscall.ENOSPC // as a file system that copies on write may say of any block
			}
			return nil
		})
		w.churn(40, func() { w.tend(); full = true })
		w.seal()
		w.open()
	})
}

func TestIdleLogGivesRoomBackWhenTheDiskFills(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWriter(t, 1, "", 1<<10)
		fs := &gauge{FS: w.fs}
		w.reopenOn(fs)
		w.log.TendInBackground(0)
		defer w.seal()
		w.fill(100)
		w.churn(1, synctest.Wait)
		fs.low.Store(true)
		time.Sleep(time.Minute)
		if extra := len(w.fs.Files(t, first, ".log")) - len(w.log.dirs[0].segments); extra != 1 {
			t.Errorf("%d files beside the log's", extra)
		}
	})
}

func TestSpareThatWaitsForRoomGetsThatOfRetiredSegments(t *testing.T) {
	for _, quota := range []bool{false, true} { // the free space does not show a user's quota
		synctest.Test(t, func(t *testing.T) {
			w := newWriter(t, 1, "", 1<<10)
			fs, began := &gauge{FS: w.fs}, time.Now()
			w.reopenOn(&disk.Monitor{FS: fs, NoSpace: func(string) bool {
				fs.low.Store(!quota)
				return time.Since(began) < time.Minute
			}})
			w.fill(20)
			w.churn(1, func() {})
			w.tend()
			for head := w.log.dirs[0].head(); len(w.log.dirs[0].stock.retired) > 0 || w.log.dirs[0].head() == head; w.tend() {
				w.append(1)
			}
			for head := w.log.dirs[0].head(); w.log.dirs[0].head() == head; {
				w.append(0) // until the spare is taken, and has room for the cut below
			}
			var freed atomic.Bool
			w.fs.Hook(func(op errorfs.Op) error {
				switch {
				case !strings.HasSuffix(op.Path, ".log"):
				case op.Kind == errorfs.OpRemove:
					freed.Store(true)
				case op.Kind == errorfs.OpCreate && !freed.Load():
					return syscall.ENOSPC
				}
				return nil
			})
			w.log.TendInBackground(0)
			defer func() { _ = w.log.Close() }()
			synctest.Wait()
			w.churn(1, func() {})
			w.fill(20)
			if waited := time.Since(began); waited >= time.Minute {
				t.Errorf("quota %t: the log waited %v for room that it held itself", quota, waited)
			}
		})
	}
}

func TestNoRoomForASpareIsNotFinal(t *testing.T) {
	for _, kind := range []errorfs.OpKind{errorfs.OpCreate, errorfs.OpFileWriteAt} {
		for _, more := range []int{0, 20} {
			w := newWriter(t, 1, "", 1<<10)
			for _, c := range w.crashes(percents, func() {
				full := true
				w.reopenOn(errorfs.Wrap(w.fs, errorfs.InjectorFunc(func(op errorfs.Op) error {
					if op.Kind == kind && full && strings.HasSuffix(op.Path, segmentName(4)) {
						return syscall.EDQUOT
					}
					return nil
				})))
				w.tend()
				full = false
				w.fill(more)
				w.seal()
			}) {
				w.recovers(c)
			}
		}
	}
}

func TestSegmentThatARecordHasStretchedIsNotKept(t *testing.T) {
	w := newWriter(t, 1, "", 1<<10)
	must(t, w.log.Append(w.State, []*raftpb.Entry{{Index: new(w.next), Term: new(uint64(1)), Data: make([]byte, 20<<10)}}))
	w.next++
	w.churn(60, w.tend)
	if slices.ContainsFunc(w.fs.Files(t, first, ".log"), func(path string) bool { return len(w.fs.Read(t, path)) > 1<<10 }) {
		t.Error("the large file is still there")
	}
}
