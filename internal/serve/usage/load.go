package usage

import (
	"net/netip"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/internal/format/keyspace"
)

// A Client is who makes a call. It has no port, so that a client that reconnects stays the same.
type Client struct {
	User, Certificate string     // at most one is set
	Address           netip.Addr // zero for a unix socket, and within the process
}

// A Load is what one message, or a sum of them, asks of the member.
type Load struct {
	Reads, Writes, Others int64 // requests
	PutBytes, SentBytes   int64
}

func (l *Load) add(more Load) {
	l.Reads += more.Reads
	l.Writes += more.Writes
	l.Others += more.Others
	l.PutBytes += more.PutBytes
	l.SentBytes += more.SentBytes
}

// Weigh returns a request's load, and the key under which it is counted if it reads or writes.
func Weigh(request any) (key []byte, _ Load) {
	switch r := request.(type) {
	case nil:
		return nil, Load{}
	case *pb.RangeRequest:
		return r.Key, Load{Reads: 1}
	case *pb.PutRequest:
		return r.Key, Load{Writes: 1, PutBytes: putBytes(r)}
	case *pb.DeleteRangeRequest:
		return r.Key, Load{Writes: 1}
	case *pb.TxnRequest:
		return weighTxn(r)
	}
	return nil, Load{Others: 1}
}

func putBytes(r *pb.PutRequest) int64 { return int64(len(r.GetKey()) + len(r.GetValue())) }

// weighTxn counts a transaction once: under the first key that it may write, or else the first that it reads.
func weighTxn(r *pb.TxnRequest) (key []byte, load Load) {
	write := func(written []byte) {
		if load.Writes == 0 {
			key, load.Writes = written, 1
		}
	}
	for op := range keyspace.Operations(r) {
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestPut:
			write(op.RequestPut.GetKey())
			load.PutBytes += putBytes(op.RequestPut)
		case *pb.RequestOp_RequestDeleteRange:
			write(op.RequestDeleteRange.GetKey())
		case *pb.RequestOp_RequestRange:
			if key == nil {
				key = op.RequestRange.GetKey()
			}
		}
	}
	if key == nil && len(r.Compare) > 0 {
		key = r.Compare[0].Key
	}
	load.Reads = 1 - load.Writes
	return key, load
}
