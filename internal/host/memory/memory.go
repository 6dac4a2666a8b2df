// Package memory owns the process's memory limit, and how it is shared. The index takes what the keys
// need, requests draw on one pool, and whatever is left caches values.
package memory

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// A Limit is the bytes that the process may use.
type Limit int64

// Detect returns the least of the machine's memory, the cgroup's limit and GOMEMLIMIT.
func Detect() Limit {
	limit := uint64(debug.SetMemoryLimit(-1))
	for _, source := range []memlimit.Provider{memlimit.FromSystem, memlimit.FromCgroup} {
		if bytes, err := source(); err == nil {
			limit = min(limit, bytes)
		}
	}
	return Limit(limit)
}

// fixedBytes is what a member needs with an empty store: the binary, the backend's buffers, stacks.
const fixedBytes = 64 << 20

func (l Limit) spare() int64 { return max(int64(l)-fixedBytes, int64(l)/4) }

// IndexMax returns how large the index may grow. Deleting a key costs a little over half of what the
// key does, so this leaves room for one entry that deletes them all.
func (l Limit) IndexMax() int64 { return max(l.heap()-fixedBytes, l.heap()/4) * 55 / 100 }

// ForStore returns what the index and the cache may take together, while all else takes others.
// It always leaves some room for all else, so that a burst of requests need not evict anything.
func (l Limit) ForStore(others int64) int64 {
	return max(l.LiveMax()-max(others, min(l.spare()/5, 256<<20)), l.LiveMax()/16)
}

// Backlog returns the default for how far a member may run ahead of its disk.
func (l Limit) Backlog() int64 { return min(256<<20, l.spare()/8) }

// Streams returns the default for the calls that one connection may have open. A call whose small
// answer has not been read holds about 8 KiB, so a client that stops reading holds at most an eighth.
func (l Limit) Streams() uint32 { return uint32(min(max(l.spare()/8/(8<<10), 1024), 32768)) }

// Journal returns how much of the latest changes a member keeps for its backup.
func (l Limit) Journal() int64 { return min(64<<20, l.spare()/16) }

// Recent returns the budget for superseded values.
func (l Limit) Recent() int64 { return min(16<<20, l.spare()/32) }

// heap returns the runtime's soft limit. The rest is for what the runtime does not count, such as the binary.
func (l Limit) heap() int64 { return max(int64(l)*9/10-32<<20, int64(l)/2) }

// LiveMax returns how much may be live before the collector has too little room to work in.
func (l Limit) LiveMax() int64 { return l.heap() / 4 * 3 }

// Exhausted reports whether more than LiveMax is live.
func (l Limit) Exhausted() bool { return Live() > l.LiveMax() }

// Live returns the bytes that the last collection found in use, and those of the goroutines' stacks.
func Live() int64 {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	metrics.Read(samples)
	return int64(samples[0].Value.Uint64() + samples[1].Value.Uint64())
}

// Collections returns how many times Live has been measured.
func Collections() uint64 {
	samples := []metrics.Sample{{Name: "/gc/cycles/total:gc-cycles"}}
	metrics.Read(samples)
	return samples[0].Value.Uint64()
}

// Govern sets the collector's pace until ctx ends. It affects the whole process, so it is for main.
//
// Go's default lets the heap double between collections, which is too seldom for a large store and
// too often for a small one.
func (l Limit) Govern(ctx context.Context) {
	debug.SetMemoryLimit(l.heap())
	if os.Getenv("GOGC") != "" {
		return
	}
	const looksPerSecond = 20
	var allocated [looksPerSecond]int64 // the total at each of the last looks
	for look, percent := 0, 0; ctx.Err() == nil; look = (look + 1) % looksPerSecond {
		samples := []metrics.Sample{{Name: "/gc/scan/heap:bytes"}, {Name: "/gc/heap/allocs:bytes"}}
		metrics.Read(samples)
		scanned, total := int64(samples[0].Value.Uint64()), int64(samples[1].Value.Uint64())
		busy := total-allocated[look] >= busyBytesPerSecond
		allocated[look] = total
		if next := l.headroomPercent(Live(), scanned, busy); next != percent {
			percent = next
			debug.SetGCPercent(percent)
		}
		time.Sleep(time.Second / looksPerSecond)
	}
}

// busyBytesPerSecond is the rate of allocation at which the least headroom lasts only two seconds.
const busyBytesPerSecond = 32 << 20

// headroomPercent says how far the heap may grow between collections. A collection costs by the
// bytes that hold pointers, and values hold none, so a store of large values needs little.
// A busy member gets more if memory is plentiful, since collecting would be a tenth of its work.
func (l Limit) headroomPercent(live, scanned int64, busy bool) int {
	live = max(live, 16<<20)
	least := min(max(live, 64<<20), 128<<20) // or a small heap is collected many times a second under load
	if busy {
		least = max(least, min(int64(l)/16, 8*scanned, 256<<20))
	}
	most := max(min(live/2, 512<<20), live*3/10)
	return int(100 * max(least, live/10, min(4*scanned, most)) / live)
}
