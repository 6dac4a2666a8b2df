// Package api owns the gRPC services: it checks requests, decides who may make them, and encodes
// the answers. A write goes to the replica's log. A read passes its barrier, and then takes
// encoded key-values from a view.
package api

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/pb/usagepb"
	"github.com/plinthdb/plinth/internal/host/listen"
	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/replication/cluster"
	"github.com/plinthdb/plinth/internal/replication/replica"
	"github.com/plinthdb/plinth/internal/serve/recipes"
	"github.com/plinthdb/plinth/internal/serve/usage"
	"github.com/plinthdb/plinth/internal/serve/watch"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/state/machine"
)

// Config is the services' settings, and what they serve.
type Config struct {
	Replica *replica.Replica
	Member  *cluster.Participant
	Watches *watch.Hub
	// OutOfRoom reports whether this member's own disk is too full for the store to grow, and DiskRoom how much more fits.
	OutOfRoom func() bool
	DiskRoom  func() int64
	// Describe adds to a report for plinth top what the services cannot know.
	Describe func(*usagepb.ReportResponse)
	Memory   memory.Limit
	Pool     *memory.Pool

	QuotaBytes                 int64
	RequestBytesMax, TxnOpsMax int
	StreamsMax                 uint32
	BcryptCost                 int
	CertNamesUser              bool // a client certificate's common name stands in for a token
	Keepalive                  keepalive.ServerParameters
	PingsMinTime               time.Duration
	SlowApply, SlowCall        time.Duration

	Logger           *slog.Logger
	Tracer           trace.Tracer // nil if tracing is off
	Registerer       prometheus.Registerer
	ExtensiveMetrics bool
}

// A Server is one member's gRPC services.
//
// It keeps no state that a restart would miss: only counters and caches. It serves nothing
// that depends on the store between New and Open, since a member that has restarted may be behind
// what it once answered. Shutdown ends the streams, and Stop waits for every goroutine.
type Server struct {
	// outer serves clients, and inner the connections within the process. Those carry the calls of many
	// clients, so a bound on their streams would let those who wait for a lock keep its holder from letting go.
	outer, inner *grpc.Server

	config    Config
	replica   *replica.Replica
	hasher    *auth.Hasher
	pool      *memory.Pool
	abandoned memory.Owner // of the proposals whose callers have left
	lasting   lastingCalls
	ahead     pagesAhead
	codec     codec
	metrics   metrics
	health    *health.Server
	usage     usage.Meter
	denied    denialLog

	// The Lock and Election services call the others through these.
	recipeListener *listen.InProcess
	recipeConn     *grpc.ClientConn
	// The JSON gateway has a pair of its own, since it may not name its caller.
	gatewayListener *listen.InProcess
	gatewayConn     *grpc.ClientConn

	background sync.WaitGroup

	ready      chan struct{} // closed once the member has caught up with its cluster
	draining   context.Context
	drain      context.CancelFunc
	leaseBytes atomic.Int64 // about what the leases take in memory
	alarming   atomic.Bool  // a NOSPACE alarm is being raised

	// Reads counts the ranges answered.
	Reads atomic.Int64
}

// framingBytes lets a request that is a little too large reach the check that gives etcd's error.
const framingBytes = 512 << 10

// New returns a server, whose calls wait until Open.
func New(config Config) (*Server, error) {
	s := &Server{
		config: config, replica: config.Replica, hasher: auth.NewHasher(config.BcryptCost), pool: config.Pool,
		metrics: newMetrics(config.Registerer, config.ExtensiveMetrics), health: health.NewServer(),
		denied: newDenialLog(config.Logger), ready: make(chan struct{}),
		recipeListener: listen.NewInProcess(), gatewayListener: listen.NewInProcess(),
	}
	s.draining, s.drain = context.WithCancel(context.Background())
	s.ahead = pagesAhead{keys: s.replica.KV, pool: s.pool, cost: s.rangeCost, pages: map[pageName]*pageAhead{}}
	s.pool.Narrow(memory.Writes, s.replica.PendingBytes())
	s.replica.OnAbandon(s.chargeAbandoned)
	if config.Tracer != nil {
		s.replica.KeepTimeline()
	}
	s.codec = codec{&s.metrics, txnElementsMax(config.TxnOpsMax)}
	s.inner = s.newGRPCServer()
	s.outer = s.newGRPCServer(
		grpc.MaxConcurrentStreams(config.StreamsMax), grpc.NumStreamWorkers(512), // workers keep their grown stacks
		grpc.KeepaliveParams(config.Keepalive), grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: config.PingsMinTime}),
	)
	var err error
	if s.recipeConn, err = s.recipeListener.Dial(); err != nil {
		return nil, err
	}
	if s.gatewayConn, err = s.gatewayListener.Dial(); err != nil {
		return nil, errors.Join(err, s.recipeConn.Close())
	}
	services := interceptor{s}
	services.RegisterService(kvService(), kvServer{s})
	pb.RegisterWatchServer(services, watchServer{Server: s})
	pb.RegisterLeaseServer(services, leaseServer{Server: s})
	pb.RegisterClusterServer(services, memberServer{Server: s})
	pb.RegisterMaintenanceServer(services, maintenanceServer{Server: s})
	pb.RegisterAuthServer(services, authServer{Server: s})
	usagepb.RegisterUsageServer(services, usageServer{Server: s})
	grpc_health_v1.RegisterHealthServer(services, s.health)
	recipes.Register(services, s.recipeConn, s.carryCaller)
	s.health.Shutdown()
	s.background.Go(func() { _ = s.inner.Serve(s.recipeListener) })
	s.background.Go(func() { _ = s.inner.Serve(s.gatewayListener) })
	s.background.Go(s.superviseAll)
	return s, nil
}

func (s *Server) newGRPCServer(options ...grpc.ServerOption) *grpc.Server {
	return grpc.NewServer(append(options,
		grpc.Creds(listen.Credentials()), grpc.WriteBufferSize(listen.GRPCWriteBuffer), grpc.ForceServerCodecV2(s.codec), grpc.WaitForHandlers(true),
		grpc.MaxRecvMsgSize(s.config.RequestBytesMax+framingBytes), grpc.MaxSendMsgSize(math.MaxInt32),
		// Fixed windows spare the pings that would size them. A stream's opens further for a message that is being read.
		grpc.StaticStreamWindowSize(memory.UnaskedBytes), grpc.StaticConnWindowSize(8<<20),
	)...)
}

// Serve serves the clients that l accepts, until it closes or the server stops.
func (s *Server) Serve(l net.Listener) error { return s.outer.Serve(l) }

// GetServiceInfo returns the services and their calls.
func (s *Server) GetServiceInfo() map[string]grpc.ServiceInfo { return s.outer.GetServiceInfo() }

// Gateway returns the connection for the JSON gateway. It carries no identity of its own.
func (s *Server) Gateway() *grpc.ClientConn { return s.gatewayConn }

// Open lets calls through. The member must just have passed a read barrier.
func (s *Server) Open() {
	s.replica.Auth.MarkCurrent()
	s.health.Resume()
	close(s.ready)
	s.background.Go(func() { s.pollQuota(s.draining) })
	s.background.Go(func() { s.replica.Auth.StayCurrent(s.draining, s.replica.Barrier) })
}

// Opened is closed by Open.
func (s *Server) Opened() <-chan struct{} { return s.ready }

// Shutdown ends the streams, gives other calls until ctx ends to finish, and closes the listeners.
func (s *Server) Shutdown(ctx context.Context) {
	s.health.Shutdown()
	s.drain()
	defer context.AfterFunc(ctx, s.inner.Stop)()
	defer context.AfterFunc(ctx, s.outer.Stop)()
	s.outer.GracefulStop()
	s.inner.GracefulStop()
}

// Stop ends every call at once, and waits for the server's goroutines.
func (s *Server) Stop() {
	s.drain()
	_, _ = s.recipeConn.Close(), s.gatewayConn.Close() // each fails only if it is closed already
	s.inner.Stop()
	s.outer.Stop()
	s.background.Wait()
}

func (s *Server) header(rev keyspace.Revision) *pb.ResponseHeader {
	r := s.replica
	return &pb.ResponseHeader{ClusterId: uint64(r.ClusterID()), MemberId: uint64(r.ID()), Revision: int64(rev), RaftTerm: uint64(r.Status().Term)}
}

func (s *Server) currentHeader() *pb.ResponseHeader { return s.header(s.replica.KV.View().Rev) }

// write proposes a request in the caller's name. Permissions are checked as it is applied.
func (s *Server) write(ctx context.Context, request *pb.InternalRaftRequest) (out machine.Outcome, err error) {
	began := s.traceClock(ctx)
	turn, err := s.awaitTurn(ctx, proto.Size(request))
	if err != nil {
		return out, err
	}
	defer s.endTurn(turn)
	who, err := s.admitWrite(ctx, request)
	if err != nil {
		return out, err
	}
	request.Header = &pb.RequestHeader{Username: who.User, AuthRevision: who.Revision}
	out, err = s.replica.Propose(ctx, request)
	s.traceWrite(ctx, began, &out)
	return out, err
}

// beginRead waits for the barrier, unless the read is serializable, and then says who is reading.
func (s *Server) beginRead(ctx context.Context, serializable bool) (*auth.Policy, auth.Identity, error) {
	if !serializable {
		began := s.traceClock(ctx)
		err := s.replica.Barrier(ctx)
		if s.traceBarrier(ctx, began); err != nil {
			return nil, auth.Identity{}, err
		}
	}
	return s.caller(ctx)
}

// IsLearner reports whether this member is a learner.
func (s *Server) IsLearner() bool {
	self, _ := s.replica.Cluster().Member(s.replica.ID())
	return self.IsLearner
}
