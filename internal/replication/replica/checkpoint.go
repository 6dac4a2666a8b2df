package replica

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"sync"
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/replication/node"
	"github.com/plinthdb/plinth/internal/storage/backend"
	"github.com/plinthdb/plinth/internal/storage/datadir"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

// loanPatience is how long a checkpoint is kept while no new byte of it is fetched. It pins every
// table that the backend replaces meanwhile.
const loanPatience = 5 * time.Minute

var errLoanOver = errors.New("this member no longer leads in that term, or the peer needs no snapshot any more")

// loans holds the checkpoints that peers may fetch. Raft has one snapshot under way for each follower.
type loans struct {
	mu  sync.Mutex
	out map[loanKey]*backend.Checkpoint
}

type loanKey struct{ peer, id membership.ID }

// lend makes a checkpoint with at least all that is applied now, and lets one peer fetch it while use runs.
func (r *Replica) lend(ctx context.Context, peer membership.ID, use func(id membership.ID, c *backend.Checkpoint) error) error {
	if err := r.awaitStored(ctx); err != nil {
		return err
	}
	key, dir := loanKey{peer, membership.ID(rand.Uint64())}, r.config.Dir
	state, _ := r.Backend()
	c, err := state.(pebbleBackend).Checkpoint(dir.FS.PathJoin(dir.ScratchPath(), "checkpoint-"+key.id.String()), datadir.Format)
	if errors.Is(err, disk.ErrDamaged) { // only the backend's own files can show that the member must stop
		return errors.Join(err, r.Scrub(ctx, 0))
	} else if err != nil {
		return err
	}
	r.loans.mu.Lock()
	r.loans.out[key] = c
	r.loans.mu.Unlock()
	defer func() {
		r.loans.mu.Lock()
		delete(r.loans.out, key)
		r.loans.mu.Unlock()
		if err := c.Remove(); err != nil {
			r.config.Logger.Warn("cannot remove a checkpoint", "error", err)
		}
	}()
	return use(key.id, c)
}

// OpenFile opens a file of a checkpoint that is lent to the given peer, or returns fs.ErrNotExist.
func (r *Replica) OpenFile(peer, checkpoint membership.ID, name string) (io.ReadCloser, error) {
	r.loans.mu.Lock()
	c := r.loans.out[loanKey{peer, checkpoint}]
	r.loans.mu.Unlock()
	if c == nil {
		return nil, fs.ErrNotExist
	}
	return c.Open(name)
}

// sendFiles answers Raft's MsgSnap with a checkpoint. errors.ErrUnsupported means that the peer takes none.
func (r *Replica) sendFiles(asked *raftpb.Message) error {
	to := membership.ID(asked.GetTo())
	if takes, err := r.network.TakesFiles(r.ctx, to); err != nil {
		return err
	} else if !takes {
		return errors.ErrUnsupported
	}
	return r.lend(r.ctx, to, func(id membership.ID, c *backend.Checkpoint) error {
		var watching sync.WaitGroup
		defer watching.Wait()
		ctx, cancel := context.WithCancelCause(r.ctx)
		defer cancel(nil)
		watching.Go(func() {
			cancel(r.watchLoan(ctx, c, loanPatience, func() bool { return r.Leading() == raftlog.Term(asked.GetTerm()) }))
		})
		return r.network.OfferFiles(ctx, node.SnapshotMessage(asked, c.Position, c.Members, c.ClusterVersion), id)
	})
}

// watchLoan returns once a checkpoint is no longer worth keeping.
func (r *Replica) watchLoan(ctx context.Context, c *backend.Checkpoint, patience time.Duration, wanted func() bool) error {
	ticker := time.NewTicker(r.config.Heartbeat)
	defer ticker.Stop()
	for sent, movedAt := c.Sent(), time.Now(); ; {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return nil
		}
		switch {
		case !wanted():
			return errLoanOver
		case c.Sent() != sent:
			sent, movedAt = c.Sent(), time.Now()
		case time.Since(movedAt) > patience:
			return fmt.Errorf("the peer fetched nothing new for %v", patience)
		}
	}
}

// ReceiveFiles takes a MsgSnap whose state is a peer's checkpoint. It is errors.ErrUnsupported if
// the checkpoint is of another format.
func (r *Replica) ReceiveFiles(ctx context.Context, sender membership.ID, m *raftpb.Message, source backend.Source) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.ctx, cancel)()
	return r.receive(sender, m, func(receipt *node.Receipt) error {
		got, err := backend.Fetch(ctx, files{r}.options(receipt.Generation()), r.config.Dir.IncomingPath(), datadir.Format, source)
		if err != nil {
			return err
		}
		if want := m.Snapshot.Metadata; uint64(got.Position.Term) != want.GetTerm() {
			return fmt.Errorf("a snapshot for term %d holds term %d", want.GetTerm(), got.Position.Term)
		}
		return checkDescribes(m, uint64(got.Position.Index), got.Members)
	})
}

// DropIncoming removes the files of a snapshot that never finished, unless one is arriving.
func (r *Replica) DropIncoming() error {
	receipt, err := r.BeginReceipt(nil)
	if err != nil {
		return nil //nolint:nilerr // the files are in use
	}
	defer receipt.End()
	return r.config.Dir.FS.RemoveAll(r.config.Dir.IncomingPath())
}
