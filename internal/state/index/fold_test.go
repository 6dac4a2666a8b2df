package index

import (
	"fmt"
	"math"
	"runtime"
	"strings"
	"testing"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
)

func (w *Writer) foldAll(more bool) (folded int) {
	_, folded = w.Fold(math.MaxInt, more)
	return folded
}

func TestAFoldedKeySaysTheSame(t *testing.T) {
	w, want := NewWriter(), map[string]*Version{}
	for i, o := range []schema.Outline{
		{Create: 2, Version: 1},
		{Create: 1, Version: math.MaxInt64, Size: schema.SizeMax, Digest: math.MaxUint64},
		{Create: math.MaxInt64, Version: -1, Size: 1, Digest: 1},
	} {
		key := strings.Repeat("k", i*foldedKeyBytesMax/2)
		want[key] = NewVersion(keyspace.RevisionKey{Rev: 2 << (30 * i), Sub: math.MaxUint32 >> i}, &o)
		w.Add(nil, []byte(key), want[key])
	}
	if folded := w.foldAll(true); folded != len(want) {
		t.Fatalf("%d keys were folded", folded)
	}
	describe := func(v *Version) string {
		return fmt.Sprint(v.RowKey(), v.Create, v.Number, v.Lease, v.Digest, v.Size(), string(v.Data()))
	}
	for key, v := range want {
		standIn := w.Get(key).At(Latest)
		own := w.Unfolder().Own([]byte(key), standIn)
		if describe(standIn) != describe(v) || describe(own) != describe(v) || w.Get(key).At(Latest) != own {
			t.Errorf("%s became %s, and then %s", describe(v), describe(standIn), describe(own))
		}
		if v.OfferData([]byte{1}) || standIn.OfferData([]byte{1}) || !own.OfferData([]byte{1}) {
			t.Errorf("a value for revision %d went to the wrong version", v.Rev)
		}
	}
}

func TestOnlyPlainColdKeysAreFolded(t *testing.T) {
	w := NewWriter()
	add := func(key string, o schema.Outline) *Version {
		v := NewVersion(keyspace.RevisionKey{Rev: 2}, &o)
		w.Add(w.Get(key), []byte(key), v)
		return v
	}
	plain := schema.Outline{Version: 1, Size: 1}
	add("plain", plain)
	add("leased", schema.Outline{Version: 1, Lease: 1})
	add("deleted", schema.Outline{})
	add("twice", plain)
	add("twice", plain)
	add("warm", plain).SetData([]byte{1})
	add("being read", plain).Use()
	add(strings.Repeat("k", foldedKeyBytesMax+1), plain)
	if folded := w.foldAll(true); folded != 1 || !w.Get("plain").At(Latest).StandIn() {
		t.Fatalf("%d keys were folded", folded)
	}
	if worked, _ := w.Fold(1, true); worked {
		t.Error("a round began though nothing had changed")
	}
}

func TestFoldingLeavesFewObjectsAndUnfoldingNoWaste(t *testing.T) {
	const keys = 50_000
	heap := func() (objects, bytes int64) {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapObjects), int64(stats.HeapAlloc)
	}
	key := func(i int) []byte { return fmt.Appendf(nil, "/registry/pods/namespace-%d/pod-%d", i%100, i*7919%keys) }
	objectsBefore, bytesBefore := heap()
	w := NewWriter()
	for i := range keys {
		w.Add(nil, key(i), NewVersion(keyspace.RevisionKey{Rev: keyspace.Revision(i + 2)}, &schema.Outline{Version: 1}))
	}
	w.foldAll(true)
	if objects, bytes := heap(); objects-objectsBefore > keys/2 || bytes-bytesBefore > w.Bytes()-w.SparedBytes()*3/4 {
		t.Errorf("%d folded keys take %d objects, and %d bytes of the %d that are set aside", keys, objects-objectsBefore, bytes-bytesBefore, w.Bytes())
	}
	for i := range keys {
		w.Unfold(w.Find(key(i)))
	}
	w.foldAll(false)
	if _, bytes := heap(); bytes-bytesBefore > w.Bytes() || w.SparedBytes() != 0 {
		t.Errorf("unfolded again they take %d bytes of %d", bytes-bytesBefore, w.Bytes())
	}
	w.Audit()
}

func TestRoundsCostNoMoreThanTheChangesBesideDeletedKeys(t *testing.T) {
	const deleted, updates = 20_000, 100
	w, rev := NewWriter(), keyspace.Revision(1)
	change := func(i int, number int64) {
		key := fmt.Append(nil, i)
		rev++
		w.Add(w.Unfold(w.Find(key)), key, NewVersion(keyspace.RevisionKey{Rev: rev}, &schema.Outline{Version: number}))
	}
	for i := range deleted {
		change(i, 1)
		change(i, 0)
	}
	w.foldAll(true)
	leaves := 0
	for range updates {
		change(deleted, 1)
		for worked, _ := w.Fold(1, true); worked; worked, _ = w.Fold(1, true) {
			leaves++
		}
	}
	if leaves > updates*keysPerChange {
		t.Errorf("%d updates took rounds through %d leaves", updates, leaves)
	}
}
