// Package memory owns the process's memory limit, and how it is shared. The index takes what the keys
// need, requests draw on one pool, and whatever is left caches values.
package memory

import (
	"runtime/debug"
	"runtime/metrics"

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
