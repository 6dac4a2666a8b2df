package mvcc

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
)

// A backend gives way to other goroutines at each read, as a disk would.
type backend struct {
	mu     sync.Mutex
	rows   map[keyspace.RevisionKey][]byte
	closed bool
}

var errClosed = errors.New("the backend is closed")

func (a *backend) Get(at keyspace.RevisionKey) ([]byte, error) {
	runtime.Gosched()
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return nil, errClosed
	}
	return a.rows[at], nil
}

func (a *backend) Scan(from, to keyspace.Revision, visit func(keyspace.RevisionKey, []byte) bool) error {
	runtime.Gosched()
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return errClosed
	}
	for _, at := range slices.SortedFunc(maps.Keys(a.rows), keyspace.RevisionKey.Compare) {
		if at.Rev >= from && at.Rev < to && !visit(at, a.rows[at]) {
			break
		}
	}
	return nil
}

func (a *backend) ScanOutline(from, to keyspace.Revision, visit func(keyspace.RevisionKey, *schema.Outline) bool) error {
	return a.Scan(from, to, func(at keyspace.RevisionKey, value []byte) bool {
		outline, _ := schema.OutlineOf(at, value)
		return visit(at, &outline)
	})
}

func (a *backend) edit(do func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	do()
}

// attachments is each key's lease.
type attachments map[string]int64

func (attachments) Exists(id int64) bool { return id != missingLease }

func (a attachments) Move(key string, from, to int64) {
	if a[key] != from {
		panic(fmt.Sprintf("%s left lease %d, but was on %d", key, from, a[key]))
	}
	if a[key] = to; to == 0 {
		delete(a, key)
	}
}

// A rig drives a store and a model alike, and plays the write-behind.
type rig struct {
	t      testing.TB
	keys   *Writer
	leases attachments
	edits  schema.Edits

	backend   *backend
	stored    keyspace.Revision
	unwritten []Change
	doomed    []keyspace.RevisionKey

	mu    sync.Mutex // guards model, which is never behind the store
	model *model
}

func newRig(t testing.TB, recentBytes int) *rig {
	r := &rig{t: t, leases: attachments{}, model: newModel(), backend: &backend{rows: map[keyspace.RevisionKey][]byte{}}}
	r.keys = NewWriter(r.leases, recentBytes)
	r.reload()
	return r
}

func (r *rig) publish() { r.unwritten = append(r.unwritten, r.keys.Publish(r.stored)...) }

// writeBehind stores every change, and then removes up to purges rows, oldest first.
func (r *rig) writeBehind(purges int) {
	r.backend.edit(func() {
		for _, c := range r.unwritten {
			r.backend.rows[c.New.RowKey()], r.stored = c.New.Data(), c.New.Rev
			if !c.New.Live() {
				r.backend.rows[c.New.RowKey()] = c.AppendDelete(nil)
			}
		}
		slices.SortFunc(r.doomed, keyspace.RevisionKey.Compare)
		for ; purges > 0 && len(r.doomed) > 0; purges, r.doomed = purges-1, r.doomed[1:] {
			delete(r.backend.rows, r.doomed[0])
		}
	})
	r.unwritten = nil
}

func (r *rig) sweep(limit int) {
	if r.keys.NeedsSweep() {
		if purge := r.keys.Sweep(limit); purge != nil {
			r.doomed = append(r.doomed, purge.Rows...)
		}
	}
}

// reload is a restart or a snapshot, in the middle of whatever sweep or purge is under way.
func (r *rig) reload() {
	r.writeBehind(0)
	clear(r.leases)
	old, loader := r.backend, NewLoader(r.leases).Replacing(r.keys)
	r.backend, r.doomed = &backend{rows: maps.Clone(old.rows)}, nil
	rows := slices.Clone(r.edits)
	for _, at := range slices.SortedFunc(maps.Keys(old.rows), keyspace.RevisionKey.Compare) {
		rows.Put(schema.BucketKey, at.Append(nil), old.rows[at])
	}
	for _, row := range rows {
		if err := loader.Add(row); err != nil {
			r.t.Fatal(err)
		}
	}
	r.keys.Restore(loader, r.backend)
	old.edit(func() { old.closed = true })
}

func (r *rig) step(g generator) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch n := g.IntN(100); {
	case n < 60:
		r.write(g)
	case n < 64:
		rev := g.revision(r.model.rev(), 1)
		want := r.model.checkRevision(rev)
		if rev == r.model.compacted {
			want = rpctypes.ErrGRPCCompacted
		} else if want == nil {
			r.model.compacted = rev
		}
		if err := r.keys.Compact(keyspace.Revision(rev), &r.edits); !errors.Is(err, want) {
			r.t.Fatalf("compact at %d: got %v, want %v", rev, err, want)
		}
	case n < 84:
		r.sweep(1 + g.IntN(60))
	case n < 87:
		if _, err := r.keys.WarmUp(g.IntN(500)); err != nil {
			r.t.Fatal(err)
		}
	case n < 98:
		r.writeBehind(g.IntN(100))
	default:
		r.reload()
	}
	r.publish()
	r.keys.Fold(g.IntN(4))
}

func (r *rig) write(g generator) {
	m, base := r.model, r.model.rev()
	var request, want proto.Message
	var got Result
	var err, wantErr error
	switch n := g.IntN(10); {
	case n < 4:
		put := g.put()
		request = put
		got, err = r.keys.Put(put)
		if wantErr = m.check(&pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: put}}}}); wantErr == nil {
			want = m.put(put, base)
		}
	case n < 5:
		del := g.deleteRange()
		request, got, want = del, r.keys.DeleteRange(del), m.deleteRange(del, base)
	default:
		txn := g.txn(base, 2, true)
		got, err = r.keys.Txn(txn, true)
		if request, wantErr = txn, m.check(txn); wantErr == nil {
			response := m.run(txn, base)
			response.Header, want = headerAt(m.rev()), response
		}
	}
	if err == nil {
		err = cmp.Or(r.keys.Err(), r.keys.Finish(got))
	}
	if !errors.Is(err, wantErr) || err == nil && !proto.Equal(decode(got), want) {
		r.t.Fatalf("%v\ngot %+v, %v\nwant %v, %v", request, got, err, want, wantErr)
	}
}

func decodeAll(encoded ...[]byte) (kvs []*mvccpb.KeyValue) {
	for _, data := range encoded {
		kv := &mvccpb.KeyValue{}
		if err := proto.Unmarshal(data, kv); err != nil {
			panic(err)
		}
		kvs = append(kvs, kv)
	}
	return kvs
}

func decode(result Result) proto.Message {
	switch r := result.(type) {
	case *RangeResult:
		return &pb.RangeResponse{Header: headerAt(int64(r.Rev)), Kvs: decodeAll(r.KVs...), Count: r.Count, More: r.More}
	case *PutResult:
		if r.Prev == nil {
			return &pb.PutResponse{Header: headerAt(int64(r.Rev))}
		}
		return &pb.PutResponse{Header: headerAt(int64(r.Rev)), PrevKv: decodeAll(r.Prev)[0]}
	case *DeleteResult:
		return &pb.DeleteRangeResponse{Header: headerAt(int64(r.Rev)), Deleted: r.Deleted, PrevKvs: decodeAll(r.Prev...)}
	}
	txn := result.(*TxnResult)
	response := &pb.TxnResponse{Header: headerAt(int64(txn.Rev)), Succeeded: txn.Succeeded}
	for _, op := range txn.Ops {
		response.Responses = append(response.Responses, responseOp(decode(op)))
	}
	return response
}

// read makes one read without the lock, and then checks it. It may run beside step.
func (r *rig) read(g generator) {
	before := r.keys.View()
	now := int64(before.Rev)
	request, txn, rev := g.rangeRequest(now), g.txn(now, 2, false), g.revision(now, 1)
	var err error
	var wrong func(m *model) bool
	kind := []string{"range", "pages", "stream", "txn", "hash", "replay"}[g.IntN(6)]
	switch kind {
	case "range":
		var got *RangeResult
		got, err = r.keys.Range(request)
		wrong = func(m *model) bool {
			return got.Rev < before.Rev || request.Revision > 0 && request.Revision < int64(before.Compacted) ||
				!proto.Equal(decode(got), m.rangeAt(request, int64(got.Rev)))
		}
	case "pages":
		request = &pb.RangeRequest{Key: []byte("a"), RangeEnd: []byte("k"), Limit: 5, Revision: rev}
		var got *RangeResult
		if got, err = r.keys.Range(request); err == nil && got.More {
			request.Key = append(decodeAll(got.KVs[4])[0].Key, 0)
			got, err = r.keys.Range(request)
		}
		wrong = func(m *model) bool { return !proto.Equal(decode(got), m.rangeAt(request, int64(got.Rev))) }
	case "stream":
		request = &pb.RangeRequest{Key: request.Key, RangeEnd: request.RangeEnd, Limit: request.Limit, Revision: request.Revision, KeysOnly: request.KeysOnly, CountOnly: request.CountOnly}
		got := &pb.RangeResponse{}
		err = r.keys.RangeStream(request, 1+g.IntN(60), func(chunk *RangeResult) error { proto.Merge(got, decode(chunk)); return nil })
		wrong = func(m *model) bool { return !proto.Equal(got, m.rangeAt(request, got.Header.Revision)) }
	case "txn":
		var got *TxnResult
		got, err = r.keys.ReadTxn(txn)
		wrong = func(m *model) bool {
			want := (&model{states: m.states[:got.Rev+1]}).run(txn, int64(got.Rev))
			want.Header = headerAt(int64(got.Rev))
			return !proto.Equal(decode(got), want)
		}
	case "hash":
		var got Hash
		got, err = r.keys.Hash(keyspace.Revision(rev))
		wrong = func(m *model) bool {
			return got.Sum != (&model{m.states, m.events, int64(got.Compacted)}).hash(rev)
		}
	case "replay":
		wrong, err = r.replay(keyspace.Revision(rev), 1+g.IntN(2000), g.IntN(2) == 0)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	oldest := cmp.Or(request.Revision, now)
	if kind == "hash" || kind == "replay" {
		oldest = rev
	}
	switch {
	case errors.Is(err, rpctypes.ErrGRPCCompacted) && (kind == "txn" || oldest < r.model.compacted):
	case errors.Is(err, rpctypes.ErrGRPCFutureRev) && (kind == "txn" || oldest > now):
	case err != nil || wrong(r.model):
		r.t.Errorf("%s is wrong (error %v) at revision %d, compacted %d; rev %d; range %v", kind, err, now, r.model.compacted, rev, request)
	}
}

// settle finishes the compaction, and checks that nothing is kept but what it must keep.
func (r *rig) settle() {
	for r.keys.NeedsSweep() {
		r.sweep(50)
	}
	r.publish()
	r.writeBehind(len(r.doomed))
	var size int64
	for at, value := range r.backend.rows {
		size += int64(len(value) + versionOverhead)
		if kv := decodeAll(value)[0]; int64(at.Rev) < r.model.compacted && !proto.Equal(r.model.states[r.model.compacted][string(kv.Key)], kv) {
			r.t.Errorf("row %v has outlived the compaction at %d", at, r.model.compacted)
		}
	}
	current, leased := r.model.states[r.model.rev()], attachments{}
	for key, kv := range current {
		leased.Move(key, 0, kv.Lease)
	}
	if v := r.keys.View(); v.Bytes != size || v.Keys() != int64(len(current)) || !maps.Equal(leased, r.leases) {
		r.t.Errorf("got %d bytes, %d keys, leases %v; want %d, %d, %v", v.Bytes, v.Keys(), r.leases, size, len(current), leased)
	}
}

func TestAgainstModel(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			r, g := newRig(t, int(seed%3*2000)), generator{rand.New(rand.NewPCG(seed, 0))}
			r.keys.SetMemory([]int64{1, 1 << 30}[seed%2])
			for i := 0; i < 600 && !t.Failed(); i++ {
				r.step(g)
				r.read(g)
				r.read(g)
			}
			r.settle()
		})
	}
}

func TestReadersRaceCompactionEvictionAndSnapshots(t *testing.T) {
	r := newRig(t, 0)
	var readers sync.WaitGroup
	var done atomic.Bool
	defer readers.Wait()
	defer done.Store(true)
	for seed := range uint64(4) {
		readers.Go(func() {
			for g := (generator{rand.New(rand.NewPCG(seed, 1))}); !done.Load() && !t.Failed(); runtime.Gosched() {
				r.read(g)
			}
		})
	}
	for i, g := 0, (generator{rand.New(rand.NewPCG(0, 2))}); i < 3000 && !t.Failed(); i++ {
		if r.step(g); g.oneIn(4) {
			runtime.Gosched()
		}
	}
}

func TestCurrentReadsAndWritesNeverTouchTheBackendOnceWarm(t *testing.T) {
	r, g := newRig(t, 0), generator{rand.New(rand.NewPCG(0, 3))}
	for range 300 {
		r.step(g)
	}
	r.reload()
	r.warmUp()
	r.backend.closed = true
	for range 300 {
		request := g.rangeRequest(r.model.rev())
		request.Revision = 0
		if _, err := r.keys.Range(request); err != nil {
			t.Fatal(err)
		}
		if _, err := r.keys.Txn(g.txn(int64(r.keys.Rev()), 2, true), true); errors.Is(err, errClosed) {
			t.Fatal(err)
		}
		r.publish()
	}
}

func (r *rig) warmUp() {
	for more := true; more; {
		var err error
		if more, err = r.keys.WarmUp(1 << 20); err != nil {
			r.t.Fatal(err)
		}
	}
}

// Guess is wrong for every other revision, with a value of the right size.
func (a *backend) Guess(at keyspace.RevisionKey, buffer []byte) []byte {
	data, _ := a.Get(at)
	if data = append(buffer[:0], data...); len(data) > 0 && at.Rev%2 == 0 {
		data[len(data)-1]++
	}
	return data
}
