package offline

import (
	"iter"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
)

// doubts are the keys that may have been changed by writes which are lost, or which could not be
// applied. Each holds for the versions up to a revision, so a later write that is sure ends it.
type doubts struct {
	all    keyspace.Revision
	keys   map[string]keyDoubt
	spans  map[keyspace.Span]keyspace.Revision
	leases map[int64]keyspace.Revision
}

type keyDoubt struct {
	through keyspace.Revision
	put     bool // so the key may exist, even if no version of it is known
}

func newDoubts() *doubts {
	return &doubts{keys: map[string]keyDoubt{}, spans: map[keyspace.Span]keyspace.Revision{}, leases: map[int64]keyspace.Revision{}}
}

func (d *doubts) any() bool { return d.all > 0 || len(d.keys)+len(d.spans)+len(d.leases) > 0 }

// cast doubts all that r may change, in a state at rev.
func (d *doubts) cast(r *pb.InternalRaftRequest, rev keyspace.Revision) {
	if r.LeaseRevoke != nil {
		d.leases[r.LeaseRevoke.ID] = rev
	}
	for op := range operationsOf(r) {
		switch put, del := op.GetRequestPut(), op.GetRequestDeleteRange(); {
		case put != nil:
			d.keys[string(put.Key)] = keyDoubt{rev, true}
		case len(del.GetRangeEnd()) > 0:
			d.spans[keyspace.SpanOf(del.Key, del.RangeEnd)] = rev
		case del != nil:
			d.keys[string(del.Key)] = keyDoubt{rev, d.keys[string(del.Key)].put}
		}
	}
}

func (d *doubts) cover(kv keyspace.KeyValue) bool {
	through := max(d.all, d.keys[string(kv.Key)].through)
	if kv.Lease != 0 {
		through = max(through, d.leases[kv.Lease])
	}
	for span, rev := range d.spans {
		if rev > through && span.Contains(string(kv.Key)) {
			through = rev
		}
	}
	return kv.Mod <= through
}

// requestOf returns an empty request for an entry that holds none. The result is valid until the decoder's next use.
func requestOf(e *raftpb.Entry, decoder *raftlog.EntryDecoder) *pb.InternalRaftRequest {
	if r, err := decoder.Decode(e.Data); err == nil && e.GetType() == raftpb.EntryNormal {
		return r
	}
	return &pb.InternalRaftRequest{}
}

// operationsOf yields all that a request may do to keys by name.
func operationsOf(r *pb.InternalRaftRequest) iter.Seq[*pb.RequestOp] {
	txn := r.Txn
	if r.Put != nil {
		txn = &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: r.Put}}}}
	} else if r.DeleteRange != nil {
		txn = &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: r.DeleteRange}}}}
	}
	return keyspace.Operations(txn)
}

// unconditional reports whether a transaction, which may be nil, does the same whatever keys and leases there are.
func unconditional(txn *pb.TxnRequest) bool {
	for _, op := range txn.GetSuccess() {
		if !unconditionalPut(op.GetRequestPut()) || !unconditional(op.GetRequestTxn()) || op.GetRequestRange().GetRevision() != 0 {
			return false
		}
	}
	return len(txn.GetCompare()) == 0
}

func unconditionalPut(put *pb.PutRequest) bool {
	return put.GetLease() == 0 && !put.GetIgnoreValue() && !put.GetIgnoreLease()
}
