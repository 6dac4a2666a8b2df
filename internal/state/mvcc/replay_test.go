package mvcc

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
)

// nextStretch returns the events of one stretch with all their values, as a watcher is sent them.
func nextStretch(r *Replayer, want Interest, at Cursor) (events []Event, end Cursor, err error) {
	for {
		var stretch Stretch
		var holes []Hole
		if stretch, err = r.Stretch(&want, at, 256<<10, true); err == nil {
			events = nil
			err = stretch.Each(func(e *Event) bool {
				for _, v := range []*Value{&e.New, &e.Old} {
					if v.Cold() {
						v.Data = make([]byte, v.Size)
						holes = append(holes, Hole{v.At, v.Digest, v.Data})
					}
				}
				events = append(events, *e)
				return true
			})
		}
		if err == nil {
			err = r.Fill(slices.Clone(holes), 2)
		}
		if err == nil && slices.ContainsFunc(holes, func(h Hole) bool { return schema.Digest(h.Into) != h.Digest }) {
			return nil, at, errors.New("a hole has the wrong digest, so no guess would ever fill it")
		}
		if compacted := r.keys.View().Compacted; errors.Is(err, rpctypes.ErrGRPCCompacted) && want.NoPrevThrough < compacted {
			want.NoPrevThrough = compacted
		} else if !errors.Is(err, ErrReplaced) {
			return events, stretch.End, err
		}
	}
}

// replay reads up to three stretches, from the index or, if wide, in the order of history.
func (r *rig) replay(from keyspace.Revision, pageBytes int, wide bool) (wrong func(*model) bool, err error) {
	want := Interest{Span: keyspace.Span{From: "a", To: "g"}, Prev: true, NoPrevThrough: NeverCompacted}
	replayer, at := NewReplayer(r.keys.Reader, 4*int64(pageBytes), 0), Cursor{Next: from, Wide: wide}
	var got []Event
	for range 3 {
		var events []Event
		if events, at, err = nextStretch(replayer, want, at); err != nil {
			return nil, err
		}
		got = append(got, events...)
	}
	return func(m *model) bool {
		for _, e := range m.events {
			if e.at.Rev < from || e.at.Rev >= at.Next || !want.Span.Contains(string(e.kv.Key)) {
				continue
			}
			compacted, kept := int64(e.at.Rev) <= m.compacted, m.states[e.at.Rev][string(e.kv.Key)]
			if len(got) == 0 || got[0].New.At != e.at {
				if compacted && (!e.at.Tombstone && kept != e.kv || e.at.Tombstone && kept != nil) {
					continue // of two writes to a key at the compaction's own revision, only the last is kept
				}
				return true
			}
			prev := marshal(e.prev)
			if e.kv.CreateRevision == int64(e.at.Rev) {
				prev = nil
			}
			if got[0].Key != string(e.kv.Key) || !e.at.Tombstone && !bytes.Equal(got[0].New.Data, marshal(e.kv)) ||
				!bytes.Equal(got[0].Old.Data, prev) && (!compacted || got[0].Old.Size > 0) {
				return true
			}
			got = got[1:]
		}
		return len(got) > 0 || at.Next < from
	}, nil
}

func BenchmarkReplayOfOneKey(b *testing.B) {
	for _, versions := range []int{10_000, 40_000} {
		b.Run(fmt.Sprint(versions), func(b *testing.B) {
			r := newRig(b, 0)
			for range versions {
				_, _ = r.keys.Put(&pb.PutRequest{Key: []byte("k")})
			}
			r.publish()
			r.reload()
			for b.Loop() {
				replayer, got := NewReplayer(r.keys.Reader, 8<<20, 0), 0
				for at := (Cursor{Next: 1}); got < versions; {
					events, end, err := nextStretch(replayer, Interest{Prev: true}, at)
					if err != nil {
						b.Fatal(got, err)
					}
					at, got = end, got+len(events)
				}
			}
		})
	}
}
