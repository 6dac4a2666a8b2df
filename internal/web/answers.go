package web

import (
	"context"
	"net/http"
	"slices"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"
)

// answers bounds the memory of the gateway's large answers. The services count one only until the
// gateway has it; from then until its client has read it, it counts here.
type answers struct {
	limit int64
	held  atomic.Int64
}

// hold counts an answer until its call's ctx ends, or refuses it. One that is over half the limit
// counts as just over half, so that it can be sent, and leaves room for smaller ones.
func (a *answers) hold(ctx context.Context, _ http.ResponseWriter, answer proto.Message) error {
	const smallBytes, copies = 64 << 10, 4 // the message, its base64, and the buffer that grew to hold that
	refusable := false
	switch answer := answer.(type) {
	case *pb.RangeResponse:
		refusable = true
	case *pb.TxnResponse: // a client that was refused would take a write for undone
		refusable = !slices.ContainsFunc(answer.Responses, func(op *pb.ResponseOp) bool { return op.GetResponseRange() == nil })
	case *pb.DeleteRangeResponse:
	default:
		return nil
	}
	size := int64(proto.Size(answer))
	if size <= smallBytes {
		return nil
	}
	cost := min(copies*size, a.limit/2+1)
	if a.held.Add(cost) > a.limit && refusable {
		a.held.Add(-cost)
		return rpctypes.ErrGRPCRequestTooManyRequests
	}
	context.AfterFunc(ctx, func() { a.held.Add(-cost) })
	return nil
}
