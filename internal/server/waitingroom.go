package server

import (
	"context"
	"errors"
	"net"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"

	"github.com/plinthdb/plinth/internal/format/etcdversion"
	"github.com/plinthdb/plinth/internal/serve/web"
)

// underRepair is a member with no replica, as its health checks see it: alive, and not ready.
type underRepair struct{ *ledgerFile }

func (underRepair) Alarms() []*pb.AlarmMember { return nil }
func (underRepair) HasLeader() bool           { return false }
func (underRepair) IsLearner() bool           { return false }
func (underRepair) Overloaded() bool          { return false }

func (u underRepair) Read(_ context.Context, serializable bool) error {
	if serializable {
		return nil
	}
	return errors.Join(u.notWhole(), errNoReplica)
}

var errNoReplica = errors.New("it serves no client yet")

// openWaitingRoom answers probes and scrapes until the member opens its ports. A gRPC client waits
// to connect, as it does while a member catches up, and so goes on with the other members.
func (s *Server) openWaitingRoom() error {
	registry := prometheus.NewRegistry()
	registry.MustRegister(s.ledger)
	site := web.New(web.Config{
		Probed: underRepair{s.ledger}, Versions: func() version.Versions { return etcdversion.Versions("") },
		ReadTimeout: s.config.Cluster.ElectionTimeout, Registerer: registry, Gatherer: registry, Log: s.log,
	})
	handler := s.access(s.config.HTTP.CORS).Protect(site.MetricsHandler())
	var closers []func() error
	s.ports.closeWaitingRoom = sync.OnceValue(func() (err error) {
		for _, closer := range closers {
			err = errors.Join(err, closer())
		}
		return err
	})
	s.atClose(s.ports.closeWaitingRoom)
	for _, side := range s.clientSides(make(chan struct{})) {
		_, closer, err := s.listen(side.urls, side.options, handler, func(net.Listener) error { return nil })
		if err != nil {
			return err
		}
		closers = append(closers, closer)
	}
	return nil
}
