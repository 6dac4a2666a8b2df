package offline

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/plinthdb/plinth/internal/format/etcdfile"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/storage/backend"
	"github.com/plinthdb/plinth/internal/storage/datadir"
)

// SaveStopped saves the state of a stopped member, with every entry of its log applied. It changes
// nothing of the member's.
func SaveStopped(ctx context.Context, paths datadir.Paths, to Target, progress Progress) (Summary, error) {
	write := func(w io.Writer, scratch string) error {
		options, db := backend.Options{FS: vfs.Default, Dir: filepath.Join(scratch, "state"), Logger: quiet}, filepath.Join(scratch, "db")
		var bytes int64
		err := replayStopped(paths, progress.stage(0, 2), func(r *replay) error {
			if r.last == 0 {
				return fmt.Errorf("the member in %s has yet to receive its cluster's state: use another member", paths.Data)
			}
			err := backend.Create(options, r.edits(ctx))
			bytes = r.written
			return err
		})
		if err != nil {
			return err
		}
		state, err := backend.Open(options)
		if err != nil {
			return err
		}
		written, err := etcdfile.WriteDB(db, watched(ctx, state.Rows(), bytes, progress.stage(1, 2)))
		if err := errors.Join(err, state.Close(), os.RemoveAll(options.Dir)); err != nil {
			return err
		}
		return written.Save(ctx, w)
	}
	return Save(ctx, to, func(w io.Writer, scratch string) (keyspace.Revision, error) { return 0, write(w, scratch) })
}

// SaveRows saves a state's rows as a snapshot. Within the key bucket they must be in order.
func SaveRows(ctx context.Context, rows schema.Rows, to Target) (Summary, error) {
	return Save(ctx, to, func(w io.Writer, scratch string) (keyspace.Revision, error) {
		written, err := etcdfile.WriteDB(filepath.Join(scratch, "db"), rows)
		if err != nil {
			return 0, err
		}
		return 0, written.Save(ctx, w)
	})
}

// watched reports how far rows, of about total bytes, have been read, and ends them if ctx ends.
func watched(ctx context.Context, rows schema.Rows, total int64, progress func(float64)) schema.Rows {
	return func(yield func(schema.Row, error) bool) {
		var done, reported int64
		for row, err := range rows {
			done += int64(len(row.Key) + len(row.Value))
			if done-reported >= lookEvery {
				reported, err = done, errors.Join(err, ctx.Err())
				progress(float64(done) / float64(total))
			}
			if !yield(row, err) || err != nil {
				return
			}
		}
	}
}

// VerifyFile reads all of a snapshot. One that was copied from etcd's directory has no checksum, and summed is then false.
func VerifyFile(path string) (_ Summary, summed bool, _ error) {
	db, err := etcdfile.OpenDB(path)
	if err != nil {
		return Summary{}, false, badSnapshot(err)
	}
	defer func() { _ = db.Close() }() // it was only read
	status, err := db.Status()
	meta := db.Meta()
	return Summary{
		Index: raftlog.Index(meta.Index), Revision: meta.Revision, Keys: int64(status.Keys), Voters: len(meta.ConfState().Voters), Version: meta.ClusterVersion,
	}, db.HasChecksum(), badSnapshot(err)
}

// badSnapshot adds the way to recover to an error that is about a file's contents.
func badSnapshot(err error) error {
	if err == nil || errors.As(err, new(*os.PathError)) || errors.Is(err, etcdfile.ErrInUse) {
		return err
	}
	return fmt.Errorf("%w; the file fails its checksum or cannot be read as a snapshot: use another copy, or save a new one", err)
}
