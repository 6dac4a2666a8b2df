package server

import (
	"google.golang.org/grpc/keepalive"

	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/serve/api"
	"github.com/plinthdb/plinth/internal/serve/watch"
)

// assembleServices builds what clients call.
func (s *Server) assembleServices() (err error) {
	cfg := s.config
	s.pool = memory.NewPool(s.options.Memory.Pool())
	s.registry.MustRegister(s.pool)
	s.watches = watch.NewHub(s.replica.KV, watch.Config{
		ProgressInterval: cfg.History.WatchProgressInterval, FragmentBytes: cfg.Limits.MaxRequestBytes,
		Pool: s.pool, Readers: 8,
	})
	tracer, err := s.openTracer()
	if err != nil {
		return err
	}
	s.api, err = api.New(api.Config{
		Replica: s.replica, Member: s.member, Watches: s.watches, OutOfRoom: s.resources.outOfRoom, Describe: s.describe,
		QuotaBytes: cfg.Limits.QuotaBytes, DiskRoom: s.resources.diskRoom, Memory: s.options.Memory, Pool: s.pool,
		RequestBytesMax: cfg.Limits.MaxRequestBytes, TxnOpsMax: cfg.Limits.MaxTxnOps, StreamsMax: s.streams(),
		BcryptCost: cfg.Auth.BcryptCost, CertNamesUser: cfg.ClientTLS.ClientCertAuth,
		Keepalive: keepalive.ServerParameters{Time: cfg.Keepalive.Interval, Timeout: cfg.Keepalive.Timeout}, PingsMinTime: cfg.Keepalive.MinTime,
		SlowApply: cfg.Slow.Apply, SlowCall: cfg.Slow.Unary,
		Logger: s.log, Tracer: tracer, Registerer: s.registry, ExtensiveMetrics: cfg.HTTP.ExtensiveMetrics,
	})
	if err != nil {
		return err
	}
	s.atClose(func() error { s.api.Stop(); return nil })
	return nil
}

// openServices lets clients in, once the member has caught up.
func (s *Server) openServices() { s.api.Open() }
