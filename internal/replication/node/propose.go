package node

import (
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/replication/consensus"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/state/machine"
)

// ErrBehind refuses a call that another member can serve. It was certainly not proposed.
var ErrBehind = status.Error(codes.Unavailable, "etcdserver: this member's disk is too far behind; try another member")

// A Proposal is one request, ready for the log.
type Proposal struct {
	entry *raftpb.Entry
	id    uint64
	term  raftlog.Term // see consensus.Proposal
}

// isOwn reports whether the member itself asks, as for a renewal, or an operator changes the membership.
func (p Proposal) isOwn() bool { return p.term != 0 || p.entry.GetType() != raftpb.EntryNormal }

// NewID returns a number that no other request in the cluster has.
func (n *Node) NewID() uint64 { return n.waiters.newID() }

// Request returns the proposal of a request, under a new ID. If term is not zero, only this member
// may append it, as the leader of that term.
func (n *Node) Request(term raftlog.Term, request *pb.InternalRaftRequest) (Proposal, error) {
	if request.Header == nil {
		request.Header = &pb.RequestHeader{}
	}
	request.Header.ID = n.NewID()
	data, err := proto.Marshal(request)
	return Proposal{&raftpb.Entry{Data: data}, request.Header.ID, term}, err
}

// Write returns the proposal of a write in a user's name.
func (n *Node) Write(w raftlog.Write, who auth.Identity) (Proposal, error) {
	id := n.NewID()
	data, err := w.Entry(id, who.User, who.Revision)
	return Proposal{entry: &raftpb.Entry{Data: data}, id: id}, err
}

// MemberChange returns the proposal of a change of membership.
func (n *Node) MemberChange(kind raftpb.ConfChangeType, change membership.MemberChange) Proposal {
	id := n.NewID()
	return Proposal{entry: change.Entry(kind, id), id: id}
}

// Submit queues a proposal, and returns the channel that will hold its outcome. An outcome with no
// RequestID means that this member has refused the proposal, or given up waiting for it.
// A caller that stops listening must call Abandon.
func (n *Node) Submit(now time.Time, p Proposal) (<-chan machine.Outcome, error) {
	if !p.isOwn() && len(p.entry.Data) > n.config.RequestBytesMax {
		return nil, rpctypes.ErrGRPCRequestTooLarge
	}
	// The driver would refuse it too, but a sweep of the waiters could come first, and leave its outcome in doubt.
	if s := n.Status(); p.term == 0 && s.NoLeader {
		return nil, rpctypes.ErrGRPCNoLeader
	} else if p.term == 0 && s.Behind {
		return nil, ErrBehind
	}
	done, err := n.waiters.add(now, p)
	if err == nil {
		n.loop.proposals.put(p)
	}
	return done, err
}

// Abandon says that nobody will read a proposal's outcome from done.
func (n *Node) Abandon(p Proposal, done <-chan machine.Outcome) {
	n.waiters.abandon(p.id)
	select {
	case out := <-done:
		n.drop(out)
	default:
	}
}

// drop lets go of an outcome that nobody will read.
func (n *Node) drop(out machine.Outcome) {
	if out.KV != nil {
		n.KV.Abandon(out.KV)
	}
}

// post proposes a request of the server's own, and reports nothing. Requests keep the order of the calls.
func (n *Node) post(term raftlog.Term, request *pb.InternalRaftRequest) {
	request.Header = n.AsRoot()
	if p, err := n.Request(term, request); err == nil {
		n.loop.proposals.put(p)
	}
}

// propose hands the driver each run of like proposals as one.
func (l *loop) propose(queued []Proposal) {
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
				l.node.waiters.finish(p.id, machine.Outcome{Err: translate(err)})
			}
		}})
		queued = queued[n:]
	}
}

func batches(a, b Proposal) bool {
	return a.term == b.term && a.entry.GetType() == raftpb.EntryNormal && b.entry.GetType() == raftpb.EntryNormal
}

// translate gives the driver's refusal the text that clients know.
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

// InDoubt reports whether err only means that the caller, or this member, gave up waiting for a
// proposal. After any other error the proposal has been applied, or never will be.
func InDoubt(err error) bool {
	return slices.ContainsFunc([]error{
		context.Canceled, context.DeadlineExceeded, rpctypes.ErrGRPCStopped,
		rpctypes.ErrGRPCTimeout, rpctypes.ErrGRPCTimeoutDueToConnectionLost, rpctypes.ErrGRPCTimeoutDueToLeaderFail,
	}, func(gaveUp error) bool { return errors.Is(err, gaveUp) })
}
