package api

import (
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/plinthdb/plinth/internal/memory"
)

// arrivals bounds the memory of writes that have begun to arrive. A client sends all its requests
// side by side, and gRPC buffers each before it tells its size, so they count at the largest size.
type arrivals struct {
	memory   memory.Limit
	bytesMax int64 // of one request
	underWay atomic.Int64
}

// lingerAfter is longer than a small request takes to arrive, and too short for a network to fill memory.
const lingerAfter = 10 * time.Millisecond

// receive reads a call's request. It gives up on one that lingers among more than memory has room for.
func (a *arrivals) receive(stream grpc.ServerStream, request any) error {
	defer a.underWay.Add(-1)
	if a.underWay.Add(1)*a.bytesMax <= a.memory.Responses() {
		return stream.RecvMsg(request)
	}
	received := make(chan error, 1)
	go func() { received <- stream.RecvMsg(request) }() // the end of the call ends it
	for {
		select {
		case err := <-received:
			return err
		case <-time.After(lingerAfter):
			if a.underWay.Load()*a.bytesMax > max(a.memory.Room()/4, a.memory.Responses()) {
				return rpctypes.ErrGRPCRequestTooManyRequests
			}
		}
	}
}

// asStream returns a unary method in the one form in which gRPC lets its handler do the receiving.
func (a *arrivals) asStream(m grpc.MethodDesc) grpc.StreamDesc {
	return grpc.StreamDesc{StreamName: m.MethodName, ClientStreams: true, Handler: func(service any, stream grpc.ServerStream) error {
		response, err := m.Handler(service, stream.Context(), func(request any) error { return a.receive(stream, request) }, nil)
		if err != nil {
			return err
		}
		return stream.SendMsg(response)
	}}
}
