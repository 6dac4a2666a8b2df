// Package upload saves a running member's state to a backup.
//
// It has two steps, which may wait for the destination and so have a worker each. SaveChanges ships
// what the Journal has gathered. Maintain takes bases and drops old objects. Run calls both from
// goroutines, and the simulation calls them from a seed. No request ever waits for either.
package upload

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/plinthdb/plinth/internal/backup/archive"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/replication/history"
)

const (
	// gatherFor leaves most of the promised second for the upload. Less would mean more requests, which are paid for.
	gatherFor = 300 * time.Millisecond
	// objectBytesMax is how much of the journal goes into one object.
	objectBytesMax = 16 << 20
	// A leader that has saved nothing for so long looks whether somebody else has, before it goes on.
	lookAgainAfter = 5 * time.Second
	// A follower looks so often whether changes are being saved, and stands in if one has waited for standInAfter.
	// That covers a leader that is etcd, has no backup URL, or cannot reach the destination.
	followerLooksEvery = 30 * time.Second
	standInAfter       = 10 * time.Second
)

// A Member is what the uploader needs of the member that it serves.
type Member interface {
	// Leading returns the term that the member leads, or zero.
	Leading() raftlog.Term
	// Disputed reports whether the member's state may be wrong.
	Disputed() bool
	// Barrier returns once the member has applied all that was committed before the call.
	Barrier(context.Context) error
	// StoredRows yields the backend's state, without the keys' rows up to a revision.
	StoredRows(after keyspace.Revision) schema.Rows
	// StoreBytes returns about what a base would hold.
	StoreBytes() int64
	// Mark says which directory the member has, and how far its log has got.
	Mark() history.Mark
	// Knows reports whether a mark was taken of this member or of one of its peers.
	Knows(history.Mark) bool
}

// Config is an uploader's settings.
type Config struct {
	Archive   archive.Archive
	Member    Member
	Journal   *Journal
	Retention time.Duration
	Random    func() uint64
	Logger    *slog.Logger
}

// Counts are what an uploader has done, for metrics.
type Counts struct{ Objects, Failures, Gaps atomic.Int64 }

// An Uploader keeps one member's part in a backup. Usually only the leader's is active, but nothing
// depends on that: each object says exactly which entries it holds, and a reader takes any that overlap.
type Uploader struct {
	Config
	Counts Counts

	// place is where this member is writing, or nil if it is not. Only SaveChanges sets it.
	place atomic.Pointer[place]
	// changed counts the bytes of changes that this member has saved.
	changed atomic.Int64
	// baseWantedSince is when changes began to be saved that no base leads to, or zero.
	baseWantedSince atomic.Int64

	// forked is a timeline to which another cluster has written too, or nil. Only Maintain sets it.
	forked atomic.Pointer[archive.TimelineID]

	stopping atomic.Bool

	// These are SaveChanges' own.
	head     archive.Header // of the last object known to be in the backup
	gapAfter archive.Point  // the last gap that has been reported
	term     raftlog.Term
	lookedAt time.Time

	bases baseKeeper
}

// A place is an unbroken run of changes.
type place struct {
	timeline archive.TimelineID
	since    raftlog.Index
	joined   string // the name of the object from which this member went on
}

// New returns an uploader that has yet to look at its destination.
func New(config Config) *Uploader { return &Uploader{Config: config} }

// Unsaved returns the age of the oldest write that could not be restored, as far as this member knows.
// It is zero on a follower that takes the leader to be saving.
func (u *Uploader) Unsaved(now time.Time) time.Duration {
	if u.place.Load() == nil && u.Member.Leading() == 0 {
		return 0
	}
	var age time.Duration
	for _, since := range [...]archive.Millis{u.Journal.oldestUnsaved(), archive.Millis(u.baseWantedSince.Load())} {
		if since != 0 {
			age = max(age, now.Sub(since.Time()))
		}
	}
	return age
}

// errLater means that a step has to wait for the backend to catch up.
var errLater = errors.New("the backend is too far behind")

// SaveChanges saves one object if one is due, and reports whether it did.
// After an error it should be called again a little later.
func (u *Uploader) SaveChanges(ctx context.Context, now time.Time) (saved bool, _ error) {
	if term := u.Member.Leading(); term != u.term {
		u.term, u.lookedAt = term, time.Time{}
	}
	if u.Member.Disputed() {
		return false, errors.New("this member's state differs from another's, so it saves nothing")
	}
	if u.hasLeft(u.head.Timeline) {
		u.head, u.lookedAt = archive.Header{}, time.Time{}
		u.place.Store(nil)
	}
	if u.mustLook(now) {
		if err := u.look(ctx, now); err != nil {
			return false, err
		}
	}
	if u.place.Load() == nil || !u.isDue(now) {
		return false, nil
	}
	switch err := u.saveNext(ctx, now); {
	case errors.Is(err, errLater):
		return false, nil
	case err != nil:
		return false, err
	case u.term != 0:
		u.lookedAt = now
	}
	return true, nil
}

func (u *Uploader) isDue(now time.Time) bool {
	// A bridge has to be made before a compaction gets there.
	_, where := u.Journal.point(u.head.Last.Index)
	urgent := where < 0 || u.stopping.Load()
	return u.waited(now) >= gatherFor || urgent && u.Journal.oldestUnsaved() != 0
}

// waited returns the age of the oldest change that is not known to be saved, or zero.
func (u *Uploader) waited(now time.Time) time.Duration {
	if oldest := u.Journal.oldestUnsaved(); oldest != 0 {
		return now.Sub(oldest.Time()).Abs() // a clock that has been set back must not hold it up
	}
	return 0
}

func (u *Uploader) mustLook(now time.Time) bool {
	switch since := now.Sub(u.lookedAt); {
	case u.term != 0:
		return u.lookedAt.IsZero() || since >= lookAgainAfter && u.Journal.oldestUnsaved() != 0
	case u.place.Load() != nil && !u.lookedAt.IsZero():
		return since >= followerLooksEvery
	}
	u.place.Store(nil)
	// Followers see a change at the same moment, and would otherwise all stand in at once.
	stagger := time.Duration(uint64(u.Member.Mark().Origin) % uint64(standInAfter))
	return now.Sub(u.lookedAt) >= followerLooksEvery+stagger && u.waited(now) >= standInAfter+stagger
}

func (u *Uploader) saveNext(ctx context.Context, now time.Time) error {
	entries, ok := u.Journal.after(u.head.Last.Index, objectBytesMax)
	if !ok {
		return u.bridge(ctx, now)
	}
	h, bytes := u.next(archive.Changes), 0
	if len(entries) > 0 {
		h.Last = entries[len(entries)-1].Point
	}
	h.Last.Time = max(h.Last.Time, h.After.Time) // names must sort in order, whatever the members' clocks say
	err := u.Archive.Put(ctx, h, func(w io.Writer) error {
		for _, e := range entries {
			if _, err := w.Write(e.records); err != nil {
				return err
			}
			bytes += len(e.records)
		}
		return nil
	})
	if err == nil {
		u.wrote(h, int64(bytes))
	}
	return err
}

// next returns the header of an object that follows the head, and holds nothing yet.
func (u *Uploader) next(kind archive.Kind) archive.Header {
	return archive.Header{Timeline: u.head.Timeline, Kind: kind, After: u.head.Last, Last: u.head.Last, Since: u.head.Since, Writer: u.Member.Mark()}
}

func (u *Uploader) wrote(h archive.Header, bytes int64) {
	u.head = h
	u.Journal.markSaved(h.Last.Index)
	u.changed.Add(bytes)
	u.Counts.Objects.Add(1)
}

// bridge saves what has left the journal from the backend. If a compaction has been there first, that is a gap.
func (u *Uploader) bridge(ctx context.Context, now time.Time) error {
	h := u.next(archive.Bridge)
	bytes, err := u.saveState(ctx, &h, h.After.Index+1, now)
	if errors.Is(err, errCompacted) {
		// It is told first: the object below may be stored though its answer is lost, and then nobody meets the gap again.
		if u.gapAfter != h.After {
			u.gapAfter = h.After
			u.Counts.Gaps.Add(1)
			u.Logger.Error("the backup has a gap, since history was compacted before it could be saved; taking a new base", "after-revision", h.After.Rev)
		}
		first, err := u.beginRun(ctx, h.Timeline, h.After.Time, now)
		if err != nil {
			return err
		}
		u.baseWantedSince.CompareAndSwap(0, int64(archive.MillisOf(now)))
		u.goOnFrom(first)
		return nil
	} else if err == nil {
		u.wrote(h, bytes)
	}
	return err
}

// beginRun stores the empty object by which others find a run of changes that starts at the present. It changes nothing
// in u, or each member would hold on to a timeline of its own while the destination refuses writes.
func (u *Uploader) beginRun(ctx context.Context, timeline archive.TimelineID, notBefore archive.Millis, now time.Time) (archive.Header, error) {
	at := u.Journal.last()
	at.Time = max(archive.MillisOf(now), notBefore)
	h := archive.Header{Timeline: timeline, Kind: archive.Changes, After: at, Last: at, Since: at.Index, Writer: u.Member.Mark()}
	err := u.Archive.Put(ctx, h, func(io.Writer) error { return nil })
	if err == nil {
		u.Counts.Objects.Add(1)
	}
	return h, err
}

// goOnFrom makes this member the writer of what follows an object.
func (u *Uploader) goOnFrom(head archive.Header) {
	u.head = head
	if at := u.place.Load(); at == nil || at.timeline != head.Timeline || at.since != head.Since {
		u.place.Store(&place{head.Timeline, head.Since, head.Object().Name()})
	}
	u.Journal.markSaved(head.Last.Index)
}
