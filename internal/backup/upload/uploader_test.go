package upload

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/plinthdb/plinth/internal/backup/archive"
	"github.com/plinthdb/plinth/internal/backup/bucket"
	"github.com/plinthdb/plinth/internal/backup/envelope"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/replication/history"
)

// A cluster has members that apply one write each second, by a clock that the test moves. It is also their destination.
type cluster struct {
	bucket.Memory
	t        *testing.T
	random   *rand.Rand
	now      time.Time
	at       archive.Point
	members  []*member
	leader   *member // nil for one that saves nothing
	readOnly bool
	// onlyBases has every put of changes fail.
	onlyBases bool
	// answersLost has a put fail though the object is stored.
	answersLost bool
	compacted   keyspace.Revision
	stall       func() // called once, within the next put
}

type member struct {
	*Uploader
	c *cluster
}

func (m *member) Disputed() bool                { return false }
func (m *member) Barrier(context.Context) error { return nil }
func (m *member) StoreBytes() int64             { return 0 }
func (m *member) Mark() history.Mark            { return history.Mark{} }
func (m *member) Knows(history.Mark) bool       { return true }

func (m *member) Leading() raftlog.Term {
	if m.c.leader == m {
		return 1
	}
	return 0
}

func (m *member) StoredRows(keyspace.Revision) schema.Rows {
	return func(yield func(schema.Row, error) bool) {
		compaction := schema.Row{Bucket: schema.BucketMeta, Key: []byte(schema.MetaScheduledCompact), Value: keyspace.RevisionKey{Rev: m.c.compacted}.Append(nil)}
		position := raftlog.Position{Index: m.c.at.Index, Term: 1}.Rows()
		for _, row := range append(position[:], compaction) {
			if !yield(row, nil) {
				return
			}
		}
	}
}

func (m *member) restart() {
	c := m.c
	journal := NewJournal(1<<20, nil)
	journal.start = c.at
	journal.lose(c.at)
	m.Uploader = New(Config{
		Archive: archive.Archive{Bucket: c}, Member: m, Journal: journal, Retention: 24 * time.Hour, Random: c.random.Uint64, Logger: slog.New(slog.DiscardHandler),
	})
}

func newCluster(t *testing.T, size int) *cluster {
	c := &cluster{t: t, random: rand.New(rand.NewPCG(1, 1)), now: time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)}
	c.at = archive.Point{Index: 1, Term: 1, Rev: 1, Time: archive.MillisOf(c.now)}
	for range size {
		m := &member{c: c}
		m.restart()
		c.members = append(c.members, m)
	}
	c.leader = c.members[0]
	return c
}

var errReadOnly = errors.New("the destination is read-only")

func (c *cluster) Put(ctx context.Context, name string, body io.Reader) error {
	if stall := c.stall; stall != nil {
		c.stall = nil
		stall()
	}
	if c.readOnly || c.onlyBases && !strings.HasSuffix(name, ".base") {
		return errReadOnly
	}
	if err := c.Memory.Put(ctx, name, body); err != nil || !c.answersLost {
		return err
	}
	return errReadOnly
}

func (c *cluster) run(seconds int) {
	c.t.Helper()
	for range seconds {
		c.at.Index, c.at.Rev, c.at.Time = c.at.Index+1, c.at.Rev+1, archive.MillisOf(c.now)
		c.now = c.now.Add(time.Second)
		for _, m := range c.members {
			m.Journal.entries = append(m.Journal.entries, entry{c.at, archive.AppendEntry(nil, c.at), true})
			_, err := m.SaveChanges(c.t.Context(), c.now)
			if err := errors.Join(err, m.Maintain(c.t.Context(), c.now)); err != nil && !errors.Is(err, errReadOnly) {
				c.t.Fatal(err)
			}
		}
	}
}

// expect requires a number of timelines, and that a restore with no flags reaches the present.
func (c *cluster) expect(count int) *archive.Timeline {
	c.t.Helper()
	timelines, err := archive.Archive{Bucket: c}.Timelines(c.t.Context())
	if err != nil || len(timelines) != count {
		c.t.Fatalf("there are %d timelines: %v", len(timelines), err)
	}
	newest, err := archive.Choose(timelines, archive.Target{})
	if err == nil {
		_, err = newest.Plans(archive.Target{})
	}
	if err != nil || newest.Last.Rev != c.at.Rev {
		c.t.Fatalf("revision %d cannot be restored: %v", c.at.Rev, err)
	}
	return newest
}

func (c *cluster) expectFollowersIdle() {
	c.t.Helper()
	for i, m := range c.members {
		if m != c.leader && m.place.Load() != nil {
			c.t.Fatalf("follower %d is saving", i)
		}
	}
}

func TestFollowerStandsInAndStepsBack(t *testing.T) {
	c := newCluster(t, 3)
	c.run(60)
	c.expectFollowersIdle()
	c.leader = nil
	c.run(60)
	if _, gaps := c.expect(1).Stretches(); len(gaps) > 0 {
		t.Fatal(gaps)
	}
	c.leader = c.members[2]
	c.members[0], c.members[2] = c.members[2], c.members[0] // the first to run is the first to write
	c.run(60)
	c.expect(1)
	c.expectFollowersIdle()
}

func TestDestinationThatRefusesWritesAtFirstGetsOneTimeline(t *testing.T) {
	c := newCluster(t, 3)
	c.readOnly = true
	c.run(100)
	if age := c.leader.Unsaved(c.now); age < 100*time.Second {
		t.Fatalf("the oldest unsaved write is said to be %s old", age)
	}
	c.readOnly = false
	c.run(100)
	c.expect(1)
	c.expectFollowersIdle()
}

func TestSlowFirstPutMakesNoSecondTimeline(t *testing.T) {
	c := newCluster(t, 2)
	leader, follower := c.members[0], c.members[1]
	c.stall = func() {
		c.members = []*member{follower}
		c.run(15)
		c.members, leader.Journal.entries = []*member{leader, follower}, slices.Clone(follower.Journal.entries)
	}
	if _, err := leader.SaveChanges(t.Context(), c.now); err != nil {
		t.Fatal(err)
	}
	c.run(100)
	c.expect(1)
}

func TestFollowersLeaveATimelineThatTheLeaderHasLeft(t *testing.T) {
	for _, cause := range []string{"damage", "a new key"} {
		c := newCluster(t, 3)
		c.run(60)
		changes := c.expect(1).Changes
		c.leader = c.members[1]
		c.leader.restart()
		if cause == "damage" {
			_ = c.Put(t.Context(), changes[len(changes)-1].Name(), strings.NewReader("damaged"))
		} else {
			c.leader.Archive.Key, _ = envelope.GenerateKey()
		}
		c.run(100)
		c.expect(2)
		c.expectFollowersIdle()
	}
}

func TestRestartDoesNotContinueWhatACopyOfTheClusterLeft(t *testing.T) {
	c := newCluster(t, 1)
	c.run(10)
	own, other := c.expect(1).ID, c.at
	other.Fingerprint++
	left := archive.Header{Timeline: archive.NewTimelineID(c.now, 0), Kind: archive.Changes, After: other, Last: other}
	if err := c.leader.Archive.Put(t.Context(), left, func(io.Writer) error { return nil }); err != nil {
		t.Fatal(err)
	}
	c.run(10)
	c.leader.restart()
	if c.run(10); c.leader.head.Timeline != own {
		t.Fatal("the member went on with the copy's timeline")
	}
}

func TestBusyLeaderLeavesATimelineThatACopyWritesTo(t *testing.T) {
	for _, foreign := range []bool{true, false} {
		c := newCluster(t, 3)
		c.run(25)
		shared, parted := c.leader.head.Timeline, c.leader.head.Last
		c.run(2)
		last := c.at // an earlier leader's last object, if it is not a copy's
		if foreign {
			last.Term++
		}
		h := archive.Header{Timeline: shared, Kind: archive.Bridge, After: parted, Last: last}
		if err := c.leader.Archive.Put(t.Context(), h, func(io.Writer) error { return nil }); err != nil {
			t.Fatal(err)
		}
		c.run(100)
		newest := c.expect(map[bool]int{true: 2, false: 1}[foreign])
		if left := newest.ID != shared; left != foreign || left != (c.leader.Counts.Gaps.Load() == 1) {
			t.Errorf("with a foreign object: %v, the leader has left: %v", foreign, left)
		}
		c.expectFollowersIdle()
	}
}

func TestRemovedObjectsAreReportedAndReplaced(t *testing.T) {
	for _, all := range []bool{true, false} {
		c := newCluster(t, 1)
		c.run(20)
		timeline := c.expect(1)
		removed := timeline.Changes[5:6]
		if all {
			removed = append(timeline.Bases, timeline.Changes...)
		} else {
			c.now = c.now.Add(auditEvery)
		}
		for _, o := range removed {
			_ = c.Delete(t.Context(), o.Name())
		}
		c.run(12)
		if c.expect(1); c.leader.Counts.Gaps.Load() != 1 {
			t.Fatalf("%d gaps are reported", c.leader.Counts.Gaps.Load())
		}
	}
}

func TestGapIsReportedOnceThoughAnswersAreLost(t *testing.T) {
	c := newCluster(t, 1)
	c.run(5)
	c.readOnly = true
	c.run(5)
	c.leader.restart()
	c.compacted, c.readOnly, c.answersLost = c.at.Rev, false, true
	c.run(10)
	c.answersLost = false
	c.run(10)
	if _, gaps := c.expect(1).Stretches(); len(gaps) != 1 || c.leader.Counts.Gaps.Load() != 1 {
		t.Fatalf("%d gaps are reported, and the backup has %v", c.leader.Counts.Gaps.Load(), gaps)
	}
}

func TestPruningKeepsTheRetentionAndAWholeBase(t *testing.T) {
	for _, damaged := range []bool{false, true} {
		c := newCluster(t, 1)
		for range 3 {
			c.run(3)
			c.now = c.now.Add(13 * time.Hour)
		}
		bases := c.expect(1).Bases
		if damaged {
			_ = c.Put(t.Context(), bases[1].Name(), strings.NewReader("damaged"))
		}
		err := c.leader.Maintain(t.Context(), c.now)
		timeline := c.expect(1)
		if kept := timeline.Bases[0] == bases[0]; kept != damaged || damaged != (err != nil) {
			t.Fatalf("the first base is kept: %v, with the error %v", kept, err)
		}
		if _, err := timeline.Plans(archive.Target{Time: archive.MillisOf(c.now.Add(-c.leader.Retention))}); err != nil {
			t.Fatal(err)
		}
	}
}

func TestPruningKeepsTheLastChangesThoughBasesAreAhead(t *testing.T) {
	c := newCluster(t, 1)
	c.run(20)
	first := c.expect(1).Bases[0]
	c.onlyBases = true
	for range 6 {
		c.now = c.now.Add(c.leader.Retention / 2)
		c.run(2)
	}
	c.onlyBases = false
	c.leader.restart()
	c.run(20)
	if slices.Contains(c.expect(1).Bases, first) {
		t.Fatal("nothing was pruned")
	}
}
