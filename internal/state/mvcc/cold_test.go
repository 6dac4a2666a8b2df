package mvcc

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// Answers that are still being sent must not change, whatever is read ahead, rewritten or recycled beside them.
func TestPagesOfColdValuesShareNoMemory(t *testing.T) {
	const keys = 300
	for seed := range uint64(3) {
		r, random, want := newRig(t, 0), rand.New(rand.NewPCG(seed, 0)), map[string][]byte{}
		r.keys.SetMemory(1)
		put := func(i int) {
			key := fmt.Sprintf("k%03d", i)
			size := []int{0, 20_000, 30_000, 40_000, lentBytesMax - 30 + random.IntN(60)}[random.IntN(5)]
			want[key] = bytes.Repeat([]byte{byte(random.Uint32()), byte(i)}, size/2)
			if _, err := r.keys.Put(&pb.PutRequest{Key: []byte(key), Value: want[key]}); err != nil {
				t.Fatal(err)
			}
			r.publish()
			r.writeBehind(0)
		}
		for i := range keys {
			put(i)
		}
		var sending *RangeResult
		var sent [][]byte
		var ahead *RangeResult
		recycled := 0
		for request := (&pb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l")}); request != nil; request = sending.NextPage(request) {
			request.Limit = []int64{50, 50, 35}[random.IntN(3)]
			page, err := r.keys.RangeUsing(request, ahead)
			if err != nil {
				t.Fatal(err)
			}
			if next := page.NextPage(request); next != nil {
				ahead = r.get(next)
			}
			if sending != nil {
				for i, kv := range decodeAll(sending.KVs...) {
					if !bytes.Equal(kv.Value, sent[i]) {
						t.Fatalf("seed %d: %s changed while it was being sent", seed, kv.Key)
					}
				}
				if recycle := sending.Recycler(); recycle != nil {
					recycle()
					recycled++
				}
			}
			sending, sent = page, nil
			for _, kv := range decodeAll(page.KVs...) {
				if sent = append(sent, want[string(kv.Key)]); !bytes.Equal(kv.Value, want[string(kv.Key)]) {
					t.Fatalf("seed %d: %s has a wrong value", seed, kv.Key)
				}
			}
			for range random.IntN(20) {
				put(random.IntN(keys))
			}
		}
		if recycled == 0 {
			t.Fatalf("seed %d: no page had blocks", seed)
		}
	}
}
