package upload

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/plinthdb/plinth/internal/backup/archive"
	"github.com/plinthdb/plinth/internal/format/raftlog"
)

const (
	// A base is renewed once the changes since outweigh the store, so that a restore never reads much more than twice that.
	changesBytesMin = 256 << 20
	baseAgeMax      = 24 * time.Hour
	// These say how soon it is noticed that somebody has removed the bases, while changes are being saved and otherwise.
	listBusyEvery = 10 * time.Second
	listEvery     = 5 * time.Minute
	// auditEvery says the same of the changes, which take a request for each thousand.
	auditEvery = time.Hour
)

// baseKeeper is Maintain's own state.
type baseKeeper struct {
	place                         place
	listedAt, prunedAt, auditedAt time.Time
	bases                         []archive.Object // without those that have proved damaged
	damaged                       []archive.Object
	readBack                      archive.Object // the last base that proved whole
	wanted                        raftlog.Index  // what is saved can be restored only from a base at or after it
	changedAt                     int64          // Uploader.changed when this member last began a base
	changedAtList                 int64
	forks                         forkWatch
}

// Maintain takes a base if one is due, and drops what is past the retention.
// After an error it should be called again a little later.
func (u *Uploader) Maintain(ctx context.Context, now time.Time) error {
	at, k := u.place.Load(), &u.bases
	if at == nil || u.Member.Disputed() || u.hasLeft(at.timeline) {
		k.listedAt = time.Time{}
		return nil
	}
	if *at != k.place {
		*k = baseKeeper{place: *at, wanted: at.since, damaged: k.damaged, changedAt: k.changedAt}
	}
	every, since := min(listEvery, u.Retention/4), now.Sub(k.listedAt).Abs()
	relist := since >= every || since >= listBusyEvery && u.changed.Load() != k.changedAtList
	if relist {
		if err := u.listBases(ctx, now); err != nil {
			return err
		}
		if err := u.watchForFork(ctx, *at); err != nil || u.hasLeft(at.timeline) {
			return err
		}
	}
	if len(k.bases) == 0 || k.bases[len(k.bases)-1].Last.Index < k.wanted {
		u.baseWantedSince.CompareAndSwap(0, int64(archive.MillisOf(now)))
		return u.takeBase(ctx, *at, now)
	}
	u.baseWantedSince.Store(0)
	if u.baseIsStale(now) {
		if err := u.takeBase(ctx, *at, now); err != nil {
			return err
		}
	}
	if relist && now.Sub(k.auditedAt).Abs() >= auditEvery {
		if err := u.audit(ctx, now); err != nil {
			return err
		}
	}
	if relist && now.Sub(k.prunedAt).Abs() >= every {
		k.prunedAt = now
		return u.prune(ctx, now)
	}
	return nil
}

func (u *Uploader) listBases(ctx context.Context, now time.Time) error {
	k, changed := &u.bases, u.changed.Load()
	bases, err := u.Archive.Bases(ctx, k.place.timeline)
	if err != nil {
		return err
	}
	if len(bases) == 0 && len(k.bases) > 0 {
		u.Counts.Gaps.Add(1)
		u.Logger.Error("the backup's bases have been removed; taking a new one", "timeline", k.place.timeline)
		k.wanted = max(k.wanted, u.Journal.savedThrough())
	}
	k.listedAt, k.changedAtList = now, changed
	k.bases = slices.DeleteFunc(bases, func(o archive.Object) bool { return slices.Contains(k.damaged, o) })
	return nil
}

// audit asks for a base if the last one no longer leads to all that was saved. A restore would otherwise be the first to notice.
func (u *Uploader) audit(ctx context.Context, now time.Time) error {
	k, saved := &u.bases, u.Journal.savedThrough()
	reached, err := u.Archive.Reach(ctx, k.bases[len(k.bases)-1], saved)
	if err != nil {
		return err
	}
	k.auditedAt = now
	if at := u.place.Load(); reached < saved && at != nil && *at == k.place {
		u.Counts.Gaps.Add(1)
		u.Logger.Error("changes have been removed from the backup; taking a new base", "timeline", at.timeline, "after-index", reached)
		k.wanted = saved
	}
	return nil
}

func (u *Uploader) baseIsStale(now time.Time) bool {
	k := &u.bases
	newest, changed := k.bases[len(k.bases)-1], u.changed.Load()-k.changedAt
	isOld := now.Sub(newest.Time.Time()) >= min(baseAgeMax, u.Retention/2)
	return changed >= max(u.Member.StoreBytes(), changesBytesMin) || isOld && u.Journal.last().Rev > newest.Last.Rev
}

func (u *Uploader) takeBase(ctx context.Context, at place, now time.Time) error {
	k, changed := &u.bases, u.changed.Load()
	h := archive.Header{Timeline: at.timeline, Kind: archive.Base, Since: at.since, Writer: u.Member.Mark()}
	least := k.wanted
	if n := len(k.bases); n > 0 {
		least = max(least, k.bases[n-1].Last.Index+1)
	}
	size, err := u.saveState(ctx, &h, least, now)
	if errors.Is(err, errLater) {
		return nil
	} else if err != nil {
		return err
	}
	u.Counts.Objects.Add(1)
	u.Logger.Info("saved a base to the backup", "timeline", at.timeline, "revision", h.Last.Rev, "bytes", size)
	k.bases, k.changedAt = append(k.bases, h.Object()), changed
	u.baseWantedSince.Store(0)
	return nil
}

// prune keeps the last base from before the retention, and all that follows it. Nothing goes until that
// base has been read back. Other timelines are left alone, since nobody can tell whether they are still wanted.
func (u *Uploader) prune(ctx context.Context, now time.Time) error {
	k, cutoff := &u.bases, archive.MillisOf(now.Add(-u.Retention))
	keep := slices.IndexFunc(k.bases, func(o archive.Object) bool { return o.Time > cutoff }) - 1
	if keep < -1 {
		keep = len(k.bases) - 1
	}
	if keep <= 0 {
		return nil
	}
	first := k.bases[keep]
	// A bucket that forbids deletes would otherwise have a whole base read at every attempt.
	if first != k.readBack {
		if _, err := u.Archive.Check(ctx, first); err != nil {
			if archive.IsUnreadable(err) {
				k.damaged, k.bases = append(k.damaged, first), slices.Delete(k.bases, keep, keep+1)
			}
			return fmt.Errorf("older objects are kept, since the base after them cannot be read back: %w", err)
		}
		k.readBack = first
	}
	// Bases go first. If this is interrupted, changes without a base are ignored, where the reverse would be a gap.
	for _, o := range slices.Concat(k.bases[:keep], k.damaged) {
		if o.Timeline == first.Timeline && o.Last.Index < first.Last.Index {
			if err := u.Archive.Bucket.Delete(ctx, o.Name()); err != nil {
				return err
			}
		}
	}
	k.bases = k.bases[keep:]
	return u.dropChangesBefore(ctx, first)
}

// dropChangesBefore keeps the object that reaches a base. It keeps the last object too, even if the bases
// have got ahead of it, since the next leader goes on from there.
func (u *Uploader) dropChangesBefore(ctx context.Context, base archive.Object) error {
	var previous string
	for o, err := range u.Archive.Changes(ctx, base.Timeline) {
		if err == nil && previous != "" {
			err = u.Archive.Bucket.Delete(ctx, previous)
		}
		if err != nil || o.Last.Index >= base.Last.Index || o.Last.Rev >= base.Last.Rev {
			return err
		}
		previous = o.Name()
	}
	return nil
}
