package node

import (
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/replication/consensus"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/state/mvcc"
)

// The applier is the only worker that changes the machine. Every linearizable read waits for it,
// so it touches a disk only to load the backend that a snapshot has filled, or for a cold value on
// which a write's outcome depends.
type applier struct {
	tasks mailbox[consensus.Task] // bounded by the driver's backlog budget
	taken []consensus.Task        // from the mailbox, and not yet done
}

// Apply does one piece of the applier's work, and reports whether it did any. Committed entries go
// first, and a compaction gets a piece each time that they run out. After an error the member must stop.
func (n *Node) Apply(now time.Time) (worked bool, _ error) {
	a := &n.applier
	if len(a.taken) == 0 {
		a.taken = a.tasks.take()
		if n.machine.KV.NeedsSweep() {
			n.sweep()
			return true, nil
		}
	}
	if len(a.taken) == 0 {
		const leaves = 32 // about as long as a batch of entries takes
		return n.machine.KV.Trim() || n.machine.KV.Fold(leaves), nil
	}
	task := a.taken[0]
	entries := task.Entries[:min(len(task.Entries), n.config.Steps.Entries)]
	if a.taken[0].Entries = task.Entries[len(entries):]; len(a.taken[0].Entries) == 0 {
		a.taken[0], a.taken = consensus.Task{}, a.taken[1:]
	}
	if task.Generation != 0 {
		return true, n.install(task.Generation)
	}
	return true, n.apply(now, entries)
}

// Tidy lets values leave memory that the backend has taken since the last write. The applier calls it when idle.
func (n *Node) Tidy() { n.machine.KV.Publish(n.behind.Load().storedRev.Load()) }

func (n *Node) sweep() {
	behind := n.behind.Load()
	if batch := n.machine.Sweep(behind.storedRev.Load()); batch.Purge != nil {
		behind.queue.put(pendingBatch{Batch: batch})
	}
}

func (n *Node) apply(now time.Time, entries []*raftpb.Entry) error {
	behind, cluster := n.behind.Load(), n.Cluster()
	batch := n.machine.Apply(entries, machine.ApplyContext{Now: now, Stored: behind.storedRev.Load(), Awaited: n.waiters.has})
	if batch.Err != nil {
		return batch.Err
	}
	if n.config.Observe != nil {
		n.config.Observe(entries)
	}
	if n.config.Recorder != nil {
		n.config.Recorder.Applied(batch)
	}
	if n.Cluster() != cluster {
		n.host.ClusterChanged(n.Cluster())
	}
	for _, c := range batch.ConfChanges {
		n.Call(func(d *consensus.Driver) { d.Reconfigure(c.Index, c.Change) })
	}
	n.applied.Store(new(batch.Position))
	for _, out := range batch.Outcomes {
		n.waiters.finish(out.RequestID, out)
	}
	n.witness.sample(batch.Index, batch.Fingerprints)
	n.Advanced.Fire()
	n.count(batch.Changes)
	// The loop reads the progress whenever it wakes, and it hurries only to campaign or to reconfigure.
	if len(batch.Changes) == 0 || n.Status().Leader == 0 {
		n.host.Wake(Loop)
	}
	pending := pendingBatch{Batch: batch}
	for _, e := range entries {
		pending.logBytes += int64(len(e.Data))
	}
	batch.Outcomes = nil
	behind.queue.put(pending)
	return nil
}

func (n *Node) count(changes []mvcc.Change) {
	puts := 0
	for _, c := range changes {
		if c.New.Live() {
			puts++
		}
	}
	n.Counts.Puts.Add(int64(puts))
	n.Counts.Deletes.Add(int64(len(changes) - puts))
}
