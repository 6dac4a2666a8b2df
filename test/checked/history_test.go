package checked

import (
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

func TestCheckHistoryCatchesEachFault(t *testing.T) {
	kv := func(revision int64, value string) *mvccpb.KeyValue {
		return &mvccpb.KeyValue{Key: []byte("k"), ModRevision: revision, Value: []byte(value)}
	}
	read := func(began, ended, revision int64, saw *mvccpb.KeyValue) observation {
		return observation{began: time.Unix(began, 0), ended: time.Unix(ended, 0), key: "k", revision: revision, kv: saw}
	}
	write := func(began, ended, replaced int64, kv *mvccpb.KeyValue) observation {
		o := read(began, ended, kv.ModRevision, kv)
		o.wrote, o.replaced = true, replaced
		return o
	}
	a, b := kv(2, "a"), kv(3, "b")
	history := []*mvccpb.Event{{Kv: a}, {Kv: b}}
	for name, c := range map[string]struct {
		history  []*mvccpb.Event
		observed []observation
		want     string
	}{
		"read beside a write": {history, []observation{write(1, 4, 2, b), read(2, 5, 2, a), read(6, 7, 3, b)}, ""},
		"stale read":          {history, []observation{write(1, 2, 2, b), read(3, 4, 2, a)}, "served after"},
		"wrong value":         {history, []observation{read(1, 2, 3, a)}, "the history has"},
		"overwritten write":   {history, []observation{write(1, 2, 2, kv(3, "c"))}, "is lost"},
		"lost tail":           {history[:1], []observation{write(1, 2, 2, b)}, "then lost"},
		"false comparison":    {history, []observation{write(1, 2, 0, b)}, "false comparison"},
		"gap":                 {history[1:], nil, "has revision"},
	} {
		err := checkHistory(c.history, c.observed)
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
}
