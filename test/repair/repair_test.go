// Package repair damages and empties real members under checked load, and requires that they repair themselves.
package repair

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/test/checked"
	"github.com/plinthdb/plinth/test/harness"
)

var (
	seed   = flag.Uint64("seed", 1, "decides which bits are flipped")
	rounds = flag.Int("rounds", 20, "how many times a member is harmed")
)

// harms are the kinds of file, as patterns within a data directory. The empty one is the loss of all.
var harms = []string{
	"", "plinth/state-*/*.sst", "plinth/log/*.log", "plinth/identity", "", "plinth/state-*/MANIFEST-*", "member", "", "plinth/state-*/OPTIONS-*", "plinth.repairs",
}

// flipBit damages the part in use of one file that matches: the largest, or the log's segment with the
// newest records, since the log may have given up any other. It returns its name, or "" if there is none.
func flipBit(t *testing.T, rng *rand.Rand, pattern string) string {
	paths, err := filepath.Glob(pattern)
	harness.Check(t, err)
	var path string
	var data []byte
	var best, used int
	for _, candidate := range paths {
		contents, err := os.ReadFile(candidate)
		harness.Check(t, err)
		end := len(bytes.TrimRight(contents, "\x00"))
		rank := end
		if filepath.Ext(candidate) == ".log" {
			rank, end = lastRecord(contents)
		}
		if rank > best {
			path, data, best, used = candidate, contents, rank, end
		}
	}
	if path != "" {
		data[rng.IntN(used)] ^= 1 << rng.IntN(8)
		harness.Check(t, os.WriteFile(path, data, 0o600))
	}
	return path
}

// lastRecord returns the number and the end of a segment's last record, by the layout in wal/record.go.
// In a segment that is used again, older records follow it.
func lastRecord(segment []byte) (seq, end int) {
	const segmentHeaderBytes, recordHeaderBytes, alignment = 56, 24, 8
	for end = segmentHeaderBytes; end+recordHeaderBytes <= len(segment); {
		length, next := binary.LittleEndian.Uint64(segment[end+8:]), int(binary.LittleEndian.Uint64(segment[end+16:]))
		if length == 0 || length > uint64(len(segment)-end-recordHeaderBytes) || next <= seq {
			break
		}
		seq, end = next, end+recordHeaderBytes+(int(length)+alignment-1)/alignment*alignment
	}
	return seq, end
}

// awaitEqualData hashes every version on every member, which also finds damage that nobody has read yet.
func awaitEqualData(t *testing.T, c *harness.Cluster) {
	harness.Eventually(t, "equal data", func() error {
		first, err := c.Members[0].HashKV(harness.Within(10*time.Second), &pb.HashKVRequest{})
		for _, m := range c.Members[1:] {
			if err != nil {
				break
			}
			var other *pb.HashKVResponse
			if other, err = m.HashKV(harness.Within(10*time.Second), &pb.HashKVRequest{Revision: first.HashRevision}); err == nil && other.Hash != first.Hash {
				t.Fatalf("%s holds other data at revision %d", m.Name, first.HashRevision)
			}
		}
		return err
	})
}

func TestEveryHarmUnderLoad(t *testing.T) {
	server, rng := harness.Server(t), rand.New(rand.NewPCG(*seed, 0))
	c := harness.Start(t, harness.Options{TLS: true, Flags: []string{"--snapshot-count=200", "--snapshot-catchup-entries=100"}}, server, server, server)
	for _, m := range c.Members {
		m.Forget()
	}
	load := checked.Start(t, c)
	for round := range *rounds {
		load.AwaitWrites(100, c.Members...)
		m, harm := c.Members[round%3], harms[round%len(harms)]
		id, began := m.ID(), time.Now()
		if harm == "" {
			m.Empty()
		} else {
			m.Kill()
			harm = flipBit(t, rng, filepath.Join(m.DataDir, harm))
			m.Start()
		}
		awaitEqualData(t, c)
		m.AwaitVote()
		keptID := m.ID() == id
		t.Logf("%s, %q: whole after %v; kept its ID: %v", m.Name, strings.TrimPrefix(harm, m.DataDir), time.Since(began).Round(100*time.Millisecond), keptID)
		if strings.Contains(harm, "state-") && !keptID || strings.HasSuffix(harm, "identity") && keptID {
			t.Error("that was the wrong kind of repair")
		}
		if aside, _ := filepath.Glob(filepath.Join(m.DataDir, "plinth.damaged.*")); len(aside) > 2 {
			t.Errorf("%s keeps %v", m.Name, aside)
		}
	}
	load.AwaitWrites(50, c.Members...)
	load.Verify()
}

func TestRepairWaitsForAMajorityAndSurvivesKills(t *testing.T) {
	server := harness.Server(t)
	c := harness.Start(t, harness.Options{}, server, server, server)
	m, away := c.Members[0], c.Members[1]
	_, err := m.Put(harness.Within(harness.Patience), &pb.PutRequest{Key: []byte("k"), Value: []byte("kept")})
	harness.Check(t, err)
	away.Kill()
	m.Empty()
	for range 2 {
		harness.Eventually(t, "the reason", func() error {
			_, err := harness.Get(harness.HTTPClient(nil), m.MetricsURL+"/readyz", http.StatusOK)
			if !strings.Contains(fmt.Sprint(err), "no healthy majority") {
				return fmt.Errorf("/readyz says %v", err)
			}
			_, err = harness.Get(harness.HTTPClient(nil), m.MetricsURL+"/livez", http.StatusOK)
			return err
		})
		m.Kill()
		m.Start()
	}
	away.Start()
	m.AwaitVote()
	awaitEqualData(t, c)
	metrics, err := harness.Get(harness.HTTPClient(nil), m.MetricsURL+"/metrics", http.StatusOK)
	harness.Check(t, err)
	want := []string{`plinth_repair_in_progress{kind="member"} 0`, `plinth_repairs_total{kind="member"} 1`}
	if got := regexp.MustCompile(`(?m)^plinth_repair.*"member".*`).FindAllString(string(metrics), -1); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestBesideEtcd(t *testing.T) {
	server, etcd := harness.Server(t), harness.Peer(t, "etcd-3.7")
	t.Run("another Plinth stands in for the leader", func(t *testing.T) {
		c := harness.Start(t, harness.Options{}, etcd, server, server)
		if leader, _ := c.Leader(); leader != c.Members[0] {
			_, err := leader.MoveLeader(harness.Within(harness.Patience), &pb.MoveLeaderRequest{TargetID: c.Members[0].ID()})
			harness.Check(t, err)
		}
		load := checked.Start(t, c)
		load.AwaitWrites(100, c.Members...)
		c.Members[1].Empty()
		c.Members[1].AwaitVote()
		load.AwaitWrites(100, c.Members...)
		load.Verify()
	})
	t.Run("with no other Plinth it prints the commands", func(t *testing.T) {
		c := harness.Start(t, harness.Options{}, etcd, etcd, server)
		m := c.Members[2]
		m.Empty()
		harness.Eventually(t, "the member to stop", func() error {
			if log, _ := os.ReadFile(m.LogPath()); m.Exited() == nil || !bytes.Contains(log, []byte("etcdctl member remove")) {
				return fmt.Errorf("its log ends in %s", log[max(0, len(log)-500):])
			}
			return nil
		})
	})
}
