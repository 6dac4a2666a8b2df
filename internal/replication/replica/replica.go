// Package replica runs a node for real: it gives each of its workers a goroutine, the clock and the
// files of a data directory, and turns its steps into calls that wait. It decides nothing.
package replica

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/host/wake"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/node"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/storage/backend"
	"github.com/plinthdb/plinth/internal/storage/datadir"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// Config is a replica's settings.
type Config struct {
	node.Config  // Open fills in the ID, Directory, PendingBytes, Steps and Random
	Dir          *datadir.Dir
	SegmentBytes int // zero for the default
	Registerer   prometheus.Registerer
}

// A Network carries messages to the other members. Only the methods that take a context may block.
type Network interface {
	Send(*raftpb.Message)
	Report(to membership.ID, r history.Report)
	// SendSnapshot sends a MsgSnap with its database file, and returns when it has arrived.
	SendSnapshot(ctx context.Context, m *raftpb.Message, body io.Reader) error
	// TakesFiles reports whether a peer can be offered a checkpoint.
	TakesFiles(ctx context.Context, id membership.ID) (bool, error)
	// OfferFiles has a peer fetch a checkpoint through OpenFile, and returns when it has installed it.
	// errors.ErrUnsupported means that it needs a database file after all.
	OfferFiles(ctx context.Context, m *raftpb.Message, checkpoint membership.ID) error
	ClusterChanged(*machine.Cluster)
}

// A Replica is a running node.
type Replica struct {
	*node.Node

	config   Config
	log      *wal.Log
	network  Network
	metrics  metrics
	exports  exports
	loans    loans
	borrower atomic.Pointer[borrower]
	begun    bool

	timeline *timeline // nil unless calls are traced

	bells    [node.Workers]wake.Bell
	messages chan *raftpb.Message

	ctx     context.Context // ends when the replica stops or fails
	stop    context.CancelCauseFunc
	running sync.WaitGroup // every goroutine but those below
	// The flusher, the purger and the warm-up may be deep in a call that only closing the backend ends.
	background sync.WaitGroup
}

// Open recovers a replica from its data directory. It takes no part in its cluster until Begin and Start.
func Open(config Config) (_ *Replica, err error) {
	dir := config.Dir
	config.Self.ID, config.Random = dir.Member, rand.Uint64
	config.Directory = directoryOf(dir)
	config.PendingBytes = min(config.BacklogBytes/2, 128<<20)
	config.Steps = node.StepSizes{Entries: 256, BatchBytes: backend.BatchBytesMax, PurgeRows: 4096, KeptLogBytes: 1 << 30}
	r := &Replica{config: config, metrics: newMetrics(config.Registerer), exports: newExports(), messages: make(chan *raftpb.Message, 64)}
	r.loans.out = map[loanKey]*backend.Checkpoint{}
	r.ctx, r.stop = context.WithCancelCause(context.Background())
	for i := range r.bells {
		r.bells[i] = wake.NewBell()
	}

	options := dir.LogOptions()
	options.SegmentBytes, options.From = config.SegmentBytes, wal.LastOnly
	options.Moved = func(from, to string) {
		r.metrics.failovers.Inc()
		config.Logger.Warn("log moved to the other disk", "from", from, "to", to)
	}
	var contents wal.Contents
	if r.log, contents, err = wal.Open(options); err != nil {
		return nil, datadir.Explain(err)
	}
	if err = dir.Upgrade(); err == nil { // opening the backend may add to it
		r.Node, err = node.Open(config.Config, host{r}, files{r}, r.log, contents)
	}
	if err != nil {
		return nil, errors.Join(datadir.Explain(err), r.log.Close())
	}
	showCounts(config.Registerer, &r.Counts)
	return r, nil
}

// Begin commits the replica to a new run: see node.Node.Begin.
func (r *Replica) Begin(force bool) error {
	dir := r.config.Dir
	_, generation := r.Backend()
	if err := dir.Tidy(generation); err != nil {
		return datadir.Explain(err)
	}
	err := r.Node.Begin(force)
	const cause = "%v, as in a copy made while the member ran, or if the last record of %s fails its checksum"
	if errors.Is(err, node.ErrBackendBehind) {
		return disk.Damaged(dir.StatePath(generation), cause, err, "a MANIFEST file")
	} else if errors.Is(err, node.ErrMismatch) {
		return disk.Damaged(dir.Home(), cause, err, "the log")
	}
	r.begun = err == nil
	return datadir.Explain(err)
}

// Start starts the replica's goroutines.
func (r *Replica) Start(network Network) {
	r.network = network
	r.Node.Start()
	r.log.TendInBackground(spareAfter)
	r.running.Go(r.runLoop)
	r.running.Go(r.runDuties)
	r.running.Go(func() { r.check(r.runLogWriter()) })
	r.running.Go(func() { r.check(r.runLogReader()) })
	r.running.Go(r.runLogRoom)
	r.running.Go(func() { r.check(r.runApplier()) })
	r.running.Go(func() { r.check(r.runWriteBehind()) })
	r.background.Go(func() { r.check(r.runFlusher()) })
	r.background.Go(func() { r.check(r.runPurger()) })
	r.background.Go(func() { r.check(r.runWarmUp()) })
}

func (r *Replica) check(err error) {
	if err != nil {
		r.Fail(err)
	}
}

// ClusterID returns the cluster's ID.
func (r *Replica) ClusterID() membership.ID { return r.config.Dir.Cluster }

// HistoryID returns the ID of the cluster's history, or zero if it is not known.
func (r *Replica) HistoryID() membership.ID { return r.config.Dir.History }

// HealthChanged returns a channel that is closed when Status next has another Leader, NoLeader or
// Behind, or Disputed changes.
func (r *Replica) HealthChanged() <-chan struct{} { return r.Node.HealthChanged.Next() }

// Fail stops the replica at once, for good. It neither acknowledges nor serves anything more.
func (r *Replica) Fail(err error) { r.stop(err) }

// Done is closed when the replica has stopped or failed.
func (r *Replica) Done() <-chan struct{} { return r.ctx.Done() }

// Err returns why the replica has failed, or nil.
func (r *Replica) Err() error {
	if err := context.Cause(r.ctx); !errors.Is(err, rpctypes.ErrGRPCStopped) {
		return err
	}
	return nil
}

// Close stops the replica and, unless it has failed, seals the log and flushes the backend.
func (r *Replica) Close() (err error) {
	r.stop(rpctypes.ErrGRPCStopped)
	state, _ := r.Backend()
	if r.Err() != nil {
		err = state.Close() // so that no write to a failed disk is waited for
	}
	r.running.Wait()
	if r.begun && r.Err() == nil {
		err = r.Finish()
	} else {
		err = errors.Join(err, r.log.Close())
	}
	state, _ = r.Backend()
	err = errors.Join(err, state.Close())
	r.background.Wait()
	return err
}
