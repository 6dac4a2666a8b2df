package api

import (
	"bytes"
	"context"
	"strings"

	"github.com/coreos/go-semver/semver"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/membershippb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/plinthdb/plinth/internal/format/etcdfile"
	"github.com/plinthdb/plinth/internal/format/etcdversion"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/membership"
)

type maintenanceServer struct {
	pb.UnsafeMaintenanceServer
	*Server
}

// emptyStoreBytes is added to the size that Status reports, since some tools take zero for a fault.
const emptyStoreBytes = 4096

// StoreBytes returns the size of the store as clients are told it.
func (s *Server) StoreBytes() int64 { return s.replica.KV.View().Bytes + emptyStoreBytes }

func (s maintenanceServer) Status(context.Context, *pb.StatusRequest) (*pb.StatusResponse, error) {
	applied := s.replica.Applied()
	raft, state, size := s.replica.Status(), s.replica.Cluster(), s.StoreBytes()
	response := &pb.StatusResponse{
		Header: s.currentHeader(), Version: etcdversion.Server, StorageVersion: state.Version,
		Leader: uint64(raft.Leader), RaftTerm: uint64(raft.Term), RaftIndex: uint64(max(raft.Commit, applied.Index)), RaftAppliedIndex: uint64(applied.Index),
		DbSize: size, DbSizeInUse: size, DbSizeQuota: s.Quota(), IsLearner: s.IsLearner(),
		DowngradeInfo: &pb.DowngradeInfo{Enabled: state.Downgrade.Enabled, TargetVersion: state.Downgrade.TargetVersion},
	}
	if raft.Leader == 0 {
		response.Errors = append(response.Errors, rpctypes.ErrNoLeader.Error())
	}
	if s.outOfRoom() {
		response.Errors = append(response.Errors, "this member's disk or memory is full")
	}
	for _, alarm := range state.Alarms {
		response.Errors = append(response.Errors, alarm.String())
	}
	return response, nil
}

func (s maintenanceServer) Alarm(ctx context.Context, r *pb.AlarmRequest) (*pb.AlarmResponse, error) {
	if !known(pb.AlarmRequest_AlarmAction_name, r.Action) || !known(pb.AlarmType_name, r.Alarm) {
		return nil, status.Error(codes.InvalidArgument, "etcdserver: unknown alarm action or type")
	}
	policy, who, err := s.beginRead(ctx, false)
	if err != nil {
		return nil, err
	} else if r.Action == pb.AlarmRequest_GET {
		return &pb.AlarmResponse{Header: s.currentHeader(), Alarms: s.replica.Cluster().AlarmsOf(r.Alarm)}, nil
	} else if err := policy.Admin(who); err != nil {
		return nil, err
	}
	response, err := propose[*pb.AlarmResponse](ctx, s.Server, &pb.InternalRaftRequest{Alarm: r})
	if r.Action == pb.AlarmRequest_DEACTIVATE && len(response.GetAlarms()) > 0 && len(s.replica.Cluster().AlarmsOf(r.Alarm)) == 0 {
		s.config.Logger.Warn("alarm disarmed", "alarm", r.Alarm.String())
	}
	return response, err
}

// Defragment has nothing to do: space comes back by itself after a compaction. As in etcd, its answer has no header.
func (s maintenanceServer) Defragment(context.Context, *pb.DefragmentRequest) (*pb.DefragmentResponse, error) {
	return &pb.DefragmentResponse{}, nil
}

// Hash covers the keys alone. etcd's covers its file, which no other store can match.
func (s maintenanceServer) Hash(ctx context.Context, _ *pb.HashRequest) (*pb.HashResponse, error) {
	hash, err := s.config.Member.Hash(ctx, 0)
	return &pb.HashResponse{Header: s.header(keyspace.Revision(hash.GetHashRevision())), Hash: hash.GetHash()}, err
}

func (s maintenanceServer) HashKV(ctx context.Context, r *pb.HashKVRequest) (*pb.HashKVResponse, error) {
	return s.config.Member.Hash(ctx, r.Revision)
}

func (s maintenanceServer) MoveLeader(ctx context.Context, r *pb.MoveLeaderRequest) (*pb.MoveLeaderResponse, error) {
	err := s.config.Member.MoveLeader(ctx, membership.ID(r.TargetID))
	return &pb.MoveLeaderResponse{Header: s.currentHeader()}, err
}

// Snapshot needs no quorum, since it is how a cluster that has lost one is saved.
func (s maintenanceServer) Snapshot(_ *pb.SnapshotRequest, stream pb.Maintenance_SnapshotServer) error {
	return s.replica.Export(stream.Context(), func(db etcdfile.Written) error {
		return db.Save(stream.Context(), &snapshotWriter{stream, db.ClusterVersion, db.Size})
	})
}

type snapshotWriter struct {
	stream    pb.Maintenance_SnapshotServer
	version   string
	remaining int64 // not counting the checksum
}

func (w *snapshotWriter) Write(blob []byte) (int, error) {
	if err := w.stream.Context().Err(); err != nil {
		return 0, err
	}
	w.remaining = max(0, w.remaining-int64(len(blob)))
	return len(blob), w.stream.Send(&pb.SnapshotResponse{RemainingBytes: uint64(w.remaining), Blob: bytes.Clone(blob), Version: w.version})
}

func (s maintenanceServer) Downgrade(ctx context.Context, r *pb.DowngradeRequest) (*pb.DowngradeResponse, error) {
	if err := s.replica.Barrier(ctx); err != nil {
		return nil, err
	}
	state := s.replica.Cluster()
	current := etcdversion.Series(state.Version)
	response := &pb.DowngradeResponse{Header: s.currentHeader(), Version: strings.TrimSuffix(state.Version, ".0")}
	if r.Action == pb.DowngradeRequest_CANCEL {
		if !state.Downgrade.Enabled {
			return nil, rpctypes.ErrGRPCNoInflightDowngrade
		}
		_, err := s.write(ctx, &pb.InternalRaftRequest{DowngradeInfoSet: &membershippb.DowngradeInfoSetRequest{}})
		return response, err
	}
	if strings.Count(r.Version, ".") == 1 {
		r.Version += ".0"
	}
	switch target, err := semver.NewVersion(r.Version); {
	case !known(pb.DowngradeRequest_DowngradeAction_name, r.Action):
		return nil, status.Error(codes.InvalidArgument, "etcdserver: unknown downgrade action")
	case err != nil:
		return nil, rpctypes.ErrGRPCWrongDowngradeVersionFormat
	case state.Version == "":
		return nil, rpctypes.ErrGRPCClusterVersionUnavailable
	case target.Major != current.Major || target.Minor != current.Minor-1:
		return nil, rpctypes.ErrGRPCInvalidDowngradeTargetVersion
	case state.Downgrade.Enabled:
		return nil, rpctypes.ErrGRPCDowngradeInProcess
	case r.Action == pb.DowngradeRequest_ENABLE:
		return nil, status.Error(codes.Unimplemented, "etcdserver: Plinth does not lower a cluster's version; "+
			"it holds the version that it finds until --raise-cluster-version, so that no downgrade is needed to go back")
	}
	return response, nil
}
