// Package fuzztest holds the check that the fuzz targets of every parser share.
package fuzztest

import (
	"runtime"
	"testing"
)

// Bounded runs parse, and fails the test if that allocates more than an input of size bytes can
// explain, as a parser does that trusts a length in its input. It counts what the whole process
// allocates, so no other test may run beside it.
func Bounded(t testing.TB, size int, parse func()) {
	t.Helper()
	if used := allocated(parse); used > bound(size) {
		t.Fatalf("%d bytes of input took %d", size, used)
	}
}

// BoundedStateless is Bounded for a process whose background work may allocate meanwhile, as Pebble's may.
// It measures again after an excess, so parse must keep nothing from one call to the next.
func BoundedStateless(t testing.TB, size int, parse func()) {
	t.Helper()
	for range 2 {
		if allocated(parse) <= bound(size) {
			return
		}
	}
	Bounded(t, size, parse)
}

func bound(size int) uint64 {
	const (
		fixed   = 1 << 20 // read buffers, and the tables that libraries build on first use
		perByte = 100     // a message of two bytes becomes a struct
	)
	return fixed + perByte*uint64(size)
}

func allocated(parse func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	parse()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}
