package server

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"

	"github.com/plinthdb/plinth/internal/format/etcdversion"
)

// probes is the member as its health checks see it. Nothing here touches a disk.
type probes struct{ *Server }

func (p probes) Alarms() []*pb.AlarmMember { return p.replica.Cluster().Alarms }
func (p probes) HasLeader() bool           { return p.replica.Status().Leader != 0 }
func (p probes) IsLearner() bool           { return p.api.IsLearner() }

func (p probes) Overloaded() bool {
	s := p.replica.Status()
	return s.Overloaded || s.Behind
}

// Read passes a serializable check as long as the replica runs, since a view needs nothing else.
// That is the check of liveness, so it passes in a dispute too: the operator then needs the member up.
func (p probes) Read(ctx context.Context, serializable bool) error {
	if serializable {
		if p.Repairable() { // a restart would only set the repair back
			return nil
		}
		return p.replica.Err()
	}
	if err := p.ledger.notWhole(); err != nil {
		return err
	}
	if p.replica.Disputed() {
		return rpctypes.ErrGRPCCorrupt
	}
	if p.replica.Status().NoLeader {
		return rpctypes.ErrGRPCNoLeader
	}
	select {
	case <-p.ready:
		return p.replica.Barrier(ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Server) versions() version.Versions {
	return etcdversion.Versions(s.replica.Cluster().Version)
}
