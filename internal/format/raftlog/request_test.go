package raftlog

import (
	"bytes"
	"errors"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/fuzztest"
	"github.com/plinthdb/plinth/internal/format/protofield"
)

func encodeText(t testing.TB, m proto.Message, text string) []byte {
	t.Helper()
	if err := prototext.Unmarshal([]byte(text), m); err != nil {
		t.Fatal(err)
	}
	data, err := proto.Marshal(m)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// The first three are what Kubernetes sends.
var txnTexts = []string{
	`compare {target: MOD key: "k" mod_revision: 0} success {request_put {key: "k" value: "v" lease: 7}}`,
	`compare {target: MOD key: "k" mod_revision: 9} success {request_put {key: "k" value: "v"}} failure {request_range {key: "k"}}`,
	`compare {target: MOD key: "k" mod_revision: 9} success {request_delete_range {key: "k"}} failure {request_range {key: "k"}}`,
	`compare {result: LESS key: "k" version: -1} compare {target: CREATE key: "k" create_revision: 3} failure {request_range {key: "a" range_end: "b" limit: 1 revision: 2}}`,
	`compare {target: VALUE key: "k" range_end: "l" value: "v"} success {request_txn {success {}}} success {request_range {key: "k" count_only: true}}`,
}

func TestKubernetesWritesAreCanonical(t *testing.T) {
	for _, text := range txnTexts[:3] {
		if !canonicalTxn(encodeText(t, &pb.TxnRequest{}, text), &pb.TxnRequest{}, &parts{}) {
			t.Errorf("left to the library: %s", text)
		}
	}
}

// FuzzRequest reads its input as an entry and as each kind of write, and compares with the library.
func FuzzRequest(f *testing.F) {
	const put = `key: "k" value: "v" lease: -5 prev_kv: true ignore_value: true ignore_lease: true`
	for _, text := range txnTexts {
		f.Add(encodeText(f, &pb.TxnRequest{}, text))
		f.Add(encodeText(f, &pb.InternalRaftRequest{}, `header {ID: 1 username: "u" auth_revision: 2} txn {`+text+`}`))
	}
	f.Add(encodeText(f, &pb.PutRequest{}, put))
	f.Add(encodeText(f, &pb.InternalRaftRequest{}, `header {ID: 1} put {`+put+`}`))
	f.Add(encodeText(f, &pb.InternalRaftRequest{}, `ID: 4 lease_grant {TTL: 5}`))
	f.Add(encodeText(f, &pb.DeleteRangeRequest{}, `key: "a" range_end: "b" prev_kv: true`))
	f.Add([]byte("\x12\x01v\x0a\x01k\x0a\x01j")) // out of order, and repeated
	f.Add([]byte("\x0a\x01k\x10\x01"))           // a value of the wrong type
	f.Add([]byte("\x0a\x05k"))
	f.Add([]byte("\x0a\x01a\x12\x00"))                 // a range_end that is present and empty
	f.Add([]byte("\x12\x07\x1a\x05\x0a\x01a\x12\x00")) // the same in a transaction
	f.Add([]byte("\x0a\x81\x00a\x18\x00"))             // a padded length, and a zero
	f.Add([]byte("\x0a\x01a\x18\x02"))                 // a true that is not one
	f.Add(protofield.AppendBytes([]byte("\x0a\x01k"), 99, make([]byte, 1000)))
	f.Add([]byte("\x0a\x80\x80\x80\x20")) // a length of 64 MiB

	var decoder EntryDecoder // shared, so that what one input leaves in it would show in the next
	f.Fuzz(func(t *testing.T, data []byte) {
		want := &pb.InternalRaftRequest{}
		wantErr := proto.Unmarshal(data, want)
		var got *pb.InternalRaftRequest
		var err error
		fuzztest.Bounded(t, len(data), func() { got, err = decoder.Decode(data) })
		if (err == nil) != (wantErr == nil) || err == nil && !proto.Equal(got, want) {
			t.Fatalf("the entry is %v (%v), want %v (%v)", got, err, want, wantErr)
		}
		if elementsLeft(data, len(data)/2) < 0 {
			t.Fatal("more elements were counted than the input can hold")
		}
		checkWrite(t, data, func(r *pb.PutRequest) *pb.InternalRaftRequest { return &pb.InternalRaftRequest{Put: r} })
		checkWrite(t, data, func(r *pb.TxnRequest) *pb.InternalRaftRequest { return &pb.InternalRaftRequest{Txn: r} })
		checkWrite(t, data, func(r *pb.DeleteRangeRequest) *pb.InternalRaftRequest {
			return &pb.InternalRaftRequest{DeleteRange: r}
		})
	})
}

func checkWrite[Request any, Pointer interface {
	*Request
	proto.Message
}](t *testing.T, data []byte, wrap func(Pointer) *pb.InternalRaftRequest) {
	got, want := Pointer(new(Request)), Pointer(new(Request))
	wantErr := proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(data, want)
	sent := bytes.Clone(data)
	var write Write
	var err error
	fuzztest.Bounded(t, len(data), func() {
		write, err = DecodeWrite(mem.BufferSlice{mem.SliceBuffer(sent[:len(sent)/2]), mem.SliceBuffer(sent[len(sent)/2:])}, got, len(data))
	})
	if (err == nil) != (wantErr == nil) {
		t.Fatalf("decoding a %T gave %v, want %v", got, err, wantErr)
	} else if err != nil {
		return
	}
	clear(sent) // gRPC uses its buffers again
	entry, err := write.Entry(1<<63, "üser", 3)
	logged, wantLogged := &pb.InternalRaftRequest{}, wrap(want)
	wantLogged.Header = &pb.RequestHeader{ID: 1 << 63, Username: "üser", AuthRevision: 3}
	if err != nil || proto.Unmarshal(entry, logged) != nil || !proto.Equal(logged, wantLogged) || !proto.Equal(got, want) {
		t.Fatalf("decoded %v and logged %v (%v), want %v", got, logged, err, wantLogged)
	}
	// Only on the library's own encoding do all members' decoders agree.
	if canonical, err := proto.Marshal(wrap(want)); err != nil || !bytes.Equal(write, canonical) || cap(write) > len(write)+64 {
		t.Fatalf("the write is %x in a buffer of %d bytes, want %x (%v)", write, cap(write), canonical, err)
	}
}

func TestElementsAreCountedAtEveryDepthBeforeAnyIsDecoded(t *testing.T) {
	put := &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte("k"), Value: []byte("\x22\x02\x0a\x00")}}}
	inner := &pb.TxnRequest{Compare: []*pb.Compare{{}, {}}, Failure: []*pb.RequestOp{put}}
	nested := &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: inner}}
	data, _ := proto.Marshal(&pb.TxnRequest{Compare: []*pb.Compare{{}}, Success: []*pb.RequestOp{put, nested}, Failure: []*pb.RequestOp{nested}})
	const elements = 10
	sent := mem.BufferSlice{mem.SliceBuffer(append([]byte("\x48\x01\x4a\x00"), data...))} // after two unknown fields
	if _, err := DecodeWrite(sent, &pb.TxnRequest{}, elements); err != nil {
		t.Errorf("at the limit: %v", err)
	}
	got := &pb.TxnRequest{}
	if _, err := DecodeWrite(sent, got, elements-1); !errors.Is(err, ErrTooManyElements) || proto.Size(got) > 0 {
		t.Errorf("past the limit: decoded %v (%v)", got, err)
	}
}

func TestEntryRefusesANameThatNoMemberCouldDecode(t *testing.T) {
	if _, err := Write(nil).Entry(1, "\xff", 1); err == nil {
		t.Error("the name was taken")
	}
}
