package undo

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/plinthdb/plinth/internal/backup/archive"
	"github.com/plinthdb/plinth/internal/backup/bucket"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
)

const revisionsPerBase, basesInBackup = 200, 6

// A fakeBackup has a base every 200 revisions, from revision 200. The keys /k/0 to /k/9 are made at
// revisions 10 to 19, and some revisions delete the next of them. Every other one writes another key.
type fakeBackup struct {
	bucket.Memory
	t         *testing.T
	timeline  *archive.Timeline
	basesRead []keyspace.Revision
	warnings  int
}

func (f *fakeBackup) Get(ctx context.Context, name string) (io.ReadCloser, error) {
	if i := slices.IndexFunc(f.timeline.Bases, func(o archive.Object) bool { return o.Name() == name }); i >= 0 {
		f.basesRead = append(f.basesRead, f.timeline.Bases[i].Last.Rev)
	}
	return f.Memory.Get(ctx, name)
}

func newFakeBackup(t *testing.T, deletes ...keyspace.Revision) *fakeBackup {
	f := &fakeBackup{t: t}
	a, id := archive.Archive{Bucket: f}, archive.NewTimelineID(time.Unix(0, 0), 0)
	point := func(rev keyspace.Revision) archive.Point {
		return archive.Point{Index: raftlog.Index(rev), Term: 1, Rev: rev, Time: archive.Millis(rev)}
	}
	put := func(h archive.Header, records []byte) {
		f.check(a.Put(t.Context(), h, func(w io.Writer) error { _, err := w.Write(records); return err }))
	}
	var state, changes []byte
	for rev := keyspace.Revision(2); rev <= revisionsPerBase*(basesInBackup+1); rev++ {
		at, kv := keyspace.RevisionKey{Rev: rev}, keyspace.KeyValue{Key: []byte("other"), Value: []byte("v"), Create: rev, Mod: rev, Version: 1}
		if i := slices.Index(deletes, rev); i >= 0 {
			at.Tombstone, kv = true, keyspace.KeyValue{Key: fmt.Append(nil, "/k/", i)}
		} else if rev/10 == 1 {
			kv.Key = fmt.Append(nil, "/k/", rev-10)
		}
		row := schema.Row{Bucket: schema.BucketKey, Key: at.Append(nil), Value: kv.Encode()}
		state, changes = archive.AppendRow(state, row), archive.AppendRow(archive.AppendEntry(changes, point(rev)), row)
		if rev%revisionsPerBase != 0 {
			continue
		}
		if rev > revisionsPerBase {
			put(archive.Header{Timeline: id, Kind: archive.Changes, After: point(rev - revisionsPerBase), Last: point(rev)}, changes)
		}
		if changes = nil; rev <= revisionsPerBase*basesInBackup {
			put(archive.Header{Timeline: id, Kind: archive.Base, Last: point(rev)}, state)
		}
	}
	timelines, err := a.Timelines(t.Context())
	f.check(err)
	f.timeline = timelines[0]
	return f
}

func (f *fakeBackup) check(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *fakeBackup) damage(base int) {
	f.check(f.Put(f.t.Context(), f.timeline.Bases[base].Name(), strings.NewReader("damaged")))
}

func (f *fakeBackup) open(target archive.Target) (*Backup, keyspace.Revision) {
	b, moment, err := OpenBackup(f.t.Context(), f.timeline, target, func(error) { f.warnings++ })
	f.check(err)
	f.t.Cleanup(b.Close)
	return b, moment
}

func (f *fakeBackup) findMoment() keyspace.Revision {
	b, _ := f.open(archive.Target{})
	u := &undo{Options: Options{Target: Target{Prefix, "/k/"}, Progress: quiet}, past: b, span: prefixSpan("/k/")}
	moment, _, err := u.findMoment(f.t.Context())
	f.check(err)
	return moment
}

func TestSearchOfABackupReadsBackOnlyAsFarAsItMust(t *testing.T) {
	for _, c := range []struct {
		deletes, basesRead []keyspace.Revision
		moment             keyspace.Revision
	}{
		{[]keyspace.Revision{300, 1350, 1351}, []keyspace.Revision{1200}, 1349},
		{[]keyspace.Revision{1190, 1210}, []keyspace.Revision{1200, 1000}, 1189}, // the burst spans a base
		{[]keyspace.Revision{750}, []keyspace.Revision{1200, 1000, 600}, 749},
		{[]keyspace.Revision{250}, []keyspace.Revision{1200, 1000, 600, 200}, 249},
	} {
		f := newFakeBackup(t, c.deletes...)
		if moment := f.findMoment(); moment != c.moment || !slices.Equal(f.basesRead, c.basesRead) {
			t.Errorf("deletes at %v: found revision %d, from the bases %v", c.deletes, moment, f.basesRead)
		}
	}
}

func TestUndoDoesWithoutADamagedBase(t *testing.T) {
	for base := range basesInBackup {
		f := newFakeBackup(t, 450)
		f.damage(base)
		if moment := f.findMoment(); moment != 449 {
			t.Errorf("without base %d: found revision %d", base, moment)
		}
	}
	f := newFakeBackup(t, 1350)
	f.damage(basesInBackup - 1)
	b, moment := f.open(archive.Target{Time: 1349})
	kv, err := get(t.Context(), b, "/k/0", moment)
	if err != nil || kv == nil || moment != 1349 || f.warnings != 1 {
		t.Errorf("got %v at revision %d, with %d warnings and %v", kv, moment, f.warnings, err)
	}
}

func TestHistoryBeginsAfterADamagedOldestBase(t *testing.T) {
	f := newFakeBackup(t, 450)
	f.damage(0)
	b, _ := f.open(archive.Target{})
	var out strings.Builder
	f.check(History(t.Context(), b, HistoryOptions{Key: "/k/0", Format: "text", Progress: quiet}, &out))
	if got := out.String(); f.warnings != 1 || !strings.Contains(got, "up to revision 400") || !strings.Contains(got, "450") {
		t.Errorf("after %d warnings:\n%s", f.warnings, got)
	}
}
