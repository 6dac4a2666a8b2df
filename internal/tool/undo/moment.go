package undo

import "github.com/plinthdb/plinth/internal/format/keyspace"

// quietRevisions is the longest pause within one burst of deletes. Live history has no clock, so the
// pause is measured in writes to the whole store.
const quietRevisions = 100

// A deletion is all that one revision removed from a span.
type deletion struct {
	at keyspace.Revision
	// began is earlier than at if Kubernetes first marked an object as dying, and is zero if that
	// mark is older than the history.
	began keyspace.Revision
	// written is the last revision that gave any of the keys a value while it was not dying.
	written keyspace.Revision
	keys    int
	sealed  bool // a value could not be read, so a mark may have been missed
}

// A finder follows the changes to a span, and finds its last burst of deletes.
//
// The burst is the last deletion and those that lead up to it. It reaches back no further than a
// write to one of its own keys, so that one moment has the last living value of them all. It also ends
// at a long pause, and at a lone delete that came before a delete of many keys at once, since those are
// two commands. Writes to keys that survive do not end it, as a busy prefix has them all the time.
// Keys with a lease are ignored: they leave by themselves.
type finder struct {
	marked    map[string]deletion // began and written of each key that is dying
	deletions []deletion
}

func (f *finder) add(change Change) {
	key, previous := string(change.Key), change.Previous
	d := deletion{at: change.Mod, began: change.Mod, keys: 1}
	var was object
	if previous != nil {
		was, d.written = decode(previous.Value), previous.Mod
	}
	if !change.Deleted {
		if previous != nil && !was.dying && decode(change.Value).dying {
			f.marked[key] = d
		}
		return
	}
	if was.dying {
		d.began, d.written = f.marked[key].began, f.marked[key].written
	}
	delete(f.marked, key)
	if previous != nil && previous.Lease != 0 {
		return
	}
	d.sealed = was.form == sealed
	if last := len(f.deletions) - 1; last >= 0 && f.deletions[last].at == d.at {
		f.deletions[last] = f.deletions[last].with(d)
	} else {
		f.deletions = append(f.deletions, d)
	}
}

func (d deletion) with(other deletion) deletion {
	return deletion{
		at: max(d.at, other.at), began: min(d.began, other.began), written: max(d.written, other.written),
		keys: d.keys + other.keys, sealed: d.sealed || other.sealed,
	}
}

// follows reports whether the burst d, whose first deletion is given, continues an earlier deletion.
func (d deletion) follows(earlier, first deletion) bool {
	whole := d.with(earlier)
	return d.began-earlier.at <= quietRevisions && (earlier.keys > 1 || first.keys == 1) &&
		d.written < earlier.at && (whole.began == 0 || whole.written < whole.began)
}

// lastBurst returns the last burst among deletions, which must not be empty, and the deletions before it.
func lastBurst(deletions []deletion) (burst deletion, earlier []deletion) {
	first := len(deletions) - 1
	for burst = deletions[first]; first > 0 && burst.follows(deletions[first-1], deletions[first]); first-- {
		burst = burst.with(deletions[first-1])
	}
	return burst, deletions[:first]
}

// settled reports whether f, which has followed the changes from some revision on, has a last burst
// that no earlier change could alter. If it has a burst before that one, which the plan names, the same goes for that.
func (f *finder) settled(from keyspace.Revision) bool {
	deletions := f.deletions
	for range 2 {
		if len(deletions) == 0 {
			return false
		}
		var burst deletion
		if burst, deletions = lastBurst(deletions); burst.began < from {
			return false
		} else if len(deletions) == 0 {
			return burst.began-(from-1) > quietRevisions || burst.written >= from-1
		}
	}
	return true
}
