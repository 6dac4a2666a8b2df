package replica

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/node"
	"github.com/plinthdb/plinth/internal/storage/backend"
	"github.com/plinthdb/plinth/internal/storage/datadir"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// borrowerPatience is shorter than loanPatience, since other repairs wait for this one.
const borrowerPatience = time.Minute

// A borrower is the member under repair that may fetch this member's state. There is one at a time.
type borrower struct {
	id  membership.ID
	end context.CancelFunc
}

// Borrower returns the member that LendState has lent to, until it runs again or has given up.
func (r *Replica) Borrower() membership.ID {
	if b := r.borrower.Load(); b != nil {
		return b.id
	}
	return 0
}

// LendState lets a member under repair fetch a checkpoint through OpenFile, in place of any earlier one.
func (r *Replica) LendState(ctx context.Context, patient membership.ID) (loan membership.ID, _ error) {
	lending, end := context.WithCancel(r.ctx)
	b := &borrower{patient, end}
	if earlier := r.borrower.Swap(b); earlier != nil {
		earlier.end()
	}
	lent, ended := make(chan membership.ID, 1), make(chan error, 1)
	r.running.Go(func() {
		defer r.borrower.CompareAndSwap(b, nil)
		defer end()
		ended <- r.lend(lending, patient, func(id membership.ID, c *backend.Checkpoint) error {
			lent <- id
			return r.watchLoan(lending, c, borrowerPatience, func() bool { return r.Silence(patient) >= r.config.ElectionTimeout })
		})
	})
	select {
	case loan = <-lent:
		return loan, nil
	case err := <-ended:
		return 0, errors.Join(errors.New("cannot lend the state"), err)
	case <-ctx.Done():
		end()
		return 0, ctx.Err()
	}
}

func directoryOf(dir *datadir.Dir) history.Directory {
	return history.Directory{Member: dir.Member, Origin: dir.Log, History: dir.History, Restored: dir.Restored}
}

// ReadLog returns what a closed member's log holds, with no entry but the last.
func ReadLog(dir *datadir.Dir) (wal.Contents, error) {
	options := dir.LogOptions()
	options.From = wal.LastOnly
	return wal.Read(options)
}

// MendState gives a closed member a peer's state in place of its own, which stays where it is.
func MendState(ctx context.Context, dir *datadir.Dir, source backend.Source, logger *slog.Logger) (err error) {
	options := dir.LogOptions()
	options.From = wal.LastOnly
	log, contents, err := wal.Open(options)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, log.Close()) }()
	generation := contents.Generation + 1
	if err := errors.Join(dir.Upgrade(), dir.FS.RemoveAll(dir.StatePath(generation))); err != nil {
		return err
	}
	got, err := backend.Fetch(ctx, backend.Options{FS: dir.FS, Dir: dir.StatePath(generation), Logger: logger}, dir.IncomingPath(), datadir.Format, source)
	if err != nil {
		return err
	}
	return node.Graft(directoryOf(dir), log, contents, generation, got.Position)
}

// Await returns once done is true. It asks again at each sign of progress, and at least once a heartbeat.
func (r *Replica) Await(ctx context.Context, done func() bool) error {
	return r.await(ctx, func() (bool, error) { return done(), nil })
}
