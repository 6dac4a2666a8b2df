//go:build linux

package bench

import (
	"flag"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/plinthdb/plinth/test/harness"
)

var profilePath = flag.String("profile", "", "where BenchmarkProfile writes")

// BenchmarkProfile records one CPU profile over all the workloads.
func BenchmarkProfile(b *testing.B) {
	if *profilePath == "" {
		b.Skip("needs -profile")
	}
	merge, dir := []string{"tool", "pprof", "-proto", "-output", *profilePath}, b.TempDir()
	for _, w := range workloads {
		c := newCluster(b, harness.Server(b), w.members, "--enable-pprof")
		c.Start()
		do, path := w.prepare(b, c, w.clients), filepath.Join(dir, w.name)
		var recording errgroup.Group
		recording.Go(func() error {
			profile, err := harness.Get(http.DefaultClient, fmt.Sprintf("%s/debug/pprof/profile?seconds=%.0f", c.Members[0].ClientURL, length.Seconds()), http.StatusOK)
			if err != nil {
				return err
			}
			return os.WriteFile(path, profile, 0o600)
		})
		drive(b, w.clients, *length, do)
		harness.Check(b, recording.Wait())
		discard(b, c)
		merge = append(merge, path)
	}
	if output, err := exec.Command("go", merge...).CombinedOutput(); err != nil {
		b.Fatalf("%v: %s", err, output)
	}
}
