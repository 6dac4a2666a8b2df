package undo

import (
	"context"
	"errors"
	"fmt"

	"github.com/plinthdb/plinth/internal/format/keyspace"
)

// findMoment returns the revision to go back to, and what the user should know about that choice.
func (u *undo) findMoment(ctx context.Context) (keyspace.Revision, []string, error) {
	for {
		if moment, notes, err := u.search(ctx); !errors.Is(err, errBaseLeftOut) {
			return moment, notes, err
		}
	}
}

func (u *undo) search(ctx context.Context) (keyspace.Revision, []string, error) {
	oldest, newest, err := u.past.Bounds(ctx, u.span)
	switch {
	case err != nil:
		return 0, nil, err
	case u.ToRevision > newest:
		return 0, nil, fmt.Errorf("revision %d is in the future: the newest is %d", u.ToRevision, newest)
	case u.ToRevision != 0 && u.ToRevision < oldest:
		return 0, nil, fmt.Errorf("%w up to revision %d, so revision %d is gone", ErrCompacted, oldest, u.ToRevision)
	case u.ToRevision != 0:
		return u.ToRevision, nil, nil
	}

	// A backup holds days, and the deletion is most likely recent.
	var starts []keyspace.Revision
	if backup, ok := u.past.(*Backup); ok {
		starts = backup.shortcuts()
	}
	for _, from := range starts {
		if f, err := u.follow(ctx, from, newest); err != nil {
			return 0, nil, err
		} else if f.settled(from) {
			return u.Target.moment(f, oldest)
		}
	}
	f, err := u.follow(ctx, oldest, newest)
	if err != nil {
		return 0, nil, err
	}
	return u.Target.moment(f, oldest)
}

func (u *undo) follow(ctx context.Context, from, through keyspace.Revision) (finder, error) {
	show, done := u.Progress("Searching history")
	defer done()
	f := finder{marked: map[string]deletion{}}
	for change, err := range u.past.Changes(ctx, u.span, from, through) {
		if err != nil {
			return f, err
		}
		if f.add(change); len(f.deletions)+len(f.marked) > keysMax {
			return f, errTooMany
		}
		show(float64(change.Mod-from) / float64(through-from+1))
	}
	return f, nil
}

// moment chooses the last revision before the last burst of deletes, in a history that starts at oldest.
func (t Target) moment(f finder, oldest keyspace.Revision) (_ keyspace.Revision, notes []string, _ error) {
	if len(f.deletions) == 0 {
		return 0, nil, t.noDeletion(len(f.marked) > 0, oldest)
	}
	burst, earlier := lastBurst(f.deletions)
	if burst.began <= oldest {
		err := fmt.Errorf("%w up to revision %d, and the deletion of %s began before that, so it cannot be undone", ErrCompacted, oldest, t)
		if t.Scope == Prefix && burst.at > oldest {
			err = fmt.Errorf("%w as a whole. --to-revision %d brings back only what was left by then", err, oldest)
		}
		return 0, nil, err
	}
	if burst.sealed && t.Scope == Namespace {
		return 0, nil, errors.New("the Namespace is encrypted, so the write that began its deletion cannot be told from others. " +
			"List the writes to its key with plinth history, and give the revision before that one as --to-revision")
	}
	if burst.sealed {
		notes = append(notes, "An encrypted object that had a finalizer may come back as it was while being deleted. If so, choose an earlier --to-revision.")
	}
	if len(earlier) > 0 {
		if before, _ := lastBurst(earlier); before.began > oldest {
			notes = append(notes, fmt.Sprintf("An earlier deletion of %s ended at revision %d. To go back before it, add --to-revision %d.",
				count(before.keys, "key"), before.at, before.began-1))
		} else {
			notes = append(notes, fmt.Sprintf("An earlier deletion ended at revision %d. History is compacted past its start.", before.at))
		}
	} else if t.Scope == Prefix && oldest > 1 && burst.written < oldest && burst.began-oldest <= quietRevisions {
		notes = append(notes, fmt.Sprintf("This may be only a part: history is compacted up to revision %d, just before these deletes. Keys deleted until then cannot come back.", oldest))
	}
	return burst.began - 1, notes, nil
}

func (t Target) noDeletion(dying bool, oldest keyspace.Revision) error {
	switch {
	case dying:
		return fmt.Errorf("the deletion of %s is still under way: run this again when it is over", t)
	case oldest > 1:
		return fmt.Errorf("found no deletion of %s: %w up to revision %d, and an earlier one cannot be undone", t, ErrCompacted, oldest)
	case t.Scope == Namespace:
		return fmt.Errorf("%s was never deleted. To bring back objects that it has lost, give --to-revision", t)
	}
	return fmt.Errorf("found no deletion of %s. Keys with a lease do not count", t)
}
