package index

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
)

// The model is one whole map per revision, from key to the revision that last put it.
type model []map[string]keyspace.Revision

func (m model) keys(span keyspace.Span, rev keyspace.Revision) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m[rev])), func(k string) bool { return !span.Contains(k) })
}

func TestIndexMatchesModel(t *testing.T) {
	for seed := range uint64(8) {
		random := rand.New(rand.NewPCG(seed, 0))
		keySpace := []int{20, 3000}[seed%2]
		// Keys may agree far beyond what a guide holds of them, or differ only in trailing zeros.
		key := func() string {
			n := random.IntN(keySpace)
			switch seed / 2 {
			case 1:
				return fmt.Sprintf("/registry/%d/a-long-namespace/%d", n%7, n)
			case 2:
				return fmt.Sprint(n/12) + strings.Repeat("\x00", n%12)
			}
			return fmt.Sprintf("%04d", n)
		}
		w, states, snapshots := NewWriter(), model{{}}, []Tree{{}}
		var compacted keyspace.Revision
		versions, folded := 0, 0

		for rev := keyspace.Revision(1); rev < 160; rev++ {
			state := maps.Clone(states[rev-1])
			deletes := []int{10, 98}[rev/40%2] // the tree grows, then shrinks
			for sub := range uint32(random.IntN(250)) {
				k, kv := key(), &schema.Outline{Version: 1}
				if random.IntN(100) >= deletes {
					state[k] = rev
				} else if _, ok := state[k]; ok {
					delete(state, k)
					kv.Version = 0
				} else {
					continue
				}
				w.Add(w.Unfold(w.Get(k)), []byte(k), NewVersion(keyspace.RevisionKey{Rev: rev, Sub: sub}, kv))
				versions++
			}
			if random.IntN(10) == 0 {
				compacted += keyspace.Revision(random.Int64N(int64(rev-compacted) + 1))
				for more := true; more; {
					more = w.Compact(compacted, 100, func(*Version) { versions-- })
				}
				w.Audit()
			}
			if seed%4 < 3 {
				_, n := w.Fold(random.IntN(60), random.IntN(4) > 0)
				folded += n
				if k := key(); w.Get(k).At(Latest).StandIn() && w.Unfolder().Own([]byte(k), w.Get(k).At(Latest)).StandIn() {
					t.Fatalf("seed %d: %s stayed folded", seed, k)
				}
			}
			states, snapshots = append(states, state), append(snapshots, w.Snapshot())

			// An earlier snapshot must still answer for the revisions that it covers.
			taken := max(1, compacted+keyspace.Revision(random.Int64N(int64(rev-compacted)+1)))
			at := compacted + keyspace.Revision(random.Int64N(int64(taken-compacted)+1))
			for _, span := range []keyspace.Span{{}, {From: key()}, {From: key(), To: key()}} {
				var got []string
				snapshots[taken].Ascend(span, at, func(c *Cell, v *Version) bool {
					if got = append(got, c.Key); v.Rev != states[at][c.Key] {
						t.Fatalf("seed %d: %s at %d has revision %d, want %d", seed, c.Key, at, v.Rev, states[at][c.Key])
					}
					return true
				})
				want := states.keys(span, at)
				if count := snapshots[taken].Count(span, at); !slices.Equal(got, want) || count != int64(len(want)) {
					t.Fatalf("seed %d: %v at %d has count %d and keys %v, want %v", seed, span, at, count, got, want)
				}
			}
		}

		if seed%4 == 1 && folded == 0 {
			t.Fatalf("seed %d folded no key", seed)
		}
		w.Compact(Latest, math.MaxInt, func(*Version) { versions-- })
		var want int64
		for key := range states[len(states)-1] {
			want += versionBytes + cellBytes + int64(len(key))
		}
		if live := len(states[len(states)-1]); versions != live || w.Bytes() != want {
			t.Fatalf("seed %d: a full compaction left %d versions in %d bytes for %d keys, which take %d", seed, versions, w.Bytes(), live, want)
		}
	}
}

func TestCompactionKeepsADeleteAtItsRevision(t *testing.T) {
	w := NewWriter()
	cell := w.Add(nil, []byte("k"), NewVersion(keyspace.RevisionKey{Rev: 2}, &schema.Outline{Version: 1}))
	w.Add(cell, nil, NewVersion(keyspace.RevisionKey{Rev: 3}, &schema.Outline{}))
	for _, rev := range []keyspace.Revision{3, 4} {
		var dropped []keyspace.Revision
		w.Compact(rev, 10, func(v *Version) { dropped = append(dropped, v.Rev) })
		if !slices.Equal(dropped, []keyspace.Revision{rev - 1}) || (w.Get("k") != nil) != (rev == 3) {
			t.Errorf("compacting at %d dropped %v and left cell %v", rev, dropped, w.Get("k"))
		}
	}
}

func TestCompactionVisitsOnlyWhatItRemoves(t *testing.T) {
	w := NewWriter()
	for i := range 10_000 {
		w.Add(nil, fmt.Append(nil, i), NewVersion(keyspace.RevisionKey{Rev: 2, Sub: uint32(i)}, &schema.Outline{Version: 1}))
	}
	w.Add(w.Get("7"), nil, NewVersion(keyspace.RevisionKey{Rev: 3}, &schema.Outline{Version: 2}))
	dropped := 0
	if more := w.Compact(3, 2, func(*Version) { dropped++ }); more || dropped != 1 {
		t.Errorf("two steps dropped %d versions, with more to do: %v", dropped, more)
	}
}
