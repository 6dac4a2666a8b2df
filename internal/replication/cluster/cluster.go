// Package cluster owns what a member does together with the others: carrying its replica's
// messages, changing the membership, asking the leader about leases, and the leader's duties.
package cluster

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/plinthdb/plinth/internal/replication/history"

	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/peer"
	"github.com/plinthdb/plinth/internal/replication/repair"
	"github.com/plinthdb/plinth/internal/replication/replica"
	"github.com/plinthdb/plinth/internal/state/machine"
)

// Config is a member's settings.
type Config struct {
	Self           membership.Member   // as configured
	Remotes        []membership.Member // learnt when joining, and not yet in the log
	Client         *peer.Client
	PeerQueueBytes int64

	Heartbeat, ElectionTimeout   time.Duration
	StrictReconfig, RaiseVersion bool
	// Sponsors says that this member helps others to repair themselves.
	Sponsors    bool
	LearnersMax int

	// Each of these is off if it is zero.
	HashCheckEvery, CompactionCheckEvery time.Duration

	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// A Participant is this server among the others.
type Participant struct {
	config    Config
	replica   *replica.Replica
	transport *peer.Transport
	sponsor   *repair.Sponsor
	metrics   metrics

	removed func()
	gone    chan struct{}
}

// New returns a member, to be given to the replica as its Network.
func New(r *replica.Replica, config Config) *Participant {
	m := &Participant{config: config, replica: r, metrics: newMetrics(config.Registerer), gone: make(chan struct{})}
	m.removed = sync.OnceFunc(func() {
		config.Logger.Warn("the member has been permanently removed from the cluster")
		time.AfterFunc(config.ElectionTimeout, func() { close(m.gone) }) // whoever asked for it is still to be answered
	})
	m.sponsor = &repair.Sponsor{
		Node: r.Node, Cluster: r.ClusterID(), History: r.HistoryID(), LearnersMax: config.LearnersMax, ElectionTimeout: config.ElectionTimeout, Borrower: r.Borrower,
	}
	m.transport = peer.New(peer.Config{
		ID: r.ID(), ClusterID: r.ClusterID(), PeerURLs: config.Self.PeerURLs, Client: config.Client, QueueBytes: config.PeerQueueBytes,
		Local: forPeers{m}, Witness: r, HistoryID: r.HistoryID(), Logger: config.Logger, Registerer: config.Registerer,
	})
	m.transport.AddRemotes(config.Remotes)
	return m
}

// Handler serves the peer port.
func (m *Participant) Handler() http.Handler { return m.transport.Handler() }

// Close ends the connections to the other members.
func (m *Participant) Close() { m.transport.Close() }

// Gone is closed soon after the member has been removed from its cluster.
func (m *Participant) Gone() <-chan struct{} { return m.gone }

// ClusterChanged implements replica.Network.
func (m *Participant) ClusterChanged(c *machine.Cluster) {
	m.transport.SetPeers(c.Members)
	for _, member := range c.Members {
		m.metrics.knownPeers.WithLabelValues(m.replica.ID().String(), member.ID.String()).Set(1)
	}
	for _, id := range c.Removed {
		m.metrics.knownPeers.DeleteLabelValues(m.replica.ID().String(), id.String())
	}
	if slices.Contains(c.Removed, m.replica.ID()) && !c.Replaced(m.replica.ID()) {
		m.removed()
	}
}

// Send implements replica.Network.
func (m *Participant) Send(message *raftpb.Message) { m.transport.Send(message) }

// Report implements replica.Network.
func (m *Participant) Report(to membership.ID, r history.Report) { m.transport.Report(to, r) }

// SendSnapshot implements replica.Network.
func (m *Participant) SendSnapshot(ctx context.Context, message *raftpb.Message, body io.Reader) error {
	return m.transport.SendSnapshot(ctx, message, body)
}

// TakesFiles implements replica.Network.
func (m *Participant) TakesFiles(ctx context.Context, id membership.ID) (bool, error) {
	return m.transport.TakesFiles(ctx, id)
}

// OfferFiles implements replica.Network.
func (m *Participant) OfferFiles(ctx context.Context, message *raftpb.Message, checkpoint membership.ID) error {
	return m.transport.OfferFiles(ctx, message, checkpoint)
}

// others returns the other members that have started.
func (m *Participant) others() []membership.Member {
	return slices.DeleteFunc(slices.Clone(m.replica.Cluster().Members), func(other membership.Member) bool {
		return other.ID == m.replica.ID() || other.Name == ""
	})
}
