package server

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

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

func startWithSecondDisk(t *testing.T, flags ...string) (m *member, second *testDisk) {
	disks := twoDisks{dir: t.TempDir(), second: newTestDisk(48 << 20)}
	m = newCluster(t, 1, append(flags, "--wal-failover-dir="+disks.dir)...)[0]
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

// The log goes on while the backend is frozen, as in a load that is faster than the store.
func TestWritesAreSlowedBeforeTheyAreRefused(t *testing.T) {
	t.Parallel()
	const budget, size = 2 << 20, 64 << 10
	m, _ := startWithSecondDisk(t, fmt.Sprint("--backlog-bytes=", budget))
	m.disk.freeze()
	for m.replica.Status().BacklogBytes < budget*3/4 {
		check(t, m.put("k", size))
	}
	began, taken := time.Now(), 0
	for ; m.put("k", size) == nil; taken++ {
	}
	if least := time.Duration(taken) * m.config.Cluster.Heartbeat; taken < 4 || time.Since(began) < least {
		t.Errorf("the last quarter of the budget took %d writes in %v", taken, time.Since(began))
	}
	m.expect(`Put key:"k"`, "error too far behind")
	m.disk.thaw()
	m.load("after", 1, size)
}

func TestChangeOfMembershipOvertakesSlowedWrites(t *testing.T) {
	t.Parallel()
	const budget = 2 << 20
	m, _ := startWithSecondDisk(t, fmt.Sprint("--backlog-bytes=", budget))
	m.disk.freeze()
	for m.replica.Status().BacklogBytes < budget*7/8 {
		check(t, m.put("k", 64<<10))
	}
	eventually(t, "a change to overtake a write", func() bool {
		m.must(`Put key:"k"`)
		put := m.stream(`Put key:"k"`)
		defer put.next()
		time.Sleep(m.config.Cluster.Heartbeat)
		proposed := m.replica.Pending() > 0
		m.must(fmt.Sprintf("MemberUpdate ID:%d peerURLs:%q", m.replica.ID(), m.peerURL))
		return proposed && m.replica.Pending() > 0
	})
}

func TestFullSecondDiskRefusesNoWrite(t *testing.T) {
	t.Parallel()
	m, second := startWithSecondDisk(t, unhurried)
	second.fill()
	m.disk.freeze()
	stalled := make(chan error)
	go func() { // more than its spare segment takes
		stalled <- errors.Join(m.put("large", 1<<20), m.put("large", 1<<20), m.put("large", 1<<20))
	}()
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
