package harness

import pb "go.etcd.io/etcd/api/v3/etcdserverpb"

// PutOp wraps a put for a transaction.
func PutOp(r *pb.PutRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: r}}
}

// RangeOp wraps a range for a transaction.
func RangeOp(r *pb.RangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
}

// CreateWatch wraps a watch for a stream.
func CreateWatch(r *pb.WatchCreateRequest) *pb.WatchRequest {
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: r}}
}

// Update is the transaction with which Kubernetes changes an object.
func Update(key, value []byte, modRevision int64) *pb.TxnRequest {
	return &pb.TxnRequest{
		Compare: []*pb.Compare{{Key: key, Target: pb.Compare_MOD, TargetUnion: &pb.Compare_ModRevision{ModRevision: modRevision}}},
		Success: []*pb.RequestOp{PutOp(&pb.PutRequest{Key: key, Value: value})},
		Failure: []*pb.RequestOp{RangeOp(&pb.RangeRequest{Key: key})},
	}
}
