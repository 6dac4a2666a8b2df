package peer

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"

	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/membership"
)

func TestEveryTypeArrivesOverEveryScheme(t *testing.T) {
	dir, err := os.MkdirTemp("", "peer") // t.TempDir can be too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	for _, scheme := range []string{"http", "https", "unix", "unixs"} {
		t.Run(scheme, func(t *testing.T) {
			address := func(name string) string {
				if strings.HasPrefix(scheme, "unix") {
					return filepath.Join(dir, scheme+name)
				}
				return "127.0.0.1:0"
			}
			a, b := startNodeAt(t, 1, scheme, address("a")), startNodeAt(t, 2, scheme, address("b"))
			connect(t, a, b)
			for _, kind := range peerTypes {
				m := message(kind)
				m.Commit = new(uint64(4))
				a.Send(m)
				if got := receive(t, b.stepped); !proto.Equal(got, m) {
					t.Errorf("got %v, want %v", got, m)
				}
			}
			if n := b.posts.Load(); n != 0 {
				t.Errorf("%d messages were POSTed beside open streams", n)
			}
			if a.metric(t, "peer_sent_bytes_total") == 0 || b.metric(t, "peer_received_bytes_total") == 0 {
				t.Error("no bytes were counted")
			}
		})
	}
}

func TestAppendsKeepTheirOrderFromPostToStream(t *testing.T) {
	a, b := startNode(t, 1), startNode(t, 2)
	a.SetPeers([]membership.Member{b.self})
	const count = 2000
	for i := range uint64(count) {
		a.Send(appendAfter(i+1, make([]byte, i*i%20_000)))
	}
	// On a slow machine a POST may be given up. Its message is then missing, or comes after later ones.
	// The rest must be in order.
	seen, late := map[uint64]bool{}, 0.0
	for last := uint64(0); last < count; {
		got := receive(t, b.stepped).GetIndex()
		if got < last {
			late++
		}
		if seen[got] || got != last+1 && a.metric(t, "peer_sent_failures_total") < max(1, late) {
			t.Fatalf("got index %d after %d", got, last)
		}
		if seen[got], last = true, max(last, got); len(seen) == 11 {
			b.SetPeers([]membership.Member{a.self})
		}
	}
}

func TestAnswersALeaderKnownOnlyFromItsRequest(t *testing.T) {
	leader, joiner := startNode(t, 1), startNode(t, 2)
	leader.AddRemotes([]membership.Member{joiner.self})
	leader.Send(message(raftpb.MsgHeartbeat))
	receive(t, joiner.stepped)
	joiner.SetPeers(nil) // a log that names nobody yet must not forget the leader
	answer := message(raftpb.MsgHeartbeatResp)
	answer.From, answer.To = answer.To, answer.From
	joiner.Send(answer)
	if got := receive(t, leader.stepped); !proto.Equal(got, answer) {
		t.Errorf("got %v", got)
	}
}

func TestRemotesAreBounded(t *testing.T) {
	a, b := startNode(t, 1), startNode(t, 2)
	a.SetPeers([]membership.Member{b.self})
	for id := range membership.ID(3 * maxRemotes) {
		a.learn(id+10, b.url())
	}
	a.mu.RLock()
	defer a.mu.RUnlock()
	if len(a.links) != maxRemotes+1 || a.links[2] == nil {
		t.Errorf("%d links, the peer's is %v", len(a.links), a.links[2])
	}
}

func TestHeartbeatsPassAFullQueueOfEntries(t *testing.T) {
	a, b := startNode(t, 1), startNode(t, 2)
	connect(t, a, b)
	b.holdEntries.Lock()
	defer b.holdEntries.Unlock()
	big := appendAfter(1, make([]byte, 1<<20))
	for range 4 * a.cfg.QueueBytes >> 20 {
		a.Send(big)
		a.Send(message(raftpb.MsgProp))
	}
	if id := receive(t, a.unreachable); id != 2 || a.metric(t, "peer_sent_failures_total") == 0 {
		t.Errorf("member %v was reported, with %v failures", id, a.metric(t, "peer_sent_failures_total"))
	}
	a.Send(message(raftpb.MsgHeartbeat))
	if got := receive(t, b.stepped).GetType(); got != raftpb.MsgHeartbeat {
		t.Errorf("got %v", got)
	}
}

func TestFollowsAPeerThatMoves(t *testing.T) {
	a, b := startNode(t, 1), startNode(t, 2)
	connect(t, a, b)
	eventually(t, "the gauge", func() bool { return a.metric(t, "active_peers") == 1 }) // it is set after ActiveSince
	since := a.ActiveSince(2)
	a.SetPeers([]membership.Member{a.self, b.self})
	if !a.ActiveSince(2).Equal(since) || a.metric(t, "active_peers") != 1 {
		t.Error("naming the same peers again disturbed the connection")
	}
	b.Close()
	eventually(t, "the disconnection", func() bool { return a.metric(t, "disconnected_peers_total") == 1 })
	if !a.ActiveSince(2).IsZero() || a.metric(t, "active_peers") != 0 {
		t.Error("a closed peer is active")
	}
	moved := startNode(t, 2)
	moved.self.PeerURLs = []string{b.url(), moved.url()} // the first one refuses
	connect(t, a, moved)
	a.Send(message(raftpb.MsgVote))
	receive(t, moved.stepped)
}

// The messages' last chance is brief, so this runs on a clock that a busy machine cannot move.
func TestQueuedMessagesOutliveTheirPeersRemoval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		noDial := func(context.Context, string, string) (net.Conn, error) { return nil, errors.ErrUnsupported }
		a := newNode(1, "http://127.0.0.1:1", NewClient(noDial, noDial))
		defer a.Close()
		a.SetPeers([]membership.Member{{ID: 2, PeerURLs: []string{"http://127.0.0.1:2"}}})
		near, far := net.Pipe()
		go a.link(2).queues[entryStream].serve(near)
		sent := []*raftpb.Message{appendAfter(1, []byte("being written")), appendAfter(2, []byte("queued"))}
		for _, m := range sent {
			synctest.Wait()
			a.Send(m)
		}
		a.SetPeers(nil)
		synctest.Wait()
		d := newDecoder(far, entryStream, 1, 2)
		for _, want := range sent {
			if got, err := d.next(); !proto.Equal(got, want) {
				t.Fatalf("got %v, %v, want %v", got, err, want)
			}
		}
		eventually(t, "the series to go", func() bool { return a.metric(t, "peer_sent_bytes_total") == 0 })
	})
}

func TestLearnsOfItsRemoval(t *testing.T) {
	for name, contact := range map[string]func(a, b *node){
		"stream": func(a, b *node) { a.SetPeers([]membership.Member{b.self}) },
		"post": func(a, b *node) {
			a.AddRemotes([]membership.Member{b.self})
			a.Send(message(raftpb.MsgVote))
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := startNode(t, 1), startNode(t, 2)
			b.removedPeer.Store(1)
			contact(a, b)
			receive(t, a.gone)
			if len(b.stepped) != 0 {
				t.Error("a removed member's message was stepped")
			}
		})
	}
}

func TestAnotherMemberAtAPeersAddressIsNoRemoval(t *testing.T) {
	etcd := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, `{"message":"cannot process message to mismatch member"}`, http.StatusForbidden)
	}))
	defer etcd.Close()
	for _, url := range []string{etcd.URL, startNode(t, 3).url()} {
		a := startNode(t, 1)
		a.AddRemotes([]membership.Member{{ID: 2, PeerURLs: []string{url}}})
		a.Send(message(raftpb.MsgVote))
		receive(t, a.unreachable)
		select {
		case <-a.gone:
			t.Errorf("took the answer of %s for a removal", url)
		default:
		}
	}
}

func TestABadMessageDoesNotEndItsStream(t *testing.T) {
	a, b := startNode(t, 1), startNode(t, 2)
	connect(t, a, b)
	a.Send(message(raftpb.MsgHup))
	a.Send(message(raftpb.MsgVote))
	if got := receive(t, b.stepped).GetType(); got != raftpb.MsgVote || b.metric(t, "peer_received_failures_total") != 1 {
		t.Errorf("got %v after %v failures", got, b.metric(t, "peer_received_failures_total"))
	}
}

func TestRefusesStrangers(t *testing.T) {
	a, b := startNode(t, 1), startNode(t, 2)
	b.SetPeers([]membership.Member{a.self})
	for _, c := range []struct {
		header, value string
		status        int
		text          string
	}{
		{headerCluster, "bad", 412, "cluster ID mismatch"},
		{headerVersion, "3.5.12", 412, "stop the whole cluster and start Plinth on its data directories, or restore a snapshot"},
		{headerVersion, "new", 412, `"new"`},
		{headerMinVersion, "4.0.0", 412, "incompatible version"},
		{headerTo, "3", 412, "to field mismatch"},
		{headerFrom, "9", 404, "sender not found"},
		{headerFrom, "", 400, headerFrom},
	} {
		header := a.raftHeader(2)
		header.Del(headerGreeting) // as etcd sends it
		header.Set(c.header, c.value)
		resp, err := a.cfg.Client.do(t.Context(), http.MethodGet, b.url(), controlStream.path()+"1", header, nil)
		if err == nil {
			_ = resp.Body.Close()
		}
		if r, ok := errors.AsType[*refusal](err); !ok || r.status != c.status || !strings.Contains(r.text, c.text) {
			t.Errorf("%s: %s: got %v, want %d %s", c.header, c.value, err, c.status, c.text)
		}
	}
	if n := b.logs.count(logRefusedPeer); n != 1 {
		t.Errorf("%d log lines about one peer", n)
	}
}

func TestDoesNotListenToEtcd35(t *testing.T) {
	var dials atomic.Int64
	old := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		dials.Add(1)
		w.Header().Set(headerVersion, "3.5.12")
	}))
	defer old.Close()
	a := startNode(t, 1)
	a.SetPeers([]membership.Member{{ID: 2, PeerURLs: []string{old.URL}}})
	eventually(t, "a few attempts", func() bool { return dials.Load() > 4 && a.logs.count(logRefusedPeer) > 0 })
	if err := a.link(2).post(t.Context(), message(raftpb.MsgVote)); !errors.Is(err, errTooOld) {
		t.Errorf("POST: %v", err)
	}
	if a.logs.count(logRefusedPeer) != 1 || a.logs.count("restore a snapshot") == 0 || a.logs.count("connected to") != 0 {
		t.Error("the log does not hold exactly one refusal")
	}
}

func TestSnapshots(t *testing.T) {
	a, b := startNode(t, 1), startNode(t, 2)
	a.AddRemotes([]membership.Member{b.self})
	m, database := message(raftpb.MsgSnap), bytes.Repeat([]byte("database"), 300_000)

	if err := a.SendSnapshot(t.Context(), m, bytes.NewReader(database)); err != nil {
		t.Fatal(err)
	}
	if got := receive(t, b.snapshots); got.err != nil || !proto.Equal(got.m, m) || !bytes.Equal(got.database, database) {
		t.Errorf("got %v with %d bytes: %v", got.m, len(got.database), got.err)
	}

	broken := errors.New("the disk broke")
	err := a.SendSnapshot(t.Context(), m, io.MultiReader(bytes.NewReader(database), iotest.ErrReader(broken)))
	if got := receive(t, b.snapshots); !errors.Is(err, broken) || got.err == nil {
		t.Errorf("half a file: the sender got %v and the receiver %v", err, got.err)
	}

	b.failure.Store(&broken)
	if err := a.SendSnapshot(t.Context(), m, bytes.NewReader(database)); err == nil || !strings.Contains(err.Error(), broken.Error()) {
		t.Errorf("the receiver failed, and the sender got %v", err)
	}
	receive(t, b.snapshots)

	if err := a.SendSnapshot(t.Context(), message(raftpb.MsgApp), bytes.NewReader(database)); err == nil || len(b.snapshots) != 0 {
		t.Errorf("a MsgApp passed for a snapshot: %v", err)
	}
	if good, bad := a.metric(t, "snapshot_send_success"), a.metric(t, "snapshot_send_failures"); good != 1 || bad != 3 {
		t.Errorf("counted %v successes and %v failures", good, bad)
	}
}

func TestCloseEndsASnapshotAtEitherEnd(t *testing.T) {
	for closing := range 2 {
		nodes := []*node{startNode(t, 1), startNode(t, 2)}
		nodes[0].AddRemotes([]membership.Member{nodes[1].self})
		sent := make(chan error, 1)
		go func() {
			endless := readerFunc(func(p []byte) (int, error) { return copy(p, "x"), nil })
			sent <- nodes[0].SendSnapshot(t.Context(), message(raftpb.MsgSnap), endless)
		}()
		eventually(t, "the transfer", func() bool { return nodes[1].metric(t, "peer_received_bytes_total") > 1000 })
		nodes[closing].Close()
		if receive(t, sent) == nil || receive(t, nodes[1].snapshots).err == nil {
			t.Error("an interrupted snapshot succeeded")
		}
	}
}

func BenchmarkStream(b *testing.B) {
	from, to := startNode(b, 1), startNode(b, 2)
	connect(b, from, to)
	const batch = 16
	m := appendAfter(1, make([]byte, 400))
	b.ReportAllocs()
	for b.Loop() {
		for range batch {
			from.Send(m)
		}
		for range batch {
			<-to.stepped
		}
	}
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*batch), "ns/message")
}
