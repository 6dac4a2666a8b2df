package api

import (
	"context"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	otelcodes "go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/plinthdb/plinth/internal/state/machine"
)

// Spans hold names, numbers and times. They leave the member without TLS, so they never hold a key,
// a value, a user, or an error's text, which may quote one of those.

// beginSpan starts a call's span, within its caller's trace. The span is nil if the call is not traced.
func (s *Server) beginSpan(ctx context.Context, m *method) (context.Context, trace.Span) {
	if s.config.Tracer == nil {
		return ctx, nil
	}
	name := strings.TrimPrefix(m.name, "/")
	caller := propagation.TraceContext{}.Extract(ctx, incomingHeaders{ctx})
	traced, span := s.config.Tracer.Start(caller, name, trace.WithSpanKind(trace.SpanKindServer))
	if !span.IsRecording() {
		return ctx, nil
	}
	service, call, _ := strings.Cut(name, "/")
	span.SetAttributes(attribute.String("rpc.system", "grpc"), attribute.String("rpc.service", service), attribute.String("rpc.method", call))
	return traced, span
}

func endSpan(span trace.Span, err error) {
	if span == nil {
		return
	}
	code := status.Code(err)
	span.SetAttributes(attribute.Int("rpc.grpc.status_code", int(code)))
	if code != codes.OK && code != codes.Canceled { // a cancellation is how most streams end
		span.SetStatus(otelcodes.Error, code.String())
	}
	span.End()
}

// incomingHeaders shows a call's metadata to a propagator, without the copy of it all that gRPC would make.
type incomingHeaders struct{ ctx context.Context }

func (h incomingHeaders) Get(key string) string { return firstValue(h.ctx, key) }
func (incomingHeaders) Set(string, string)      {}
func (incomingHeaders) Keys() []string          { return nil }

// traceClock returns the time if the call is traced, and otherwise zero.
func (s *Server) traceClock(ctx context.Context) time.Time {
	if s.config.Tracer == nil || !trace.SpanFromContext(ctx).IsRecording() {
		return time.Time{}
	}
	return time.Now()
}

// traceStage adds a span under the call's, and returns its end.
func (s *Server) traceStage(ctx context.Context, name string, from, until time.Time) time.Time {
	if until.Before(from) { // the step that took the entry had begun before the entry came
		until = from
	}
	_, span := s.config.Tracer.Start(ctx, name, trace.WithTimestamp(from))
	span.End(trace.WithTimestamp(until))
	return until
}

// traceBarrier shows a read's wait, which began at a time from traceClock.
func (s *Server) traceBarrier(ctx context.Context, began time.Time) {
	if !began.IsZero() {
		s.traceStage(ctx, "read barrier", began, time.Now())
	}
}

// traceWrite shows where a write has spent its time since began, which is from traceClock.
func (s *Server) traceWrite(ctx context.Context, began time.Time, out *machine.Outcome) {
	if began.IsZero() || out.RequestID == 0 {
		return
	}
	trace.SpanFromContext(ctx).SetAttributes(attribute.Int64("plinth.index", int64(out.Index)), attribute.Int64("plinth.revision", int64(out.Rev)))
	passage, known := s.replica.Passage(out.Index)
	if !known {
		return
	}
	now := time.Now()
	at := s.traceStage(ctx, "queue", began, passage.SyncBegan)
	at = s.traceStage(ctx, "log sync", at, passage.SyncEnded)
	at = s.traceStage(ctx, "quorum", at, passage.Committed)
	at = s.traceStage(ctx, "apply queue", at, passage.ApplyBegan)
	s.traceStage(ctx, "apply", at, now)
}
