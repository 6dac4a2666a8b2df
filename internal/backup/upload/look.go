package upload

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/plinthdb/plinth/internal/backup/archive"
)

// look finds out where the backup of this member's history has got to, and whether to write to it.
//
// A cluster's ID does not name one history: the same flags give the same ID, and a disk can be copied
// or set back. So a timeline is continued only if a directory that this member knows wrote its last
// object, and that object fits what this member has applied. A restore and --force-new-cluster make
// directories that nobody knows, and so they begin a timeline without being told.
func (u *Uploader) look(ctx context.Context, now time.Time) error {
	if u.term == 0 {
		u.lookedAt = now // also after a failure, so that the leader is first when the destination returns
	}
	head, othersAt, err := u.findHead(ctx, "")
	if err != nil {
		return err
	}
	stillMine := head == u.head && u.place.Load() != nil
	if head.Timeline != "" {
		u.head = head
		u.Journal.markSaved(head.Last.Index)
	}
	// What a follower cannot continue may be its leader's all the same, under another key.
	leaderMayBeSaving := now.Sub(othersAt.Time()) < followerLooksEvery
	switch {
	case u.term == 0 && !stillMine && (u.waited(now) < standInAfter || leaderMayBeSaving):
		u.place.Store(nil)
		return nil
	case head.Timeline == "":
		u.place.Store(nil)
		if err := u.beginTimeline(ctx, now); err != nil {
			return err
		}
	default:
		u.goOnFrom(head)
	}
	if u.lookedAt = now; u.term == 0 && !stillMine {
		u.Logger.Warn("the leader is not saving changes to the backup, so this member does")
	}
	return nil
}

// beginTimeline gives way to a member that has begun one meanwhile, as it may have if the destination was slow.
func (u *Uploader) beginTimeline(ctx context.Context, now time.Time) error {
	first, err := u.beginRun(ctx, archive.NewTimelineID(now, u.Random()), 0, now)
	if err != nil {
		return err
	}
	other, _, err := u.findHead(ctx, first.Timeline)
	if err != nil {
		return err
	} else if other.Timeline != "" {
		u.goOnFrom(other)
		return nil
	}
	u.goOnFrom(first)
	u.baseWantedSince.CompareAndSwap(0, int64(first.Last.Time))
	u.Logger.Info("began a timeline in the backup", "timeline", first.Timeline, "revision", first.Last.Rev)
	return nil
}

// findHead returns the last object of this history's timeline, or the zero header. othersAt is when a
// timeline was last written that this member cannot continue, but that may be its leader's.
//
// Of several that fit, it takes the one that has got furthest. An object that is older than the journal
// cannot be compared, so the timeline that a copy of the cluster has left behind may seem to fit too.
func (u *Uploader) findHead(ctx context.Context, except archive.TimelineID) (_ archive.Header, othersAt archive.Millis, _ error) {
	heads, err := u.listHeads(ctx)
	if err != nil {
		return archive.Header{}, 0, err
	}
	heads = slices.DeleteFunc(heads, func(o archive.Object) bool { return o.Timeline == except || u.hasLeft(o.Timeline) })
	slices.SortStableFunc(heads, func(a, b archive.Object) int { return cmp.Compare(a.Last.Index, b.Last.Index) })
	var unreadableAt archive.Millis
	for _, o := range slices.Backward(heads) {
		if o == u.head.Object() {
			return u.head, unreadableAt, nil
		}
		switch head, ours, err := u.judge(ctx, o); {
		case archive.IsUnreadable(err):
			u.Logger.Warn("a timeline in the backup cannot be continued", "error", err)
			unreadableAt = max(unreadableAt, o.Time)
		case ours || err != nil:
			return head, unreadableAt, err
		}
		othersAt = max(othersAt, o.Time)
	}
	return archive.Header{}, othersAt, nil
}

// listHeads returns the last object of each timeline that may be this history's.
func (u *Uploader) listHeads(ctx context.Context) (heads []archive.Object, _ error) {
	known := u.head.Object()
	if known.Timeline != "" {
		last, found, err := u.Archive.Head(ctx, known.Timeline, known.Name())
		if err != nil {
			return nil, err
		} else if !found {
			last = known
		}
		// A leader that is still the last to have written has no reason to move.
		if heads = append(heads, last); !found && u.term != 0 && !u.lookedAt.IsZero() {
			return heads, nil
		}
	}
	timelines, err := u.Archive.TimelineIDs(ctx)
	if err != nil {
		return nil, err
	}
	for _, id := range timelines {
		if id == known.Timeline {
			continue
		}
		if last, found, err := u.Archive.Head(ctx, id, ""); err != nil {
			return nil, err
		} else if found {
			heads = append(heads, last)
		}
	}
	return heads, nil
}

// judge reports whether an object is of this member's history.
func (u *Uploader) judge(ctx context.Context, o archive.Object) (head archive.Header, ours bool, err error) {
	// After the barrier, an object that is ahead of this member cannot be from a later leader of its own.
	if err := u.Member.Barrier(ctx); err != nil {
		return head, false, err
	}
	own, where := u.Journal.point(o.Last.Index)
	if where > 0 {
		return head, false, nil
	}
	if head, err = u.Archive.Check(ctx, o); err != nil {
		return head, false, err
	}
	return head, (where < 0 || own.Same(head.Last)) && u.Member.Knows(head.Writer), nil
}
