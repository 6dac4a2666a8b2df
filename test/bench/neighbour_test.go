//go:build linux

package bench

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/test/harness"
)

const (
	steadyPutBytes = 4 << 10
	steadyPutEvery = 5 * time.Millisecond
	neighbourFor   = 20 * time.Second
)

// BenchmarkNeighbour times a single member's puts while container images are unpacked onto its volume.
// The floor is a log that does nothing but overwrite blocks and sync them.
func BenchmarkNeighbour(b *testing.B) {
	for _, fileSystem := range []string{"ext4", "xfs"} {
		b.Run(fileSystem, func(b *testing.B) {
			var runs []pair[[]timing]
			var floors [][]timing
			for range *rounds {
				runs = append(runs, both(b, func(binary string) (timings []timing) {
					onVolume(b, fileSystem, func(volume string) {
						c := startOn(b, binary, volume)
						defer c.Kill()
						timings = besideNeighbour(b, volume, putTo(c.Members[0], steadyPutBytes))
					})
					return timings
				}))
				onVolume(b, fileSystem, func(volume string) {
					put, stop := bareLog(b, volume)
					defer stop()
					floors = append(floors, besideNeighbour(b, volume, put))
				})
			}
			for unit, figure := range map[string]func([]timing) float64{"mean-put-ms": meanMillis, "worst-put-ms": worstMillis} {
				report(b, runs, unit, figure)
				var ratios []float64
				for i, floor := range floors {
					ratios = append(ratios, figure(runs[i].server)/figure(floor))
				}
				fmt.Printf("%-32s %-22s server / floor %.2f\n", b.Name(), unit, median(ratios))
			}
			if fileSystem == "ext4" {
				drawNeighbour(b, runs[0], floors[0])
			}
		})
	}
}

func startOn(b *testing.B, binary, volume string, flags ...string) *harness.Cluster {
	c := newCluster(b, binary, 1, flags...)
	c.Members[0].DataDir = filepath.Join(volume, "data")
	c.Start()
	return c
}

func putTo(m *harness.Member, bytes int) func() error {
	return func() error {
		_, err := m.Put(background, &pb.PutRequest{Key: fmt.Append(nil, "/registry/leases/", rand.IntN(1000)), Value: noise(bytes)})
		return err
	}
}

// bareLog returns a put that only waits for a group commit, into blocks that have been written before.
func bareLog(b *testing.B, volume string) (put func() error, stop func()) {
	file, err := os.Create(filepath.Join(volume, "log"))
	harness.Check(b, err)
	_, err = file.WriteAt(make([]byte, 64<<20), 0)
	harness.Check(b, errors.Join(err, file.Sync()))
	queue := make(chan chan error, 1<<16)
	go func() {
		for first := range queue {
			group := []chan error{first}
			for len(queue) > 0 {
				group = append(group, <-queue)
			}
			_, err := file.Write(noise(steadyPutBytes * len(group)))
			err = errors.Join(err, syscall.Fdatasync(int(file.Fd())))
			for _, done := range group {
				done <- err
			}
		}
	}()
	put = func() error {
		done := make(chan error, 1)
		queue <- done
		return <-done
	}
	return put, func() { close(queue); harness.Check(b, file.Close()) }
}

// besideNeighbour writes layers of 300 MiB through the page cache, and syncs the file system after each.
func besideNeighbour(b *testing.B, volume string, put func() error) []timing {
	time.Sleep(3 * time.Second)
	return steadily(put, func() {
		for layer, began := 0, time.Now(); time.Since(began) < neighbourFor; layer++ {
			dir := filepath.Join(volume, fmt.Sprint("layer", layer))
			harness.Check(b, os.Mkdir(dir, 0o700))
			for file := range 1200 {
				harness.Check(b, os.WriteFile(filepath.Join(dir, fmt.Sprint(file)), noise(256<<10), 0o600))
			}
			harness.Run(b, "sync", "-f", dir)
		}
	})
}

// steadily times puts for as long as during runs. They come at a fixed rate, whether or not earlier ones have been answered.
func steadily(put func() error, during func()) (timings []timing) {
	var mu sync.Mutex
	var running sync.WaitGroup
	start, done := time.Now(), make(chan struct{})
	running.Go(func() {
		for tick := time.Tick(steadyPutEvery); ; {
			select {
			case <-done:
				return
			case <-tick:
			}
			running.Go(func() {
				began := time.Now()
				err := put()
				mu.Lock()
				defer mu.Unlock()
				timings = append(timings, timing{began.Sub(start), time.Since(began), err})
			})
		}
	})
	func() {
		defer close(done)
		during()
	}()
	running.Wait()
	slices.SortFunc(timings, func(a, b timing) int { return cmp.Compare(a.began, b.began) })
	return timings
}

func meanMillis(timings []timing) (mean float64) {
	for _, t := range timings {
		mean += millis(t.took) / float64(len(timings))
	}
	return mean
}

func p99Millis(timings []timing) float64 {
	sorted := slices.SortedFunc(slices.Values(timings), func(a, b timing) int { return cmp.Compare(a.took, b.took) })
	return millis(sorted[len(sorted)*99/100].took)
}
