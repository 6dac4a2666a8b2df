package checked

import (
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"
)

// An observation is one answered request: a write of kv, or a read that saw kv (nil: no such key).
type observation struct {
	began, ended time.Time
	revision     int64
	wrote        bool
	replaced     int64 // the mod revision that a write compared against
	key          string
	kv           *mvccpb.KeyValue
}

// checkHistory proves linearizability: revisions give the one order, so it is enough that
// every answer agrees with the history at its revision, and that revisions respect real time.
func checkHistory(history []*mvccpb.Event, observed []observation) error {
	for i, e := range history {
		if e.Kv.ModRevision != int64(i)+2 {
			return fmt.Errorf("event %d has revision %d", i, e.Kv.ModRevision)
		}
	}
	at := func(key string, revision int64) *mvccpb.KeyValue {
		for _, e := range slices.Backward(history[:revision-1]) {
			if string(e.Kv.Key) == key {
				return e.Kv
			}
		}
		return nil
	}
	byEnd := slices.SortedFunc(slices.Values(observed), func(a, b observation) int { return a.ended.Compare(b.ended) })
	slices.SortFunc(observed, func(a, b observation) int { return a.began.Compare(b.began) })
	var newest int64
	for _, o := range observed {
		for ; len(byEnd) > 0 && byEnd[0].ended.Before(o.began); byEnd = byEnd[1:] {
			newest = max(newest, byEnd[0].revision)
		}
		if o.revision < 1 || o.revision > int64(len(history))+1 {
			return fmt.Errorf("revision %d was served and then lost", o.revision)
		}
		switch kv := at(o.key, o.revision); {
		case o.revision < newest || o.wrote && o.revision == newest:
			return fmt.Errorf("revision %d was served after %d", o.revision, newest)
		case !o.wrote && !proto.Equal(kv, o.kv):
			return fmt.Errorf("a read at revision %d saw %v, the history has %v", o.revision, o.kv, kv)
		case o.wrote && (kv.GetModRevision() != o.revision || string(kv.GetValue()) != string(o.kv.Value)):
			return fmt.Errorf("the write acknowledged at revision %d is lost", o.revision)
		case o.wrote && at(o.key, o.revision-1).GetModRevision() != o.replaced:
			return fmt.Errorf("the write at revision %d passed a false comparison", o.revision)
		}
	}
	return nil
}
