package node

import (
	"fmt"
	"sync/atomic"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/host/invariant"
	"github.com/plinthdb/plinth/internal/replication/consensus"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// The logWriter owns the log. The driver hands it one record at a time.
type logWriter struct {
	next atomic.Pointer[consensus.Record]

	log       *wal.Log
	recovered wal.Contents // until Begin
	logged    wal.State    // in the last record
	noted     uint64       // the version of the keeper's note that the log was last given
}

// WriteLog makes the driver's outstanding record durable, and reports whether there was one.
// After an error the member must stop.
func (n *Node) WriteLog() (wrote bool, _ error) {
	w := &n.logWriter
	record := w.next.Swap(nil)
	if record == nil {
		return false, nil
	}
	if flushed := n.behind.Load().flushed.Load(); record.Cut > flushed {
		invariant.Broken("the log would be cut at entry %d, but the backend is durable only to entry %d", record.Cut, flushed)
	}
	w.log.Cut(record.Cut)
	promises := len(record.Entries) > 0 || record.Generation != 0 || record.Term != w.logged.Term || record.Vote != w.logged.Vote
	state := wal.State{Term: record.Term, Vote: record.Vote, Commit: record.Commit, Generation: max(record.Generation, w.logged.Generation)}
	if err := n.append(state, record.Entries); err != nil {
		return false, err
	}
	if promises {
		n.witness.keeper.Promised(w.log.Records())
	}
	n.loop.calls.put(n.loop.written)
	return true, nil
}

// EntriesToLog returns the indexes that the next WriteLog will sync, or zeros if there are none.
func (n *Node) EntriesToLog() (first, last raftlog.Index) {
	record := n.logWriter.next.Load()
	if record == nil || len(record.Entries) == 0 {
		return 0, 0
	}
	first = raftlog.PositionOf(record.Entries[0]).Index
	return first, first + raftlog.Index(len(record.Entries)-1)
}

func (n *Node) append(state wal.State, entries []*raftpb.Entry) error {
	w := &n.logWriter
	n.updateNote()
	if err := w.log.Append(state, entries); err != nil {
		return fmt.Errorf("the log cannot be trusted after a failed write or sync; check the disk, then restart: %w", err)
	}
	w.logged = state
	n.witness.loggedAnElection.Store(state.Term > 1)
	n.witness.durableNote.Store(w.noted)
	return nil
}

func (n *Node) updateNote() {
	if w, keeper := &n.logWriter, n.witness.keeper; keeper.Version() != w.noted {
		var note []byte
		note, w.noted = keeper.Note()
		w.log.SetNote(note)
	}
}
