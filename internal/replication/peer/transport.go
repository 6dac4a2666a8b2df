// Package peer owns etcd's peer protocol: Raft messages, snapshots and the few calls that members
// make of each other, all over HTTP/1.1. It talks to Plinth and to etcd 3.6 and later, and never
// touches a disk.
//
// The receiver of messages dials: it holds two endless GET requests open to each peer, and the peer
// writes into their responses. One stream carries entries and the other everything else, so that a
// heartbeat never waits for a megabyte. While a stream is missing, its messages are POSTed one by one.
package peer

import (
	"context"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/repair"
)

// Local is this server, as its peers use it. Its methods are called concurrently, and never
// from inside a method of Transport. Errors are the rpctypes.ErrGRPC values.
type Local interface {
	// Step takes ownership of a well-formed message. It may block briefly, which holds up the stream.
	Step(ctx context.Context, sender membership.ID, m *raftpb.Message) error
	// ReceiveSnapshot takes a well-formed MsgSnap and its database file, which is whole only if
	// reading it ends in io.EOF.
	ReceiveSnapshot(ctx context.Context, sender membership.ID, m *raftpb.Message, body io.Reader) error
	// ReceiveFiles takes a well-formed MsgSnap whose state is a checkpoint of the sender's. It
	// returns errors.ErrUnsupported if it needs a database file instead.
	ReceiveFiles(ctx context.Context, sender membership.ID, m *raftpb.Message, fetch Fetch) error
	// OpenFile opens a file of a checkpoint for a peer, which may ask for any name.
	OpenFile(peer, checkpoint membership.ID, name string) (io.ReadCloser, error)
	// Unreachable reports that messages to a peer were lost. It must not block.
	Unreachable(membership.ID)
	// Removed reports, once, that a peer says this member was removed. It must not block.
	Removed()
	// IsRemoved is asked about the sender of every message.
	IsRemoved(membership.ID) bool
	Members() []membership.Member
	// ClusterVersion is empty until the cluster has decided on one.
	ClusterVersion() string
	// RenewLeases returns each lease's TTL, or zero if it is gone. Without clear, it answers a
	// negative TTL where the renewal would have to wait for the log.
	RenewLeases(ctx context.Context, ids []int64, clear bool) (ttls []int64, err error)
	LeaseTimeToLive(ctx context.Context, r *pb.LeaseTimeToLiveRequest) (*pb.LeaseTimeToLiveResponse, error)
	HashKV(ctx context.Context, rev int64) (*pb.HashKVResponse, error)
	Promote(ctx context.Context, id membership.ID, token string) ([]membership.Member, error)
	DowngradeEnabled(ctx context.Context) (bool, error)
	// Hear answers the plea of a member under repair, which may come from anyone.
	Hear(ctx context.Context, plea repair.Plea) (repair.Answer, error)
}

// Config is what a Transport needs. Every field is required.
type Config struct {
	ID, ClusterID membership.ID
	PeerURLs      []string // as advertised
	Client        *Client
	Local         Local
	Witness       Witness
	HistoryID     membership.ID // may be zero
	QueueBytes    int64         // of each queue of messages to a peer
	Logger        *slog.Logger
	Registerer    prometheus.Registerer
}

// maxRemotes bounds the peers known only by hearsay. One more replaces the oldest.
const maxRemotes = 64

// A Transport connects one member to the rest of its cluster.
type Transport struct {
	cfg     Config
	metrics *metrics
	log     *quietLog
	removed func()      // calls Local.Removed the first time
	dropped atomic.Bool // by a peer's --force-new-cluster, so no message is taken any more

	ctx     context.Context // ends when Close has given queued messages their chance
	cancel  context.CancelFunc
	running sync.WaitGroup // one for each link that has not wound down
	intakes intakes
	pleas   chan struct{} // holds a token for each that is being heard

	mu      sync.RWMutex
	links   map[membership.ID]*link // nil once closed
	remotes []membership.ID         // the links that SetPeers has not named, oldest first
}

// New returns a Transport with no peers.
func New(cfg Config) *Transport {
	t := &Transport{
		cfg:     cfg,
		metrics: newMetrics(cfg.Registerer, cfg.ID),
		log:     &quietLog{Logger: cfg.Logger},
		removed: sync.OnceFunc(func() { cfg.Local.Removed() }),
		pleas:   make(chan struct{}, pleasMax),
		links:   map[membership.ID]*link{},
	}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	return t
}

// SetPeers makes the given members, less this one, the peers. Messages that are already queued for
// a peer that is no longer named get a brief chance to leave.
func (t *Transport) SetPeers(members []membership.Member) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.links == nil {
		return
	}
	named := map[membership.ID]bool{}
	for _, m := range members {
		if m.ID == t.cfg.ID {
			continue
		}
		named[m.ID] = true
		if t.links[m.ID] == nil {
			t.links[m.ID] = newLink(t, m.ID)
		}
		t.links[m.ID].setURLs(m.PeerURLs)
		t.links[m.ID].admit()
	}
	t.remotes = slices.DeleteFunc(t.remotes, func(id membership.ID) bool { return named[id] })
	for id, l := range t.links {
		if l.admitted.Load() && !named[id] {
			t.dropLocked(id)
		}
	}
}

// AddRemotes makes members reachable before the log names them, so that a member that is behind can
// answer a leader it has not heard of. It leaves peers as they are.
func (t *Transport) AddRemotes(members []membership.Member) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, m := range members {
		if t.links == nil || m.ID == t.cfg.ID {
			continue
		}
		if t.links[m.ID] == nil {
			if len(t.remotes) == maxRemotes {
				t.dropLocked(t.remotes[0])
				t.remotes = slices.Delete(t.remotes, 0, 1)
			}
			t.links[m.ID] = newLink(t, m.ID)
			t.remotes = append(t.remotes, m.ID)
		}
		if l := t.links[m.ID]; !l.admitted.Load() {
			l.setURLs(m.PeerURLs)
		}
	}
}

// learn notes where the sender of a request says that it can be reached.
func (t *Transport) learn(id membership.ID, peerURLs string) {
	const maxLen = 4 << 10
	if peerURLs != "" && len(peerURLs) <= maxLen {
		t.AddRemotes([]membership.Member{{ID: id, PeerURLs: strings.Split(peerURLs, ",")}})
	}
}

func (t *Transport) dropLocked(id membership.ID) {
	l := t.links[id]
	delete(t.links, id)
	go func() {
		defer t.running.Done()
		l.windDown()
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.links[id] == nil { // otherwise a successor shares the series
			t.metrics.forget(id)
		}
	}()
}

func (t *Transport) link(id membership.ID) *link {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.links[id]
}

// Send queues a message, which must not change afterwards, and never blocks. A message to an unknown
// member is dropped. A MsgSnap must go through SendSnapshot instead.
func (t *Transport) Send(m *raftpb.Message) {
	l := t.link(membership.ID(m.GetTo()))
	if l == nil {
		return
	}
	switch m.GetType() {
	case raftpb.MsgSnap:
		panic("peer: a MsgSnap was sent without its database")
	case raftpb.MsgApp, raftpb.MsgProp:
		// etcd sends proposals with the heartbeats, but takes any whole message from either stream.
		l.queues[entryStream].push(m)
	default:
		l.queues[controlStream].push(m)
	}
}

// ActiveSince returns when the present connection from a peer began, or zero if there is none.
func (t *Transport) ActiveSince(id membership.ID) time.Time {
	l := t.link(id)
	if l == nil {
		return time.Time{}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.activeSince
}

// Close gives queued messages a brief chance to leave, and ends every stream and snapshot transfer.
// Other requests that the Handler has begun are left for the HTTP server to wait for.
func (t *Transport) Close() {
	t.mu.Lock()
	for id := range t.links {
		t.dropLocked(id)
	}
	t.links, t.remotes = nil, nil
	t.mu.Unlock()
	t.running.Wait()
	t.cancel()
	t.intakes.wait()
	t.cfg.Client.CloseIdleConnections()
}

// accept decides whether a message that the given peer sent may reach the Local.
func (t *Transport) accept(m *raftpb.Message, sender membership.ID, withDatabase bool) error {
	if t.dropped.Load() || t.cfg.Local.IsRemoved(sender) {
		return errRemoved
	}
	err := check(m, sender, t.cfg.ID, withDatabase)
	if err != nil {
		t.log.warn("refused a Raft message", sender, err)
	}
	return err
}
