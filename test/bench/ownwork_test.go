//go:build linux

package bench

import (
	"errors"
	"io"
	"path/filepath"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/test/harness"
)

// ownWorkKeys, of the default size, are about 400 MiB: four seconds of the volume's time.
const ownWorkKeys = 400_000

// BenchmarkOwnWork times a single member's puts on a slow volume, while the member does its own bulky work there.
func BenchmarkOwnWork(b *testing.B) {
	const settle = 15 * time.Second
	for _, work := range []struct {
		name string
		do   func(b *testing.B, m *harness.Member, volume string)
	}{
		{"nothing", func(*testing.B, *harness.Member, string) { time.Sleep(settle) }},
		{"flushes", func(_ *testing.B, m *harness.Member, _ string) {
			steadily(putTo(m, 64<<10), func() { time.Sleep(settle) }) // 12 MiB a second
		}},
		{"compaction", func(b *testing.B, m *harness.Member, _ string) {
			for from := range 100 { // half of the keys, all over the store
				key := podKey(2 * from)
				dir := key[:len(key)-len("pod-00000000")]
				_, err := m.DeleteRange(background, &pb.DeleteRangeRequest{Key: dir, RangeEnd: append(dir[:len(dir):len(dir)], 0xff)})
				harness.Check(b, err)
			}
			answer, err := m.Range(background, &pb.RangeRequest{Key: podsFrom})
			harness.Check(b, err)
			_, err = m.Compact(background, &pb.CompactionRequest{Revision: answer.Header.Revision, Physical: true})
			harness.Check(b, err)
			time.Sleep(2 * settle) // the space is given back in the background
		}},
		{"snapshot", func(b *testing.B, m *harness.Member, _ string) {
			stream, err := m.Snapshot(background, &pb.SnapshotRequest{})
			for err == nil {
				_, err = stream.Recv()
			}
			if !errors.Is(err, io.EOF) {
				b.Fatal(err)
			}
		}},
		{"backup", func(b *testing.B, m *harness.Member, volume string) {
			harness.Eventually(b, "a base", func() error {
				time.Sleep(time.Second)
				if bases, err := filepath.Glob(filepath.Join(volume, "backup", "*", "bases", "*.base")); err != nil || len(bases) == 0 {
					return errors.Join(err, errors.New("there is none"))
				}
				return nil
			})
		}},
	} {
		b.Run(work.name, func(b *testing.B) {
			onVolume(b, "ext4", func(volume string) {
				c := startOn(b, harness.Server(b), volume)
				defer c.Kill()
				m := c.Members[0]
				loadPods(b, m, ownWorkKeys)
				time.Sleep(settle)
				if work.name == "backup" {
					m.Stop()
					b.Setenv("ETCD_BACKUP_URL", "file://"+filepath.Join(volume, "backup"))
					c.Start()
				}
				began := time.Now()
				timings := steadily(putTo(m, steadyPutBytes), func() { work.do(b, m, volume) })
				printErrors("server", timings)
				b.ReportMetric(time.Since(began).Seconds(), "s")
				b.ReportMetric(p99Millis(timings), "p99-put-ms")
				b.ReportMetric(worstMillis(timings), "worst-put-ms")
				b.ReportMetric(0, "ns/op") // hides it
			})
		})
	}
}
