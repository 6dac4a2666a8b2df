package api

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/plinthdb/plinth/internal/host/listen"
	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/replication/node"
	"github.com/plinthdb/plinth/internal/state/auth"
)

// A lastingCall is a stream, or a call that waits for a lock or an election. What let it in may
// stop being true: its caller's credential ends, the member loses its leader, or the member stops.
//
// Two things keep it honest. Each message is checked before it is sent, so nothing that was written
// after a credential ended can reach its holder. And superviseAll ends the call when it is idle. Both
// compare one pointer unless the policy has changed. A certificate's own end is not seen here, since
// it closes the whole connection.
type lastingCall struct {
	server      *Server
	method      *method
	holder      auth.Holder
	end         context.CancelCauseFunc
	needsLeader bool

	honored atomic.Pointer[auth.Policy]     // the last policy under which the call was found good
	reads   atomic.Pointer[pb.RangeRequest] // of a range stream; set before its handler's own check
	// policyChanged tells a watch stream to check each of its watches.
	policyChanged chan struct{}
}

// lastingBytes is what an idle lasting call holds: mostly the stacks of its handler and its receiver.
const lastingBytes = 14 << 10

// lastingCalls are those under way.
type lastingCalls struct {
	mu    sync.Mutex
	calls map[*lastingCall]struct{}
}

func (l *lastingCalls) add(c *lastingCall) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.calls == nil {
		l.calls = map[*lastingCall]struct{}{}
	}
	l.calls[c] = struct{}{}
}

func (l *lastingCalls) remove(c *lastingCall) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.calls, c)
}

func (l *lastingCalls) all() []*lastingCall {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.calls))
}

type lastingCallKey struct{}

// lastingCallOf is for the handlers of streams.
func lastingCallOf(ctx context.Context) *lastingCall {
	return ctx.Value(lastingCallKey{}).(*lastingCall)
}

// supervise runs an admitted call's handler, in a context that ends when the call must.
func (s *Server) supervise(ctx context.Context, m *method, handle func(context.Context) error) error {
	c := &lastingCall{server: s, method: m, needsLeader: needsLeader(ctx), policyChanged: make(chan struct{}, 1)}
	if err := c.identify(ctx); err != nil {
		return err
	}
	claim := s.pool.Empty(memory.Connections, listen.OwnerOf(ctx))
	if !claim.TryResize(lastingBytes) {
		return errNoRoomForStream
	}
	defer claim.Release()
	ctx, c.end = context.WithCancelCause(context.WithValue(ctx, lastingCallKey{}, c))
	defer c.end(nil)
	s.lasting.add(c)
	defer s.lasting.remove(c)
	c.review() // after add, so that no change is missed
	err := handle(ctx)
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func (c *lastingCall) identify(ctx context.Context) error {
	if c.method.access == anyone {
		return nil
	}
	policy, who, err := c.server.caller(ctx)
	if policy.Enabled() && tokenOf(ctx) != "" {
		c.holder = policy.TokenHolder(who.User)
	} else {
		c.holder = policy.NamedHolder(c.server.userWithoutToken(ctx))
	}
	if c.method.access == perWatch { // anybody may open the stream, and is refused watch by watch
		c.honored.Store(policy)
		return nil
	}
	return err
}

// superviseAll reviews every lasting call whenever something has changed that could end one, until the member stops.
func (s *Server) superviseAll() {
	for {
		healthChanged, policyChanged, stopping := s.replica.HealthChanged(), s.replica.Auth.Changed(), s.draining.Err() != nil
		for _, c := range s.lasting.all() {
			c.review()
		}
		if stopping {
			return
		}
		select {
		case <-healthChanged:
		case <-policyChanged:
		case <-s.draining.Done():
		}
	}
}

// review ends the call if it must end.
func (c *lastingCall) review() {
	if err := c.reasonToEnd(); err != nil {
		c.end(err)
		return
	}
	select {
	case c.policyChanged <- struct{}{}:
	default:
	}
}

func (c *lastingCall) reasonToEnd() error {
	r := c.server.replica
	switch status := r.Status(); {
	case c.server.draining.Err() != nil:
		return rpctypes.ErrGRPCStopped
	case c.needsLeader && status.NoLeader:
		return rpctypes.ErrGRPCNoLeader
	case c.method.access == perWatch && r.Disputed():
		return rpctypes.ErrGRPCCorrupt
	case c.method.access == perWatch && status.Behind:
		return node.ErrBehind
	}
	return c.stillAllowed()
}

func (c *lastingCall) stillAllowed() error {
	policy := c.server.replica.Auth.Policy()
	if c.method.access == anyone || c.honored.Load() == policy {
		return nil
	}
	who, err := policy.Honor(c.holder)
	switch r := c.reads.Load(); {
	case err != nil && c.method.access == perWatch:
		err = errWatchCredentialEnded
	case err != nil:
	case c.method.access == anAdmin:
		err = policy.Admin(who)
	case r != nil:
		err = policy.Read(who, r.Key, r.RangeEnd)
	}
	if err == nil {
		c.honored.Store(policy)
	}
	return err
}

// A supervisedStream counts a lasting call's messages, and sends none that its caller may no longer have.
type supervisedStream struct {
	grpc.ServerStream
	ctx  context.Context
	call *lastingCall
}

func (s *supervisedStream) Context() context.Context { return s.ctx }

func (s *supervisedStream) SendMsg(m any) error {
	if err := s.call.stillAllowed(); err != nil {
		if encoded, ok := m.(*message); ok {
			encoded.discard()
		}
		s.call.end(err)
		return err
	}
	s.call.method.counts.Sent()
	s.call.server.countUsage(s.ctx, nil, m)
	return s.ServerStream.SendMsg(m)
}

func (s *supervisedStream) RecvMsg(m any) error {
	if err := s.ServerStream.RecvMsg(m); err != nil {
		return err
	}
	s.call.method.counts.Received()
	s.call.server.countUsage(s.ctx, m, nil)
	if r, ok := m.(*pb.RangeRequest); ok {
		s.call.reads.Store(r)
	}
	return nil
}

// receive passes on a stream's requests, so that its handler can wait for them and for the
// stream's end at once. It calls ended with the error that stops it, which may be io.EOF.
// Only the handler's return interrupts recv, so it is the server that waits for the goroutine.
func receive[Request any](ctx context.Context, recv func() (*Request, error), ended func(error)) <-chan *Request {
	requests := make(chan *Request)
	lastingCallOf(ctx).server.background.Go(func() {
		for {
			r, err := recv()
			if err != nil {
				ended(err)
				return
			}
			select {
			case requests <- r:
			case <-ctx.Done():
				return
			}
		}
	})
	return requests
}
