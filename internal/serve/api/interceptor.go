package api

import (
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/host/listen"
	"github.com/plinthdb/plinth/internal/serve/rpcmetrics"
)

// The interceptor registers services so that every call passes admit, and is counted and timed.
//
// gRPC's own interceptors would look up the method's rule and counters for each call. Wrapping each
// handler as it is registered does that once, and stops a call that has no rule from being served at all.
type interceptor struct{ *Server }

// A method is one call's rule and counters, looked up once.
type method struct {
	name string
	rule
	counts *rpcmetrics.Method
}

func (i interceptor) method(service, name string, kind rpcmetrics.Kind) *method {
	full := "/" + service + "/" + name
	rule, ok := rules[full]
	if !ok {
		panic("no rule says who may call " + full)
	}
	return &method{full, rule, i.metrics.calls.Method(full, kind)}
}

// RegisterService implements grpc.ServiceRegistrar.
func (i interceptor) RegisterService(desc *grpc.ServiceDesc, service any) {
	wrapped := *desc
	wrapped.Methods, wrapped.Streams = nil, slices.Clone(desc.Streams)
	for _, m := range desc.Methods {
		method, handle := i.method(desc.ServiceName, m.MethodName, rpcmetrics.Unary), m.Handler
		intercept := i.unary(method)
		m.Handler = func(service any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			return handle(service, ctx, decode, intercept)
		}
		if carriesValues := method.name == pb.KV_Put_FullMethodName || method.name == pb.KV_Txn_FullMethodName; carriesValues {
			wrapped.Streams = append(wrapped.Streams, listen.AsStream(m, func(stream grpc.ServerStream, in any) error {
				return i.receiveWrite(stream, in.(*incomingWrite), method.counts)
			}))
		} else {
			wrapped.Methods = append(wrapped.Methods, m)
		}
	}
	for n, s := range desc.Streams {
		wrapped.Streams[n].Handler = i.stream(i.method(desc.ServiceName, s.StreamName, rpcmetrics.KindOf(s.ClientStreams, s.ServerStreams)), s.Handler)
	}
	i.outer.RegisterService(&wrapped, service)
	i.inner.RegisterService(&wrapped, service)
}

func (i interceptor) unary(m *method) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (response any, err error) {
		began := time.Now()
		m.counts.Started()
		m.counts.Received()
		ctx, span := i.beginSpan(ctx, m)
		if ctx, err = i.admit(ctx, m.rule, request.(proto.Message)); err == nil {
			if m.waits {
				response, err = i.handleWaiting(ctx, m, request, handle)
			} else {
				response, err = handle(ctx, request)
			}
			i.countUsage(ctx, request, response)
		}
		if err = i.clientError(err); err == nil {
			m.counts.Sent()
			if encoded, ok := response.(*message); ok && encoded.size > smallBytes {
				listen.AnnounceSize(ctx, encoded.size)
			}
		} else {
			i.logIfDenied(ctx, m.name, err)
			if m.writes {
				err = steerAway(ctx, err)
			}
		}
		endSpan(span, err)
		took := time.Since(began)
		m.counts.Handled(status.Code(err), took)
		if took > min(i.config.SlowApply, i.config.SlowCall) {
			i.logSlow(ctx, m.name, began, took, request, response, err)
		}
		return response, err
	}
}

func (i interceptor) handleWaiting(ctx context.Context, m *method, request any, handle grpc.UnaryHandler) (response any, err error) {
	err = i.supervise(ctx, m, func(ctx context.Context) (err error) {
		response, err = handle(ctx, request)
		return err
	})
	return response, err
}

func (i interceptor) stream(m *method, handle grpc.StreamHandler) grpc.StreamHandler {
	return func(service any, stream grpc.ServerStream) error {
		began := time.Now()
		m.counts.Started()
		ctx, span := i.beginSpan(stream.Context(), m)
		ctx, err := i.admit(ctx, m.rule, nil)
		if err == nil {
			err = i.supervise(ctx, m, func(ctx context.Context) error {
				return handle(service, &supervisedStream{stream, ctx, lastingCallOf(ctx)})
			})
		}
		if err = i.clientError(err); err != nil {
			i.logIfDenied(ctx, m.name, err)
		}
		endSpan(span, err)
		m.counts.Handled(status.Code(err), time.Since(began))
		return err
	}
}

// admit decides whether a call may go on to its handler. The context that it returns knows the caller.
// A stream has no request yet.
func (i interceptor) admit(ctx context.Context, rule rule, request proto.Message) (context.Context, error) {
	if !rule.early {
		if err := i.awaitReady(ctx); err != nil {
			return ctx, err
		}
	}
	ranged, _ := request.(*pb.RangeRequest)
	needsVoter := !rule.learner && !ranged.GetSerializable()
	switch {
	case needsVoter && i.IsLearner():
		return ctx, rpctypes.ErrGRPCNotSupportedForLearner
	case i.replica.Status().Leader == 0 && needsLeader(ctx):
		return ctx, rpctypes.ErrGRPCNoLeader
	case rule.access == anyone || rule.access == perWatch:
		return ctx, nil
	}
	skipBarrier := rule.access != anAdmin || rule.local
	policy, who, err := i.beginRead(ctx, skipBarrier)
	if err != nil || !policy.Enabled() {
		return ctx, err
	}
	if err = policy.Identified(who); err == nil && rule.access == anAdmin {
		err = policy.Admin(who)
	}
	return withCaller(ctx, policy, who), err
}

// awaitReady holds a call while the member may be about to catch up. Only the gateway's calls come
// so early: the ports keep gRPC clients waiting in their handshakes.
func (i interceptor) awaitReady(ctx context.Context) error {
	select {
	case <-i.ready:
		return nil
	default:
	}
	if i.replica.Status().NoLeader {
		if needsLeader(ctx) {
			return rpctypes.ErrGRPCNoLeader
		}
		return errNotReady
	}
	select {
	case <-i.ready:
		return nil
	case <-time.After(i.replica.RequestTimeout()):
		return errNotReady
	case <-i.draining.Done():
		return errNotReady
	case <-ctx.Done():
		return ctx.Err()
	}
}

func needsLeader(ctx context.Context) bool {
	return slices.Contains(metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataRequireLeaderKey), rpctypes.MetadataHasLeader)
}
