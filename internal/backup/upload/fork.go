package upload

import (
	"context"
	"slices"

	"github.com/plinthdb/plinth/internal/backup/archive"
)

// A forkWatch notices a second cluster that writes to this one's timeline.
//
// A copy of a member's disk that is started with the same flags cannot tell that it is not that
// member after a restart, so it goes on from the same object. A leader that is busy does not look
// before it writes, and the timeline then holds two histories, on which a restore stops. So the
// objects near its end are listed now and then. The names of one writer's objects do not overlap.
type forkWatch struct {
	// from is the last object of the list before the last. The copy's first object sorts close to where
	// it began, which may be before the end of the last list.
	from, next string
	judged     []archive.Object // those of the last list that overlap, and proved to be of this history
}

// watchForFork has SaveChanges leave the timeline if another history has been written to it.
func (u *Uploader) watchForFork(ctx context.Context, at place) error {
	w := &u.bases.forks
	if w.next == "" {
		w.from, w.next = at.joined, at.joined
	}
	var previous archive.Object
	var judged []archive.Object
	for o, err := range u.Archive.ChangesAfter(ctx, at.timeline, w.from) {
		if err != nil {
			return err
		}
		if o.After.Index < previous.Last.Index {
			for _, o := range [...]archive.Object{previous, o} {
				if judged = append(judged, o); slices.Contains(w.judged, o) {
					continue
				} else if foreign, err := u.isForeign(ctx, o); err != nil {
					return err
				} else if foreign {
					u.Counts.Gaps.Add(1)
					u.Logger.Error("another cluster with this one's past, such as a copy of its disk, has written to the backup's timeline; "+
						"beginning another", "timeline", at.timeline, "object", o.Name())
					u.forked.Store(&at.timeline)
					return nil
				}
			}
		}
		previous = o
	}
	if w.judged = judged; previous.Timeline != "" {
		w.from, w.next = w.next, previous.Name()
	}
	return nil
}

// isForeign is false for an object that cannot be compared.
func (u *Uploader) isForeign(ctx context.Context, o archive.Object) (bool, error) {
	own, where := u.Journal.point(o.Last.Index)
	if where != 0 {
		return false, nil
	}
	h, err := u.Archive.Check(ctx, o)
	if archive.IsUnreadable(err) {
		return false, nil
	}
	return err == nil && !own.Same(h.Last), err
}

// hasLeft reports whether a timeline is the last that was found to be forked.
func (u *Uploader) hasLeft(id archive.TimelineID) bool {
	forked := u.forked.Load()
	return forked != nil && *forked == id
}
