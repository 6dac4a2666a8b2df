//go:build linux

package bench

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/plinthdb/plinth/test/harness"
)

// A step does some units of work for one client.
type step func(client int) (units int, err error)

type workload struct {
	name, unit       string
	members, clients int
	prepare          func(b *testing.B, c *harness.Cluster, clients int) step
}

var workloads = []workload{
	{"put-serial", "puts", 1, 1, puts},
	{"put", "puts", 1, 256, puts},
	{"update", "updates", 1, 256, updates},
	{"get", "gets", 1, 256, gets},
	{"list", "keys", 1, 2, lists},
	{"fanout", "events", 1, 8, fanOut},
	{"update-3", "updates", 3, 256, updates},
}

type sample struct{ perSecond, cpuMicros, p99Millis float64 }

func BenchmarkThroughput(b *testing.B) {
	var chart []bar
	for _, w := range workloads {
		b.Run(w.name, func(b *testing.B) {
			var runs []pair[sample]
			for range *rounds {
				runs = append(runs, both(b, func(binary string) sample { return w.measure(b, binary) }))
			}
			rate := report(b, runs, w.unit+"/s", func(s sample) float64 { return s.perSecond })
			report(b, runs, "CPU-µs-each", func(s sample) float64 { return s.cpuMicros })
			report(b, runs, "p99-ms", func(s sample) float64 { return s.p99Millis })
			chart = append(chart, bar{w.name, rate})
		})
	}
	if len(chart) == len(workloads) { // a partial run leaves the chart alone
		drawRatios(b, "throughput.svg", "Throughput as a multiple of etcd's (more is better)", chart)
	}
}

// report prints the medians of one figure. It returns the median of the runs' ratios to etcd,
// from which a machine's drift cancels out.
func report[T any](b *testing.B, runs []pair[T], unit string, figure func(T) float64) (ratio float64) {
	var etcd, server, ratios []float64
	for _, run := range runs {
		theirs, ours := figure(run.etcd), figure(run.server)
		etcd, server, ratios = append(etcd, theirs), append(server, ours), append(ratios, ours/theirs)
	}
	fmt.Printf("%-32s %-22s server %12.2f   etcd %12.2f   ratio %6.2f\n", b.Name(), unit, median(server), median(etcd), median(ratios))
	b.ReportMetric(0, "ns/op") // hides it
	return median(ratios)
}

func median(xs []float64) float64 { return slices.Sorted(slices.Values(xs))[len(xs)/2] }

func (w workload) measure(b *testing.B, binary string) sample {
	c := newCluster(b, binary, w.members)
	c.Start()
	defer discard(b, c)
	do := w.prepare(b, c, w.clients)
	// Killing the members turns a request that gets no answer into an error.
	defer time.AfterFunc(*length*2+harness.Patience, c.Kill).Stop()
	drive(b, w.clients, *length/4, do) // warm-up
	began, cpuBefore := time.Now(), cpuSeconds(b, c)
	units, latencies := drive(b, w.clients, *length, do)
	elapsed, cpu := time.Since(began), cpuSeconds(b, c)-cpuBefore
	slices.Sort(latencies)
	return sample{units / elapsed.Seconds(), cpu * 1e6 / units, millis(latencies[len(latencies)*99/100])}
}

func drive(b *testing.B, clients int, length time.Duration, do step) (units float64, latencies []time.Duration) {
	done, took := make([]int, clients), make([][]time.Duration, clients)
	var running errgroup.Group
	end := time.Now().Add(length)
	for client := range clients {
		running.Go(func() error {
			for began := time.Now(); began.Before(end); began = time.Now() {
				n, err := do(client)
				if err != nil {
					return err
				}
				done[client], took[client] = done[client]+n, append(took[client], time.Since(began))
			}
			return nil
		})
	}
	harness.Check(b, running.Wait())
	for _, n := range done {
		units += float64(n)
	}
	return units, slices.Concat(took...)
}
