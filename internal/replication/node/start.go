package node

import (
	"errors"
	"fmt"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/replication/consensus"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// Open loads the state that a log names. It adds nothing to the log, so that the caller may
// still refuse to start. The log stays the caller's to close, as does Backend.
// It reads the entries that it needs itself, so the log may have been opened with wal.LastOnly.
func Open(config Config, host Host, disk Disk, log *wal.Log, contents wal.Contents) (*Node, error) {
	m := machine.New(config.Machine)
	n := &Node{KV: m.KV.Reader, Leases: m.Leases.Reader(), Auth: m.Auth, Docket: &m.Docket, config: config, host: host, disk: disk, machine: m}
	n.KV.SetMemory(config.StoreMemory)
	n.status.Store(&consensus.Status{})
	n.presence.members = map[membership.ID]sighting{}
	n.waiters.init(n)
	n.loop.init(n)
	n.applier.tasks.wake = n.waker(Applier)
	n.logWriter = logWriter{log: log, recovered: contents}
	n.snapshots.highest = contents.Generation
	var err error
	if n.witness.keeper, err = history.Load(config.Directory, contents.Note); err != nil {
		return nil, fmt.Errorf("read the log's note: %w", err)
	}
	if config.Repaired {
		n.witness.keeper.Succeed()
	}
	if err := n.load(contents.Generation); err != nil {
		return nil, err
	}
	if err := n.loadTail(); err != nil {
		backend, _ := n.Backend()
		return nil, errors.Join(err, backend.Close())
	}
	return n, nil
}

func (n *Node) waker(w Worker) func() { return func() { n.host.Wake(w) } }

// Stored returns what the directory says of this member. It is for the time before Begin.
func (n *Node) Stored() history.Stored {
	return history.Stored{
		ID: n.ID(), Members: n.machine.MembersAfter(n.logWriter.recovered.Entries),
		JustRestored: n.config.Directory.Restored && n.witness.keeper.FirstRun(),
	}
}

// ForceIsSpent reports whether --force-new-cluster has acted, and has been left in the flags since.
func (n *Node) ForceIsSpent() bool { return n.witness.keeper.Forced() }

// The classes of Begin's error when the log does not go on from the backend.
var (
	ErrBackendBehind = errors.New("the backend is older than the log needs")
	ErrMismatch      = errors.New("the log and the backend do not fit together")
)

// Begin makes a new run durable, so that the member may greet its peers. With force, which is the
// flag --force-new-cluster, it first drops every other member, unless ForceIsSpent.
func (n *Node) Begin(force bool) error {
	keeper, contents := n.witness.keeper, n.logWriter.recovered
	if _, err := raftlog.After(contents.Entries, n.Applied(), contents.Commit); err != nil {
		if len(contents.Entries) == 0 || raftlog.PositionOf(contents.Entries[0]).Index > n.Applied().Index+1 {
			return fmt.Errorf("%w: %v", ErrBackendBehind, err)
		}
		return fmt.Errorf("%w: %v", ErrMismatch, err)
	}
	members := n.machine.MembersAfter(contents.Entries)
	var added []*raftpb.Entry
	switch {
	case force && keeper.Forced():
		n.config.Logger.Warn(history.ForceIsSpent)
	case force:
		var err error
		if added, err = n.dropOtherMembers(&contents); err != nil {
			return err
		}
		keeper.Fork(membership.ID(n.config.Random()))
		members = membership.Membership{}
	}
	if err := keeper.Unfit(n.config.Self); err != nil {
		return errors.Join(err, n.Refused(force))
	}
	n.logWriter.recovered = wal.Contents{} // the driver takes the entries over
	// The note and a forced change are in one record, so that the flag acts exactly once.
	if err := n.logRun(contents, added, force); err != nil {
		return err
	}
	keeper.Promised(n.logWriter.log.Records())
	n.witness.init(n, members, contents.Term <= 1 && !n.config.Directory.Restored && !force)

	var err error
	n.loop.driver, err = consensus.New(consensus.Config{
		ID: n.ID(), ElectionTicks: n.electionTicks(), BacklogBytes: n.config.BacklogBytes, CatchUpEntries: n.config.CatchUpEntries,
		Nonce: n.config.Random(), Logger: raftLogger{n.config.Logger},
	}, consensus.Recovered{
		HardState: consensus.HardState{Term: contents.Term, Vote: contents.Vote, Commit: contents.Commit},
		Entries:   contents.Entries, Stored: n.Applied(), Conf: n.Cluster().ConfState(),
	}, &n.loop)
	return err
}

func (n *Node) logRun(recovered wal.Contents, added []*raftpb.Entry, force bool) error {
	n.witness.keeper.Begin(history.Run{ID: membership.ID(n.config.Random()), After: recovered.Records}, force)
	return n.append(recovered.State, added)
}

func (n *Node) electionTicks() int { return int(n.config.ElectionTimeout / n.config.Heartbeat) }

// Start tells the host of the members, and wakes the workers that have something to do.
func (n *Node) Start() {
	n.host.ClusterChanged(n.Cluster())
	n.host.Wake(Loop)
	n.host.Wake(Applier) // a compaction may be unfinished
}

// Stop refuses every proposal, now and from now on.
func (n *Node) Stop() { n.waiters.failAll(rpctypes.ErrGRPCStopped) }

// Finish is for a clean stop, after the last step. It stores and flushes what it can, so that the
// next start has little to replay, and seals and closes the log.
func (n *Node) Finish() error {
	w := n.behind.Load()
	_, err := n.WriteBehind()
	if err == nil {
		err = w.backend.Flush()
	}
	if err == nil {
		w.flushed.Store(w.stored.Load())
	}
	n.updateNote()
	return errors.Join(err, n.logWriter.log.Finish(w.flushed.Load()))
}
