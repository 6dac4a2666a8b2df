package datadir

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"

	"github.com/plinthdb/plinth/internal/storage/disk"
)

// ForReading returns paths for a caller that changes nothing, and so can work on a copy that is
// mounted read-only or belongs to another user.
func (p Paths) ForReading() Paths {
	p.FS = readerFS{p.FS}
	return p
}

// A readerFS takes a shared lock where it may not open a file for an exclusive one. That still
// keeps out a member, which could be writing to the same files through another mount.
type readerFS struct{ disk.FS }

func (r readerFS) Lock(path string) (io.Closer, error) {
	lock, err := r.FS.Lock(path)
	cannotOpen := errors.As(err, new(*fs.PathError)) && (errors.Is(err, syscall.EROFS) || errors.Is(err, fs.ErrPermission))
	if !cannotOpen {
		return lock, err
	}
	return lockShared(path)
}

// lockShared keeps a member from running, and fails if one does.
func lockShared(path string) (io.Closer, error) {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return io.NopCloser(nil), nil // a running member would have made it
	} else if err != nil {
		return nil, err
	}
	if err := syscall.FcntlFlock(f.Fd(), syscall.F_SETLK, &syscall.Flock_t{Type: syscall.F_RDLCK}); err != nil {
		return nil, errors.Join(fmt.Errorf("another process holds %s: stop the member first (%w)", path, err), f.Close())
	}
	return f, nil
}
