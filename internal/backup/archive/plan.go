package archive

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
)

// A Target is the state that is wanted. At most one of Rev and Time is set, and with neither it is the end.
type Target struct {
	Timeline TimelineID // empty for the one that is evidently meant
	Rev      keyspace.Revision
	Time     Millis

	index raftlog.Index // in place of the others, for Verify
}

// ErrEmpty means that a destination holds no backup.
var ErrEmpty = errors.New("there is no backup at this URL")

// Choose returns the timeline that a target means. It never guesses between two that were written at the same time.
func Choose(timelines []*Timeline, target Target) (*Timeline, error) {
	if len(timelines) == 0 {
		return nil, ErrEmpty
	}
	candidates := slices.DeleteFunc(slices.Clone(timelines), func(t *Timeline) bool {
		switch {
		case target.Timeline != "":
			return t.ID != target.Timeline
		case target.Rev != 0:
			return len(t.Bases) == 0 || target.Rev < t.Bases[0].Last.Rev || target.Rev > t.Last.Rev
		}
		return target.Time != 0 && !t.existedAt(target.Time)
	})
	if len(candidates) == 0 && target.Timeline != "" {
		return nil, fmt.Errorf("there is no timeline %q; the backup has %s", target.Timeline, names(timelines))
	} else if len(candidates) == 0 {
		return timelines[len(timelines)-1], nil // whose plan says what it lacks
	}
	newest := candidates[len(candidates)-1]
	rivals := slices.DeleteFunc(candidates, func(t *Timeline) bool { return t.Ended < newest.Began })
	if len(rivals) > 1 {
		return nil, fmt.Errorf("timelines %s were written at the same time, as by a cluster and a copy of it: "+
			"see `plinth backup list`, and choose one with --timeline", names(rivals))
	}
	return newest, nil
}

func names(timelines []*Timeline) string {
	var ids []string
	for _, t := range timelines {
		ids = append(ids, string(t.ID))
	}
	return strings.Join(ids, ", ")
}

// A Plan is one way to reach a target: a base, and the objects to apply to it.
type Plan struct {
	Objects []Object
	// Progress, if set, is told the share that has been read.
	Progress func(share float64)

	target  Target
	archive Archive
	joined  bool // its overlapping bridges are known to go on from the objects before them
}

// Plans returns the ways to reach a target, the shortest first. The others are for a base that turns out to be damaged.
func (t *Timeline) Plans(target Target) (plans []Plan, _ error) {
	const plansMax = 3
	for _, base := range slices.Backward(t.Bases) {
		if target.Rev != 0 && base.Last.Rev > target.Rev || target.Time != 0 && base.Time > target.Time {
			continue
		}
		objects, err := t.cut(t.chain(base), target)
		if err != nil && len(plans) == 0 {
			return nil, err
		} else if err != nil || len(plans) == plansMax {
			break
		}
		plans = append(plans, Plan{Objects: objects, target: target, archive: t.archive})
	}
	if len(t.Bases) == 0 {
		return nil, fmt.Errorf("timeline %s has no base, so nothing in it can be restored; --timeline chooses another", t.ID)
	} else if first := t.Bases[0]; len(plans) == 0 {
		return nil, fmt.Errorf("timeline %s reaches back only to revision %d, at %s", t.ID, first.Last.Rev, first.Time)
	}
	return plans, nil
}

// PlanThrough returns a plan that passes through every revision from one up to another.
func (t *Timeline) PlanThrough(from, through keyspace.Revision) (Plan, error) {
	plans, err := t.Plans(Target{Rev: from})
	if err != nil {
		return Plan{}, err
	}
	plan := Plan{target: Target{Rev: through}, archive: t.archive}
	plan.Objects, err = t.cut(t.chain(plans[0].Objects[0]), plan.target)
	return plan, err
}

// cut returns as much of a chain as a target needs.
func (t *Timeline) cut(chain []Object, target Target) ([]Object, error) {
	for i, o := range chain {
		switch {
		case target.Rev != 0 && o.Last.Rev >= target.Rev, target.index != 0 && o.Last.Index >= target.index:
			return chain[:i+1], nil
		case target.Time == 0 || o.Time <= target.Time:
		case o.Kind == Changes:
			return chain[:i+1], nil
		case chain[i-1].Last.Rev == o.Last.Rev:
			return chain[:i], nil
		default:
			return nil, fmt.Errorf("the backup has no times between %s and %s: give --to-revision, from %d to %d", chain[i-1].Time, o.Time, chain[i-1].Last.Rev, o.Last.Rev)
		}
	}
	switch end := chain[len(chain)-1]; {
	case target.Rev > t.Last.Rev:
		return nil, fmt.Errorf("timeline %s ends at revision %d, at %s", t.ID, t.Last.Rev, t.Ended)
	case end.Last.Index < t.Last.Index && end.Time != target.Time:
		return nil, fmt.Errorf("timeline %s has a gap after revision %d, at %s: --to-revision %[2]d restores all before it", t.ID, end.Last.Rev, end.Time)
	}
	return chain, nil
}

// Bytes returns the size of the plan's objects.
func (p Plan) Bytes() (total int64) {
	for _, o := range p.Objects {
		total += o.Size
	}
	return total
}

// BaseIsAtFault reports whether err, from reading the plan, says that its base is damaged or gone.
func (p Plan) BaseIsAtFault(err error) bool {
	var failed *ObjectError
	return errors.As(err, &failed) && failed.Object == p.Objects[0] && isFault(err)
}

// Try calls use with each plan in turn, for as long as it is the plan's base that proves damaged.
// If a later object is at fault, the error says what can be restored without it.
func Try(plans []Plan, damaged func(error), use func(Plan) error) (err error) {
	for i, plan := range plans {
		var failed *ObjectError
		if err = use(plan); !errors.As(err, &failed) || !isFault(err) {
			break
		} else if errors.Is(err, ErrForked) {
			// The object before it may be either cluster's.
			return fmt.Errorf("%w; they parted at or before revision %d, so give an earlier --to-revision, or another --timeline", err, failed.Object.After.Rev)
		} else if at := slices.Index(plan.Objects, failed.Object); at > 0 {
			good := plan.Objects[at-1]
			return fmt.Errorf("%w; --to-revision %d restores all before it, as of %s", err, good.Last.Rev, good.Time)
		} else if i+1 < len(plans) {
			damaged(err)
		}
	}
	return err
}
