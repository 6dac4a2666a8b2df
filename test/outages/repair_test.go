package outages

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/test/harness"
)

// withoutRepair makes Plinth stop at lost data, as etcd does.
func withoutRepair(cause func(*testing.T, string) []string) func(*testing.T, string) []string {
	return func(t *testing.T, server string) []string {
		if isPlinth(t, server) {
			server = withFlags(t, server, "--self-repair=false")
		}
		return cause(t, server)
	}
}

func startEmptied(t *testing.T, m *harness.Member) {
	m.Stop()
	harness.Check(t, os.RemoveAll(m.DataDir))
	m.Start()
}

func repaired(t *testing.T, server string) []string {
	needPlinth(t, server)
	c, _, followers := startThree(t, server)
	startEmptied(t, followers[0])
	awaitLine(t, followers[0], "has repaired itself")
	return logsOf(c.Members...)
}

func repairWithoutMajority(t *testing.T, server string) []string {
	needPlinth(t, server)
	_, _, followers := startThree(t, server)
	followers[1].Stop()
	startEmptied(t, followers[0])
	return logsOf(followers[0])
}

func repairedTooOften(t *testing.T, server string) []string {
	const repairsInADay = 8
	needPlinth(t, server)
	_, _, followers := startThree(t, server)
	m := followers[0]
	for range repairsInADay {
		startEmptied(t, m)
		m.AwaitVote()
	}
	startEmptied(t, m)
	return logsOf(m)
}

func repairAfterRemoval(t *testing.T, server string) []string {
	needPlinth(t, server)
	_, leader, followers := startThree(t, server)
	m := followers[0]
	request := &pb.MemberRemoveRequest{ID: m.ID()}
	m.Stop()
	harness.Eventually(t, "the removal", func() error {
		_, err := leader.MemberRemove(harness.Within(harness.Patience), request)
		return err
	})
	harness.Check(t, os.RemoveAll(filepath.Join(m.DataDir, "plinth", "log")))
	return failToStart(t, m)
}

func emptyBesideBackup(t *testing.T, server string) []string {
	needPlinth(t, server)
	backup := t.TempDir()
	m := harness.Start(t, harness.Options{Flags: []string{"--backup-url=file://" + backup}}, server).Members[0]
	put(t, m)
	harness.Eventually(t, "a backup", func() error {
		if saved, err := os.ReadDir(backup); err != nil || len(saved) == 0 {
			return errors.Join(err, errors.New("there is none"))
		}
		return nil
	})
	startEmptied(t, m)
	awaitExit(t, m)
	return logsOf(m)
}
