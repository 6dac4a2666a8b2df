//go:build linux

package bench

import (
	"flag"
	"net"
	"os"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/test/harness"
)

var pageAddress = flag.String("serve-page", "", "for BenchmarkCeiling's own child process: the address at which to serve")

// BenchmarkCeiling compares paged lists with a gRPC server that stores nothing, and answers every
// call with one page that is encoded already. No store could list faster on this machine.
func BenchmarkCeiling(b *testing.B) {
	if *pageAddress != "" {
		servePage(b)
	}
	list := workload{"list", "keys", 1, 2, lists}
	againstItself(b, "keys listed a second / by a ready-made page", rateOf,
		func() sample { return sample{perSecond: readyMadeRate(b, list.clients)} },
		func() sample { return list.measure(b, harness.Server(b)) })
}

// A pageCodec writes the page whatever it is given, and reads nothing.
type pageCodec struct{ page mem.SliceBuffer }

func (pageCodec) Name() string                           { return "proto" }
func (c pageCodec) Marshal(any) (mem.BufferSlice, error) { return mem.BufferSlice{c.page}, nil }
func (pageCodec) Unmarshal(mem.BufferSlice, any) error   { return nil }

func servePage(b *testing.B) {
	response := &pb.RangeResponse{}
	for i := range min(pageKeys, *keys) {
		response.Kvs = append(response.Kvs, &mvccpb.KeyValue{Key: podKey(i), Value: noise(*valueSize), CreateRevision: 1000, ModRevision: 1000, Version: 1})
	}
	page, err := proto.Marshal(response)
	harness.Check(b, err)
	listener, err := net.Listen("tcp", *pageAddress)
	harness.Check(b, err)
	b.Fatal(grpc.NewServer(grpc.ForceServerCodecV2(pageCodec{page}), grpc.WriteBufferSize(256<<10),
		grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
			if err := stream.RecvMsg(nil); err != nil {
				return err
			}
			return stream.SendMsg(response)
		})).Serve(listener))
}

func readyMadeRate(b *testing.B, clients int) float64 {
	address := harness.FreeAddr(b)
	defer harness.Spawn(b, harness.NewLog(b, "page"), os.Args[0], "-test.run=^$", "-test.bench=Ceiling", "-serve-page="+address,
		"-keys="+flag.Lookup("keys").Value.String(), "-value="+flag.Lookup("value").Value.String()).Kill()
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true), grpc.MaxCallRecvMsgSize(1<<30), grpc.ForceCodecV2(tallyCodec{})))
	harness.Check(b, err)
	defer func() { _ = conn.Close() }()
	harness.Check(b, conn.Invoke(harness.Within(harness.Patience), pb.KV_Range_FullMethodName, &pb.RangeRequest{}, &tally{}))
	do := func(int) (int, error) {
		page := &tally{field: kvsField}
		err := conn.Invoke(background, pb.KV_Range_FullMethodName, &pb.RangeRequest{Key: podsFrom, RangeEnd: podsTo}, page)
		return page.count, err
	}
	drive(b, clients, *length/4, do) // warm-up
	units, _ := drive(b, clients, *length, do)
	figure(b, "keys a second by a ready-made page", units/length.Seconds())
	return units / length.Seconds()
}
