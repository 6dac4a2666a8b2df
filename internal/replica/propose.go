package replica

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/consensus"
	"github.com/plinthdb/plinth/internal/machine"
	"github.com/plinthdb/plinth/internal/wire"
)

// ErrBehind refuses a call that another member can serve. Clients retry its code.
var ErrBehind = status.Error(codes.Unavailable, "etcdserver: this member's disk is too far behind; try another member")

const (
	pendingBytesMax = 128 << 20
	waiterOverhead  = 4 << 10 // mostly its caller's stack and stream
)

type proposal struct {
	entry *raftpb.Entry
	id    uint64
	term  uint64 // see consensus.Proposal
	// request is what the entry encodes, or nil for a change of membership.
	request *pb.InternalRaftRequest
}

// NewID returns a number that no other request in the cluster has.
func (r *Replica) NewID() uint64 { return r.waiters.newID() }

// Propose puts a request in the log, under a new ID, and returns the outcome of applying it here.
// If the error is not the Outcome's own, the request may still take effect.
func (r *Replica) Propose(ctx context.Context, request *pb.InternalRaftRequest) (machine.Outcome, error) {
	return r.ProposeInTerm(ctx, 0, request)
}

// ProposeInTerm is Propose for a request that only this member may append, as the leader of term.
func (r *Replica) ProposeInTerm(ctx context.Context, term uint64, request *pb.InternalRaftRequest) (machine.Outcome, error) {
	p, err := r.encode(term, request)
	if err != nil {
		return machine.Outcome{}, err
	}
	return r.submit(ctx, p)
}

// Post is ProposeInTerm that neither waits nor fails. Requests keep the order of the calls.
func (r *Replica) Post(term uint64, request *pb.InternalRaftRequest) {
	if p, err := r.encode(term, request); err == nil {
		r.loop.proposals.put(p)
	}
}

// ChangeMember is Propose for a change of membership.
func (r *Replica) ChangeMember(ctx context.Context, kind raftpb.ConfChangeType, change wire.MemberChange) (machine.Outcome, error) {
	id := r.NewID()
	return r.submit(ctx, proposal{entry: change.Entry(kind, id), id: id})
}

func (r *Replica) encode(term uint64, request *pb.InternalRaftRequest) (proposal, error) {
	if request.Header == nil {
		request.Header = &pb.RequestHeader{}
	}
	request.Header.ID = r.NewID()
	data, err := proto.Marshal(request)
	if term == 0 && len(data) > r.config.RequestBytesMax {
		err = rpctypes.ErrGRPCRequestTooLarge
	}
	return proposal{&raftpb.Entry{Data: data}, request.Header.ID, term, request}, err
}

func (r *Replica) submit(ctx context.Context, p proposal) (out machine.Outcome, err error) {
	done, err := r.waiters.add(p)
	if err != nil {
		return out, err
	}
	r.loop.proposals.put(p)
	select {
	case out = <-done:
		if out.RequestID == 0 {
			r.config.Metrics.proposalsFailed.Inc()
		}
		return out, out.Err
	case <-ctx.Done():
		return out, ctx.Err() // the waiter stays, so that a caller who gives up still counts against the budget
	}
}

// propose hands the driver each run of like proposals as one.
func (l *loop) propose(queued []proposal) {
	for len(queued) > 0 {
		n, size := 1, len(queued[0].entry.Data)
		for ; n < len(queued) && size < 1<<20 && batches(queued[0], queued[n]); n++ {
			size += len(queued[n].entry.Data)
		}
		batch := queued[:n]
		entries := make([]*raftpb.Entry, n)
		for i, p := range batch {
			entries[i] = p.entry
		}
		l.driver.Propose(consensus.Proposal{Entries: entries, Term: batch[0].term, Refused: func(err error) {
			for _, p := range batch {
				l.replica.waiters.finish(p.id, machine.Outcome{Err: translate(err)})
			}
		}})
		queued = queued[n:]
	}
}

func batches(a, b proposal) bool {
	return a.term == b.term && a.entry.GetType() == raftpb.EntryNormal && b.entry.GetType() == raftpb.EntryNormal
}

func translate(err error) error {
	switch {
	case errors.Is(err, consensus.ErrNoLeader):
		return rpctypes.ErrGRPCNoLeader
	case errors.Is(err, consensus.ErrNotLeader):
		return rpctypes.ErrGRPCLeaderChanged
	case errors.Is(err, consensus.ErrOverloaded):
		return ErrBehind
	case errors.Is(err, consensus.ErrTimeout):
		return rpctypes.ErrGRPCTimeout
	}
	return err
}

// waiters are the proposals whose outcome somebody here wants.
type waiters struct {
	// An ID is the member's low 16 bits, as in etcd, and a counter that starts at random. etcd starts
	// it at the time, so that a clock set back could hand a client an earlier run's result.
	prefix  uint64
	counter atomic.Uint64

	mu              sync.Mutex
	byID            map[uint64]waiter // nil once the replica has stopped
	bytes, bytesMax int64

	term      uint64    // the last that had a leader
	termBegan time.Time // when that leader was first seen
}

type waiter struct {
	proposal
	done  chan machine.Outcome
	since time.Time
	bytes int64
}

func (w *waiters) init(member wire.ID, bytesMax int64) {
	w.prefix, w.byID, w.bytesMax = uint64(member)<<48, map[uint64]waiter{}, bytesMax
	w.counter.Store(rand.Uint64() >> 17)
}

func (w *waiters) newID() uint64 { return w.prefix | w.counter.Add(1) }

func (w *waiters) add(p proposal) (chan machine.Outcome, error) {
	entry := waiter{p, make(chan machine.Outcome, 1), time.Now(), int64(len(p.entry.Data)) + waiterOverhead}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.byID == nil {
		return nil, rpctypes.ErrGRPCStopped
	}
	// Renewals and changes of membership have room of their own, which a flood of writes cannot take.
	limit := w.bytesMax
	if p.term != 0 || p.entry.GetType() != raftpb.EntryNormal {
		limit *= 2
	}
	if w.bytes >= limit {
		return nil, rpctypes.ErrGRPCRequestTooManyRequests
	}
	w.byID[p.id], w.bytes = entry, w.bytes+entry.bytes
	return entry.done, nil
}

func (w *waiters) find(id uint64) waiter {
	if id>>48 != w.prefix>>48 {
		return waiter{}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.byID[id]
}

func (w *waiters) has(id uint64) bool { return w.find(id).done != nil }

// decoded returns the request that data encodes, if somebody here proposed it and still waits.
func (w *waiters) decoded(data []byte) *pb.InternalRaftRequest {
	if found := w.find(wire.RequestID(data)); bytes.Equal(found.entry.GetData(), data) {
		return found.request
	}
	return nil
}

func (w *waiters) finish(id uint64, out machine.Outcome) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.finishLocked(id, out)
}

func (w *waiters) finishLocked(id uint64, out machine.Outcome) {
	if entry, ok := w.byID[id]; ok {
		delete(w.byID, id)
		w.bytes -= entry.bytes
		entry.done <- out
	}
}

// expire gives up on proposals that are too old, or were probably lost with an earlier leader.
// One sweep a tick is cheaper than a timer for each.
func (w *waiters) expire(s *consensus.Status, config *Config) {
	now := time.Now()
	w.mu.Lock()
	defer w.mu.Unlock()
	if s.Leader != 0 && s.Term != w.term {
		w.term, w.termBegan = s.Term, now
	}
	for id, entry := range w.byID {
		switch {
		case now.Sub(entry.since) > config.RequestTimeout():
			w.finishLocked(id, machine.Outcome{Err: rpctypes.ErrGRPCTimeout})
		case s.NoLeader:
			w.finishLocked(id, machine.Outcome{Err: rpctypes.ErrGRPCTimeoutDueToConnectionLost})
		case s.Behind: // it may yet commit, but this member would not hear of it in time
			w.finishLocked(id, machine.Outcome{Err: rpctypes.ErrGRPCTimeout})
		case w.termBegan.Sub(entry.since) > config.Heartbeat && now.Sub(w.termBegan) > config.ElectionTimeout:
			w.finishLocked(id, machine.Outcome{Err: rpctypes.ErrGRPCTimeoutDueToLeaderFail})
		}
	}
}

func (w *waiters) failAll(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for id := range w.byID {
		w.finishLocked(id, machine.Outcome{Err: err})
	}
	w.byID = nil
}

// Pending returns the number of proposals that wait for their outcome.
func (r *Replica) Pending() int {
	r.waiters.mu.Lock()
	defer r.waiters.mu.Unlock()
	return len(r.waiters.byID)
}
