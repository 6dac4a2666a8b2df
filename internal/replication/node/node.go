// Package node is all that one member decides, as step functions. It starts no goroutine, reads no
// clock and opens no file or socket: it is handed the time, a disk and a network. Package replica
// calls the steps from goroutines, and the simulation calls the same steps from a seed.
//
// Each step belongs to one worker. Workers run side by side, and meet only in mailboxes and atomics:
//
//	Turn         the loop: steps the Raft driver, and never waits for anything
//	WriteLog     syncs one record; the only step for which an acknowledgement waits on a disk
//	ReadLog      reads entries that have left memory, for a follower that is catching up
//	Apply        applies committed entries in memory, and answers their proposers
//	WriteBehind  copies what is applied, and in the log, to the backend
//	Flush        makes the backend durable, so that the log can be cut
//	Purge        removes from the backend what a compaction has dropped
//	KV.WarmUp    brings the current values into memory, if they fit
//	Duties       expires leases, compacts, compares this member's state with the others', and ends its repair
package node

import (
	"log/slog"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/host/wake"
	"github.com/plinthdb/plinth/internal/replication/consensus"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/state/lease"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/state/mvcc"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// Config is a node's settings.
type Config struct {
	Self                       membership.Member // its ID, and the name and URLs in its flags
	Directory                  history.Directory
	Machine                    machine.Config
	Heartbeat, ElectionTimeout time.Duration
	BacklogBytes               int64
	PendingBytes               int64 // of the proposals that wait for their outcome
	RequestBytesMax            int
	FlushEntries               uint64 // after which the backend is flushed, at the latest
	CatchUpEntries             uint64
	// StoreMemory is for the index and the cache, until KV.SetMemory says otherwise.
	StoreMemory int64
	// HashEveryCompaction keeps each compaction's hash, though that reads the whole backend.
	HashEveryCompaction bool
	// At most one of these is set. They turn on automatic compaction.
	RetainPeriod    time.Duration
	RetainRevisions int64
	// StrangersKeptOut says that a caller of the peer port who is no member may be somebody with no
	// right to the data, even while auth is off. Its word is then not enough to stop this member.
	StrangersKeptOut func(authEnabled bool) bool
	// MayHaveLostPeers says that a member with these flags may be one of a larger cluster, even if they name no other.
	MayHaveLostPeers bool
	// Repaired says that the member has its ID from a repair that is not over.
	Repaired bool
	// SeeksPromotion is for a learner that has replaced a voter. The membership says so too, unless it came from etcd.
	SeeksPromotion bool
	// Observe, if set, is shown every run of entries as it is applied, before anyone is answered.
	Observe func([]*raftpb.Entry)
	// Recorder, if set, is told of every change to the state.
	Recorder Recorder
	Steps    StepSizes
	Random   func() uint64
	Logger   *slog.Logger
}

// A Recorder follows the state, for a backup. The applier calls it, before anyone can see the change, so it must not wait.
type Recorder interface {
	// Loaded says that the whole state has been replaced. The batch has only its position, revision and fingerprint.
	Loaded(*machine.Batch)
	Applied(*machine.Batch)
}

// StepSizes bound the work of one step. The simulation makes them small, to get faults in between.
type StepSizes struct {
	Entries    int // applied in one view; bounds how long the first of a burst waits for the last
	BatchBytes int // at which a batch for the backend is committed
	PurgeRows  int
	// KeptLogBytes is how much of the log a leader may keep on disk for a follower, however small the store.
	KeptLogBytes int64
}

// RequestTimeout is how long a request may wait for the cluster, as in etcd.
func (c *Config) RequestTimeout() time.Duration { return 5*time.Second + 2*c.ElectionTimeout }

// A Worker is the caller of one of the steps. The Duties have none, as they go by the clock alone.
type Worker int

// The workers.
const (
	Loop Worker = iota
	LogWriter
	LogReader
	Applier
	Writer // of WriteBehind
	Flusher
	Purger
	Workers // how many there are
)

// A Host runs a node. None of its methods may block, or call a step.
type Host interface {
	// Wake says that a worker has something to do.
	Wake(Worker)
	// Send sends a message or drops it. For a MsgSnap, the host calls SnapshotSent in the end.
	Send(*raftpb.Message)
	// Report sends a report to a peer that greets, or drops it.
	Report(to membership.ID, r history.Report)
	// ClusterChanged comes before any message to a member that the change has added.
	ClusterChanged(*machine.Cluster)
	// Retire is given a backend that a snapshot has replaced, to close and remove.
	Retire(Backend, wal.Generation)
	// Fail stops the member at once.
	Fail(error)
}

// A Disk holds a member's backends, of which one is in use.
type Disk interface {
	OpenBackend(wal.Generation) (Backend, error)
	// CreateBackend returns once the rows are durable.
	CreateBackend(wal.Generation, schema.Rows) error
	RemoveBackend(wal.Generation) error
}

// A Backend is the state on disk. A crash takes it back to some batch at or after the last Flush.
type Backend interface {
	mvcc.Backend
	// Rows yields the state as it is when the iteration begins.
	Rows() schema.Rows
	// RowsAfter is Rows without the keys' rows up to a revision.
	RowsAfter(keyspace.Revision) schema.Rows
	// Outline is Rows with outlines in place of the keys' rows.
	Outline() schema.Rows
	NewBatch() Batch
	Flush() error
	// Reclaim may give back the space of rows that have been purged.
	Reclaim(purged []keyspace.RevisionKey, bytes int64) error
	Close() error
}

// A Batch is rows that reach a backend together. It can be used again after Commit.
type Batch interface {
	Add(schema.Row)
	Bytes() int
	Commit() error
}

// Counts are what a node has done, for metrics.
type Counts struct {
	LeaderChanges, ReadsFailed    atomic.Int64
	Puts, Deletes, PurgedVersions atomic.Int64
	LeasesExpired, LeasesRenewed  atomic.Int64
}

// A Node is one member's copy of the state, and its part in the cluster. Open recovers it, Begin
// commits it to a new run, and after Start its workers may call their steps.
type Node struct {
	// Anyone may read these. Only the applier changes what they show.
	KV     *mvcc.Reader
	Leases lease.Reader
	Auth   *auth.Registry
	Counts Counts
	// Docket holds the entries that some release of etcd applies otherwise, until they are judged.
	Docket *machine.Docket

	// Advanced fires at anything that a caller may wait for, and at least once a tick.
	Advanced wake.Signal
	// HealthChanged fires when Status has another Leader, NoLeader or Behind, or Disputed changes.
	HealthChanged wake.Signal

	config  Config
	host    Host
	disk    Disk
	machine *machine.Machine

	loop      loop
	logWriter logWriter
	logReader logReader
	applier   applier
	behind    atomic.Pointer[writeBehind] // replaced when a snapshot is installed
	waiters   waiters
	readers   readers
	snapshots snapshots
	witness   witness
	arrival   arrival
	retention retention
	presence  presence
	promotion promotion

	status  atomic.Pointer[consensus.Status]
	applied atomic.Pointer[raftlog.Position] // published in the machine's views
}

// ID returns the member's ID.
func (n *Node) ID() membership.ID { return n.config.Self.ID }

// Cluster returns the members, version and alarms as of the last applied entry.
func (n *Node) Cluster() *machine.Cluster { return n.machine.Cluster() }

// Status returns the Raft driver's status.
func (n *Node) Status() *consensus.Status { return n.status.Load() }

// Leading returns the term that this member leads, or zero.
func (n *Node) Leading() raftlog.Term {
	if s := n.Status(); s.Leader == n.ID() {
		return s.Term
	}
	return 0
}

// Applied returns the position of the last entry that reads can see.
func (n *Node) Applied() raftlog.Position { return *n.applied.Load() }

// RequestTimeout is how long a request may wait for the cluster.
func (n *Node) RequestTimeout() time.Duration { return n.config.RequestTimeout() }

// AsRoot returns the header of a request that the server makes for itself.
func (n *Node) AsRoot() *pb.RequestHeader {
	root := n.Auth.Policy().Identity(auth.Root)
	return &pb.RequestHeader{Username: root.User, AuthRevision: root.Revision}
}

// Duties does what goes by the clock. Call it once a heartbeat. It waits for no disk and no peer.
func (n *Node) Duties(now time.Time) {
	n.expireLeases(now)
	n.compactIfDue(now)
	n.compareStates(now)
	n.takeAttendance()
	n.seekPromotion(now)
}
