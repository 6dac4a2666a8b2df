package server

import (
	"context"
	"encoding/hex"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	collectorpb "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

const (
	callersTrace, callersSpan = "0123456789abcdef0123456789abcdef", "00000000000000aa"
	sampled, notSampled       = "01", "00"
)

// A collector keeps the spans that it is sent.
type collector struct {
	collectorpb.UnimplementedTraceServiceServer
	stuck bool // it never answers

	mu    sync.Mutex
	spans []*tracepb.Span
	text  strings.Builder // of all that it was sent
}

func (c *collector) Export(ctx context.Context, r *collectorpb.ExportTraceServiceRequest) (*collectorpb.ExportTraceServiceResponse, error) {
	c.mu.Lock()
	c.text.WriteString(r.String())
	for _, resource := range r.ResourceSpans {
		for _, scope := range resource.ScopeSpans {
			c.spans = append(c.spans, scope.Spans...)
		}
	}
	c.mu.Unlock()
	if c.stuck {
		<-ctx.Done()
	}
	return &collectorpb.ExportTraceServiceResponse{}, nil
}

// serve returns the flags that send a member's spans to c.
func (c *collector) serve(t *testing.T, more ...string) []string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	server := grpc.NewServer()
	collectorpb.RegisterTraceServiceServer(server, c)
	go func() { _ = server.Serve(l) }()
	t.Cleanup(server.Stop)
	return append(more, "--enable-distributed-tracing", "--distributed-tracing-address="+l.Addr().String())
}

// await returns the first span of a name, with the spans under it in the order in which they ended.
func (c *collector) await(t *testing.T, name string) (call *tracepb.Span, stages []*tracepb.Span) {
	t.Helper()
	eventually(t, "the span "+name, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		i := slices.IndexFunc(c.spans, func(s *tracepb.Span) bool { return s.Name == name })
		if i >= 0 {
			call = c.spans[i]
			stages = slices.DeleteFunc(slices.Clone(c.spans), func(s *tracepb.Span) bool { return !slices.Equal(s.ParentSpanId, call.SpanId) })
		}
		return i >= 0
	})
	return call, stages
}

func (c *collector) received() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.text.String()
}

func (m *member) traced(decision string) *member {
	return m.with(metadata.AppendToOutgoingContext(m.ctx, "traceparent", "00-"+callersTrace+"-"+callersSpan+"-"+decision))
}

func TestPutsSpansJoinTheCallersTrace(t *testing.T) {
	t.Parallel()
	for name, pick := range map[string]func(leader *member, followers []*member) *member{
		"leader":   func(leader *member, _ []*member) *member { return leader },
		"follower": func(_ *member, followers []*member) *member { return followers[0] },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := &collector{}
			m := pick(startSteady(newCluster(t, 3, c.serve(t, "--distributed-tracing-service-name=store", "--distributed-tracing-instance-id=first")...)))
			m.must(`DeleteRange key:"k"`)
			m.traced(notSampled).must(`DeleteRange key:"k"`)
			m.traced(sampled).must(`Put key:"private-key" value:"private-value"`, `Range key:"private-key"`, `UserAdd name:"private-user" password:"private-password"`)
			m.traced(sampled).expect(`LeaseRevoke ID:7`, "error requested lease not found")

			put, stages := c.await(t, "etcdserverpb.KV/Put")
			if hex.EncodeToString(put.TraceId) != callersTrace || hex.EncodeToString(put.ParentSpanId) != callersSpan {
				t.Errorf("the put's span is not under its caller's: %v", put)
			}
			var names []string
			at := put.StartTimeUnixNano
			for _, s := range stages {
				names = append(names, s.Name)
				if !slices.Equal(s.TraceId, put.TraceId) || s.EndTimeUnixNano < s.StartTimeUnixNano || s.EndTimeUnixNano < at {
					t.Errorf("a stage is out of place after %d: %v", at, s)
				}
				at = s.StartTimeUnixNano
			}
			if want := []string{"queue", "log sync", "quorum", "apply queue", "apply"}; !slices.Equal(names, want) {
				t.Errorf("the put's stages are %q, want %q", names, want)
			}
			if _, stages := c.await(t, "etcdserverpb.KV/Range"); len(stages) != 1 || stages[0].Name != "read barrier" {
				t.Errorf("the range's stages are %v", stages)
			}
			if failed, _ := c.await(t, "etcdserverpb.Lease/LeaseRevoke"); failed.Status.GetMessage() != "NotFound" {
				t.Errorf("a failed call has the status %v", failed.Status)
			}
			for text, want := range map[string]bool{`"store"`: true, `"first"`: true, "private": false, "DeleteRange": false} {
				if strings.Contains(c.received(), text) != want {
					t.Errorf("whether the collector got %s should be %v", text, want)
				}
			}
		})
	}
}

func TestSpanOfTheSyncCoversAStall(t *testing.T) {
	t.Parallel()
	c := &collector{}
	m := startOne(t, c.serve(t, "--distributed-tracing-sampling-rate=1000000", unhurried)...)
	m.must(`DeleteRange key:"k"`)
	m.disk.freeze()
	write := m.stream(`Put key:"k"`)
	eventually(t, "the proposal", func() bool { return m.replica.Pending() > 0 })
	time.Sleep(stallAfter) // the stall that the log reports may have begun long before the put
	m.disk.thaw()
	write.expect("revision:2")
	put, stages := c.await(t, "etcdserverpb.KV/Put")
	length := func(s *tracepb.Span) uint64 { return s.EndTimeUnixNano - s.StartTimeUnixNano }
	// If the stall caught the record before, the put waited for that in the queue.
	if len(put.ParentSpanId) != 0 || len(stages) != 5 || length(stages[0])+length(stages[1]) < uint64(stallAfter/2) || length(stages[1]) == 0 {
		t.Errorf("got %v with the stages %v", put, stages)
	}
}

func TestStuckCollectorHoldsUpNoCall(t *testing.T) {
	t.Parallel()
	c := &collector{stuck: true}
	m := startOne(t, c.serve(t, "--distributed-tracing-sampling-rate=1000000")...)
	m.must(`Put key:"k"`)
	c.await(t, "etcdserverpb.KV/Put")
	for range 3000 { // two spans each, which is more than the queue holds
		_, err := pb.NewKVClient(m.conn).Range(m.ctx, &pb.RangeRequest{Key: []byte("k")})
		check(t, err)
	}
	m.expect(`Put key:"k"`, "revision:3")
	m.awaitLog("cannot export traces")
	if n := strings.Count(c.received(), "KV/Range"); n >= 3000 {
		t.Errorf("the calls waited until the collector had the spans of all %d", n)
	}
}
