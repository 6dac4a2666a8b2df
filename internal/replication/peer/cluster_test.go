package peer

import (
	"bytes"
	"context"
	"crypto/tls"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/plinthdb/plinth/internal/replication/repair"

	"github.com/plinthdb/plinth/internal/replication/history"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
)

const (
	testCluster  = membership.ID(0xc1)
	testPatience = 30 * time.Second
)

// A node is a Transport behind a loopback server, and the Local that records what it is told.
type node struct {
	*Transport
	self     membership.Member
	registry *prometheus.Registry
	logs     syncBuffer

	stepped     chan *raftpb.Message
	snapshots   chan received
	unreachable chan membership.ID
	gone        chan struct{}
	holdEntries sync.RWMutex // while locked, Step waits with MsgApp and MsgProp
	removedPeer atomic.Uint64
	failure     atomic.Pointer[error] // what calls answer
	posts       atomic.Int64
}

type received struct {
	m        *raftpb.Message
	database []byte
	err      error
}

func testClient() *Client {
	secure := tls.Dialer{Config: &tls.Config{InsecureSkipVerify: true}}
	return NewClient(new(net.Dialer).DialContext, secure.DialContext)
}

// newNode returns a node with no server. The caller must close it.
func newNode(id membership.ID, url string, client *Client) *node {
	n := &node{
		self:     membership.Member{ID: id, PeerURLs: []string{url}},
		registry: prometheus.NewRegistry(),
		stepped:  make(chan *raftpb.Message, 4096), snapshots: make(chan received, 4),
		unreachable: make(chan membership.ID, 1), gone: make(chan struct{}),
	}
	n.Transport = New(Config{
		ID: id, ClusterID: testCluster, PeerURLs: n.self.PeerURLs, Client: client, Local: n, Witness: n, QueueBytes: 64 << 20,
		Logger: slog.New(slog.NewTextHandler(&n.logs, nil)), Registerer: n.registry,
	})
	return n
}

func startNode(t testing.TB, id membership.ID) *node {
	return startNodeAt(t, id, "http", "127.0.0.1:0")
}

func startNodeAt(t testing.TB, id membership.ID, scheme, address string) *node {
	network := "tcp"
	if strings.HasPrefix(scheme, "unix") {
		network = "unix"
	}
	listener, err := net.Listen(network, address)
	if err != nil {
		t.Fatal(err)
	}
	n := newNode(id, scheme+"://"+listener.Addr().String(), testClient())
	handler := n.Handler()
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == pathRaft {
			n.posts.Add(1)
		}
		handler.ServeHTTP(w, r)
	})}}
	if strings.HasSuffix(scheme, "s") {
		server.StartTLS()
	} else {
		server.Start()
	}
	t.Cleanup(func() {
		n.Close()
		server.Close()
	})
	return n
}

// connect makes two nodes peers, and waits for all four streams.
func connect(t testing.TB, a, b *node) {
	a.SetPeers([]membership.Member{a.self, b.self})
	b.SetPeers([]membership.Member{a.self, b.self})
	eventually(t, "streams", func() bool {
		return a.streamsTo(b) && b.streamsTo(a) && !a.ActiveSince(b.self.ID).IsZero() && !b.ActiveSince(a.self.ID).IsZero()
	})
}

func (n *node) streamsTo(other *node) bool {
	for _, q := range n.link(other.self.ID).queues {
		q.mu.Lock()
		conn := q.conn
		q.mu.Unlock()
		if conn == nil {
			return false
		}
	}
	return true
}

func (n *node) url() string { return n.self.PeerURLs[0] }

// metric returns the sum of a counter's or a gauge's series.
func (n *node) metric(t testing.TB, name string) (sum float64) {
	families, err := n.registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	for _, f := range families {
		if f.GetName() == "etcd_network_"+name {
			for _, m := range f.Metric {
				sum += m.GetCounter().GetValue() + m.GetGauge().GetValue()
			}
		}
	}
	return sum
}

func (n *node) Step(ctx context.Context, _ membership.ID, m *raftpb.Message) error {
	if m.GetType() == raftpb.MsgApp || m.GetType() == raftpb.MsgProp {
		n.holdEntries.RLock()
		defer n.holdEntries.RUnlock()
	}
	select {
	case n.stepped <- m:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (n *node) ReceiveSnapshot(_ context.Context, _ membership.ID, m *raftpb.Message, body io.Reader) error {
	database, err := io.ReadAll(body)
	n.snapshots <- received{m, database, err}
	if err != nil {
		return err
	}
	return n.err()
}

func (n *node) Unreachable(id membership.ID) {
	select {
	case n.unreachable <- id:
	default:
	}
}

func (n *node) err() error {
	if err := n.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (n *node) Removed()                                       { close(n.gone) }
func (n *node) IsRemoved(id membership.ID) bool                { return uint64(id) == n.removedPeer.Load() }
func (n *node) Members() []membership.Member                   { return []membership.Member{n.self} }
func (n *node) ClusterVersion() string                         { return "3.6.0" }
func (n *node) DowngradeEnabled(context.Context) (bool, error) { return true, n.err() }

func (n *node) RenewLeases(_ context.Context, ids []int64, _ bool) ([]int64, error) {
	return []int64{ids[0] + 1}, n.err()
}

func (n *node) LeaseTimeToLive(_ context.Context, r *pb.LeaseTimeToLiveRequest) (*pb.LeaseTimeToLiveResponse, error) {
	if err := n.err(); err != nil {
		return nil, err
	}
	return &pb.LeaseTimeToLiveResponse{ID: r.ID, TTL: 9, Keys: [][]byte{[]byte("k")}}, nil
}

func (n *node) HashKV(_ context.Context, rev int64) (*pb.HashKVResponse, error) {
	if err := n.err(); err != nil {
		return nil, err
	}
	return &pb.HashKVResponse{Hash: 77, HashRevision: rev}, nil
}

func (n *node) Promote(_ context.Context, id membership.ID, token string) ([]membership.Member, error) {
	return []membership.Member{{ID: id, Name: token}}, n.err()
}

type syncBuffer struct {
	mu sync.Mutex
	b  bytes.Buffer
}

func (s *syncBuffer) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.b.Write(p)
}

func (s *syncBuffer) count(text string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.Count(s.b.String(), text)
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(testPatience); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func receive[T any](t testing.TB, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(testPatience):
		t.Fatal("nothing arrived")
		panic("unreachable")
	}
}

// message returns a well-formed message of any type that members exchange, from member 1 to member 2.
func message(kind raftpb.MessageType) *raftpb.Message {
	m := &raftpb.Message{Type: &kind, From: new(uint64(1)), To: new(uint64(2)), Term: new(uint64(3))}
	switch kind {
	case raftpb.MsgProp, raftpb.MsgReadIndex:
		m.Term, m.Entries = nil, []*raftpb.Entry{{Data: []byte("request!")}}
	case raftpb.MsgReadIndexResp:
		m.Entries = []*raftpb.Entry{{Data: []byte("request!")}}
	case raftpb.MsgApp:
		return appendAfter(5, []byte("value"))
	case raftpb.MsgSnap:
		m.Snapshot = &raftpb.Snapshot{Metadata: &raftpb.SnapshotMetadata{
			Index: new(uint64(9)), Term: new(uint64(3)), ConfState: &raftpb.ConfState{Voters: []uint64{1, 2}, Learners: []uint64{3}},
		}}
	}
	return m
}

func appendAfter(index uint64, data []byte) *raftpb.Message {
	m := message(raftpb.MsgHeartbeat)
	m.Type, m.Index, m.LogTerm = raftpb.MsgApp.Enum(), &index, new(uint64(1))
	m.Entries = []*raftpb.Entry{{Index: new(index + 1), Term: new(uint64(3)), Data: data}}
	return m
}

var peerTypes = []raftpb.MessageType{
	raftpb.MsgProp, raftpb.MsgApp, raftpb.MsgAppResp, raftpb.MsgVote, raftpb.MsgVoteResp, raftpb.MsgHeartbeat,
	raftpb.MsgHeartbeatResp, raftpb.MsgTransferLeader, raftpb.MsgTimeoutNow, raftpb.MsgReadIndex,
	raftpb.MsgReadIndexResp, raftpb.MsgPreVote, raftpb.MsgPreVoteResp,
}

func (n *node) Greet(membership.ID) *history.Greeting {
	return &history.Greeting{From: n.self.ID, Lineage: history.Lineage{Runs: []history.Run{{ID: 1}}}}
}

func (n *node) Meet(membership.ID, *history.Greeting) error { return nil }
func (n *node) Mistaken(membership.ID, *history.Greeting)   {}
func (n *node) Foreign(membership.ID, error)                {}
func (n *node) Hear(context.Context, repair.Plea) (repair.Answer, error) {
	return repair.Answer{Verdict: repair.Refer}, nil
}
func (n *node) Tried(membership.ID)                    {}
func (n *node) Newborn() bool                          { return false }
func (n *node) Listed([]membership.Member) error       { return nil }
func (n *node) Reported(membership.ID, history.Report) {}
func (n *node) Alone() bool                            { return false }
