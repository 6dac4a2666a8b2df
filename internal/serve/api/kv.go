package api

import (
	"context"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/host/listen"
	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/state/mvcc"
)

// kvServer answers with messages that are already encoded, so it cannot have etcd's generated interface.
type kvServer struct{ *Server }

func kvService() *grpc.ServiceDesc {
	return &grpc.ServiceDesc{
		ServiceName: pb.KV_ServiceDesc.ServiceName, HandlerType: (*any)(nil), Metadata: pb.KV_ServiceDesc.Metadata,
		Methods: []grpc.MethodDesc{
			kvMethod("Range", kvServer.rangeKeys), writeMethod("Put", kvServer.put), writeMethod("DeleteRange", kvServer.deleteRange),
			writeMethod("Txn", kvServer.txn), kvMethod("Compact", kvServer.compact),
		},
		Streams: []grpc.StreamDesc{{StreamName: "RangeStream", ServerStreams: true, Handler: func(service any, stream grpc.ServerStream) error {
			return service.(kvServer).rangeStream(stream)
		}}},
	}
}

func kvMethod[Request, Response any](name string, call func(kvServer, context.Context, *Request) (Response, error)) grpc.MethodDesc {
	return grpc.MethodDesc{MethodName: name, Handler: func(service any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
		request := new(Request)
		if err := decode(request); err != nil {
			return nil, err
		}
		return intercept(ctx, request, nil, func(ctx context.Context, _ any) (any, error) { return call(service.(kvServer), ctx, request) })
	}}
}

// An incomingWrite asks the codec for a request both decoded, and ready for the log.
type incomingWrite struct {
	request proto.Message
	encoded raftlog.Write
	tooMany bool // a transaction was left undecoded

	wire    listen.Incoming
	arrival *memory.Claim // nil for a small request
}

func writeMethod[Request any](name string, call func(kvServer, context.Context, *Request, *incomingWrite) (*message, error)) grpc.MethodDesc {
	return grpc.MethodDesc{MethodName: name, Handler: func(service any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
		request := new(Request)
		in := &incomingWrite{request: any(request).(proto.Message)}
		defer func() { in.arrival.Release() }()
		if err := decode(in); err != nil {
			return nil, err
		}
		return intercept(ctx, request, nil, func(ctx context.Context, _ any) (any, error) {
			if in.tooMany {
				return nil, rpctypes.ErrGRPCTooManyOps
			}
			return call(service.(kvServer), ctx, request, in)
		})
	}}
}

func (s kvServer) mayRange(ctx context.Context, r *pb.RangeRequest) error {
	policy, who, err := s.beginRead(ctx, r.Serializable)
	if err != nil {
		return err
	}
	if s.replica.Disputed() {
		return rpctypes.ErrGRPCCorrupt
	}
	s.Reads.Add(1)
	return policy.Read(who, r.Key, r.RangeEnd)
}

func (s kvServer) rangeKeys(ctx context.Context, r *pb.RangeRequest) (*message, error) {
	if err := checkRange(r); err != nil {
		return nil, err
	}
	if err := s.mayRange(ctx, r); err != nil {
		return nil, err
	}
	result, room, err := s.readRange(ctx, r)
	m, err := s.answer(ctx, room, result, err)
	if err != nil {
		return nil, err
	}
	if recycle := result.Recycler(); recycle != nil {
		m.whenSent(recycle)
	}
	return m, nil
}

// readRange answers a range that mayRange has passed, once there is room for it.
func (s kvServer) readRange(ctx context.Context, r *pb.RangeRequest) (*mvcc.RangeResult, room, error) {
	room, err := s.awaitRoom(ctx, memory.Reads, s.rangeCost(r))
	if err == nil && room.claim != nil { // it may have waited, and will read what was written meanwhile
		err = s.stillMayRange(ctx, r)
	}
	var result *mvcc.RangeResult
	if err == nil && room.fetched <= smallBytes {
		result, err = s.replica.KV.Range(r)
	} else if err == nil {
		result, err = s.readCold(r, room.fetched)
	}
	if err != nil {
		room.claim.Release()
	}
	if r.KeysOnly {
		room.fetched = math.MaxInt64 // each key is encoded for this answer alone
	}
	return result, room, err
}

func (s kvServer) readCold(r *pb.RangeRequest, fetched int64) (*mvcc.RangeResult, error) {
	result, err := s.replica.KV.RangeUsing(r, s.ahead.take(r))
	if err != nil {
		return nil, err
	}
	if job := s.ahead.plan(r, result, fetched); job != nil {
		s.background.Go(func() { job(s.draining) })
	}
	return result, nil
}

func (s kvServer) stillMayRange(ctx context.Context, r *pb.RangeRequest) error {
	policy, who, err := s.caller(ctx)
	if err != nil {
		return err
	}
	return policy.Read(who, r.Key, r.RangeEnd)
}

func (s kvServer) put(ctx context.Context, r *pb.PutRequest, in *incomingWrite) (*message, error) {
	if err := checkPut(r); err != nil {
		return nil, err
	}
	return s.writeKeys(ctx, &pb.InternalRaftRequest{Put: r}, in, s.previousCost(r.PrevKv, r.Key, nil))
}

func (s kvServer) deleteRange(ctx context.Context, r *pb.DeleteRangeRequest, in *incomingWrite) (*message, error) {
	if err := checkDelete(r); err != nil {
		return nil, err
	}
	return s.writeKeys(ctx, &pb.InternalRaftRequest{DeleteRange: r}, in, s.previousCost(r.PrevKv, r.Key, r.RangeEnd))
}

func (s kvServer) txn(ctx context.Context, r *pb.TxnRequest, in *incomingWrite) (*message, error) {
	shape, err := checkTxn(r, s.config.TxnOpsMax)
	if err != nil {
		return nil, err
	}
	s.metrics.txns.Inc()
	if shape.writes == 0 {
		return s.readTxn(ctx, r, shape)
	}
	cost, err := s.txnCost(ctx, r, shape)
	if err != nil {
		return nil, err
	}
	return s.writeKeys(ctx, &pb.InternalRaftRequest{Txn: r}, in, cost)
}

func (s kvServer) readTxn(ctx context.Context, r *pb.TxnRequest, shape txnShape) (*message, error) {
	if err := s.mayReadTxn(ctx, r, shape.ranges > 0 && shape.serializableRanges == shape.ranges); err != nil {
		return nil, err
	}
	s.Reads.Add(int64(shape.ranges))
	cost, err := s.txnCost(ctx, r, shape)
	if err != nil {
		return nil, err
	}
	room, err := s.awaitRoom(ctx, memory.Reads, cost)
	if err == nil && room.claim != nil { // as in readRange
		err = s.mayReadTxn(ctx, r, true)
	}
	var result *mvcc.TxnResult
	if err == nil {
		result, err = s.replica.KV.ReadTxn(r)
	}
	return s.answer(ctx, room, result, err)
}

func (s kvServer) mayReadTxn(ctx context.Context, r *pb.TxnRequest, skipBarrier bool) error {
	policy, who, err := s.beginRead(ctx, skipBarrier)
	if err == nil {
		err = policy.Txn(who, r, s.replica.Leases.Keys)
	}
	if err == nil && s.replica.Disputed() {
		return rpctypes.ErrGRPCCorrupt
	}
	return err
}

// writeKeys makes room for the answer first, since a write that has been proposed can no longer wait or be refused.
func (s kvServer) writeKeys(ctx context.Context, request *pb.InternalRaftRequest, in *incomingWrite, answer cost) (*message, error) {
	room, err := s.awaitRoom(ctx, memory.Outcomes, answer)
	if err != nil {
		return nil, err
	}
	result, err := s.proposeKeys(ctx, request, in)
	return s.answer(ctx, room, result, err)
}

func (s kvServer) proposeKeys(ctx context.Context, request *pb.InternalRaftRequest, in *incomingWrite) (mvcc.Result, error) {
	who, err := s.admitKeys(ctx, request)
	encoded, enveloped := in.encoded, needsEnvelope(request.Txn)
	if err == nil && enveloped {
		encoded, err = envelop(request.Txn)
	}
	if err != nil {
		return nil, err
	}
	s.replica.KV.Prefetch(request.Put, request.Txn) // before its turn, since it may wait for a disk
	began := s.traceClock(ctx)
	turn, err := s.awaitTurn(ctx, len(encoded))
	if err != nil {
		return nil, err
	}
	defer s.endTurn(turn)
	in.arrival.Release()
	if turn.claim != nil { // it may have waited, while the store filled or permissions changed
		if who, err = s.admitKeys(ctx, request); err != nil {
			return nil, err
		}
	}
	out, err := s.replica.ProposeWrite(ctx, encoded, who)
	s.traceWrite(ctx, began, &out)
	if err == nil && enveloped {
		return unwrap(out.KV.(*mvcc.TxnResult)), nil
	}
	return out.KV, err
}

func (s kvServer) admitKeys(ctx context.Context, request *pb.InternalRaftRequest) (auth.Identity, error) {
	who, err := s.admitWrite(ctx, request)
	if err == nil && request.Txn != nil {
		return s.permitTxn(ctx, who, request)
	}
	return who, err
}

// answer encodes a result into the room that was made for it, or gives the room up if there is an error instead.
func (s kvServer) answer(ctx context.Context, r room, result mvcc.Result, err error) (*message, error) {
	if err != nil {
		r.claim.Release()
		return nil, err
	}
	m := s.encodeResult(ctx, result)
	s.occupy(ctx, r, m)
	return m, nil
}

func (s kvServer) compact(ctx context.Context, r *pb.CompactionRequest) (*pb.CompactionResponse, error) {
	out, err := s.write(ctx, &pb.InternalRaftRequest{Compaction: r})
	if err == nil && r.Physical {
		err = s.replica.AwaitPurged(ctx, keyspace.Revision(r.Revision))
	}
	return &pb.CompactionResponse{Header: s.header(out.Rev)}, err
}
