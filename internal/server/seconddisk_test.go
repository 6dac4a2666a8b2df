package server

import (
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// twoDisks sends the calls for one directory to a second disk.
type twoDisks struct {
	*testDisk
	dir    string
	second *testDisk
}

func (d twoDisks) of(path string) *testDisk {
	if strings.HasPrefix(path, d.dir) {
		return d.second
	}
	return d.testDisk
}

func (d twoDisks) Create(path string, category vfs.DiskWriteCategory) (vfs.File, error) {
	return d.of(path).Create(path, category)
}

func (d twoDisks) Open(path string, options ...vfs.OpenOption) (vfs.File, error) {
	return d.of(path).Open(path, options...)
}

func (d twoDisks) OpenDir(path string) (vfs.File, error) { return d.of(path).OpenDir(path) }
func (d twoDisks) Remove(path string) error              { return d.of(path).Remove(path) }
func (d twoDisks) Rename(from, to string) error          { return d.of(to).Rename(from, to) }

func startWithSecondDisk(t *testing.T) (m *member, second *testDisk) {
	disks := twoDisks{dir: t.TempDir(), second: newTestDisk(48 << 20)}
	m = newCluster(t, 1, "--wal-failover-dir="+disks.dir)[0]
	disks.testDisk = m.disk
	m.fs = disks
	m.start()
	return m, disks.second
}

func TestWritesRideOutAStallOnTheSecondDisk(t *testing.T) {
	t.Parallel()
	m, _ := startWithSecondDisk(t)
	m.load("before", 5, 100)
	m.disk.freeze()
	m.load("during", 5, 100)
	m.stop()
	m.start()
	m.expect(countAll, "count:10")
}

func TestFullSecondDiskRefusesNoWrite(t *testing.T) {
	t.Parallel()
	m, second := startWithSecondDisk(t)
	second.fill()
	m.disk.freeze()
	stalled := make(chan error)
	go func() { stalled <- m.put("large", 1<<20) }()
	m.awaitLog("the second disk is full")
	m.disk.thaw()
	check(t, <-stalled)
	for range 20 {
		check(t, m.put("k", 100))
	}
	if strings.Contains(m.logged.String(), "disk is nearly full") {
		t.Error("the first disk was taken for full")
	}
	second.forget(strangersFile)
}
