package bench

import (
	"flag"
	"testing"
	"time"

	"github.com/plinthdb/plinth/test/harness"
)

var repairMiB = flag.Int("repair-mib", 1024, "MiB of values in the store of the repair benchmark")

// BenchmarkRepair times an emptied member of three, from its start until it votes again.
func BenchmarkRepair(b *testing.B) {
	server := harness.Server(b)
	c := harness.Start(b, harness.Options{}, server, server, server)
	loadPods(b, c.Members[0], *repairMiB<<20 / *valueSize)
	var took time.Duration
	for b.Loop() {
		_, followers := c.Leader()
		followers[0].Empty()
		began := time.Now()
		followers[0].AwaitVote()
		took = max(took, time.Since(began))
	}
	b.ReportMetric(took.Seconds(), "s-to-vote")
}
