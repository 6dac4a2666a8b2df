package recipes

import (
	"context"

	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/plinthdb/plinth/internal/wire/lockpb"
)

type lockService struct {
	lockpb.UnsafeLockServer
	backend
}

func (l *lockService) Lock(ctx context.Context, req *lockpb.LockRequest) (resp *lockpb.LockResponse, err error) {
	err = l.withSession(ctx, req.Lease, func(ctx context.Context, s *concurrency.Session) error {
		mutex := concurrency.NewMutex(s, string(req.Name))
		if err := mutex.Lock(ctx); err != nil {
			return err
		}
		resp = &lockpb.LockResponse{Header: mutex.Header(), Key: []byte(mutex.Key())}
		return nil
	})
	return resp, err
}

func (l *lockService) Unlock(ctx context.Context, req *lockpb.UnlockRequest) (resp *lockpb.UnlockResponse, err error) {
	err = l.withSession(ctx, unusedLease, func(ctx context.Context, s *concurrency.Session) error {
		deleted, err := s.Client().Delete(ctx, string(req.Key))
		if err != nil {
			return err
		}
		resp = &lockpb.UnlockResponse{Header: deleted.Header}
		return nil
	})
	return resp, err
}
