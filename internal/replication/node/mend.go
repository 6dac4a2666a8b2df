package node

import (
	"fmt"
	"sync/atomic"
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// This file is a node's own part in its repair. Package repair has the rest.

// Graft makes a sound log go on from a peer's state, which is durable under a new generation, in
// place of the member's own. It writes one record, so a crash leaves the old state or the new.
//
// The member keeps every promise that it has made: its vote, and each entry that could still be
// committed. The state must hold all that was committed when the member stopped.
func Graft(dir history.Directory, log *wal.Log, contents wal.Contents, generation wal.Generation, at raftlog.Position) error {
	keeper, err := history.Load(dir, contents.Note)
	if err != nil {
		return fmt.Errorf("read the log's note: %w", err)
	}
	entries, err := log.Load(at.Index)
	if err != nil {
		return err
	}
	if at.Index < contents.Commit || len(entries) > 0 && raftlog.PositionOf(entries[0]).Index > at.Index+1 {
		return fmt.Errorf("the peer's state ends at entry %d, before this member's own did", at.Index)
	}
	// A log that ends sooner, or has another entry there, holds nothing after it that can be committed.
	following, _ := raftlog.After(entries, at, 0)
	state := wal.State{Term: contents.Term, Vote: contents.Vote, Commit: at.Index, Generation: generation}
	if at.Term > state.Term {
		state.Term, state.Vote = at.Term, 0
	}
	keeper.StateReplaced()
	// The graft is a run of its own, or its record could pass for one that the peers remember and the log has lost.
	// It greets nobody, so no mark ever names it, and any ID will do.
	keeper.Begin(history.Run{ID: membership.ID(generation), After: contents.Records}, keeper.Forced())
	note, _ := keeper.Note()
	log.SetNote(note)
	return log.Append(state, following)
}

// promotion is the last step of a member that has replaced itself. It belongs to Duties.
type promotion struct {
	caughtUpAt raftlog.Index // what was applied when the member had arrived
	askedAt    time.Time
	whole      atomic.Bool
}

// Whole reports whether the member serves, and votes if it is meant to.
func (n *Node) Whole() bool { return n.promotion.whole.Load() }

// seekPromotion proposes this learner as a voter once its own log holds all that it arrived with.
// Any leader takes that, etcd too, and it needs no user's rights.
func (n *Node) seekPromotion(now time.Time) {
	p := &n.promotion
	if p.whole.Load() || !n.arrival.ready.Load() {
		return
	}
	if self, _ := n.Cluster().Member(n.ID()); !self.IsLearner || !n.config.SeeksPromotion && !self.Succeeds.Voter {
		p.whole.Store(true)
		n.Advanced.Fire()
		return
	}
	if p.caughtUpAt == 0 {
		p.caughtUpAt = n.Applied().Index
	}
	if s := n.Status(); s.Durable < p.caughtUpAt || s.Behind || n.Disputed() || now.Sub(p.askedAt) < n.config.ElectionTimeout {
		return
	}
	p.askedAt = now
	n.loop.proposals.put(n.MemberChange(raftpb.ConfChangeAddNode, membership.MemberChange{Member: membership.Member{ID: n.ID()}, IsPromote: true}))
}

// Trusted reports whether this member's state may be given to another: it has caught up, and no
// comparison stands against it.
func (n *Node) Trusted() bool {
	s := n.standing()
	return n.arrival.ready.Load() && !n.Disputed() && s.Outvoted == 0 && s.Disputed == 0
}
