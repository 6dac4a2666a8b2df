package harness

import (
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

// A Member is one server and a connection to it. Its addresses and clients outlast any one process.
type Member struct {
	pb.KVClient
	pb.WatchClient
	pb.LeaseClient
	pb.ClusterClient
	pb.MaintenanceClient
	pb.AuthClient
	*Process // the latest one

	// Binary and DataDir may be changed between a stop and the next Start.
	Binary, DataDir                      string
	Name, ClientURL, PeerURL, MetricsURL string

	cluster             *Cluster
	clientAddr, logPath string
	flags, bootstrap    []string
}

// Start starts the process and does not wait for it to serve.
func (m *Member) Start() {
	m.cluster.t.Helper()
	args := slices.Concat([]string{"--name=" + m.Name, "--data-dir=" + m.DataDir}, m.flags, m.bootstrap)
	m.Process = Spawn(m.cluster.t, m.logPath, m.Binary, args...)
}

// Join starts a member that has been added to a running cluster. The list is the one that MemberAdd returned.
func (m *Member) Join(list []*pb.Member) {
	m.cluster.t.Helper()
	var peers []string
	for _, listed := range list {
		name := listed.Name
		if listed.PeerURLs[0] == m.PeerURL {
			name = m.Name
		}
		peers = append(peers, name+"="+listed.PeerURLs[0])
	}
	m.bootstrap = []string{"--initial-cluster=" + strings.Join(peers, ","), "--initial-cluster-state=existing"}
	m.Start()
}

// AwaitReady waits until the member answers a linearizable read.
func (m *Member) AwaitReady() {
	t := m.cluster.t
	t.Helper()
	Eventually(t, m.Name+" to serve", func() error {
		Check(t, m.Exited())
		_, err := m.Range(Within(2*time.Second), &pb.RangeRequest{Key: []byte("ready")})
		return err
	})
}

// LogPath returns the file that holds the output of all the member's processes.
func (m *Member) LogPath() string { return m.logPath }

// ID asks the running member for its ID.
func (m *Member) ID() uint64 {
	m.cluster.t.Helper()
	status, err := m.Status(Within(Patience), &pb.StatusRequest{})
	Check(m.cluster.t, err)
	return status.Header.MemberId
}

// Dial returns one more connection, which retries no request and reconnects at once after a restart.
func (m *Member) Dial() *grpc.ClientConn {
	t := m.cluster.t
	security := insecure.NewCredentials()
	if config := m.cluster.ClientTLS(); config != nil {
		security = credentials.NewTLS(config)
	}
	const retry = 20 * time.Millisecond
	conn, err := grpc.NewClient("passthrough:///"+m.clientAddr,
		grpc.WithNoProxy(),
		grpc.WithTransportCredentials(security),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: retry, Multiplier: 1, MaxDelay: retry}, MinConnectTimeout: 5 * time.Second,
		}))
	Check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// Get fetches a page. A status other than want is an error.
func Get(client *http.Client, url string, want int) ([]byte, error) {
	response, err := client.Get(url)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != want {
		return nil, fmt.Errorf("%s: got %s, want %d: %.500s", url, response.Status, want, body)
	}
	return body, err
}
