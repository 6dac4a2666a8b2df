package sim

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/replication/node"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/state/mvcc"
)

type write struct {
	request     *pb.InternalRaftRequest
	began       millis
	shownBefore keyspace.Revision

	committed    bool
	rev          keyspace.Revision // at which it was
	denied       bool              // by the model, when it was
	acknowledged bool
	refused      error // for certain
}

type read struct {
	served  bool
	refused error
}

func (p *process) submit(request *pb.InternalRaftRequest, user string) *write {
	c, h := p.c, &p.c.history
	who := p.Auth.Policy().Identity(user)
	request.Header = &pb.RequestHeader{Username: who.User, AuthRevision: who.Revision}
	w := &write{request: request, began: c.now, shownBefore: h.shown}
	proposal, err := p.Request(0, request)
	must(err)
	h.writes[request.Header.ID] = w
	done, err := p.Submit(c.clock(), proposal)
	if w.refused = err; err != nil {
		return w
	}
	if c.chance(c.loss) {
		p.Abandon(proposal, done)
		return w
	}
	p.await(func() bool {
		if len(done) == 0 {
			return false
		}
		if out := <-done; out.RequestID != 0 {
			h.acknowledged(w, out)
			p.finish(w, out)
		} else if !node.InDoubt(out.Err) {
			h.refused(w, out.Err)
		}
		return true
	})
	return w
}

// finish reads the old revision that a transaction asked for, after a compaction has had time to pass it.
func (p *process) finish(w *write, out machine.Outcome) {
	txn, isTxn := out.KV.(*mvcc.TxnResult)
	if !isTxn || out.Err != nil || !txn.Succeeded {
		return
	}
	p.after(p.c.upTo(4*tick), func() {
		if err := p.KV.Finish(txn); err != nil {
			failf("a transaction that was applied at revision %d fails: %v", out.Rev, err)
		}
		last := len(txn.Ops) - 1
		p.checkKeys(txn.Ops[last].(*mvcc.RangeResult), keyspace.Revision(w.request.Txn.Success[last].GetRequestRange().Revision))
	})
}

// newPut returns a put of a value that no other write has.
func (c *cluster) newPut(key, padding int) *pb.PutRequest {
	c.serial++
	return &pb.PutRequest{Key: keyOf(key), Value: fmt.Append(nil, c.serial, strings.Repeat(".", padding))}
}

func (p *process) put(padding int) *write {
	return p.submit(&pb.InternalRaftRequest{Put: p.c.newPut(p.c.rng.IntN(len(keys)), padding)}, auth.Root)
}

func (p *process) grant(ttl int64) (id int64, _ *write) {
	p.c.serial++
	id = int64(p.c.serial)
	p.c.leases = append(p.c.leases, id)
	return id, p.submit(&pb.InternalRaftRequest{LeaseGrant: &pb.LeaseGrantRequest{ID: id, TTL: ttl}}, auth.Root)
}

// recentLeases returns the last few that clients have asked for, whether or not they exist.
func (c *cluster) recentLeases() []int64 { return c.leases[max(0, len(c.leases)-3):] }

func (p *process) anyWrite() {
	c, key, view := p.c, p.c.rng.IntN(len(keys)), p.KV.View()
	request, user := &pb.InternalRaftRequest{}, oneOf(c.rng, auth.Root, auth.Root, auth.Root, limitedUser)
	switch n := c.rng.IntN(28); {
	case c.auth && c.chance(0.25):
		request, user = c.anyAuthRequest(), auth.Root
	case c.crowded && c.chance(0.25):
		request, user = c.anyWriteToTheCrowd(view), auth.Root
	case len(c.history.alarms) > 0 && c.chance(0.3):
		request = alarm(pb.AlarmRequest_DEACTIVATE, oneOf(c.rng, pb.AlarmType_NOSPACE, pb.AlarmType_CORRUPT))
	case c.chance(0.01):
		request = alarm(pb.AlarmRequest_ACTIVATE, oneOf(c.rng, pb.AlarmType_NOSPACE, pb.AlarmType_CORRUPT))
	case n < 2:
		request.Compaction = &pb.CompactionRequest{Revision: max(1, int64(view.Rev)-c.rng.Int64N(8))}
	case n < 5:
		request.DeleteRange = &pb.DeleteRangeRequest{Key: keyOf(key)}
	case n < 10:
		request.Txn = c.newTxn(view, key, key+2)
	case n < 12 || len(c.leases) == 0:
		p.grant(1 + c.rng.Int64N(2))
		return
	case n < 13:
		request.LeaseRevoke, user = &pb.LeaseRevokeRequest{ID: oneOf(c.rng, c.recentLeases()...)}, auth.Root
	case n < 16:
		request.Put, user = c.newPut(key, 0), auth.Root
		request.Put.Lease = oneOf(c.rng, c.recentLeases()...)
	default:
		request.Put = c.newPut(key, oneOf(c.rng, 0, 0, 30, 300))
	}
	p.submit(request, user)
}

func alarm(action pb.AlarmRequest_AlarmAction, kind pb.AlarmType) *pb.InternalRaftRequest {
	return &pb.InternalRaftRequest{Alarm: &pb.AlarmRequest{Action: action, Alarm: kind}}
}

// anyWriteToTheCrowd puts or deletes so many keys that the index splits and merges its nodes.
func (c *cluster) anyWriteToTheCrowd(view *mvcc.View) *pb.InternalRaftRequest {
	from := len(keys) + c.rng.IntN(crowd/2)
	to := from + crowd/4 + c.rng.IntN(crowd/4)
	if c.chance(0.4) {
		return &pb.InternalRaftRequest{DeleteRange: &pb.DeleteRangeRequest{Key: keyOf(from), RangeEnd: keyOf(oneOf(c.rng, to, keyCount))}}
	}
	return &pb.InternalRaftRequest{Txn: c.newTxn(view, from, to)}
}

// newTxn returns a compare-and-swap on some keys, which also reads an old revision.
func (c *cluster) newTxn(view *mvcc.View, from, to int) *pb.TxnRequest {
	txn := &pb.TxnRequest{Compare: []*pb.Compare{c.anyCompare(from, view.Rev)}}
	for key := from; key < to; key++ {
		txn.Success = append(txn.Success, &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: c.newPut(key, 0)}})
	}
	txn.Success = append(txn.Success, rangeOp(allKeys(c.anyRevision(view))))
	if c.chance(0.3) {
		txn.Failure = []*pb.RequestOp{{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: keyOf(from)}}}}
	}
	return txn
}

func (c *cluster) anyRevision(view *mvcc.View) keyspace.Revision {
	oldest := max(view.Compacted, 1)
	return oldest + keyspace.Revision(c.rng.Int64N(int64(view.Rev-oldest+1)))
}

// barrier calls then once a barrier has been passed, or has failed.
func (p *process) barrier(then func(error)) {
	c, began := p.c, p.c.now
	if c.readsByID && p.leads() && !p.Status().SoleVoter {
		p.ownRead(func(index raftlog.Index) {
			p.await(func() bool {
				passed := p.Applied().Index >= index
				if passed {
					then(nil)
				}
				return passed
			})
		})
		return
	}
	b := p.BeginBarrier()
	p.await(func() bool {
		passed, err := p.Passed(b, (c.now - began).duration())
		if passed || err != nil {
			then(err)
		}
		return passed || err != nil
	})
}

func (p *process) read() *read {
	r, h := &read{}, &p.c.history
	shownBefore := h.shown
	p.barrier(func(err error) {
		if r.refused = err; err == nil && p.Disputed() {
			r.refused = rpctypes.ErrGRPCCorrupt
		}
		if r.served = r.refused == nil; !r.served {
			return
		}
		rev := p.checkRange(0)
		if rev < shownBefore {
			failf("stale read: member %d serves revision %d to a read that began after %d was shown", p.id, rev, shownBefore)
		}
		h.show(p.id, rev)
		p.checkAnyQuery()
		p.checkLogins()
		p.c.mix(uint64(rev))
		p.c.seen["read served"]++
	})
	return r
}

// renew renews leases on a member that takes itself for the leader. It returns their TTLs once it has them.
func (p *process) renew(ids ...int64) (ttls *[]int64) {
	c, term, began := p.c, p.Leading(), p.c.now
	ttls = new([]int64)
	answer := func(r *node.Renewals) {
		*ttls = r.TTLs
		for i, ttl := range r.TTLs {
			c.history.renewed(c, ids[i], began, ttl)
		}
	}
	p.barrier(func(err error) {
		var renewals *node.Renewals
		if err == nil {
			renewals, err = p.Renew(c.clock(), term, ids)
		}
		if err != nil {
			return
		} else if answer(renewals); !renewals.Held() {
			return
		}
		proposal, err := p.Clearing(renewals)
		must(err)
		done, _ := p.Submit(c.clock(), proposal)
		p.await(func() bool {
			settled := len(done) > 0
			if settled && (<-done).Err == nil {
				p.Cleared(renewals)
				answer(renewals)
			}
			return settled
		})
	})
	return ttls
}

// timeToLive asks a member that takes itself for the leader. Its answer may be no less than a client has been promised.
func (p *process) timeToLive(id int64) {
	c, term, lease := p.c, p.Leading(), p.c.history.leases[id]
	if lease == nil {
		return
	}
	promised := lease.promised
	p.barrier(func(err error) {
		if err != nil {
			return
		}
		answer, err := p.TimeToLive(c.clock(), term, &pb.LeaseTimeToLiveRequest{ID: id, Keys: true})
		if err != nil || lease.ended != 0 {
			return
		}
		var attached [][]byte
		for key, held := range c.history.revisions[p.KV.View().Rev].leases {
			if held == id {
				attached = append(attached, keyOf(key))
			}
		}
		if c.now+millis(answer.TTL+1)*second < promised || !slices.EqualFunc(answer.Keys, attached, bytes.Equal) {
			failf("member %d says %v of a lease that holds %q and was promised until %d ms", p.id, answer, attached, promised)
		}
	})
}

func (p *process) changeMember(kind raftpb.ConfChangeType, id ID, promote bool) {
	_, _ = p.Submit(p.c.clock(), p.MemberChange(kind, membership.MemberChange{Member: peerRecord(id), IsPromote: promote}))
}

// add asks for a new member, which starts once the change is committed.
func (p *process) add(kind raftpb.ConfChangeType) {
	p.changeMember(kind, ID(len(p.c.members)+1), false)
}

func (c *cluster) membershipChanged(now *machine.Cluster) {
	c.history.membership = now
	next := ID(len(c.members) + 1)
	if _, added := now.Member(next); added || slices.Contains(now.Removed, next) {
		c.note("member added", next)
		m := c.newMember()
		m.create(nil, nil)
		m.start()
	}
}

// current returns the members that have not been removed.
func (c *cluster) current() []*member {
	return slices.DeleteFunc(slices.Clone(c.members), func(m *member) bool {
		_, listed := c.history.membership.Member(m.id)
		return slices.Contains(c.history.membership.Removed, m.id) || m.drawn && !listed
	})
}
