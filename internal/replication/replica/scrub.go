package replica

import (
	"context"
	"errors"
	"syscall"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/plinthdb/plinth/internal/storage/backend"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

// Scrub checks the identity file, the log and the backend against their checksums, once,
// reading at most bytesPerSecond, or at full speed if that is zero. Damage, or a file that the
// disk cannot read, fails the replica. Any other error only ends the pass.
func (r *Replica) Scrub(ctx context.Context, bytesPerSecond int64) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.ctx, cancel)()
	reader := disk.Paced(ctx, disk.Uncached(r.config.Dir.FS), bytesPerSecond)
	dir := r.config.Dir
	within, err := dir.Home(), dir.CheckIdentity(reader)
	if err == nil {
		within, err = dir.LogOptions().Dir, r.log.Scrub(reader)
	}
	if err == nil {
		state, generation := r.Backend()
		within, err = dir.StatePath(generation), state.(pebbleBackend).Scrub(reader)
	}
	if errors.Is(err, syscall.EIO) {
		err = disk.Damaged(within, "%v", err)
	}
	switch {
	case errors.Is(err, disk.ErrDamaged):
		r.Fail(err)
	case r.ctx.Err() != nil:
		return rpctypes.ErrGRPCStopped
	case errors.Is(err, backend.ErrClosed):
		return nil // a snapshot, which was checked as it arrived, has replaced the store
	}
	return err
}
