package api

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/internal/usage"
	"github.com/plinthdb/plinth/internal/wire/usagepb"
)

// usageServer is the service behind plinth top. It answers from memory, with or without a leader.
type usageServer struct {
	*Server
	usagepb.UnimplementedUsageServer
}

func (s usageServer) Report(context.Context, *usagepb.ReportRequest) (*usagepb.ReportResponse, error) {
	report := s.usage.Report(s.replica.KV.View(), s.config.Watches)
	report.BacklogBytes = s.replica.Status().BacklogBytes
	families, err := s.config.Gatherer.Gather()
	for _, family := range families {
		if family.GetName() == "etcd_disk_wal_fsync_duration_seconds" {
			syncs := family.Metric[0].Histogram
			report.Syncs, report.SyncSeconds = syncs.GetSampleCount(), syncs.GetSampleSum()
		}
	}
	return report, err
}

// countUsage counts a request for keys, whether or not it then succeeds.
func countUsage(meter *usage.Meter, request any) {
	switch r := request.(type) {
	case *pb.RangeRequest:
		meter.Read(r.Key)
	case *pb.PutRequest:
		meter.Write(r.Key)
	case *pb.DeleteRangeRequest:
		meter.Write(r.Key)
	case *pb.TxnRequest:
		meter.Txn(r)
	}
}
