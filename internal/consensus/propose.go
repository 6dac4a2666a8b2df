package consensus

import (
	"errors"
	"slices"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
)

// The reasons for which a proposal or read is refused. A refused proposal is certain never to be committed.
var (
	ErrNoLeader   = errors.New("there is no leader")
	ErrNotLeader  = errors.New("this member no longer leads the term")
	ErrOverloaded = errors.New("this member's disk is too far behind")
	ErrTimeout    = errors.New("the cluster did not take the request in time")
)

// A Proposal is entries to be appended together.
type Proposal struct {
	Entries []*raftpb.Entry
	// Term, unless zero, is the term in which this member must append them as leader. They are
	// then never forwarded, never refused for lack of room, and keep their order.
	Term uint64
	// Refused, if set, is called if the entries are not appended or forwarded.
	Refused func(error)

	since uint64
}

// proposals waits out elections and handovers, during which the library would drop what it is given.
type proposals struct {
	held      []Proposal
	heldBytes int64
	// confGate is the last entry that may be a change of membership. Until the library has
	// applied it, it would turn another change into an empty entry.
	confGate uint64
}

// Propose queues a proposal for the next Advance.
func (d *Driver) Propose(p Proposal) {
	p.since = d.ticks
	if p.Term == 0 && d.proposals.heldBytes > d.BacklogBytes {
		p.refuse(ErrOverloaded)
		return
	}
	d.proposals.held = append(d.proposals.held, p)
	d.proposals.heldBytes += entriesBytes(p.Entries)
}

func (p *Proposal) refuse(err error) {
	if p.Refused != nil {
		p.Refused(err)
	}
}

// submitProposals hands the library everything that can go now as one message, which costs a
// fraction of one message each, and likewise of one MsgApp each.
func (d *Driver) submitProposals() {
	q := &d.proposals
	if len(q.held) == 0 {
		return
	}
	paused := d.leader == raft.None || d.leading() && d.node.BasicStatus().LeadTransferee != raft.None
	var batch []Proposal
	var entries []*raftpb.Entry
	var bytes int64
	submit := func() {
		if len(entries) > 0 && d.node.Step(&raftpb.Message{Type: raftpb.MsgProp.Enum(), From: new(d.ID), Entries: entries}) != nil {
			for _, p := range batch {
				p.refuse(ErrNoLeader)
			}
		}
		batch, entries, bytes = nil, nil, 0
		d.ready()
	}
	q.held = slices.DeleteFunc(q.held, func(p Proposal) bool {
		changesConf := d.leading() && slices.ContainsFunc(p.Entries, isConfChange)
		wait := paused || changesConf && d.released < q.confGate
		err := d.refusal(&p, wait)
		if err == nil && wait {
			return false
		}
		size := entriesBytes(p.Entries)
		if q.heldBytes -= size; err != nil {
			p.refuse(err)
			return true
		}
		batch, entries, bytes = append(batch, p), append(entries, p.Entries...), bytes+size
		if changesConf {
			q.confGate = d.tail.last() + uint64(len(entries))
		}
		if bytes >= messageBytesMax {
			submit()
		}
		return true
	})
	submit()
}

func (d *Driver) refusal(p *Proposal, wait bool) error {
	switch {
	case p.Term != 0 && (!d.leading() || p.Term != d.hard.Term):
		return ErrNotLeader
	case p.Term != 0:
		return nil
	case d.status.NoLeader:
		return ErrNoLeader
	case wait && d.ticks-p.since > d.patience():
		return ErrTimeout
	case d.status.Overloaded, d.status.Behind, d.leading() && d.tail.bytes(d.hard.Commit, d.tail.last()) > d.BacklogBytes:
		return ErrOverloaded
	}
	return nil
}
