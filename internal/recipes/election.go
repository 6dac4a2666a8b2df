package recipes

import (
	"context"
	"errors"

	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/plinthdb/plinth/internal/wire/electionpb"
)

var errNoLeaderKey = errors.New(`"leader" field must be provided`)

type electionService struct {
	electionpb.UnsafeElectionServer
	backend
}

func (e *electionService) Campaign(ctx context.Context, req *electionpb.CampaignRequest) (resp *electionpb.CampaignResponse, err error) {
	err = e.withSession(ctx, req.Lease, func(ctx context.Context, s *concurrency.Session) error {
		election := concurrency.NewElection(s, string(req.Name))
		if err := election.Campaign(ctx, string(req.Value)); err != nil {
			return err
		}
		resp = &electionpb.CampaignResponse{
			Header: election.Header(),
			Leader: &electionpb.LeaderKey{Name: req.Name, Key: []byte(election.Key()), Rev: election.Rev(), Lease: int64(s.Lease())},
		}
		return nil
	})
	return resp, err
}

func (e *electionService) Proclaim(ctx context.Context, req *electionpb.ProclaimRequest) (resp *electionpb.ProclaimResponse, err error) {
	if req.Leader == nil {
		return nil, errNoLeaderKey
	}
	err = e.withSession(ctx, req.Leader.Lease, func(ctx context.Context, s *concurrency.Session) error {
		election := resume(s, req.Leader)
		if err := election.Proclaim(ctx, string(req.Value)); err != nil {
			return err
		}
		resp = &electionpb.ProclaimResponse{Header: election.Header()}
		return nil
	})
	return resp, err
}

func (e *electionService) Resign(ctx context.Context, req *electionpb.ResignRequest) (resp *electionpb.ResignResponse, err error) {
	if req.Leader == nil {
		return nil, errNoLeaderKey
	}
	err = e.withSession(ctx, unusedLease, func(ctx context.Context, s *concurrency.Session) error {
		election := resume(s, req.Leader)
		if err := election.Resign(ctx); err != nil {
			return err
		}
		resp = &electionpb.ResignResponse{Header: election.Header()}
		return nil
	})
	return resp, err
}

func resume(s *concurrency.Session, leader *electionpb.LeaderKey) *concurrency.Election {
	return concurrency.ResumeElection(s, string(leader.Name), string(leader.Key), leader.Rev)
}

func (e *electionService) Leader(ctx context.Context, req *electionpb.LeaderRequest) (resp *electionpb.LeaderResponse, err error) {
	err = e.withSession(ctx, unusedLease, func(ctx context.Context, s *concurrency.Session) error {
		leader, err := concurrency.NewElection(s, string(req.Name)).Leader(ctx)
		if err != nil {
			return err
		}
		resp = &electionpb.LeaderResponse{Header: leader.Header, Kv: leader.Kvs[0]}
		return nil
	})
	return resp, err
}

func (e *electionService) Observe(req *electionpb.LeaderRequest, stream electionpb.Election_ObserveServer) error {
	return e.withSession(stream.Context(), unusedLease, func(ctx context.Context, s *concurrency.Session) error {
		election := concurrency.NewElection(s, string(req.Name))
		for leader := range election.Observe(ctx) {
			if err := stream.Send(&electionpb.LeaderResponse{Header: leader.Header, Kv: leader.Kvs[0]}); err != nil {
				return err
			}
		}
		// The recipe does not say why it stopped. A lasting cause, such as a lack
		// of permission or the end of the call, fails this read too.
		if _, err := election.Leader(ctx); !errors.Is(err, concurrency.ErrElectionNoLeader) {
			return err
		}
		return nil
	})
}
