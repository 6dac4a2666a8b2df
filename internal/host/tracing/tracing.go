// Package tracing owns the export of OpenTelemetry spans to a collector.
//
// A call hands its spans to a bounded queue, and never waits for the collector. Nothing here is
// global, so a program that embeds a member keeps its own tracing.
package tracing

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/time/rate"
)

// Million is the sampling rate at which every call is traced.
const Million = 1_000_000

const (
	// queuedSpansMax is a few megabytes. Past it, new spans are dropped.
	queuedSpansMax = 4096
	exportEvery    = time.Second
	exportTimeout  = 10 * time.Second
	// closeTimeout is as long as a dead collector can hold up a member's stop.
	closeTimeout = time.Second
)

// Settings say where spans go, and which calls get them.
type Settings struct {
	Enabled     bool
	Address     string // of a collector that takes OTLP over gRPC, without TLS
	ServiceName string
	InstanceID  string // may be empty
	// PerMillion is the share of calls that are traced, of those whose caller has not decided.
	PerMillion int
}

// An Exporter sends the spans of its Tracer to a collector.
type Exporter struct{ provider *sdk.TracerProvider }

// Open returns at once, whether or not the collector is there.
func Open(s Settings, log *slog.Logger) (*Exporter, error) {
	collector, err := otlptracegrpc.New(context.Background(), otlptracegrpc.WithEndpoint(s.Address), otlptracegrpc.WithInsecure())
	if err != nil {
		return nil, fmt.Errorf("export traces to %s: %w", s.Address, err)
	}
	identity := []attribute.KeyValue{attribute.String("service.name", s.ServiceName)}
	if s.InstanceID != "" {
		identity = append(identity, attribute.String("service.instance.id", s.InstanceID))
	}
	logged := &loggedExporter{SpanExporter: collector, log: log.With("address", s.Address), warning: rate.Sometimes{Interval: time.Minute}}
	return &Exporter{sdk.NewTracerProvider(
		sdk.WithBatcher(logged, sdk.WithMaxQueueSize(queuedSpansMax), sdk.WithBatchTimeout(exportEvery), sdk.WithExportTimeout(exportTimeout)),
		sdk.WithResource(resource.NewSchemaless(identity...)),
		sdk.WithSampler(sdk.ParentBased(sdk.TraceIDRatioBased(float64(s.PerMillion)/Million))),
	)}, nil
}

// Tracer returns what starts spans.
func (e *Exporter) Tracer() trace.Tracer { return e.provider.Tracer("github.com/plinthdb/plinth") }

// Close sends the last spans, if the collector takes them soon.
func (e *Exporter) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	if err := e.provider.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return nil
}

// A loggedExporter puts failures in the member's log. The library would print each one to standard error, outside the log's format.
type loggedExporter struct {
	sdk.SpanExporter
	log     *slog.Logger
	warning rate.Sometimes
}

func (e *loggedExporter) ExportSpans(ctx context.Context, spans []sdk.ReadOnlySpan) error {
	if err := e.SpanExporter.ExportSpans(ctx, spans); err != nil {
		e.warning.Do(func() {
			e.log.Warn("cannot export traces", "error", err, "effect", "spans are dropped; no request is delayed")
		})
	}
	return nil
}
