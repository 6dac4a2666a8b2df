package undo

import (
	"errors"
	"fmt"
	"slices"

	"github.com/plinthdb/plinth/internal/backup/archive"
	"github.com/plinthdb/plinth/internal/format/keyspace"
)

// errBaseLeftOut ends a read of a Backup that cannot go on without a base which has proved damaged.
// The bounds may have narrowed, and a reader that starts over from them will not meet that base again.
var errBaseLeftOut = errors.New("a base of the backup is damaged")

// read calls use with the plan that choose makes. While it is the base that proves damaged, it leaves
// that out and does so again, unless use reports that it has passed on some of what it read.
func (b *Backup) read(choose func() (archive.Plan, error), use func(archive.Plan) (passedOn bool, _ error)) error {
	var damage error
	for {
		plan, err := choose()
		if err != nil && damage != nil {
			return fmt.Errorf("%w: %w", errBaseLeftOut, damage)
		} else if err != nil {
			return err
		}
		passedOn, err := use(plan)
		if !plan.BaseIsAtFault(err) || !b.leaveOut(plan.Objects[0]) {
			return err
		}
		b.damaged(err)
		if damage = err; passedOn {
			return fmt.Errorf("%w: %w", errBaseLeftOut, damage)
		}
	}
}

func (b *Backup) planTo(target archive.Target) func() (archive.Plan, error) {
	return func() (archive.Plan, error) {
		plans, err := b.timeline.Plans(target)
		if err != nil {
			return archive.Plan{}, err
		}
		return plans[0], nil
	}
}

// leaveOut reports whether another base is left.
func (b *Backup) leaveOut(base archive.Object) bool {
	without := *b.timeline
	without.Bases = slices.DeleteFunc(slices.Clone(without.Bases), func(o archive.Object) bool { return o == base })
	if len(without.Bases) == 0 {
		return false
	}
	b.timeline = &without
	// Before a stretch has been chosen, its end is zero.
	return b.stretch.To.Rev == 0 || b.chooseStretch(b.stretch.To.Rev)
}

func (b *Backup) chooseStretch(holding keyspace.Revision) (found bool) {
	stretches, _ := b.timeline.Stretches()
	i := slices.IndexFunc(stretches, func(s archive.Stretch) bool { return s.From.Rev <= holding && holding <= s.To.Rev })
	if i >= 0 {
		b.stretch = stretches[i]
	}
	return i >= 0
}

// shortcuts returns the revisions, latest first, from which changes can be read without the oldest base.
// Each has twice as many bases after it as the one before, so all together cost at most twice the last.
func (b *Backup) shortcuts() (starts []keyspace.Revision) {
	bases := slices.DeleteFunc(slices.Clone(b.timeline.Bases), func(o archive.Object) bool {
		return o.Last.Rev <= b.stretch.From.Rev || o.Last.Rev >= b.stretch.To.Rev
	})
	for back := 1; back <= len(bases); back *= 2 {
		starts = append(starts, bases[len(bases)-back].Last.Rev+1)
	}
	return starts
}
