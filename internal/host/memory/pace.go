package memory

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

const (
	looksPerSecond = 20
	// busyBytesPerSecond is the rate of allocation at which the least headroom lasts only two seconds.
	busyBytesPerSecond = 32 << 20
)

// Govern sets the collector's pace until ctx ends. It affects the whole process, so it is for main.
//
// Go's default lets the heap double between collections, which is too seldom for a large store and
// too often for a small one.
func (l Limit) Govern(ctx context.Context) {
	debug.SetMemoryLimit(l.heap())
	if os.Getenv("GOGC") != "" {
		return
	}
	var load allocationLoad
	for percent := 0; ctx.Err() == nil; time.Sleep(time.Second / looksPerSecond) {
		samples := []metrics.Sample{{Name: "/gc/scan/heap:bytes"}, {Name: "/gc/heap/allocs:bytes"}}
		metrics.Read(samples)
		busy := load.look(int64(samples[1].Value.Uint64()), Collections())
		if next := l.headroomPercent(Live(), int64(samples[0].Value.Uint64()), busy); next != percent {
			percent = next
			debug.SetGCPercent(percent)
		}
	}
}

// An allocationLoad tells from the rate of allocation whether the member is busy.
//
// A member stops being busy only just after a collection. At any other time the heap may already be
// past the smaller headroom, and then every request that allocates would wait for a whole collection.
type allocationLoad struct {
	totals      [looksPerSecond]int64 // the bytes ever allocated, at each look of the last second
	oldest      int                   // in totals
	collections uint64                // at the last look
	busy        bool
}

func (a *allocationLoad) look(allocated int64, collections uint64) (busy bool) {
	if allocated-a.totals[a.oldest] >= busyBytesPerSecond {
		a.busy = true
	} else if collections != a.collections {
		a.busy = false
	}
	a.totals[a.oldest], a.oldest, a.collections = allocated, (a.oldest+1)%looksPerSecond, collections
	return a.busy
}

// headroomPercent says how far the heap may grow between collections. A collection costs by the
// bytes that hold pointers, and values hold none, so a store of large values needs little.
// A busy member gets more if memory is plentiful, since collecting would be a tenth of its work.
func (l Limit) headroomPercent(live, scanned int64, busy bool) int {
	live = max(live, 16<<20)
	least := min(max(live, 64<<20), 128<<20) // or a small heap is collected many times a second under load
	most := max(min(live/2, 512<<20), live*3/10)
	if busy {
		least, most = max(least, min(int64(l)/16, 8*scanned, 256<<20)), live
	}
	return int(100 * max(least, live/10, min(4*scanned, most)) / live)
}
