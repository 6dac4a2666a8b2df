package outages

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/plinthdb/plinth/test/harness"
)

func portInUse(t *testing.T, server string) []string {
	m := harness.New(t, harness.Options{}, server).Members[0]
	var other net.Listener
	// A child that another test is forking may still hold the socket with which the harness tried the port.
	harness.Eventually(t, "the port", func() (err error) {
		other, err = net.Listen("tcp", strings.TrimPrefix(m.ClientURL, "http://"))
		return err
	})
	defer func() { _ = other.Close() }()
	return failToStart(t, m)
}

func directoryInUse(t *testing.T, server string) []string {
	m := harness.New(t, harness.Options{}, server).Members[0]
	m.DataDir = harness.Start(t, harness.Options{}, server).Members[0].DataDir
	m.Start()
	awaitLine(t, m, "another process")
	return logsOf(m)
}

func unknownFlag(t *testing.T, server string) []string {
	return failToStart(t, harness.New(t, harness.Options{Flags: []string{"--no-such-flag"}}, server).Members[0])
}

// damagedFiles overwrites the start of every file that has anything in it.
func damagedFiles(t *testing.T, server string) []string {
	m := harness.Start(t, harness.Options{}, server).Members[0]
	put(t, m)
	m.Stop()
	harness.Check(t, filepath.WalkDir(m.DataDir, func(path string, file fs.DirEntry, err error) error {
		if err != nil || file.IsDir() {
			return err
		}
		data, err := os.ReadFile(path)
		copy(data, bytes.Repeat([]byte{0xa5}, 16<<10))
		return errors.Join(err, os.WriteFile(path, data, 0))
	}))
	return failToStart(t, m)
}

func emptiedDirectory(t *testing.T, server string) []string {
	_, _, followers := startThree(t, server)
	m := followers[0]
	m.Stop()
	harness.Check(t, os.RemoveAll(m.DataDir))
	return failToStart(t, m)
}

func setBackDirectory(t *testing.T, server string) []string {
	_, _, followers := startThree(t, server)
	m, older := followers[0], filepath.Join(t.TempDir(), "older")
	m.Stop()
	harness.Check(t, os.CopyFS(older, os.DirFS(m.DataDir)))
	m.Start()
	for range 20 {
		put(t, m)
	}
	m.Stop()
	m.DataDir = older
	return failToStart(t, m)
}

// restoredAlone puts one member back to a backup, with the flags that the cluster was founded with.
func restoredAlone(t *testing.T, server string) []string {
	needPlinth(t, server)
	c, leader, followers := startThree(t, server)
	m, backup := followers[0], filepath.Join(t.TempDir(), "backup.db")
	harness.Run(t, server, "snapshot", "save", backup, "--endpoints="+leader.ClientURL)
	m.Stop()
	var founders []string
	for _, founder := range c.Members {
		founders = append(founders, founder.Name+"="+founder.PeerURL)
	}
	m.DataDir = filepath.Join(t.TempDir(), "restored")
	harness.Run(t, server, "snapshot", "restore", backup, "--data-dir="+m.DataDir, "--name="+m.Name,
		"--initial-advertise-peer-urls="+m.PeerURL, "--initial-cluster="+strings.Join(founders, ","))
	m.Start()
	return logsOf(c.Members...)
}

func isPlinth(t *testing.T, server string) bool {
	return strings.Contains(harness.Run(t, server, "--version"), "Plinth")
}

func needPlinth(t *testing.T, server string) {
	if !isPlinth(t, server) {
		t.Skip("only Plinth has this outage, or logs it")
	}
}

func deniedCalls(t *testing.T, server string) []string {
	needPlinth(t, server)
	m, ctx := harness.Start(t, harness.Options{}, server).Members[0], harness.Within(harness.Patience)
	_, errUser := m.UserAdd(ctx, &pb.AuthUserAddRequest{Name: "root", Password: "secret"})
	_, errRole := m.UserGrantRole(ctx, &pb.AuthUserGrantRoleRequest{User: "root", Role: "root"})
	_, errEnable := m.AuthEnable(ctx, &pb.AuthEnableRequest{})
	harness.Check(t, errors.Join(errUser, errRole, errEnable))
	for range 3 {
		if _, err := m.Put(ctx, &pb.PutRequest{Key: []byte("k")}); !errors.Is(err, rpctypes.ErrGRPCUserEmpty) {
			t.Fatalf("a put without a user gave %v", err)
		}
	}
	return logsOf(m)
}

func killedAndRestarted(t *testing.T, server string) []string {
	m := harness.Start(t, harness.Options{}, server).Members[0]
	awaitLine(t, m, "ready to serve client requests")
	m.Kill()
	m.Start()
	m.AwaitReady()
	return logsOf(m)
}

func leaderKilled(t *testing.T, server string) []string {
	c, leader, followers := startThree(t, server)
	leader.Kill()
	put(t, followers[0])
	return logsOf(c.Members...)
}

func followerKilled(t *testing.T, server string) []string {
	_, leader, followers := startThree(t, server)
	followers[0].Kill()
	for range 200 {
		put(t, leader)
	}
	return logsOf(leader, followers[1])
}

func followerCutOff(t *testing.T, server string) []string {
	c := harness.Start(t, harness.Options{Proxied: true}, server, server, server)
	leader, followers := c.Leader()
	c.Isolate(followers[0])
	return logsOf(leader, followers[1])
}

func followersKilled(t *testing.T, server string) []string {
	_, leader, followers := startThree(t, server)
	followers[0].Kill()
	followers[1].Kill()
	failCalls(t, leader)
	return logsOf(leader)
}

func startedAlone(t *testing.T, server string) []string {
	c, m, _ := startThree(t, server)
	c.Kill()
	forgetLog(t, m)
	m.Start()
	awaitLine(t, m, "starting an etcd server")
	failCalls(t, m)
	return logsOf(m)
}

func nobodyToJoin(t *testing.T, server string) []string {
	return failToStart(t, harness.New(t, harness.Options{}, withFlags(t, server, "--initial-cluster-state=existing"), server).Members[0])
}

func removed(t *testing.T, server string) []string {
	_, leader, followers := startThree(t, server)
	m := followers[0]
	request := &pb.MemberRemoveRequest{ID: m.ID()}
	harness.Eventually(t, "the removal", func() error {
		_, err := leader.MemberRemove(harness.Within(harness.Patience), request)
		return err
	})
	awaitExit(t, m)
	return logsOf(m)
}

// otherCluster founds a cluster whose members were not all given the same token.
func otherCluster(t *testing.T, server string) []string {
	c := harness.New(t, harness.Options{}, withFlags(t, server, "--initial-cluster-token=other"), server, server)
	c.Members[0].Start()
	awaitLine(t, c.Members[0], "is starting a new election")
	for _, m := range c.Members[1:] {
		m.Start()
	}
	c.Members[1].AwaitReady()
	return logsOf(c.Members[1])
}

func fillQuota(t *testing.T, m *harness.Member) {
	harness.Eventually(t, "a full quota", func() error {
		_, err := m.Put(harness.Within(harness.Patience), &pb.PutRequest{Key: []byte("k"), Value: make([]byte, 100_000)})
		if errors.Is(err, rpctypes.ErrGRPCNoSpace) {
			return nil
		}
		return fmt.Errorf("the put gave %v", err)
	})
}

func startFull(t *testing.T, server string) *harness.Member {
	m := harness.Start(t, harness.Options{Flags: []string{"--quota-backend-bytes=1000000"}}, server).Members[0]
	fillQuota(t, m)
	return m
}

func quotaDisarmed(t *testing.T, server string) []string {
	needPlinth(t, server)
	m := startFull(t, server)
	awaitLine(t, m, "alarm raised")
	_, err := m.Alarm(harness.Within(harness.Patience), &pb.AlarmRequest{Action: pb.AlarmRequest_DEACTIVATE, MemberID: m.ID(), Alarm: pb.AlarmType_NOSPACE})
	harness.Check(t, err)
	return logsOf(m)
}

// quotaReachedEarlier leaves a log that begins after the alarm was raised.
func quotaReachedEarlier(t *testing.T, server string) []string {
	m := startFull(t, server)
	m.Stop()
	forgetLog(t, m)
	m.Start()
	m.AwaitReady()
	fillQuota(t, m)
	if !isPlinth(t, server) { // etcd logs nothing about a put that it refuses at the door, but it does log a failed probe.
		_, err := harness.Get(harness.HTTPClient(nil), m.MetricsURL+"/health", http.StatusServiceUnavailable)
		harness.Check(t, err)
	}
	return logsOf(m)
}

// rollingRestart is no outage, for all the warnings that it causes.
func rollingRestart(t *testing.T, server string) []string {
	c, _, _ := startThree(t, server)
	for _, m := range c.Members {
		m.Stop()
		m.Start()
		c.AwaitReady()
	}
	return logsOf(c.Members...)
}

func inConsoleFormat(cause func(*testing.T, string) []string) func(*testing.T, string) []string {
	return func(t *testing.T, server string) []string {
		if strings.Contains(harness.Run(t, server, "--version"), "etcd Version: 3.5.") {
			t.Skip("etcd 3.5 has no --log-format")
		}
		return cause(t, withFlags(t, server, "--log-format=console"))
	}
}

func startThree(t *testing.T, server string) (c *harness.Cluster, leader *harness.Member, followers []*harness.Member) {
	c = harness.Start(t, harness.Options{}, server, server, server)
	for _, m := range c.Members {
		put(t, m)
	}
	leader, followers = c.Leader()
	return c, leader, followers
}

func put(t *testing.T, m *harness.Member) {
	harness.Eventually(t, "a put through "+m.Name, func() error {
		_, err := m.Put(harness.Within(3*time.Second), &pb.PutRequest{Key: []byte("k")})
		return err
	})
}

// failCalls gives the log the slow requests that clients cause in an outage, which must not mislead.
func failCalls(t *testing.T, m *harness.Member) {
	_, errPut := m.Put(harness.Within(3*time.Second), &pb.PutRequest{Key: []byte("k")})
	_, errRange := m.Range(harness.Within(3*time.Second), &pb.RangeRequest{Key: []byte("k")})
	if errPut == nil || errRange == nil {
		t.Fatalf("%s still serves", m.Name)
	}
}

func failToStart(t *testing.T, m *harness.Member) []string {
	m.Start()
	awaitExit(t, m)
	return logsOf(m)
}

func awaitExit(t *testing.T, m *harness.Member) {
	harness.Eventually(t, m.Name+" to exit", func() error {
		if m.Exited() == nil {
			return errors.New("it still runs")
		}
		return nil
	})
}

func awaitLine(t *testing.T, m *harness.Member, text string) {
	harness.Eventually(t, m.Name+" to log "+text, func() error {
		log, err := os.ReadFile(m.LogPath())
		if err == nil && !bytes.Contains(log, []byte(text)) {
			return errors.New("it has not")
		}
		return err
	})
}

func forgetLog(t *testing.T, m *harness.Member) { harness.Check(t, os.Truncate(m.LogPath(), 0)) }

func logsOf(members ...*harness.Member) (paths []string) {
	for _, m := range members {
		paths = append(paths, m.LogPath())
	}
	return paths
}

// withFlags returns a program that runs the server with more flags, which override those of the harness.
func withFlags(t *testing.T, server string, flags ...string) string {
	quote := func(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }
	script := "#!/bin/sh\nexec " + quote(server) + ` "$@"`
	for _, flag := range flags {
		script += " " + quote(flag)
	}
	path := filepath.Join(t.TempDir(), "server")
	// A file cannot be run while a child that another test is forking still has it open for writing.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	harness.Check(t, os.WriteFile(path, []byte(script+"\n"), 0o700))
	return path
}
