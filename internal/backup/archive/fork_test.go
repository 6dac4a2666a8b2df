package archive

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/plinthdb/plinth/internal/backup/bucket"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/state/machine"
)

// A branch is a history in which each revision makes one key. From revision 4 on, the keys bear its name.
type branch string

func (b branch) row(rev keyspace.Revision) schema.Row {
	kv := keyspace.KeyValue{Key: fmt.Append(nil, "shared", rev), Create: rev, Mod: rev, Version: 1}
	if rev >= 4 {
		kv.Key = fmt.Append(nil, string(b), rev)
	}
	return schema.Row{Bucket: schema.BucketKey, Key: keyspace.RevisionKey{Rev: rev}.Append(nil), Value: kv.Encode()}
}

func (b branch) point(t *testing.T, rev keyspace.Revision) Point {
	tokens, _ := auth.NewTokens("simple", time.Minute, time.Now)
	state := machine.New(machine.Config{Tokens: tokens})
	if _, err := state.Restore(func(yield func(schema.Row, error) bool) {
		for r := keyspace.Revision(2); r <= rev && yield(b.row(r), nil); {
			r++
		}
	}, nil); err != nil {
		t.Fatal(err)
	}
	return Point{Index: raftlog.Index(rev), Term: 1, Rev: rev, Fingerprint: state.Fingerprint(), Time: Millis(rev)}
}

func (b branch) put(t *testing.T, a Archive, kind Kind, after, last keyspace.Revision) {
	h := Header{Timeline: NewTimelineID(time.Unix(0, 0), 0), Kind: kind, Last: b.point(t, last)}
	if kind != Base {
		h.After = b.point(t, after)
	}
	var records []byte
	for rev := after + 1; rev <= last; rev++ {
		if kind == Changes {
			records = AppendEntry(records, b.point(t, rev))
		}
		records = AppendRow(records, b.row(rev))
	}
	if err := a.Put(t.Context(), h, func(w io.Writer) error { _, err := w.Write(records); return err }); err != nil {
		t.Fatal(err)
	}
}

// Two clusters go on from revision 3 of one timeline, with objects of every kind and length.
func TestRestoreNeverMixesTwoHistories(t *testing.T) {
	for _, first := range []Kind{Base, Changes, Bridge} {
		for _, second := range []Kind{Changes, Bridge} {
			for _, other := range []branch{"production", "copy"} {
				a := Archive{Bucket: &bucket.Memory{}}
				other.put(t, a, Base, 1, 3)
				branch("production").put(t, a, first, map[bool]keyspace.Revision{true: 1, false: 3}[first == Base], 5)
				other.put(t, a, second, 3, 8)
				timelines, _ := a.Timelines(t.Context())
				plans, err := timelines[0].Plans(Target{})
				if err != nil {
					t.Fatal(err)
				}
				var got, want []string
				_, err = plans[0].KeyRows(t.Context(), func(row KeyRow) bool {
					got, want = append(got, string(row.Value)), append(want, string(other.row(row.At.Rev).Value))
					return true
				})
				if refused := errors.Is(err, ErrForked) && other == "copy"; !refused && (err != nil || len(got) != 7 || !slices.Equal(got, want)) {
					t.Errorf("production's %s, and then %s of %s: got %q, %v", first, second, other, got, err)
				}
			}
		}
	}
}
