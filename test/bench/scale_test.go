//go:build linux

package bench

import (
	"math/rand/v2"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/test/harness"
)

const mib = 1 << 20

type footprint struct {
	loadSeconds, peakMiB, writtenMiB, worstGetMillis, diskMiB, restartSeconds float64
}

// BenchmarkScale writes every key three times, compacts, and restarts after kill -9.
func BenchmarkScale(b *testing.B) {
	var runs []pair[footprint]
	for range *rounds {
		runs = append(runs, both(b, func(binary string) footprint { return measureFootprint(b, binary) }))
	}
	drawRatios(b, "scale.svg", "Cost as a multiple of etcd's (less is better)", []bar{
		{"time to load", report(b, runs, "load-s", func(f footprint) float64 { return f.loadSeconds })},
		{"peak memory", report(b, runs, "peak-memory-MiB", func(f footprint) float64 { return f.peakMiB })},
		{"bytes written", report(b, runs, "written-MiB", func(f footprint) float64 { return f.writtenMiB })},
		{"worst get while compacting", report(b, runs, "worst-get-ms", func(f footprint) float64 { return f.worstGetMillis })},
		{"disk after compacting", report(b, runs, "disk-MiB", func(f footprint) float64 { return f.diskMiB })},
		{"kill -9 to first read", report(b, runs, "restart-s", func(f footprint) float64 { return f.restartSeconds })},
	})
}

func measureFootprint(b *testing.B, binary string) (f footprint) {
	c := newCluster(b, binary, 1)
	c.Start()
	defer discard(b, c)
	m, began := c.Members[0], time.Now()
	var revision int64
	for range 3 {
		revision = loadPods(b, m, *keys)
	}
	f.loadSeconds = time.Since(began).Seconds()
	f.worstGetMillis = millis(compactUnderGets(b, m, revision))
	f.peakMiB = procNumber(b, m, "status", "VmHWM:", 0) * 1024 / mib
	f.writtenMiB = procNumber(b, m, "io", "\nwrite_bytes:", 0) / mib

	before, err := m.HashKV(background, &pb.HashKVRequest{})
	harness.Check(b, err)
	c.Kill()
	f.diskMiB = diskMiB(m)
	began = time.Now()
	c.Start()
	f.restartSeconds = time.Since(began).Seconds()

	after, err := m.HashKV(background, &pb.HashKVRequest{})
	harness.Check(b, err)
	pods, err := m.Range(background, &pb.RangeRequest{Key: podsFrom, RangeEnd: podsTo, CountOnly: true})
	harness.Check(b, err)
	if pods.Count != int64(*keys) || after.Hash != before.Hash {
		b.Fatalf("after a restart %s holds %d of %d keys, with hash %d for %d", binary, pods.Count, *keys, after.Hash, before.Hash)
	}
	return f
}

// compactUnderGets never defragments: space has ten seconds to come back by itself.
func compactUnderGets(b *testing.B, m *harness.Member, revision int64) (worst time.Duration) {
	done := make(chan error, 1)
	go func() {
		_, err := m.Compact(background, &pb.CompactionRequest{Revision: revision, Physical: true})
		time.Sleep(10 * time.Second)
		done <- err
	}()
	for {
		select {
		case err := <-done:
			harness.Check(b, err)
			return worst
		case <-time.After(2 * time.Millisecond):
			began := time.Now()
			_, err := m.Range(background, &pb.RangeRequest{Key: podKey(rand.IntN(*keys))})
			harness.Check(b, err)
			worst = max(worst, time.Since(began))
		}
	}
}
