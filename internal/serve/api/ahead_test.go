package api

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/state/lease"
	"github.com/plinthdb/plinth/internal/state/mvcc"
)

const coldPageKeys, coldValueBytes = 100, 10_000

// coldRows is a backend that makes up one key for each revision, and counts its reads.
type coldRows struct {
	mvcc.Backend
	reads    atomic.Int64
	failNext atomic.Bool
}

func (c *coldRows) Get(at keyspace.RevisionKey) ([]byte, error) {
	if c.reads.Add(1); c.failNext.Swap(false) {
		return nil, errors.New("too many open files")
	}
	return (&keyspace.KeyValue{Key: fmt.Appendf(nil, "k%03d", at.Rev), Value: make([]byte, coldValueBytes), Create: at.Rev, Mod: at.Rev, Version: 1}).Encode(), nil
}

// firstPage lists the first of three cold pages.
func firstPage(t *testing.T, limit memory.Limit) (*pagesAhead, *coldRows, *pb.RangeRequest, *mvcc.RangeResult) {
	leases, rows := lease.NewTable(1), &coldRows{}
	keys, loader := mvcc.NewWriter(leases, 0), mvcc.NewLoader(leases)
	for rev := range keyspace.Revision(3 * coldPageKeys) {
		at := keyspace.RevisionKey{Rev: rev + 2}
		value, _ := rows.Get(at)
		if err := loader.Add(schema.Row{Bucket: schema.BucketKey, Key: at.Append(nil), Value: value}); err != nil {
			t.Fatal(err)
		}
	}
	keys.Restore(loader, rows)
	request := &pb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l"), Limit: coldPageKeys}
	page, err := keys.Range(request)
	if err != nil {
		t.Fatal(err)
	}
	rows.reads.Store(0)
	size := func(r *pb.RangeRequest) cost { _, fetched := keys.Size(r); return cost{fetched: fetched} }
	return &pagesAhead{keys: keys.Reader, pool: memory.NewPool(limit.Pool()), cost: size, pages: map[pageName]*pageAhead{}}, rows, request, page
}

func TestNextPageIsReadOnceAndItsMemoryGivenBack(t *testing.T) {
	for _, end := range []string{"taken", "forgotten", "stopped"} {
		synctest.Test(t, func(t *testing.T) {
			ahead, rows, request, page := firstPage(t, 512<<20)
			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			go ahead.plan(request, page, aheadBytesMin)(ctx)
			synctest.Wait()
			if held, _ := ahead.pool.Usage(memory.Ahead); held < coldPageKeys*coldValueBytes || ahead.plan(request, page, aheadBytesMin) != nil {
				t.Fatalf("%s: %d bytes are charged for the page, or it would be read twice", end, held)
			}
			wantReads := int64(2 * coldPageKeys)
			switch end {
			case "taken":
				wantReads = coldPageKeys
			case "forgotten":
				time.Sleep(aheadKeptFor)
			default:
				stop()
			}
			synctest.Wait()
			next := page.NextPage(request)
			second, err := ahead.keys.RangeUsing(next, ahead.take(next))
			synctest.Wait()
			if held, _ := ahead.pool.Usage(memory.Ahead); err != nil || len(second.KVs) != coldPageKeys || rows.reads.Load() != wantReads || held != 0 {
				t.Errorf("%s: %d reads, want %d; %d bytes are still held; %v", end, rows.reads.Load(), wantReads, held, err)
			}
		})
	}
}

func TestPageThatFailedAheadLeavesNoHoles(t *testing.T) {
	ahead, rows, request, page := firstPage(t, 512<<20)
	rows.failNext.Store(true)
	go ahead.plan(request, page, aheadBytesMin)(t.Context())
	next := page.NextPage(request)
	second, err := ahead.keys.RangeUsing(next, ahead.take(next))
	if err != nil || slices.ContainsFunc(second.KVs, func(kv []byte) bool { return len(kv) < coldValueBytes }) {
		t.Errorf("keys would be left out, with the error %v", err)
	}
}

func TestNothingIsReadAheadWithoutRoomOrGain(t *testing.T) {
	ahead, _, request, page := firstPage(t, 512<<20)
	if ahead.plan(request, page, aheadBytesMin-1) != nil || ahead.plan(request, page, ahead.pool.Ceiling(memory.Ahead)+1) != nil {
		t.Error("a page that is too small or too large would be read ahead")
	}
	if page.More = false; ahead.plan(request, page, aheadBytesMin) != nil {
		t.Error("a page after the last would be read ahead")
	}
}
