// Package checked keeps a cluster busy with reads, updates and watches while a test disturbs it,
// and then proves that every answer was linearizable and that no watch had a gap.
package checked

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/test/harness"
)

const (
	clientsPerMember = 4 // the last only reads, and so goes on while the others wait for a write
	keys             = 16
	requestTimeout   = 3 * time.Second
)

// A Load is the running clients. The test may write too, one key to a revision, but must not delete or compact.
type Load struct {
	t       testing.TB
	clients map[*harness.Member]*clients

	stopRequests, stopWatches context.CancelFunc
	requesting, watching      sync.WaitGroup
}

// clients are those of one member.
type clients struct {
	member         *harness.Member
	written        atomic.Int64 // acknowledged updates
	watchedThrough atomic.Int64 // the revision of the last event

	// Each belongs to its goroutine until that ends.
	observed [clientsPerMember][]observation
	watched  []*mvccpb.Event
}

// Start starts clients on each member of c.
func Start(t testing.TB, c *harness.Cluster) *Load {
	requests, stopRequests := context.WithCancel(t.Context())
	watches, stopWatches := context.WithCancel(t.Context())
	l := &Load{t: t, clients: map[*harness.Member]*clients{}, stopRequests: stopRequests, stopWatches: stopWatches}
	for _, m := range c.Members {
		cs := &clients{member: m}
		l.clients[m] = cs
		for i := range cs.observed {
			l.requesting.Go(func() { cs.readAndUpdate(requests, i) })
		}
		l.watching.Go(func() { cs.follow(watches) })
	}
	return l
}

// AwaitWrites waits until each of the members has acknowledged n more updates.
func (l *Load) AwaitWrites(n int64, members ...*harness.Member) {
	l.t.Helper()
	goals := map[*harness.Member]int64{}
	for _, m := range members {
		goals[m] = l.clients[m].written.Load() + n
	}
	for m, goal := range goals {
		harness.Eventually(l.t, "writes through "+m.Name, func() error {
			harness.Check(l.t, m.Exited())
			return reached(&l.clients[m].written, goal)
		})
	}
}

func reached(counter *atomic.Int64, goal int64) error {
	if n := counter.Load(); n < goal {
		return fmt.Errorf("at %d of %d", n, goal)
	}
	return nil
}

// Verify stops the load and checks all that it saw. Every member must be serving again.
func (l *Load) Verify() {
	t := l.t
	t.Helper()
	l.stopRequests()
	l.requesting.Wait()

	var last int64
	var observed []observation
	for m, cs := range l.clients {
		observed = append(observed, slices.Concat(cs.observed[:]...)...)
		harness.Eventually(t, "a last write through "+m.Name, func() error {
			put, err := m.Put(harness.Within(requestTimeout), &pb.PutRequest{Key: []byte("last")})
			last = put.GetHeader().GetRevision()
			return err
		})
	}
	for m, cs := range l.clients {
		harness.Eventually(t, "the watch on "+m.Name, func() error { return reached(&cs.watchedThrough, last) })
	}
	l.stopWatches()
	l.watching.Wait()

	var history []*mvccpb.Event
	for m, cs := range l.clients {
		stored := replay(t, m, last)
		if history == nil {
			history = stored
			harness.Check(t, checkHistory(history, observed))
		}
		if err := sameEvents(through(last, cs.watched), history); err != nil {
			t.Errorf("the watch on %s strayed from the history: %v", m.Name, err)
		}
		if err := sameEvents(stored, history); err != nil {
			t.Errorf("%s holds a history of its own: %v", m.Name, err)
		}
	}
	t.Logf("checked %d answers against %d revisions", len(observed), len(history))
}

// through leaves out later events: a write that timed out may still land.
func through(revision int64, events []*mvccpb.Event) []*mvccpb.Event {
	return slices.DeleteFunc(events, func(e *mvccpb.Event) bool { return e.Kv.ModRevision > revision })
}

func everything(from int64) *pb.WatchCreateRequest {
	return &pb.WatchCreateRequest{Key: []byte{0}, RangeEnd: []byte{0}, StartRevision: from}
}

func replay(t testing.TB, m *harness.Member, last int64) []*mvccpb.Event {
	t.Helper()
	w, err := m.OpenWatch(everything(1))
	harness.Check(t, err)
	defer w.Close()
	events, err := w.Drain(last)
	harness.Check(t, err)
	return through(last, events)
}

func sameEvents(got, want []*mvccpb.Event) error {
	for i := range min(len(got), len(want)) {
		if !proto.Equal(got[i], want[i]) {
			return fmt.Errorf("event %d is %v, want %v", i, got[i], want[i])
		}
	}
	if len(got) != len(want) {
		return fmt.Errorf("%d events, want %d", len(got), len(want))
	}
	return nil
}

func (cs *clients) readAndUpdate(ctx context.Context, client int) {
	m, observed := cs.member, &cs.observed[client]
	for n := 0; ctx.Err() == nil; n++ {
		time.Sleep(5 * time.Millisecond)
		key := fmt.Sprint("k", rand.IntN(keys))
		read := observation{began: time.Now(), key: key}
		got, err := m.Range(harness.Within(requestTimeout), &pb.RangeRequest{Key: []byte(key)})
		if err != nil {
			continue
		}
		read.ended, read.revision = time.Now(), got.Header.Revision
		if len(got.Kvs) > 0 {
			read.kv = got.Kvs[0]
		}
		*observed = append(*observed, read)
		if client == clientsPerMember-1 {
			continue
		}
		value := fmt.Appendf(nil, "%s/%d/%d", m.Name, client, n)
		write := observation{began: time.Now(), key: key, wrote: true, replaced: read.kv.GetModRevision(), kv: &mvccpb.KeyValue{Value: value}}
		done, err := m.Txn(harness.Within(requestTimeout), harness.Update([]byte(key), value, write.replaced))
		if err == nil && done.Succeeded {
			write.ended, write.revision = time.Now(), done.Header.Revision
			*observed = append(*observed, write)
			cs.written.Add(1)
		}
	}
}

// follow watches every key, and resumes after its last event whenever the stream ends.
func (cs *clients) follow(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
		stream, err := cs.member.Watch(ctx)
		if err == nil {
			err = stream.Send(harness.CreateWatch(everything(cs.watchedThrough.Load() + 1)))
		}
		for err == nil {
			var response *pb.WatchResponse
			response, err = stream.Recv()
			for _, e := range response.GetEvents() {
				cs.watched = append(cs.watched, e)
				cs.watchedThrough.Store(e.Kv.ModRevision)
			}
		}
	}
}
