package node

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/history"
)

// presence is when each member was last heard of. It counts calls of Duties and not the clock,
// so a pause of this process never makes another look silent.
type presence struct {
	mu      sync.Mutex
	beat    int
	members map[membership.ID]sighting

	foreignFor int // beats for which a majority has been of another cluster; Duties' own
}

type sighting struct {
	beat int // of the last sign of life, or else of the first time that the member was listed here
	// foreign is why the server at the member's address last turned out to be of another cluster or history.
	foreign     error
	foreignBeat int
}

func (p *presence) update(id membership.ID, change func(*sighting)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if s, listed := p.members[id]; listed {
		change(&s)
		p.members[id] = s
	}
}

// heard says that a member has given a sign of life.
func (n *Node) heard(id membership.ID) {
	n.presence.update(id, func(s *sighting) { s.beat = n.presence.beat })
}

// Silence returns for how long a member has not been heard from. One that runs greets several times a second.
func (n *Node) Silence(id membership.ID) time.Duration {
	p := &n.presence
	p.mu.Lock()
	defer p.mu.Unlock()
	if s, listed := p.members[id]; listed {
		return time.Duration(p.beat-s.beat) * n.config.Heartbeat
	}
	return 0
}

// Foreign says that a request to a member's own address was answered from another cluster or history.
// A caller's word would not do, since anyone can claim to be a member.
func (n *Node) Foreign(id membership.ID, why error) {
	n.presence.update(id, func(s *sighting) { s.foreign, s.foreignBeat = why, n.presence.beat })
}

// takeAttendance stops a member whose cluster has gone on as another one without it.
//
// One that has never served has no data to be wrong about. It may be the first of a new cluster that
// takes over the old one's addresses member by member, so it waits for the others.
func (n *Node) takeAttendance() {
	p, cluster := &n.presence, n.Cluster()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.beat++
	maps.DeleteFunc(p.members, func(id membership.ID, _ sighting) bool { return slices.Contains(cluster.Removed, id) })
	var foreign []membership.ID
	var why error
	for _, m := range cluster.Members {
		s, listed := p.members[m.ID]
		if !listed {
			p.members[m.ID] = sighting{beat: p.beat}
		} else if s.foreign != nil && !m.IsLearner && p.beat-s.foreignBeat <= n.electionTicks() {
			foreign, why = append(foreign, m.ID), s.foreign
		}
	}
	if len(foreign) <= len(cluster.Voters())/2 || n.Newborn() {
		p.foreignFor = 0
	} else if p.foreignFor++; p.foreignFor > disputeElections*n.electionTicks() {
		n.host.Fail(fmt.Errorf("%w, and nothing in it has been changed. At the addresses of members %v, a majority: %v. "+
			"To have this member join them, move its data directory away", history.ErrForeign, foreign, why))
	}
}
