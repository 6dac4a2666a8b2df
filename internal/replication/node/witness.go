package node

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/consensus"
	"github.com/plinthdb/plinth/internal/replication/history"
)

// The witness applies package history to this member: it decides which peers are heard, and stops
// the member if it turns out not to be what its cluster takes it for.
type witness struct {
	node   *Node
	keeper *history.Keeper
	comparison

	// durableNote is the version of the keeper's note that the log holds.
	durableNote atomic.Uint64
	// condemned means that the keeper has a finding. The member sends and takes nothing more, and
	// stops as soon as the finding is durable, so that a restart cannot make it forget.
	condemned    atomic.Bool
	condemnedFor int // ticks; the loop's own
	// newborn means that this member cannot have announced itself to the cluster, in any run.
	// It shows at a start as a log with no term after the founding one.
	newborn, loggedAnElection atomic.Bool

	// beganAlone means that the whole log named no other member at the start.
	beganAlone bool

	// A member takes no Raft message until it has tried each of its peers, or an election timeout
	// has passed. Otherwise it could vote with one that cannot tell, just before it met one that can.
	untriedMu  sync.Mutex
	untried    []membership.ID
	untriedFor int // ticks
	allTried   atomic.Bool
}

func (w *witness) init(n *Node, members membership.Membership, newborn bool) {
	w.node, w.beganAlone = n, len(members.Members) == 1
	w.newborn.Store(newborn)
	for _, m := range members.Members {
		w.untried = append(w.untried, m.ID)
	}
	n.Tried(n.ID())
}

// Mark says which directory this member has, and how far its log has got.
func (n *Node) Mark() history.Mark { return n.witness.keeper.Mark() }

// Knows reports whether a mark was taken of this member, or of a directory that it has met.
func (n *Node) Knows(m history.Mark) bool { return n.witness.keeper.Knows(m) }

// Remembers reports whether this member knows another to have run.
func (n *Node) Remembers(id membership.ID) bool { return n.witness.keeper.Remembers(id) }

// Greet returns this member's greeting to a peer, or nil if it has none for strangers.
func (n *Node) Greet(to membership.ID) *history.Greeting {
	if n.keepsOriginSecret() {
		return nil
	}
	return n.witness.keeper.Greet(to, n.Cluster().Membership)
}

// keepsOriginSecret reports whether this member, which has never had a peer, tells nobody its directory's
// random ID. A caller who knows it all the same has met a later life of this directory, and can be believed.
func (n *Node) keepsOriginSecret() bool {
	return n.Alone() && len(n.Cluster().Removed) == 0 && n.config.StrangersKeptOut(n.Auth.Policy().Enabled())
}

// Meet judges a peer's greeting, which is nil if it sent none. The host calls it for every request
// and answer, and after an error drops whatever comes with that greeting.
func (n *Node) Meet(peer membership.ID, g *history.Greeting) error {
	members := n.Cluster().Membership
	_, known := members.Member(peer)
	n.heard(peer)
	hasNoData := len(members.Members) == 0
	believed := known || hasNoData || !n.config.StrangersKeptOut(n.Auth.Policy().Enabled())
	if !believed && g != nil && n.keepsOriginSecret() {
		believed = g.Marks[n.ID()].Origin == n.Mark().Origin
	}
	err := n.witness.keeper.Meet(peer, g, members, believed)
	if errors.Is(err, history.ErrUnfit) {
		n.condemn("")
		return err
	}
	if err == nil && g != nil && known {
		n.witness.greets(peer)
	}
	n.Tried(peer)
	return err
}

// Mistaken judges the greeting of a request that was meant for another member, or for one of another cluster.
//
// An emptied member whose flags name only itself founds a cluster if none of its peers is up. This is how
// it finds out: a caller has known a member at this address, and this one has never had a peer.
// A URL that was mistyped in another cluster does not do that, as no member has ever answered there.
func (n *Node) Mistaken(wanted membership.ID, g *history.Greeting) {
	neverHadPeer := n.witness.beganAlone && n.Alone() && len(n.Cluster().Removed) == 0
	believed := !n.config.StrangersKeptOut(n.Auth.Policy().Enabled())
	if n.config.MayHaveLostPeers && neverHadPeer && believed && n.witness.keeper.Displaces(wanted, g) {
		n.condemn(fmt.Sprintf("it has founded a cluster of its own, but member %s has known member %s at this address, "+
			"so its data directory was emptied while that cluster was down; to keep the new cluster all the same, start once with --force-new-cluster", g.From, wanted))
	}
}

// Tried says that a peer has been met, or could not be reached.
func (n *Node) Tried(peer membership.ID) {
	w := &n.witness
	w.untriedMu.Lock()
	defer w.untriedMu.Unlock()
	if w.untried = slices.DeleteFunc(w.untried, func(id membership.ID) bool { return id == peer }); len(w.untried) == 0 {
		w.allTried.Store(true)
	}
}

// Newborn reports whether the host must show Listed a peer's list of members before it calls Meet.
// That is how etcd, which keeps no marks, can still tell a member that it has been emptied.
func (n *Node) Newborn() bool { return n.witness.newborn.Load() }

// Listed judges the list of members that a peer of this cluster has just given.
func (n *Node) Listed(members []membership.Member) error {
	if history.HasStarted(members, n.ID()) && n.Newborn() {
		n.condemn(history.Emptied)
		return history.ErrUnfit
	}
	return nil
}

// The reasons for which Admit drops a message.
var (
	ErrStranger = errors.New("the sender is not a member of this cluster")
	errUntried  = errors.New("this member has yet to try its other peers")
)

// Alone reports whether this member is the whole of its cluster. Nobody then has any business with
// it: it cannot be behind, since no member is ever added without it.
func (n *Node) Alone() bool {
	members := n.Cluster().Members
	return len(members) == 1 && members[0].ID == n.ID()
}

// Admit decides whether a well-formed message from a peer that has been met may reach the loop.
// A stranger may lead or campaign, since it may have joined while this member was away.
func (n *Node) Admit(sender membership.ID, m *raftpb.Message) error {
	switch {
	case n.witness.condemned.Load():
		return history.ErrUnfit
	case !n.witness.allTried.Load():
		return errUntried
	case n.Alone():
		return ErrStranger
	}
	switch m.GetType() {
	case raftpb.MsgHeartbeat, raftpb.MsgHeartbeatResp: // a peer that does not greet may make no request for days
		n.heard(sender)
	case raftpb.MsgProp, raftpb.MsgTransferLeader: // a proposal names its own user, and nothing checks that later
		if _, known := n.Cluster().Member(sender); !known {
			return ErrStranger
		}
	}
	return nil
}

// driverRefused handles a message that shows this member and its leader to have different logs.
func (n *Node) driverRefused(err error) { n.condemn(err.Error()) }

// condemn takes the member out of its cluster. The finding is empty if the keeper has it already.
func (n *Node) condemn(finding string) {
	w := &n.witness
	w.keeper.Condemn(finding)
	if !w.condemned.Swap(true) {
		n.HealthChanged.Fire()
		n.Call((*consensus.Driver).Sync)
	}
}

// tick has the log catch up with the keeper. Under load the note has gone with a record already.
func (w *witness) tick() {
	n := w.node
	noted := w.durableNote.Load() == w.keeper.Version()
	if !noted {
		n.loop.driver.Sync()
	}
	if w.untriedFor++; w.untriedFor > n.electionTicks() {
		w.allTried.Store(true)
	}
	if n.Cluster().Replaced(n.ID()) {
		n.condemn(history.Replaced)
	}
	if w.condemned.Load() {
		// A disk that has stalled must not keep the member alive.
		if w.condemnedFor++; noted || w.condemnedFor > 3*n.electionTicks() {
			n.host.Fail(w.keeper.Unfit(n.config.Self))
		}
	}
}
