package archive

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"time"

	"github.com/plinthdb/plinth/internal/format/raftlog"
)

// TimelineIDs returns the timelines that have any object, oldest first.
func (a Archive) TimelineIDs(ctx context.Context) (ids []TimelineID, _ error) {
	folders, err := a.Bucket.Folders(ctx, "")
	for _, folder := range folders {
		if timelinePattern.MatchString(folder) {
			ids = append(ids, TimelineID(folder))
		}
	}
	return ids, err
}

func (a Archive) list(ctx context.Context, prefix, after string) iter.Seq2[Object, error] {
	return func(yield func(Object, error) bool) {
		for listed, err := range a.Bucket.List(ctx, prefix, after) {
			o, ours := parseName(listed.Name)
			if o.Size = listed.Size; (ours || err != nil) && !yield(o, err) {
				return
			}
		}
	}
}

func collect(objects iter.Seq2[Object, error]) (all []Object, _ error) {
	for o, err := range objects {
		if err != nil {
			return nil, err
		}
		all = append(all, o)
	}
	return all, nil
}

// Bases returns a timeline's bases, oldest first.
func (a Archive) Bases(ctx context.Context, id TimelineID) ([]Object, error) {
	return collect(a.list(ctx, id.bases(), ""))
}

// Changes yields a timeline's changes and bridges, oldest first.
func (a Archive) Changes(ctx context.Context, id TimelineID) iter.Seq2[Object, error] {
	return a.ChangesAfter(ctx, id, "")
}

// ChangesAfter is Changes for those whose names sort after the given one.
func (a Archive) ChangesAfter(ctx context.Context, id TimelineID, name string) iter.Seq2[Object, error] {
	return a.list(ctx, id.changes(), name)
}

// Reach returns an index up to which the changes that follow a base have no gap. It is below wanted only if there is one.
func (a Archive) Reach(ctx context.Context, base Object, wanted raftlog.Index) (reached raftlog.Index, _ error) {
	// The hours long before the base are listed only if the others fall short, as they may if the members' clocks differ.
	recent := Object{Timeline: base.Timeline, Kind: Changes, Time: MillisOf(base.Time.Time().Add(-time.Hour))}
	for _, after := range [...]string{recent.Name(), ""} {
		reached = base.Last.Index
		for o, err := range a.list(ctx, base.Timeline.changes(), after) {
			if err != nil {
				return 0, err
			} else if o.After.Index <= reached {
				reached = max(reached, o.Last.Index)
			}
		}
		if reached >= wanted {
			break
		}
	}
	return reached, nil
}

// Head returns the last of a timeline's changes and bridges. known is the name of one that it had, or empty.
// If there is no later one, found is false.
func (a Archive) Head(ctx context.Context, id TimelineID, known string) (head Object, found bool, _ error) {
	hours, err := a.Bucket.Folders(ctx, id.changes())
	if err != nil {
		return head, false, err
	}
	for _, hour := range slices.Backward(hours) {
		folder := id.changes() + hour + "/"
		objects, err := collect(a.list(ctx, folder, known))
		if len(objects) > 0 {
			return objects[len(objects)-1], true, nil
		} else if err != nil || known > folder {
			return head, false, err
		}
	}
	return head, false, nil
}

// Timelines lists every object, and returns the timelines in the order in which they were last written.
func (a Archive) Timelines(ctx context.Context) (timelines []*Timeline, _ error) {
	ids, err := a.TimelineIDs(ctx)
	if err != nil {
		return nil, err
	}
	for _, id := range ids {
		t := &Timeline{ID: id, archive: a}
		// Bases first: the changes that lead up to one are then there too.
		if t.Bases, err = a.Bases(ctx, id); err != nil {
			return nil, err
		}
		if t.Changes, err = collect(a.Changes(ctx, id)); err != nil {
			return nil, err
		}
		if t.index(); len(t.Bases)+len(t.Changes) > 0 {
			timelines = append(timelines, t)
		}
	}
	slices.SortStableFunc(timelines, func(a, b *Timeline) int { return cmp.Compare(a.Ended, b.Ended) })
	// A member that loses the race to begin a timeline leaves one empty object, which is neither a gap nor a rival.
	// One that no other has caught up with stays, since it may be a restored cluster's, whose base is still to come.
	all := slices.Clone(timelines)
	return slices.DeleteFunc(timelines, func(t *Timeline) bool {
		isEmpty := len(t.Bases) == 0 && len(t.Changes) == 1 && t.Changes[0].After == t.Last
		return isEmpty && slices.ContainsFunc(all, func(other *Timeline) bool {
			return len(other.Bases) > 0 && (other.Ended > t.Ended || other.Last == t.Last)
		})
	}), nil
}
