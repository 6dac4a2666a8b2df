package replica

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/storage/datadir"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/disk/disktest"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

func (m *member) after(c disktest.Crash[int64]) *member {
	m.t.Helper()
	restarted, err := m.on(c.FS)
	if err != nil {
		m.t.Fatalf("power cut before %+v: %v", c.Before, err)
	}
	return restarted
}

func TestPowerCutAtEveryStepOfWriteBehindAndPurge(t *testing.T) {
	m := newMember(t, founders(1)).lead()
	for _, c := range disktest.Crashes(m.fs, []int{0, 50}, m.acked.Load, func() {
		for range 2 {
			m.put(8, 1500)
			m.settle()
			m.compact()
		}
		m.put(2, 10)
		must(t, m.close())
	}) {
		restarted := m.after(c).lead()
		restarted.holds(c.Promised)
		must(t, restarted.close())
	}
}

func TestPowerCutAtEveryStepOfStartUp(t *testing.T) {
	m := newMember(t, founders(1)).lead()
	m.put(10, 1500)
	fs := m.fs.Cut(50, 1)
	for _, c := range disktest.Crashes(fs, []int{0, 50}, m.acked.Load, func() {
		restarted, err := m.on(fs)
		must(t, err)
		must(t, restarted.lead().close())
	}) {
		restarted := m.after(c).lead()
		restarted.holds(c.Promised)
		must(t, restarted.close())
	}
}

func TestFailedSyncStopsTheReplica(t *testing.T) {
	for _, file := range []string{"/log/", ".sst", "MANIFEST"} {
		t.Run(strings.Trim(file, "/."), func(t *testing.T) {
			m := newMember(t, founders(1)).lead()
			m.put(3, 10)
			var once atomic.Bool
			m.fs.Hook(func(op errorfs.Op) error {
				if disktest.IsSync(op) && strings.Contains(op.Path, file) && !once.Swap(true) {
					return syscall.EIO
				}
				return nil
			})
			for m.tryPut(10) == nil {
			}
			refused(t, m.Err(), syscall.EIO.Error())
			refused(t, m.Barrier(t.Context()), "stopped")
			_ = m.close() // it may repeat the failure, but it returns
			restarted, err := m.on(m.fs.Cut(0, 0))
			must(t, err)
			restarted.lead().holds(m.acked.Load())
		})
	}
}

func TestLastWriteIsSealed(t *testing.T) {
	for name, seal := range map[string]func(*member, func() bool){
		"idle":    func(m *member, refused func() bool) { m.eventually("the log is sealed", refused) },
		"stopped": func(m *member, _ func() bool) { must(t, m.close()) },
	} {
		t.Run(name, func(t *testing.T) {
			m := newMember(t, founders(1), func(c *settings) { c.FlushEntries = 100 }).lead()
			m.put(1, 20)
			value := putAt(2, 20).Value
			path := m.segmentWith(value)
			open := func() error {
				fs := m.fs.Cut(0, 0)
				fs.Flip(t, path, 8*bytes.Index(fs.Read(t, path), value))
				_, err := m.on(fs)
				return err
			}
			seal(m, func() bool { return open() != nil })
			refused(t, open(), "checksum", path)
		})
	}
}

func TestDamagedManifestTailLosesNothing(t *testing.T) {
	m := newMember(t, founders(1), func(c *settings) { c.FlushEntries = 1 }).lead()
	for range 2 {
		m.put(6, 3000)
		m.settle()
	}
	m.eventually("the log is cut behind the last flush", func() bool {
		options := m.config.Dir.LogOptions()
		options.FS = m.fs.Cut(0, 0)
		contents, err := wal.Read(options)
		return err == nil && len(contents.Entries) == 1
	})
	must(t, m.close())
	manifests := m.files("MANIFEST")
	path := manifests[len(manifests)-2] // the last is its marker
	size := len(m.fs.Read(t, path))
	for offset := 0; offset < size; offset += 17 {
		fs := m.fs.Cut(0, 0)
		fs.Flip(t, path, 8*offset)
		if restarted, err := m.on(fs); err != nil {
			refused(t, err, "checksum", "restore a snapshot")
		} else {
			restarted.lead().holds(m.acked.Load())
		}
	}
}

func TestScrubFailsTheReplicaOnDamage(t *testing.T) {
	for _, part := range []string{"identity", "0000000000", ".sst", "MANIFEST"} {
		t.Run(part, func(t *testing.T) {
			m := newMember(t, founders(1)).lead()
			m.put(5, 100)
			must(t, m.close())
			m, err := m.on(m.fs, func(c *settings) { c.FlushEntries = 100 })
			must(t, err)
			m.lead().put(1, 100)
			must(t, m.Scrub(t.Context(), 0))
			paths := append([]string{m.data + "/plinth/identity"}, m.files(part)...)
			paths = slices.DeleteFunc(paths, func(path string) bool { return strings.Contains(path, "/marker.") })
			path := paths[len(paths)-1]
			if strings.HasSuffix(path, ".log") {
				path = m.segmentWith(putAt(7, 100).Value)
			}
			m.fs.Flip(t, path, 8*30)
			if err := m.Scrub(t.Context(), 0); !errors.Is(m.Err(), disk.ErrDamaged) {
				t.Fatalf("the scrub returned %v, and the replica has %v", err, m.Err())
			}
			refused(t, m.Err(), "checksum", path, "restore a snapshot")
		})
	}
}

func TestSlowScrubEndsWithTheReplica(t *testing.T) {
	m := newMember(t, founders(1)).lead()
	r, done := m.Replica, make(chan error)
	go func() { done <- r.Scrub(t.Context(), 1) }()
	m.put(1, 10)
	must(t, m.close())
	refused(t, <-done, "stopped")
}

func TestSpaceComesBackWhileScrubsRun(t *testing.T) {
	m := newMember(t, founders(1), func(c *settings) { c.SegmentBytes, c.FlushEntries = 128<<10, 8 }).lead()
	var done atomic.Bool
	var scrubbing sync.WaitGroup
	defer scrubbing.Wait()
	defer done.Store(true)
	scrubbing.Go(func() {
		for !done.Load() {
			if err := m.Scrub(t.Context(), 100<<20); err != nil {
				t.Error(err)
				return
			}
		}
	})
	size := func(part string) (bytes int64) {
		for _, path := range m.files(part) {
			if info, err := m.fs.Stat(path); err == nil {
				bytes += info.Size()
			}
		}
		return bytes
	}
	m.put(200, 20<<10)
	m.eventually("the log is cut", func() bool { return size(".log") <= (4+5)*128<<10 }) // with the spare and the retired
	m.eventually("the tables hold the values", func() bool { return size(".sst") >= 3<<20 })
	m.compact()
	m.eventually("the tables shrink", func() bool { return size(".sst") <= 256<<10 })
	m.holds(m.acked.Load())
}

// testdata/format1 was left by a power cut after 22 puts and a compaction. It must never be regenerated.
func TestOpensFormat1(t *testing.T) {
	m := &member{t: t, fs: disktest.New(), data: "/data"}
	_, err := vfs.Clone(vfs.Default, m.fs, "testdata/format1", m.data)
	must(t, err)
	m, err = m.on(m.fs)
	must(t, err)
	m.lead().holds(23)
	if compacted := m.KV.View().Compacted; compacted != 11 {
		t.Errorf("compacted at %d", compacted)
	}
	must(t, m.Scrub(t.Context(), 0))
	m.put(1, 10)
}

func TestForceNewCluster(t *testing.T) {
	force := func(c *settings) { c.force = true }
	m := newMember(t, founders(1)).lead()
	m.put(6, 10)
	_, err := m.ChangeMember(t.Context(), raftpb.ConfChangeAddNode, membership.MemberChange{Member: membership.Member{ID: 2, PeerURLs: []string{"http://127.0.0.1:2"}}})
	must(t, err)
	fs := m.fs.Cut(0, 0) // the other voter never starts, so there is no quorum
	for _, c := range disktest.Crashes(fs, []int{50}, m.acked.Load, func() {
		forced, err := m.on(fs, force)
		must(t, err)
		must(t, forced.lead().close())
	}) {
		forced, err := m.on(c.FS, force)
		must(t, err)
		forced.lead().holds(c.Promised)
		must(t, forced.close())
	}
	restarted, err := m.on(fs)
	must(t, err)
	restarted.lead().put(1, 10)
	if members := restarted.Cluster().Members; len(members) != 1 || members[0].ID != 1 {
		t.Fatalf("the members are %v", members)
	}

	joiner := newMember(t, datadir.Seed{Cluster: 9, Member: 2})
	must(t, joiner.close())
	_, err = joiner.on(joiner.fs, force)
	refused(t, err, "another member's directory")
}
