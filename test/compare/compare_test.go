// Package compare sends the same seeded random requests to the server and to etcd, and compares every answer.
package compare

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"

	"github.com/plinthdb/plinth/test/harness"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed")
	seeds     = flag.Uint64("seeds", 1, "how many seeds to run")
	rounds    = flag.Int("rounds", 3, "rounds for each seed; each ends with kill -9 and a restart")
	mixed     = flag.Bool("mixed", false, "make one of the three members etcd")
)

const (
	stepsPerRound = 2000
	// repeatsMax allows for the few elections that a busy machine causes, and not for a server that keeps failing.
	repeatsMax = 3
)

type member = harness.Member

// A differ holds the server under test and etcd in the same state.
type differ struct {
	generator
	t        *testing.T
	ours     []*member
	etcd     *member
	live     []liveWatch
	compared int
	repeated int // calls that an election broke off
}

type liveWatch struct {
	request      *pb.WatchCreateRequest
	ours, theirs *harness.Watcher
}

func TestOneMember(t *testing.T) { compare(t, harness.Server(t)) }

func TestThreeMembers(t *testing.T) {
	binaries := slices.Repeat([]string{harness.Server(t)}, 3)
	if *mixed {
		binaries[2] = harness.Peer(t, "etcd-3.7")
	}
	compare(t, binaries...)
}

func compare(t *testing.T, binaries ...string) {
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			ours := harness.Start(t, harness.Options{}, binaries...)
			theirs := harness.Start(t, harness.Options{}, harness.Peer(t, "etcd-3.7"))
			d := &differ{
				generator: generator{Rand: rand.New(rand.NewPCG(seed, 0)), revision: 1},
				t:         t, ours: ours.Members, etcd: theirs.Members[0],
			}
			for range *rounds {
				d.openWatches()
				for range stepsPerRound {
					d.step()
				}
				d.compareWatches()
				for _, c := range []*harness.Cluster{ours, theirs} {
					c.Kill()
					c.Start()
				}
				same(d, &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}}, (*member).Range)
			}
			t.Logf("%d answers equal etcd's, up to revision %d", d.compared, d.revision)
		})
	}
}

func (d *differ) step() {
	switch n := d.IntN(200); {
	case n < 50:
		same(d, d.put(), (*member).Put)
	case n < 60:
		same(d, d.delete(), (*member).DeleteRange)
	case n < 110:
		same(d, d.soundTxn(), (*member).Txn)
	case n < 150:
		same(d, d.plainRange(), (*member).Range)
	case n < 165:
		r := d.plainRange()
		r.SortTarget, r.KeysOnly = pb.RangeRequest_SortTarget(1+d.IntN(4)), false
		if r.Limit > 0 { // with no order given, etcd cuts to the limit before it sorts
			r.SortOrder = max(r.SortOrder, pb.RangeRequest_ASCEND)
		}
		same(d, r, sortedFieldOnly)
	case n < 175:
		same(d, d.plainRange(), mergedRangeStream)
	case n < 183:
		same(d, &pb.LeaseGrantRequest{ID: d.lease(), TTL: 3600}, (*member).LeaseGrant)
	case n < 186:
		same(d, &pb.LeaseRevokeRequest{ID: d.lease()}, (*member).LeaseRevoke)
	case n < 191:
		same(d, &pb.LeaseTimeToLiveRequest{ID: d.lease(), Keys: true}, (*member).LeaseTimeToLive)
	case n < 193:
		same(d, &pb.LeaseLeasesRequest{}, (*member).LeaseLeases)
	case n < 196:
		r := &pb.HashKVRequest{Revision: d.maybeRevision(2)}
		if r.Revision <= d.compacted { // there etcd may answer from a cache that a restart empties
			r.Revision = 0
		}
		same(d, r, (*member).HashKV)
	case n < 198:
		same(d, d.watch(min(max(1, d.nearRevision()), d.revision)), d.replay)
	case n < 199:
		d.compareWatches() // etcd reads prev_kv late, and would race with the compaction
		r := &pb.CompactionRequest{Revision: max(1, d.nearRevision()), Physical: true}
		if same(d, r, (*member).Compact) {
			d.compacted = r.Revision
		}
	}
}

// same sends one request to both sides, ends the test if they differ, and reports whether it succeeded.
func same[Q, A proto.Message](d *differ, request Q, call func(*member, context.Context, Q, ...grpc.CallOption) (A, error)) bool {
	m := d.ours[d.IntN(len(d.ours))]
	if len(d.ours) > 1 { // a member may lag, and not every call waits for it to catch up
		m.AwaitReady()
	}
	ctx, cancel := context.WithTimeout(d.t.Context(), harness.Patience)
	defer cancel()
	want, wantErr := call(d.etcd, ctx, request)
	got, gotErr := call(m, ctx, request)
	for status.Code(gotErr) == codes.Unavailable && len(d.ours) > 1 && d.repeated < repeatsMax {
		d.repeated++
		d.t.Logf("answer %d was lost: %v", d.compared+1, gotErr)
		applied := d.settle(m) > d.revision
		if !applied {
			got, gotErr = call(m, ctx, request)
			applied = saysDoneAlready(request, gotErr)
		}
		if applied && wantErr == nil { // only its effect is left to compare, which later answers do
			got, gotErr = want, nil
		}
	}
	d.compared++
	if wantErr == nil && gotErr == nil {
		harness.Check(d.t, errors.Join(normalize(want), normalize(got)))
		if proto.Equal(want, got) {
			if h, ok := any(want).(interface{ GetHeader() *pb.ResponseHeader }); ok {
				d.revision = max(d.revision, h.GetHeader().GetRevision())
			}
			return true
		}
	} else if wantErr != nil && gotErr != nil && wantErr.Error() == gotErr.Error() {
		return false
	}
	d.t.Fatalf("answer %d differs\nrequest: %T %v\netcd:    %v, error %v\nserver:  %v, error %v",
		d.compared, request, request, want, wantErr, got, gotErr)
	return false
}

// settle returns the revision once m's earlier proposals are applied or lost. It deletes a key that no request makes.
func (d *differ) settle(m *member) (revision int64) {
	harness.Eventually(d.t, "a write through "+m.Name, func() error {
		answer, err := m.DeleteRange(harness.Within(harness.Patience), &pb.DeleteRangeRequest{Key: []byte("absent")})
		revision = answer.GetHeader().GetRevision()
		return err
	})
	return revision
}

// saysDoneAlready is for the writes that may take effect without a new revision.
func saysDoneAlready(request proto.Message, err error) bool {
	switch request.(type) {
	case *pb.LeaseGrantRequest:
		return errors.Is(err, rpctypes.ErrGRPCLeaseExist)
	case *pb.LeaseRevokeRequest:
		return errors.Is(err, rpctypes.ErrGRPCLeaseNotFound)
	case *pb.CompactionRequest:
		return errors.Is(err, rpctypes.ErrGRPCCompacted)
	}
	return false
}

// normalize clears what two correct servers may answer differently.
func normalize(answer proto.Message) error {
	return protorange.Range(answer.ProtoReflect(), func(path protopath.Values) error {
		message, ok := path.Index(-1).Value.Interface().(interface{ Interface() proto.Message })
		if !ok {
			return nil
		}
		switch m := message.Interface().(type) {
		case *pb.ResponseHeader:
			m.ClusterId, m.MemberId, m.RaftTerm = 0, 0, 0
		case *pb.LeaseTimeToLiveResponse:
			m.TTL = min(m.TTL, 1)
			slices.SortFunc(m.Keys, bytes.Compare)
		case *pb.LeaseLeasesResponse:
			slices.SortFunc(m.Leases, func(a, b *pb.LeaseStatus) int { return cmp.Compare(a.ID, b.ID) })
		}
		return nil
	})
}

func sortedFieldOnly(m *member, ctx context.Context, r *pb.RangeRequest, _ ...grpc.CallOption) (*pb.RangeResponse, error) {
	answer, err := m.Range(ctx, r)
	for i, kv := range answer.GetKvs() {
		answer.Kvs[i] = map[pb.RangeRequest_SortTarget]*mvccpb.KeyValue{
			pb.RangeRequest_VERSION: {Version: kv.Version}, pb.RangeRequest_CREATE: {CreateRevision: kv.CreateRevision},
			pb.RangeRequest_MOD: {ModRevision: kv.ModRevision}, pb.RangeRequest_VALUE: {Value: kv.Value},
		}[r.SortTarget]
	}
	return answer, err
}

func mergedRangeStream(m *member, ctx context.Context, r *pb.RangeRequest, _ ...grpc.CallOption) (*pb.RangeResponse, error) {
	merged := &pb.RangeResponse{}
	stream, err := m.RangeStream(ctx, r)
	for err == nil {
		var chunk *pb.RangeStreamResponse
		if chunk, err = stream.Recv(); err == nil {
			proto.Merge(merged, chunk.RangeResponse)
		}
	}
	if errors.Is(err, io.EOF) {
		return merged, nil
	}
	return nil, err
}

func (d *differ) replay(m *member, _ context.Context, r *pb.WatchCreateRequest, _ ...grpc.CallOption) (*pb.WatchResponse, error) {
	w, err := m.OpenWatch(r)
	if err != nil {
		return nil, err
	}
	defer w.Close()
	events, err := w.Drain(d.revision)
	return &pb.WatchResponse{Events: events}, err
}

func (d *differ) openWatches() {
	for d.live = nil; len(d.live) < 8; {
		r := d.watch(0)
		theirs, wantErr := d.etcd.OpenWatch(r)
		ours, gotErr := d.ours[0].OpenWatch(r)
		if fmt.Sprint(wantErr) != fmt.Sprint(gotErr) {
			d.t.Fatalf("watch %v\netcd:   error %v\nserver: error %v", r, wantErr, gotErr)
		}
		if wantErr == nil {
			d.live = append(d.live, liveWatch{r, ours, theirs})
		}
	}
}

func (d *differ) compareWatches() {
	for _, l := range d.live {
		same(d, l.request, func(m *member, _ context.Context, _ *pb.WatchCreateRequest, _ ...grpc.CallOption) (*pb.WatchResponse, error) {
			w := l.ours
			if m == d.etcd {
				w = l.theirs
			}
			events, err := w.Drain(d.revision)
			return &pb.WatchResponse{Events: events}, err
		})
	}
}
