//go:build linux

// Package bench measures the server beside etcd 3.7, on one machine and in one run, and draws the results.
// Each benchmark times itself, so run them with -benchtime=1x, as make bench does.
package bench

import (
	"context"
	crand "crypto/rand"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"

	"github.com/plinthdb/plinth/test/harness"
)

var (
	rounds    = flag.Int("rounds", 3, "paired runs of each workload and of scale")
	length    = flag.Duration("length", 5*time.Second, "length of each run of a workload")
	keys      = flag.Int("keys", 100_000, "keys to load for lists and scale")
	valueSize = flag.Int("value", 1024, "bytes in each value of updates, gets, lists and scale")
	useTLS    = flag.Bool("tls", false, "use mutual TLS")
	chartDir  = flag.String("charts", "", "the folder in which to draw SVG charts; none if empty")
)

// A pair holds one thing for each of the two programs.
type pair[T any] struct{ etcd, server T }

func both[T any](b *testing.B, measure func(binary string) T) pair[T] {
	noisePool() // or the first measurement would pay for filling it
	return pair[T]{etcd: measure(harness.Peer(b, "etcd-3.7")), server: measure(harness.Server(b))}
}

// newCluster returns members that have yet to be started.
func newCluster(b *testing.B, binary string, members int, flags ...string) *harness.Cluster {
	options := harness.Options{TLS: *useTLS, Flags: append(flags, "--quota-backend-bytes=68719476736")}
	return harness.New(b, options, slices.Repeat([]string{binary}, members)...)
}

// discard frees the cores and the disk for the next measurement.
func discard(b *testing.B, c *harness.Cluster) {
	c.Kill()
	for _, m := range c.Members {
		harness.Check(b, os.RemoveAll(m.DataDir))
	}
}

var (
	// background has no deadline, which would cost both ends a timer for each request.
	background       = context.Background()
	podsFrom, podsTo = []byte("/registry/pods/"), []byte("/registry/pods0")

	noisePool = sync.OnceValue(func() []byte {
		pool := make([]byte, 64<<20)
		_, _ = crand.Read(pool) // never fails
		return pool
	})
)

// noise returns n bytes that do not compress.
func noise(n int) []byte {
	pool := noisePool()
	return pool[rand.IntN(len(pool)-n):][:n]
}

func podKey(i int) []byte {
	return fmt.Appendf(nil, "%snamespace-%03d/pod-%08x", podsFrom, i%200, uint32(i)*2654435761)
}

// loadBatch is how many keys a load puts in one transaction.
func loadBatch() int { return max(1, min(100, (1<<20)/(*valueSize+1))) }

// loadPods writes n keys, and returns the last revision.
func loadPods(b *testing.B, m *harness.Member, n int) int64 {
	var next atomic.Int64
	var loaders errgroup.Group
	batch := loadBatch()
	for range 8 {
		loaders.Go(func() error {
			for {
				from := int(next.Add(int64(batch))) - batch
				if from >= n {
					return nil
				}
				txn := &pb.TxnRequest{}
				for i := from; i < min(n, from+batch); i++ {
					txn.Success = append(txn.Success, harness.PutOp(&pb.PutRequest{Key: podKey(i), Value: noise(*valueSize)}))
				}
				if _, err := m.Txn(background, txn); err != nil {
					return err
				}
			}
		})
	}
	harness.Check(b, loaders.Wait())
	answer, err := m.Range(background, &pb.RangeRequest{Key: podsFrom})
	harness.Check(b, err)
	return answer.Header.Revision
}

// procNumber reads the nth word, from 0, after the last marker in a file under /proc/PID.
func procNumber(b *testing.B, m *harness.Member, file, marker string, n int) float64 {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", m.PID(), file))
	harness.Check(b, err)
	parts := strings.Split(string(text), marker)
	number, err := strconv.ParseFloat(strings.Fields(parts[len(parts)-1])[n], 64)
	harness.Check(b, err)
	return number
}

func cpuSeconds(b *testing.B, c *harness.Cluster) (total float64) {
	const user, system, ticksPerSecond = 11, 12, 100
	for _, m := range c.Members {
		total += (procNumber(b, m, "stat", ")", user) + procNumber(b, m, "stat", ")", system)) / ticksPerSecond
	}
	return total
}

func millis(d time.Duration) float64 { return d.Seconds() * 1000 }
