package server

import (
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.etcd.io/etcd/client/pkg/v3/types"

	"github.com/plinthdb/plinth/internal/backup/archive"
	"github.com/plinthdb/plinth/internal/backup/bucket/buckettest"
	"github.com/plinthdb/plinth/internal/backup/envelope"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/offline"
	"github.com/plinthdb/plinth/internal/storage/datadir"
)

// backupFlags returns those of an encrypted backup.
func backupFlags(t *testing.T, url string) []string {
	key, err := envelope.GenerateKey()
	check(t, err)
	path := filepath.Join(t.TempDir(), "key")
	check(t, os.WriteFile(path, key.Marshal(), 0o600))
	return []string{"--backup-url=" + url, "--backup-key-file=" + path}
}

// saved waits until m's backup can restore its present, and returns the timelines.
func (m *member) saved() (timelines []*archive.Timeline) {
	m.t.Helper()
	// A new cluster decides its version in its own time, and that is a change to save too.
	eventually(m.t, "the cluster's version", func() bool { return !m.replica.Alone() || m.replica.Cluster().Version != "" })
	m.must(`Range key:"barrier"`)
	rev := m.replica.KV.View().Rev
	eventually(m.t, "the backup to catch up", func() bool {
		var err error
		if timelines, err = m.backup.Archive.Timelines(m.ctx); err != nil || len(timelines) == 0 {
			return false
		}
		for _, t := range timelines {
			if _, err := t.Plans(archive.Target{Rev: rev}); err == nil && t.Last.Rev == rev && t.Last.Index > 0 {
				return m.unsaved() == 0
			}
		}
		return false
	})
	return timelines
}

// restoreFrom makes m the only member of a new cluster, and starts it.
func (m *member) restoreFrom(t *archive.Timeline, target archive.Target) {
	m.t.Helper()
	initial, err := types.NewURLsMap(m.name + "=" + m.peerURL)
	check(m.t, err)
	m.flag("--initial-cluster", initial.String())
	founders, self := membership.Founders(initial, "etcd-cluster", m.name)
	plans, err := t.Plans(target)
	check(m.t, err)
	m.empty()
	_, err = offline.RestoreRows(plans[0].Rows(m.ctx, new(archive.Point)), t.Last.Rev, offline.RestoreOptions{
		Paths: datadir.Paths{FS: vfs.Default, Data: m.dir}, Self: self.ID, Founders: founders, BumpRevision: 1000,
	})
	check(m.t, err)
	m.start()
}

// sound requires exactly one timeline, with no damage and no gap.
func sound(t *testing.T, timelines []*archive.Timeline) *archive.Timeline {
	t.Helper()
	if len(timelines) != 1 {
		t.Fatalf("there are %d timelines", len(timelines))
	}
	if faults, err := timelines[0].Verify(t.Context(), func(float64) {}); err != nil || len(faults) > 0 {
		t.Fatal(faults, err)
	}
	return timelines[0]
}

func TestBackupOutlastsLeadersAndALostDisk(t *testing.T) {
	t.Parallel()
	buckettest.Each(t, func(t *testing.T, url string) {
		t.Parallel()
		all := startAll(newCluster(t, 3, backupFlags(t, url)...))
		leader, _ := roles(all)
		leader.saved()
		leader.must(`LeaseGrant ID:1 TTL:600`, `Put key:"leased" value:"v" lease:1`, `UserAdd name:"u" password:"p"`, `Put key:"k" value:"first"`)
		first := leader.replica.KV.View().Rev
		for i := range 3 {
			leader, _ = roles(all)
			leader.load(fmt.Sprint("round", i), 5, 100)
			leader.stop()
			leader.start()
		}
		leader, _ = roles(all)
		leader.must(`LeaseRevoke ID:1`, `UserDelete name:"u"`, `Put key:"k" value:"last"`, fmt.Sprint("Compact revision:", first+5))
		timeline := sound(t, leader.saved())
		stopAll(all...)

		for _, m := range all {
			m.empty()
		}
		m := all[0]
		m.expectRefusal("plinth backup restore")
		m.restoreFrom(timeline, archive.Target{})
		m.expect(`Range key:"k"`, `value:"last"`)
		m.expect(`Range key:"round" range_end:"rounds"`, "count:15")
		m.expect(`Put key:"new"`, fmt.Sprint("revision:", timeline.Last.Rev+1001))
		if newest, err := archive.Choose(m.saved(), archive.Target{}); err != nil || newest.ID == timeline.ID {
			t.Fatalf("the restored cluster has no timeline of its own: %v", err)
		}

		m.stop()
		m.restoreFrom(timeline, archive.Target{Rev: first})
		m.expect(`Range key:"k"`, `value:"first"`)
		m.expect(`LeaseTimeToLive ID:1 keys:true`, `keys:"leased"`)
		m.expect(`UserList`, `users:"u"`)
	})
}

func TestDeadDestinationDelaysNothingAndIsCaughtUp(t *testing.T) {
	t.Parallel()
	var down atomic.Bool
	s3 := buckettest.FakeS3(t)
	url := buckettest.Serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if down.Load() {
			http.Error(w, "", http.StatusForbidden)
		} else {
			s3.ServeHTTP(w, r)
		}
	}))
	m := newCluster(t, 1, backupFlags(t, url)...)[0]
	m.memory = 64 << 20 // the journal holds a megabyte
	m.start()
	m.saved()

	down.Store(true)
	m.load("k", 30, 100<<10)
	m.awaitLog("failed to save changes to the backup")
	eventually(t, "a warning", func() bool { return len(m.backupWarnings()) > 0 })
	down.Store(false)
	sound(t, m.saved())

	down.Store(true)
	m.load("k", 30, 100<<10)
	m.must("Compact revision:60 physical:true")
	m.awaitLog("the backup has a gap") // until then, a bridge that was read before the compaction could get through
	down.Store(false)
	timeline := m.saved()[0]
	if _, gaps := timeline.Stretches(); len(gaps) != 1 || gaps[0].From.Rev != 31 || m.backup.Counts.Gaps.Load() == 0 {
		t.Fatalf("the gaps are %+v", gaps)
	}
	if _, err := timeline.Plans(archive.Target{Rev: 40}); err == nil || !strings.Contains(err.Error(), "gap after revision 31") {
		t.Fatal(err)
	}
}

func TestFounderThatComesLateIsNotHinderedByTheBackup(t *testing.T) {
	t.Parallel()
	all := newCluster(t, 3, backupFlags(t, buckettest.FileURL(t.TempDir()))...)
	leader, _ := roles(startAll(all[:2]))
	leader.must(`Put key:"k" value:"v"`)
	leader.saved()
	all[2].start()
	all[2].expect(`Range key:"k"`, `value:"v"`)
}

func TestDirectoryThatIsSetBackBeginsATimeline(t *testing.T) {
	t.Parallel()
	m := startOne(t, backupFlags(t, buckettest.FileURL(t.TempDir()))...)
	m.must(`Put key:"k" value:"shared"`)
	m.saved()
	m.stop()
	older := m.copyDirectory()
	m.start()
	m.must(`Put key:"k" value:"abandoned"`)
	first := sound(t, m.saved())
	m.stop()

	m.dir = older
	m.start()
	m.must(`Put key:"k" value:"other"`, `Put key:"k" value:"further"`)
	timelines := m.saved()
	if len(timelines) != 2 || sound(t, timelines[:1]).Last != first.Last {
		t.Fatalf("there are %d timelines, and the first ends at %+v", len(timelines), timelines[0].Last)
	}
	sound(t, timelines[1:])
}

func TestIdleClusterUploadsNothing(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	m := startOne(t, backupFlags(t, buckettest.FileURL(dir))...)
	m.must(`Put key:"k"`)
	m.saved()
	// The uploader's own count may still lack the last object when that is in the backup.
	objects := func() (names []string) {
		check(t, filepath.WalkDir(dir, func(name string, _ fs.DirEntry, err error) error { names = append(names, name); return err }))
		return names
	}
	u, before := m.backup, objects()
	for _, later := range []time.Duration{time.Minute, time.Hour} {
		m.must(`Txn compare:{key:"k" target:VERSION version:9} success:{request_put:{key:"k"}}`)
		if age := u.Unsaved(time.Now().Add(later)); age != 0 {
			t.Fatalf("a write that changed nothing counts as unsaved for %s", age)
		}
	}
	if m.stop(); !slices.Equal(objects(), before) {
		t.Fatal("a stop saved an object with nothing in it")
	}
}
