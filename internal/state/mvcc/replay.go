package mvcc

import (
	"cmp"
	"errors"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/state/index"
)

const (
	// chainStepsMax bounds the steps through the index that a whole replay may take, and so the changes that it collects.
	chainStepsMax = 64 << 10
	// recentStretchMax is how many recent changes a stretch looks through, give or take a revision.
	recentStretchMax = 16 << 10
)

var (
	// ErrCold means that a replay would have had to wait for the backend.
	ErrCold = errors.New("the history is not in memory")
	// ErrReplaced means that a snapshot replaced the backend during a replay, which can be tried again.
	ErrReplaced = errors.New("the backend was replaced")
)

// Recent returns the changes from revision from onward, if memory still holds them all.
// The slice keeps every recent version alive, so it must not be held while waiting for a client.
func (v *View) Recent(from keyspace.Revision) (changes []Change, ok bool) {
	if from < v.recentFrom {
		return nil, false
	}
	i, _ := slices.BinarySearchFunc(v.recent, from, func(c Change, rev keyspace.Revision) int { return cmp.Compare(c.New.Rev, rev) })
	return v.recent[i:], true
}

// A Replayer tells watchers what they have missed, from any goroutine.
//
// The index orders history by key, and a watcher needs it by revision. For a few keys with a short
// history it is cheapest to walk their chains of versions and sort them: that reads no disk, and
// costs nothing for what other keys did. A chain runs from its newest version, though, so every
// stretch walks all that is left. Past a bound on that work, a watcher reads history in order
// instead: the view's recent changes, or before those the backend's outline, which all watchers share.
type Replayer struct {
	keys       *Reader
	pages      outlinePages
	chainSteps int
}

// NewReplayer returns a replayer that keeps about outlineBytes of the backend's outline.
// chainSteps is its bound on walking chains, or zero for the usual one.
func NewReplayer(keys *Reader, outlineBytes int64, chainSteps int) *Replayer {
	return &Replayer{keys: keys, pages: newOutlinePages(outlineBytes), chainSteps: cmp.Or(chainSteps, chainStepsMax)}
}

// Forget frees what the replayer keeps. It is for when nobody is replaying.
func (r *Replayer) Forget() { r.pages.forget() }

// A Cursor is a watcher's place in history.
type Cursor struct {
	Next keyspace.Revision // the first revision that it has not heard of
	Wide bool              // the index has proved too dear for it, and is not tried again
}

// A Stretch is the events of some whole revisions. It keeps a view alive, so it is for use at once.
type Stretch struct {
	// End is the cursor after the stretch.
	End Cursor
	// Each visits the events in order, until visit returns false. It may be called again, and leaves
	// out only what a compaction has removed meanwhile. If it fails, what it visited is void.
	Each func(visit func(*Event) bool) error
}

// Stretch returns the next stretch of history, of which the caller means to take about bytesMax.
// Unless mayWait is set, neither it nor the stretch waits for the backend, and the error may be ErrCold.
// If history no longer reaches back to the cursor, the error is ErrGRPCCompacted.
func (r *Replayer) Stretch(want *Interest, at Cursor, bytesMax int, mayWait bool) (Stretch, error) {
	view := r.keys.View()
	recent, isRecent := view.Recent(at.Next)
	if !at.Wide && at.Next >= view.Compacted {
		stepsMax := r.chainSteps
		if isRecent {
			stepsMax = min(stepsMax, len(recent)/2)
		}
		if count, ok := view.countInChains(want.Span, at.Next, stepsMax, bytesMax); ok {
			if changes := view.fromChains(want, at.Next, count); at.Next >= r.keys.View().Compacted {
				return view.stretchOf(changes, want, Cursor{Next: max(at.Next, view.Rev+1)}), nil
			}
		}
		at.Wide = !isRecent
	}
	switch {
	case isRecent:
		end := Cursor{Next: max(at.Next, view.Rev+1), Wide: at.Wide}
		if len(recent) > recentStretchMax {
			end.Next = recent[recentStretchMax].New.Rev + 1
		}
		return view.stretchOf(recent, want, end), nil
	case at.Next < r.keys.View().Compacted:
		return Stretch{}, rpctypes.ErrGRPCCompacted
	}
	return r.fromOutline(view, want, at.Next, mayWait)
}

// countInChains returns the number of changes in span from a revision onward, or gives up if
// walking them once for each stretch of bytesMax would take more than stepsMax.
func (v *View) countInChains(span keyspace.Span, from keyspace.Revision, stepsMax, bytesMax int) (count int, ok bool) {
	if v.tree.Count(span, v.Rev) > int64(stepsMax) {
		return 0, false
	}
	var steps, bytes int
	for cell := range v.tree.Cells(span) {
		for version := range cell.Versions() {
			if steps++; steps*(1+bytes/bytesMax) > stepsMax {
				return 0, false
			} else if version.Rev < from {
				break
			}
			count, bytes = count+1, bytes+max(version.Size(), len(cell.Key))
		}
	}
	return count, true
}

// fromChains returns the wanted changes from a revision onward, of which there are about count.
// A compaction that passes from may cut the chains under it.
func (v *View) fromChains(want *Interest, from keyspace.Revision, count int) []Change {
	changes := make([]Change, 0, count)
	for cell := range v.tree.Cells(want.Span) {
		// The changes from here on have yet to meet the version that their key had before their revision.
		unlinked := len(changes)
		for version := range cell.Versions() {
			for ; unlinked < len(changes) && changes[unlinked].New.Rev > version.Rev; unlinked++ {
				if version.Live() {
					changes[unlinked].Old = version
				}
			}
			if version.Rev < from {
				break
			}
			if version.Rev <= v.Rev && want.Takes(!version.Live()) {
				changes = append(changes, Change{Key: cell.Key, New: version})
			}
		}
	}
	slices.SortFunc(changes, func(a, b Change) int { return a.New.RowKey().Compare(b.New.RowKey()) })
	return changes
}

// stretchOf returns the stretch of those changes that are wanted, and come before end.
func (v *View) stretchOf(changes []Change, want *Interest, end Cursor) Stretch {
	return Stretch{End: end, Each: func(visit func(*Event) bool) error {
		var e Event
		for i := range changes {
			c := &changes[i]
			if c.New.Rev >= end.Next {
				break
			}
			if want.Span.Contains(c.Key) && want.Takes(!c.New.Live()) {
				if e = want.Event(c); !v.compactedAway(&e) && !visit(&e) {
					break
				}
			}
		}
		return nil
	}}
}

// compactedAway reports whether e is a put whose row may be gone although a watch may start at its
// revision: of two writes to a key at a compaction's own revision, only the last is kept.
func (v *View) compactedAway(e *Event) bool {
	if e.Rev() != v.Compacted || !e.New.Cold() {
		return false
	}
	kept := v.tree.Get(e.Key).At(v.Compacted)
	return kept == nil || kept.RowKey() != e.New.At
}

// fromOutline returns a stretch of the history that has left the view's recent changes.
func (r *Replayer) fromOutline(view *View, want *Interest, from keyspace.Revision, mayWait bool) (Stretch, error) {
	// check must follow whatever relies on the backend or the index reaching back to from.
	check := func(err error) error {
		switch now := r.keys.View(); {
		case from < now.Compacted:
			return rpctypes.ErrGRPCCompacted
		case now.backend != view.backend:
			return ErrReplaced
		}
		return err
	}
	page, err := r.pages.get(view, from, mayWait, check)
	if err != nil {
		return Stretch{}, err
	} else if page.tooLarge && !mayWait {
		return Stretch{}, ErrCold
	}
	// The page may have been read for a later view, whose keys this one's index lacks.
	end := Cursor{Next: min(page.next, view.recentFrom), Wide: true}
	near := nearVersions{}
	return Stretch{End: end, Each: func(visit func(*Event) bool) error {
		var e Event
		return check(page.each(view.backend, from, end.Next, func(row *outlineRow) bool {
			if !want.Span.Contains(row.key) || !want.Takes(row.at.Tombstone) {
				return true
			}
			e = view.eventOf(row, want, near)
			return view.compactedAway(&e) || visit(&e)
		}))
	}}, nil
}

// eventOf returns what a watcher is told about a row, with those values that are easily found in memory.
func (v *View) eventOf(row *outlineRow, want *Interest, near nearVersions) Event {
	e, cell := Event{Key: row.key, New: Value{At: row.at}}, v.tree.Get(row.key)
	if !row.at.Tombstone {
		e.New = near.value(cell, row.rowName)
	}
	switch {
	case row.creates || !want.wantsPrevAt(row.at.Rev):
	case !row.linked:
		if old := cell.At(row.at.Rev - 1); old.Live() {
			e.Old = valueOfVersion(old)
		}
	case row.old.size > 0:
		e.Old = near.value(cell, row.old)
	}
	return e
}

// nearVersions looks for values among a key's newest versions only. Further down, the walk would cost
// more than reading the row, and replaying a busy key would take quadratic time. For each key whose
// walk it has given up, it holds the revision that it had reached, so as not to go that way again.
type nearVersions map[*index.Cell]keyspace.Revision

func (near nearVersions) value(cell *index.Cell, row rowName) Value {
	const stepsMax = 64
	at, steps := row.at, 0
	cold := Value{At: at, Size: int(row.size), Digest: row.digest}
	if at.Rev < near[cell] {
		return cold
	}
	for version := range cell.Versions() {
		switch steps++; {
		case version.RowKey() == at:
			return valueOfVersion(version)
		case version.Rev < at.Rev:
			return cold
		case steps == stepsMax:
			near[cell] = version.Rev
			return cold
		}
	}
	return cold
}
