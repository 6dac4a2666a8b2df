package repair

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/node"
	"github.com/plinthdb/plinth/internal/state/machine"
)

// Each of these counts election timeouts.
const (
	// silentElections is how long an ID must not have been heard from, before anything is done about it.
	silentElections = 2
	// abandonedElections is how long a silent repair keeps its turn. A restart takes less.
	abandonedElections = 30
)

// A Sponsor hears pleas on a running member. It is safe for concurrent use.
type Sponsor struct {
	Node             *node.Node
	Cluster, History ID
	LearnersMax      int
	ElectionTimeout  time.Duration
	// Borrower returns the patient that is fetching this member's state, or zero.
	Borrower func() ID

	// turn is held by the one hearing that may change or lend anything.
	turn atomic.Pointer[Hearing]
}

// Addresses returns the peer URLs that the cluster has for the member that a plea is about.
// The host looks for the plea's Proof at those, and never at one that the plea itself names.
func (s *Sponsor) Addresses(plea Plea) []string {
	p, _ := placeOf(s.Node.Cluster().Membership, plea)
	return p.PeerURLs
}

// Hear begins the hearing of a plea whose Proof was found at provenAt, which is empty if it was not found.
func (s *Sponsor) Hear(plea Plea, provenAt string) *Hearing {
	return &Hearing{Sponsor: s, plea: plea, provenAt: provenAt}
}

// A Hearing is the work on one plea. It first passes a barrier. The patient is silent, so that shows
// the others alone to be a working majority, and it makes the membership current. It then makes one
// change at a time, and looks at the membership anew after each.
type Hearing struct {
	*Sponsor
	plea     Plea
	provenAt string

	began    time.Time
	barrier  *node.Barrier
	current  bool // the barrier is passed
	proposal node.Proposal
	outcome  <-chan machine.Outcome // of the change under way
}

// Step takes the hearing as far as it can go now. Until it has an answer, call it again whenever the
// node has advanced. Call Close in the end; for Fetch, once the state has been lent.
func (h *Hearing) Step(now time.Time) (answer Answer, done bool) {
	if answer, done = h.step(now); done {
		answer.Cluster, answer.History, answer.Members = h.Cluster, h.History, h.Node.Cluster().Members
	}
	return answer, done
}

// Close ends the hearing.
func (h *Hearing) Close() {
	if h.outcome != nil {
		h.Node.Abandon(h.proposal, h.outcome)
	}
	h.turn.CompareAndSwap(h, nil)
}

func say(verdict Verdict, format string, args ...any) (Answer, bool) {
	return Answer{Verdict: verdict, Reason: fmt.Sprintf(format, args...)}, true
}

const noMajority = "the other members alone are no healthy majority"

func (h *Hearing) step(now time.Time) (Answer, bool) {
	if h.barrier == nil {
		if answer, refused := h.screen(); refused {
			return answer, true
		}
		h.began, h.barrier = now, new(h.Node.BeginBarrier())
	}
	if !h.current {
		passed, err := h.Node.Passed(*h.barrier, now.Sub(h.began))
		if err != nil {
			return say(Wait, "%s: %s", noMajority, rpctypes.ErrorDesc(err))
		} else if h.current = passed; !passed {
			return Answer{}, false
		}
	}
	if h.outcome != nil {
		if len(h.outcome) == 0 {
			return Answer{}, false
		}
		out := <-h.outcome
		if h.outcome = nil; out.Err != nil {
			return say(Wait, "a change of membership has failed: %s", rpctypes.ErrorDesc(out.Err))
		}
	}
	return h.decide(now)
}

// screen answers the pleas that are not for this member to judge.
func (h *Hearing) screen() (_ Answer, refused bool) {
	n, plea := h.Node, h.plea
	sameCluster := plea.Cluster == 0 || plea.Cluster == h.Cluster ||
		plea.Member == 0 && membership.RestoredClusterID(plea.Cluster, h.History) == h.Cluster
	self, _ := n.Cluster().Member(n.ID())
	switch leader := n.Status().Leader; {
	case !sameCluster:
		return say(Foreign, "it is of cluster %s, and this member of cluster %s", h.Cluster, plea.Cluster)
	case plea.History != 0 && h.History != 0 && plea.History != h.History:
		return say(Foreign, "it is of history %s, and this member of history %s: one of the two is from before a restore", h.History, plea.History)
	case !slices.Contains(self.PeerURLs, plea.To): // the answer tells an honest patient the right spelling
		return say(Refer, "the plea is addressed to another peer URL than its own")
	case leader == 0:
		return say(Wait, "%s: they have no leader", noMajority)
	case leader != n.ID() && n.Greets(leader): // under a leader that knows nothing of repairs, any voter stands in
		return say(Refer, "it does not lead")
	case self.IsLearner || !n.Trusted():
		return say(Refer, "it cannot vouch for its own data yet")
	}
	return Answer{}, false
}

func (h *Hearing) decide(now time.Time) (Answer, bool) {
	n, plea, members := h.Node, h.plea, h.Node.Cluster().Membership
	p, found := placeOf(members, plea)
	if found && plea.Kind == Member && p.ID == plea.NewID && p.isUnused(n) && slices.Contains(p.PeerURLs, h.provenAt) {
		return Answer{Verdict: Join}, true // asking is no sign of life, or one that can never join would keep its turn
	}
	switch {
	case !found || p.lapsed(now):
		return say(Removed, "its cluster has no such member")
	case plea.Kind == State && p.ID != plea.Member:
		return Answer{Verdict: Replaced}, true
	case !slices.Contains(p.PeerURLs, h.provenAt):
		return say(Wait, "this process does not answer at %v, where the cluster has that member", p.PeerURLs)
	case plea.Kind == Member && !isFree(members, plea.NewID):
		return Answer{Verdict: Spent}, true
	case p.ID != 0 && n.Silence(p.ID) < silentElections*h.ElectionTimeout:
		return say(Wait, "member %s is still heard from", p.ID)
	case !h.turn.CompareAndSwap(nil, h) && h.turn.Load() != h:
		return say(Wait, "another plea is being heard")
	}
	if other := h.otherPatient(members, p.ID); other != 0 {
		return say(Wait, "member %s is being repaired first", other)
	} else if plea.Kind == State {
		return Answer{Verdict: Fetch}, true
	}
	return h.replace(now, members, p)
}

// otherPatient returns a member other than self whose repair is under way, or zero.
func (h *Hearing) otherPatient(members membership.Membership, self ID) ID {
	if borrower := h.Borrower(); borrower != 0 && borrower != self {
		return borrower
	}
	for _, m := range members.Members {
		if m.ID != self && awaitsPromotion(m) && h.Node.Silence(m.ID) < abandonedElections*h.ElectionTimeout {
			return m.ID
		}
	}
	return 0
}

func awaitsPromotion(m membership.Member) bool { return m.IsLearner && m.Succeeds.Voter }

// replace proposes the next change on the way from a place's old ID to its new one.
// It removes nothing unless there will be room for the learner.
func (h *Hearing) replace(now time.Time, members membership.Membership, p place) (Answer, bool) {
	if reason := overLimit(now, p.repairTimes()); reason != "" && p.ID != 0 {
		return say(Wait, "%s", reason)
	}
	learners := slices.DeleteFunc(slices.Clone(members.Members), func(m membership.Member) bool { return !m.IsLearner || m.ID == p.ID })
	switch abandoned := slices.IndexFunc(learners, awaitsPromotion); {
	case len(learners) >= h.LearnersMax && abandoned < 0:
		return say(Wait, "the cluster has no room for another learner: promote or remove one")
	case len(learners) >= h.LearnersMax: // it leaves a vacancy, so it can still come back
		return h.propose(now, raftpb.ConfChangeRemoveNode, place{learners[abandoned]}.vacate(now))
	case p.ID != 0:
		return h.propose(now, raftpb.ConfChangeRemoveNode, p.vacate(now))
	}
	successor := membership.Member{ID: h.plea.NewID, PeerURLs: p.PeerURLs, IsLearner: true, Succeeds: p.Succeeds}
	return h.propose(now, raftpb.ConfChangeAddLearnerNode, membership.MemberChange{Member: successor})
}

func (h *Hearing) propose(now time.Time, kind raftpb.ConfChangeType, change membership.MemberChange) (_ Answer, done bool) {
	var err error
	h.proposal = h.Node.MemberChange(kind, change)
	if h.outcome, err = h.Node.Submit(now, h.proposal); err != nil {
		return say(Wait, "a change of membership was refused: %s", rpctypes.ErrorDesc(err))
	}
	return Answer{}, false
}
