//go:build linux

package bench

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/test/harness"
)

// calm is how long the disk behaves before and after a stall.
const calm = 2 * time.Second

type stallScenario struct {
	name, title string
	members     int
	follower    bool // whose disk stalls, if not the leader's
	length      time.Duration
}

// A timing is one request of a probe.
type timing struct {
	began, took time.Duration // began counts from the start of the run
	err         error
}

// BenchmarkStall holds up fsync on one member and probes that very member, as the API server beside it would.
func BenchmarkStall(b *testing.B) {
	for _, s := range []stallScenario{
		{"single", "One member", 1, false, 2 * time.Second},
		{"follower", "The stalled follower of three members", 3, true, 5 * time.Second},
		{"leader", "The stalled leader of three members", 3, false, 5 * time.Second},
	} {
		b.Run(s.name, func(b *testing.B) {
			run := both(b, func(binary string) map[string][]timing { return s.measure(b, binary) })
			for _, probe := range slices.Sorted(maps.Keys(run.server)) {
				runs := []pair[[]timing]{{run.etcd[probe], run.server[probe]}}
				report(b, runs, "worst-"+probe+"-ms", worstMillis)
				printErrors("server", run.server[probe])
				printErrors("etcd", run.etcd[probe])
			}
			drawStall(b, s, run)
		})
	}
}

func worstMillis(timings []timing) (worst float64) {
	for _, t := range timings {
		worst = max(worst, millis(t.took))
	}
	return worst
}

func printErrors(who string, timings []timing) {
	if failed := slices.DeleteFunc(slices.Clone(timings), func(t timing) bool { return t.err == nil }); len(failed) > 0 {
		fmt.Printf("    %s failed %d of %d, first with %q\n", who, len(failed), len(timings), failed[0].err)
	}
}

func (s stallScenario) measure(b *testing.B, binary string) map[string][]timing {
	c := newCluster(b, binary, s.members)
	disks := map[*harness.Member]*disk{}
	for _, m := range c.Members {
		disks[m] = newDisk(b)
		m.DataDir = filepath.Join(disks[m].mountPoint, "data")
	}
	c.Start()
	defer discard(b, c)
	m, followers := c.Leader()
	if s.follower {
		m = followers[0]
	}

	var mu sync.Mutex
	var running sync.WaitGroup
	all, results := probes(b, c, m), map[string][]timing{}
	start := time.Now()
	for name, probe := range all {
		running.Go(func() {
			for ; time.Since(start) < s.length+2*calm; time.Sleep(20 * time.Millisecond) {
				began := time.Now()
				err := probe(harness.Within(15 * time.Second))
				mu.Lock()
				results[name] = append(results[name], timing{began.Sub(start), time.Since(began), err})
				mu.Unlock()
			}
		})
	}
	time.Sleep(calm)
	disks[m].stall(s.length, func() {
		began := time.Now()
		running.Go(func() { // a Secret of the largest size
			_, err := m.Put(harness.Within(15*time.Second), &pb.PutRequest{Key: []byte("/registry/secrets/big"), Value: noise(1_000_000)})
			if err == nil && s.members == 1 && time.Since(began) < s.length {
				b.Errorf("%s acknowledged a write that no disk had synced", binary)
			}
		})
	})
	running.Wait()
	return results
}

// probes returns requests to time. A quick answer that is wrong fails the benchmark.
func probes(b *testing.B, c *harness.Cluster, m *harness.Member) map[string]func(context.Context) error {
	lock := []byte("/registry/leases/lock")
	var acknowledged atomic.Int64
	read := func(r *pb.RangeRequest) func(context.Context) error {
		return func(ctx context.Context) error {
			atLeast := acknowledged.Load()
			answer, err := m.Range(ctx, r)
			if err == nil && atLeast > 0 && (len(answer.Kvs) != 1 || answer.Kvs[0].ModRevision < atLeast) {
				b.Errorf("%s gave a stale read: %v after revision %d was acknowledged", m.Binary, answer.Header, atLeast)
			}
			return err
		}
	}
	client := harness.HTTPClient(c.ClientTLS())
	page := func(path string) func(context.Context) error {
		return func(context.Context) error {
			_, err := harness.Get(client, m.ClientURL+path, http.StatusOK)
			return err
		}
	}
	w, err := m.OpenWatch(&pb.WatchCreateRequest{Key: lock})
	harness.Check(b, err)
	var watched int64
	lease, err := m.LeaseGrant(harness.Within(harness.Patience), &pb.LeaseGrantRequest{TTL: 3})
	harness.Check(b, err)

	return map[string]func(context.Context) error{
		"write": func(ctx context.Context) error {
			answer, err := m.Put(ctx, &pb.PutRequest{Key: lock, Value: noise(370)})
			if err == nil {
				acknowledged.Store(answer.Header.Revision)
			}
			return err
		},
		"get":  read(&pb.RangeRequest{Key: lock}),
		"list": read(&pb.RangeRequest{Key: []byte("/registry/leases/"), RangeEnd: []byte("/registry/leases0"), Limit: 500}),
		"watch": func(context.Context) error {
			atLeast := acknowledged.Load()
			events, err := w.Drain(atLeast)
			if len(events) > 0 {
				watched = events[len(events)-1].Kv.ModRevision
			}
			if err == nil && watched < atLeast {
				b.Errorf("%s announced revision %d on a watch without its event", m.Binary, atLeast)
			}
			return err
		},
		"keepalive": func(ctx context.Context) error { return keepAlive(ctx, m, lease.ID) },
		"status": func(ctx context.Context) error {
			_, err := m.Status(ctx, &pb.StatusRequest{})
			return err
		},
		"alarms": func(ctx context.Context) error {
			_, err := m.Alarm(ctx, &pb.AlarmRequest{Action: pb.AlarmRequest_GET})
			return err
		},
		"readyz":  page("/readyz"),
		"health":  page("/health"),
		"metrics": page("/metrics"),
	}
}

func keepAlive(ctx context.Context, m *harness.Member, id int64) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := m.LeaseKeepAlive(ctx)
	if err != nil {
		return err
	}
	_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: id}) // a broken stream shows in Recv
	answer, err := stream.Recv()
	if err == nil && answer.TTL <= 0 {
		return errors.New("the lease expired")
	}
	return err
}
