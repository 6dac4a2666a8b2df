package api

import (
	"context"
	"net"
	"net/netip"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/plinthdb/plinth/internal/format/pb/usagepb"
	"github.com/plinthdb/plinth/internal/serve/usage"
)

// usageServer is the service behind plinth top. It answers from memory, with or without a leader.
type usageServer struct {
	*Server
	usagepb.UnimplementedUsageServer
}

func (s usageServer) Report(_ context.Context, r *usagepb.ReportRequest) (_ *usagepb.ReportResponse, err error) {
	scope := usage.Scope{Prefix: string(r.Prefix), Depth: int(max(r.Depth, 1))}
	if err := scope.Validate(); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	report := s.usage.Report(scope, s.replica.KV.View(), s.config.Watches)
	report.BacklogBytes, report.HistoryId = s.replica.Status().BacklogBytes, uint64(s.replica.HistoryID())
	for _, m := range s.replica.Cluster().Members {
		report.MemberIds = append(report.MemberIds, uint64(m.ID))
	}
	s.config.Describe(report)
	report.Syncs, report.SyncSeconds, err = s.replica.LogSyncs()
	return report, err
}

// countUsage counts a request, whether or not it succeeded, and what was sent for it. A stream's message is only one of the two.
func (s *Server) countUsage(ctx context.Context, request, response any) {
	if !s.usage.Counting() {
		return
	}
	key, load := usage.Weigh(request)
	if m, ok := response.(*message); ok && m != nil {
		load.SentBytes = int64(m.pieces.Len())
	}
	if load != (usage.Load{}) {
		s.usage.Count(s.clientOf(ctx), key, load)
	}
}

// clientOf uses only what admitting the call has found out, so it checks no token and never waits.
func (s *Server) clientOf(ctx context.Context) (c usage.Client) {
	if known, ok := ctx.Value(callerKey{}).(knownCaller); ok {
		c.User = known.who.User
	} else if call, ok := ctx.Value(lastingCallKey{}).(*lastingCall); ok && s.replica.Auth.Policy().Enabled() {
		c.User = call.holder.User()
	}
	p, ok := peer.FromContext(ctx)
	if !ok {
		return c
	}
	if cert := certificateOf(p); cert != nil && c.User == "" {
		if c.Certificate = cert.Subject.CommonName; c.Certificate == "" && len(cert.DNSNames) > 0 {
			c.Certificate = cert.DNSNames[0]
		}
	}
	if tcp, ok := p.Addr.(*net.TCPAddr); ok {
		c.Address = tcp.AddrPort().Addr().Unmap()
	} else if s.gatewayListener.Accepted(ctx) {
		c.Address, _ = netip.ParseAddr(s.remoteAddress(ctx)) // a unix socket has none
	}
	return c
}
