//go:build linux

package bench

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/test/harness"
)

// BenchmarkWriteCost reports what the members spend on each write. But for the CPU time, these
// figures hardly change with the machine's other load, so they show a small gain or loss that throughput hides.
func BenchmarkWriteCost(b *testing.B) {
	for _, w := range append([]workload{{"load", "puts", 1, 8, loads}}, workloads...) {
		if w.unit != "puts" && w.unit != "updates" {
			continue
		}
		b.Run(w.name, func(b *testing.B) {
			c := newCluster(b, harness.Server(b), w.members)
			c.Start()
			defer discard(b, c)
			do := w.prepare(b, c, w.clients)
			drive(b, w.clients, *length/4, do) // warm-up
			before := spent(b, c)
			writes, _ := drive(b, w.clients, *length, do)
			for unit, after := range spent(b, c) {
				b.ReportMetric((after-before[unit])/writes, unit+"/write")
			}
			b.ReportMetric(writes/length.Seconds(), "writes/s")
			b.ReportMetric(0, "ns/op") // hides it
		})
	}
}

// loads writes the same keys over and over, in transactions as a restore or a migration would.
func loads(_ *testing.B, c *harness.Cluster, _ int) step {
	var next atomic.Int64
	batch := loadBatch()
	return func(int) (int, error) {
		txn, from := &pb.TxnRequest{}, int(next.Add(int64(batch)))
		for i := range batch {
			txn.Success = append(txn.Success, harness.PutOp(&pb.PutRequest{Key: podKey((from + i) % *keys), Value: noise(*valueSize)}))
		}
		_, err := c.Members[0].Txn(background, txn)
		return batch, err
	}
}

// spent returns the members' totals so far, by unit. A wake-up is a thread's return from a sleep.
func spent(b *testing.B, c *harness.Cluster) map[string]float64 {
	totals := map[string]float64{"CPU-µs": cpuSeconds(b, c) * 1e6}
	for _, m := range c.Members {
		metrics, err := harness.Get(harness.HTTPClient(c.ClientTLS()), m.ClientURL+"/metrics", http.StatusOK)
		harness.Check(b, err)
		for unit, name := range map[string]string{
			"allocs": "go_memstats_mallocs_total", "B": "go_memstats_alloc_bytes_total", "syncs": "etcd_disk_wal_fsync_duration_seconds_count",
		} {
			found := regexp.MustCompile(`(?m)^` + name + ` (.+)$`).FindSubmatch(metrics)
			if found == nil {
				b.Fatalf("there is no metric %s", name)
			}
			value, err := strconv.ParseFloat(string(found[1]), 64)
			harness.Check(b, err)
			totals[unit] += value
		}
		threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", m.PID()))
		harness.Check(b, err)
		for _, thread := range threads {
			totals["wake-ups"] += procNumber(b, m, filepath.Join("task", thread.Name(), "status"), "\nvoluntary_ctxt_switches:", 0)
		}
	}
	return totals
}
