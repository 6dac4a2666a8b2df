// Package cores keeps a member's background work from shutting its clients out of a small machine.
//
// Go runs one goroutine for each core, and while all of them are busy it looks at the network only
// every ten milliseconds. A compaction keeps two busy, and a get then waits for that look and for
// several time slices. With one more thread than cores, a thread is free to wait for the network,
// and the kernel runs it as soon as a request arrives.
package cores

import (
	"os"
	"runtime"
)

// fewMax is the most cores that a purge, a flush, Pebble's compaction and the collector fill together.
const fewMax = 4

// KeepThreadFree affects the whole process, so it is for main. It leaves GOMAXPROCS alone if that is set.
func KeepThreadFree() {
	allowed := runtime.GOMAXPROCS(0)
	if n := threads(runtime.NumCPU(), allowed); n != allowed && os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(n)
	}
}

// threads returns how many goroutines may run at once. Where a CPU limit allows fewer than the
// machine's cores, one more would use the limit up early, and the kernel would then stop them all.
func threads(cores, allowed int) int {
	if allowed < cores || cores > fewMax {
		return allowed
	}
	return cores + 1
}
