package mvcc

import (
	"bytes"
	"errors"
	"fmt"
	"testing"
	"unsafe"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/internal/state/index"
)

// put writes a key through to the backend, without the model.
func (r *rig) put(key string, size int) {
	if _, err := r.keys.Put(&pb.PutRequest{Key: []byte(key), Value: bytes.Repeat([]byte(key[:1]), size)}); err != nil {
		r.t.Fatal(err)
	}
	r.publish()
	r.writeBehind(0)
}

func (r *rig) inMemory(key string) bool {
	return r.keys.View().tree.Get(key).At(index.Latest).Data() != nil
}

func (r *rig) get(request *pb.RangeRequest) *RangeResult {
	result, err := r.keys.Range(request)
	if err != nil {
		r.t.Fatal(err)
	}
	return result
}

func TestNothingLeavesWhileTheDataFitsAndFreedMemoryIsReused(t *testing.T) {
	const memory = 8 << 20
	r := newRig(t, 0)
	r.keys.SetMemory(memory)
	// Each round leaves a tenth of its values behind, between those of the next size.
	for _, size := range []int{300, 900, 2000, 5000, 12_000, 20_000, 700} {
		count := memory / 4 / size
		for i := range count {
			r.put(fmt.Sprintf("k%d %v %d", size, i%10 == 0, i), size)
		}
		r.keys.DeleteRange(&pb.DeleteRangeRequest{Key: fmt.Append(nil, "k", size, " false"), RangeEnd: fmt.Append(nil, "k", size, " g")})
		r.put("x", 1)
		for r.publish(); r.keys.Trim(); {
		}
		view := r.keys.View()
		if !r.keys.Warm() || r.keys.CacheBytes() > view.CurrentBytes*3/2+1<<20 {
			t.Fatalf("after values of %d bytes the cache holds %d for %d; whole: %v", size, r.keys.CacheBytes(), view.CurrentBytes, r.keys.Warm())
		}
	}
}

func TestHotKeysOutlastListsAndLoads(t *testing.T) {
	const memory = 1 << 20
	r := newRig(t, 0)
	r.keys.SetMemory(memory)
	r.put("hot", 1000)
	for i := range 2000 {
		if r.put(fmt.Sprint("k", i), 2000); i%50 == 0 {
			r.get(&pb.RangeRequest{Key: []byte("hot")})
		}
	}
	if r.keys.Fold(1000); !r.keys.View().tree.Get("k0").At(index.Latest).StandIn() {
		t.Fatal("a cold key was not folded")
	}
	all := r.get(&pb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l")})
	if len(all.KVs) != 2000 || !r.inMemory("hot") || r.inMemory("k0") || r.keys.CacheBytes() > memory {
		t.Fatalf("a list of %d left the hot key %v, a cold key %v, and %d bytes", len(all.KVs), r.inMemory("hot"), r.inMemory("k0"), r.keys.CacheBytes())
	}
	if r.get(&pb.RangeRequest{Key: []byte("k0")}); !r.inMemory("k0") {
		t.Error("a get did not bring its value back")
	}

	r.keys.SetMemory(16 * memory)
	r.publish()
	if r.warmUp(); !r.keys.Warm() || !r.inMemory("k1") {
		t.Error("the values did not come back once they fitted")
	}
}

func TestWriterNeverGuessesAColdValue(t *testing.T) {
	r := newRig(t, 0)
	r.put("k", 10)
	r.reload()
	r.backend.closed = true
	put := &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte("k"), PrevKv: true}}}
	swap := &pb.TxnRequest{Compare: []*pb.Compare{{Key: []byte("k"), Target: pb.Compare_MOD, TargetUnion: &pb.Compare_ModRevision{ModRevision: 2}}}, Success: []*pb.RequestOp{put}}
	result, err := r.keys.Txn(swap, true)
	if err != nil || r.keys.Err() != nil || !result.Succeeded || !errors.Is(r.keys.Finish(result), errClosed) {
		t.Fatalf("only the caller should have needed the disk: %v, %v", err, r.keys.Err())
	}

	r.publish()
	r.backend.closed = false
	r.reload()
	r.backend.closed = true
	if _, _ = r.keys.Txn(&pb.TxnRequest{Compare: []*pb.Compare{{Key: []byte("k"), Target: pb.Compare_VALUE}}}, false); !errors.Is(r.keys.Err(), errClosed) {
		t.Fatalf("a comparison of a value that cannot be read gave %v", r.keys.Err())
	}
}

func TestValuesComeBackAfterARestartIfTheyOnlyJustFit(t *testing.T) {
	r := newRig(t, 0)
	for i := range 2000 {
		r.put(fmt.Sprint("k", i), 1000)
	}
	view := r.keys.View()
	r.keys.SetMemory(view.IndexBytes + view.CurrentBytes*9/8)
	r.reload()
	if r.warmUp(); !r.keys.Warm() {
		t.Error("the values stayed on the disk, though they were all in memory before")
	}
}

func TestAStoreThatNearlyFitsIsNotReadOverAndOver(t *testing.T) {
	r := newRig(t, 0)
	for i := range 200 {
		r.put(fmt.Sprint("k", i), 13_200) // four to a slab, which leaves a fifth of it empty
	}
	r.keys.SetMemory(r.keys.View().CurrentBytes * 9 / 8)
	r.reload()
	passes := 0
	for range 1000 {
		if r.warmUp(); r.keys.warming.next > 0 {
			passes, r.keys.warming.next = passes+1, 0
		}
	}
	if r.keys.Warm() || passes == 0 || passes > 10 {
		t.Fatalf("%d passes through the backend; all in memory: %v", passes, r.keys.Warm())
	}
	r.keys.SetMemory(1 << 30)
	r.publish()
	if r.warmUp(); !r.keys.Warm() {
		t.Error("the values did not come back once there was ample room")
	}
}

func TestTheOldStateMakesRoomForASnapshot(t *testing.T) {
	const memory = 2 << 20
	r := newRig(t, 0)
	r.keys.SetMemory(memory)
	for i := range 4000 {
		r.put(fmt.Sprint("k", i), 500)
	}
	old := r.keys.View()
	r.reload()
	loaded := r.keys.View()
	if held := old.IndexBytes + old.cache.Bytes() + loaded.IndexBytes; held > memory+2*roomStepBytes {
		t.Errorf("both states together took %d bytes of %d", held, memory)
	}
	if unsafe.StringData(old.tree.Get("k100").Key) != unsafe.StringData(loaded.tree.Get("k100").Key) {
		t.Error("each index has its own copy of a key")
	}
}

func TestTrimEndsWhenOnlyTheNewestSlabIsWorthPacking(t *testing.T) {
	r := newRig(t, 0)
	for i := range 64 * 24 {
		r.put(fmt.Sprintf("k%v %04d", i%64 < 10, i), 980)
	}
	r.keys.DeleteRange(&pb.DeleteRangeRequest{Key: []byte("ktrue"), RangeEnd: []byte("l")})
	for range 60 {
		r.put("x", 980)
		r.publish()
		for steps := 0; r.keys.Trim(); steps++ {
			if steps > 1000 {
				t.Fatal("the cache goes round its slabs for ever")
			}
		}
	}
}

func TestCacheGivesWayToTheCollectorOnlyIfTheValuesDoNotFit(t *testing.T) {
	for _, c := range []struct{ index, current, want int64 }{{400, 1200, 1200}, {400, 1250, 1150}, {400, 30_000, 1000}, {1400, 30_000, 100}} {
		if got := cacheBudget(1600, c.index, c.current); got != c.want {
			t.Errorf("an index of %d and values of %d in 1600: a cache of %d, want %d", c.index, c.current, got, c.want)
		}
	}
}
