package replica

import (
	"sync"
	"time"

	"github.com/plinthdb/plinth/internal/format/raftlog"
)

// stepsKept is how many steps of each worker are remembered. A caller asks as soon as it has its outcome.
const stepsKept = 1024

// A timeline remembers when the workers took their latest steps, so that a traced write can say
// where its time went. A nil timeline notes nothing, and reads no clock.
//
// Entries travel in batches, so nothing is noted for each one. Before a step, its worker notes the
// first index that it has yet to pass. The step that passed an entry is then the last one that began
// at or before that entry's index. Noting it afterwards would be too late, since the step itself wakes the caller.
type timeline struct {
	mu                      sync.Mutex
	syncs, commits, applies steps
}

type step struct {
	first        raftlog.Index
	began, ended time.Time     // only a sync notes its end
	last         raftlog.Index // of a sync's record
}

// steps is a ring.
type steps struct {
	ring  [stepsKept]step
	count int
}

func (s *steps) newest() *step { return &s.ring[s.count%stepsKept] }

// add replaces a step that passed no entry.
func (s *steps) add(next step) {
	if s.newest().first != next.first {
		s.count++
	}
	*s.newest() = next
}

// passing returns the step that passed an entry, or the zero step if that is forgotten.
func (s *steps) passing(index raftlog.Index) step {
	for i := s.count; i > max(0, s.count-stepsKept); i-- {
		if found := s.ring[i%stepsKept]; found.first <= index {
			return found
		}
	}
	return step{}
}

func (t *timeline) begin(of *steps, first, last raftlog.Index) {
	t.mu.Lock()
	defer t.mu.Unlock()
	of.add(step{first: first, last: last, began: time.Now()})
}

func (r *Replica) noteTurn() {
	if t := r.timeline; t != nil {
		t.begin(&t.commits, r.Status().Commit+1, 0)
	}
}

func (r *Replica) noteApply() {
	if t := r.timeline; t != nil {
		t.begin(&t.applies, r.Applied().Index+1, 0)
	}
}

func (r *Replica) noteSync() {
	if t := r.timeline; t != nil {
		if first, last := r.EntriesToLog(); first != 0 {
			t.begin(&t.syncs, first, last)
		}
	}
}

func (r *Replica) noteSynced() {
	if t := r.timeline; t != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		if s := t.syncs.newest(); s.ended.IsZero() {
			s.ended = time.Now()
		}
	}
}

// KeepTimeline makes Passage work. Call it before Start.
func (r *Replica) KeepTimeline() { r.timeline = &timeline{} }

// A Passage is the times, in order, at which an entry passed each stage on this member.
//
// A quorum may commit an entry without this member's disk. The sync then counts only up to the
// commit, because the write did not wait for the rest of it.
type Passage struct{ SyncBegan, SyncEnded, Committed, ApplyBegan time.Time }

// Passage returns that of an entry which has just been applied. It reports false if it is too long ago.
func (r *Replica) Passage(index raftlog.Index) (Passage, bool) { return r.timeline.passage(index) }

func (t *timeline) passage(index raftlog.Index) (Passage, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	logged, committed, applied := t.syncs.passing(index), t.commits.passing(index).began, t.applies.passing(index).began
	if committed.IsZero() || applied.IsZero() {
		return Passage{}, false
	}
	p := Passage{SyncBegan: committed, SyncEnded: committed, Committed: committed, ApplyBegan: committed}
	if applied.After(committed) { // the applier may have been about to look when the entry came
		p.ApplyBegan = applied
	}
	if logged.last >= index && logged.began.Before(committed) {
		p.SyncBegan = logged.began
		if !logged.ended.IsZero() && logged.ended.Before(committed) {
			p.SyncEnded = logged.ended
		}
	}
	return p, true
}
