package node

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/state/machine"
)

const (
	// reportHeartbeats is how often a member reports its fingerprints. Each report also carries a greeting.
	reportHeartbeats = 3
	// disputeElections is how many election timeouts a difference may wait for a majority to settle it.
	disputeElections = 3
)

// A comparison checks this member's state against the others', all the time.
type comparison struct {
	mu       sync.Mutex
	trail    history.Trail
	tally    history.Tally
	greeters []membership.ID // the members that have greeted, and so can compare

	// disputed means that a voter's state differs, and no majority has said who is right.
	disputed atomic.Bool

	// These belong to Duties.
	beats        int
	disputeAt    raftlog.Index
	disputeSince time.Time // or when the alarm was last raised
	differ       []membership.ID
}

// sample takes the fingerprints after some entries, of which last is the last.
func (c *comparison) sample(last raftlog.Index, fingerprints []machine.Fingerprint) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, fingerprint := range fingerprints {
		c.trail.Add(history.Sample{Index: last - raftlog.Index(len(fingerprints)-1-i), Fingerprint: fingerprint})
	}
}

// restartTrail forgets the samples of a state that has been replaced.
func (c *comparison) restartTrail(loaded history.Sample) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.trail, c.tally = history.Trail{}, history.Tally{}
	c.trail.Add(loaded)
}

func (c *comparison) greets(peer membership.ID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Contains(c.greeters, peer) {
		c.greeters = append(c.greeters, peer)
	}
}

// Greets reports whether a member has greeted in this run, as etcd and the first release of Plinth never do.
func (n *Node) Greets(peer membership.ID) bool {
	c := &n.witness.comparison
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Contains(c.greeters, peer)
}

// ownReport enters this member's samples in the tally, and returns them with the members that can compare.
func (n *Node) ownReport() (history.Report, []membership.ID) {
	c, members := &n.witness.comparison, n.Cluster()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.greeters = slices.DeleteFunc(c.greeters, func(id membership.ID) bool { return slices.Contains(members.Removed, id) })
	r := history.Report{Samples: c.trail.Samples()}
	c.tally.Add(n.ID(), r.Samples)
	return r, slices.Clone(c.greeters)
}

// report goes to every member, since one that was met before it was known to be a member may greet too.
func (n *Node) report(wantsAnswer bool) {
	r, _ := n.ownReport()
	r.WantsAnswer = wantsAnswer
	for _, m := range n.Cluster().Members {
		if m.ID != n.ID() {
			n.host.Report(m.ID, r)
		}
	}
}

// Reported takes a report from a peer that has been met.
func (n *Node) Reported(from membership.ID, r history.Report) {
	if _, known := n.Cluster().Member(from); !known {
		return
	}
	c := &n.witness.comparison
	c.mu.Lock()
	c.tally.Add(from, r.Samples)
	c.mu.Unlock()
	if r.WantsAnswer {
		own, _ := n.ownReport()
		n.host.Report(from, own)
	}
	if !n.arrival.ready.Load() {
		n.Advanced.Fire()
	}
}

func (n *Node) standing() history.Standing {
	c, voters := &n.witness.comparison, n.Cluster().Voters()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.tally.Standing(n.ID(), voters)
}

// hasCompared reports whether a member that has caught up may begin to serve. It waits for another
// voter to confirm its state, but not for long, since silence proves nothing either way.
func (n *Node) hasCompared(waited time.Duration) bool {
	_, greeters := n.ownReport()
	s, voters := n.standing(), n.Cluster().Voters()
	anyCanCompare := slices.ContainsFunc(greeters, func(id membership.ID) bool { return slices.Contains(voters, id) })
	switch {
	case s.Outvoted != 0 || n.witness.condemned.Load():
		return false
	case s.Disputed != 0:
		return n.witness.disputed.Load() // it then gives no data, but an operator needs its other calls
	}
	return s.Confirmed || !anyCanCompare || waited > n.config.ElectionTimeout
}

// Disputed reports whether this member's state is in doubt, so that it must give clients no data.
func (n *Node) Disputed() bool { return n.witness.disputed.Load() || n.witness.condemned.Load() }

func (n *Node) compareStates(now time.Time) {
	c, ready := &n.witness.comparison, n.arrival.ready.Load()
	if c.beats++; n.Alone() && !c.disputed.Load() {
		return
	}
	if c.beats%reportHeartbeats == 0 || !ready {
		n.report(!ready)
	}
	s := n.standing()
	if s.Outvoted != 0 {
		n.witness.keeper.CondemnState(fmt.Sprintf("its data differs from that of a majority of the members, at entry %d", s.Outvoted))
		n.condemn("")
		return
	}
	if len(s.Differ) > 0 && !slices.Equal(s.Differ, c.differ) {
		n.config.Logger.Error("members hold different data", "members-that-differ", fmt.Sprint(s.Differ))
		c.differ = s.Differ
	}
	if s.Disputed != c.disputeAt && !c.disputed.Load() {
		c.disputeAt, c.disputeSince = s.Disputed, now
	}
	switch {
	case s.Disputed == 0:
		n.setDisputed(false)
	case now.Sub(c.disputeSince) >= disputeElections*n.config.ElectionTimeout:
		c.disputeSince = now
		n.setDisputed(true)
		if !n.Cluster().Alarmed(pb.AlarmType_CORRUPT) {
			n.post(0, &pb.InternalRaftRequest{Alarm: &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_CORRUPT}})
		}
	}
}

func (n *Node) setDisputed(disputed bool) {
	if n.witness.disputed.Swap(disputed) == disputed {
		return
	}
	n.HealthChanged.Fire()
	if disputed {
		n.config.Logger.Error("no majority says whose data is right, so this member gives none and raises CORRUPT; " +
			"start any member that is down, or remove the ones that you do not trust with `etcdctl member remove`, then run `etcdctl alarm disarm`")
	}
}
