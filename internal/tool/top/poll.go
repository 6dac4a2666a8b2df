package top

import (
	"context"
	"fmt"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/plinthdb/plinth/internal/format/pb/usagepb"
)

// A sample is what one endpoint said in one round.
type sample struct {
	endpoint  string
	name      string
	status    *pb.StatusResponse      // nil if it did not answer
	usage     *usagepb.ReportResponse // nil for etcd, and with err
	before    *usagepb.ReportResponse // from the round before, or nil
	err       error
	repairing string // the kind of repair that keeps it from answering, or ""
}

// detailed reports whether the member is of a release that knows scopes, clients and history.
func (s sample) detailed() bool { return s.usage.GetDepth() > 0 }

// A poller has a connection to each endpoint, and that endpoint's last sample.
type poller struct {
	conns   []*grpc.ClientConn
	samples []sample
	options Options
}

func connect(ctx context.Context, client *clientv3.Client, options Options) (*poller, error) {
	endpoints, names := client.Endpoints(), map[string]string{}
	if options.Cluster {
		ctx, cancel := context.WithTimeout(ctx, options.Timeout)
		defer cancel()
		list, err := client.MemberList(ctx, clientv3.WithSerializable())
		if err != nil {
			return nil, fmt.Errorf("listing the members: %w", err)
		}
		endpoints = nil
		for _, m := range list.Members {
			if len(m.ClientURLs) > 0 { // it has none until it has started
				endpoints, names[m.ClientURLs[0]] = append(endpoints, m.ClientURLs[0]), m.Name
			}
		}
	}
	p := &poller{options: options}
	for _, endpoint := range endpoints {
		conn, err := client.Dial(endpoint)
		if err != nil {
			p.close()
			return nil, fmt.Errorf("%s: %w", endpoint, err)
		}
		p.conns, p.samples = append(p.conns, conn), append(p.samples, sample{endpoint: endpoint, name: names[endpoint]})
	}
	return p, nil
}

func (p *poller) close() {
	for _, conn := range p.conns {
		_ = conn.Close() // nothing was written
	}
}

func (p *poller) poll(ctx context.Context) view {
	var calls sync.WaitGroup
	for i, conn := range p.conns {
		calls.Go(func() {
			s := &p.samples[i]
			if s.renew(ctx, conn, p.options); s.status == nil {
				s.repairing = repairAt(ctx, s.endpoint, p.options)
			}
		})
	}
	calls.Wait()
	return newView(p.samples, p.options.Scope)
}

func (s *sample) renew(ctx context.Context, conn *grpc.ClientConn, options Options) {
	ctx, cancel := context.WithTimeout(ctx, options.Timeout)
	defer cancel()
	s.before, s.usage, s.repairing = s.usage, nil, ""
	if s.status, s.err = pb.NewMaintenanceClient(conn).Status(ctx, &pb.StatusRequest{}); s.err != nil {
		return
	}
	request := &usagepb.ReportRequest{Prefix: []byte(options.Scope.Prefix), Depth: uint32(options.Scope.Depth)}
	if s.usage, s.err = usagepb.NewUsageClient(conn).Report(ctx, request); status.Code(s.err) == codes.Unimplemented {
		s.err = nil
	}
	if s.name == "" && !s.status.IsLearner { // a learner does not list members, and is shown by its ID
		list, _ := pb.NewClusterClient(conn).MemberList(ctx, &pb.MemberListRequest{})
		if i := slices.IndexFunc(list.GetMembers(), func(m *pb.Member) bool { return m.ID == s.status.Header.GetMemberId() }); i >= 0 {
			s.name = list.Members[i].Name
		}
	}
}
