package trickle

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// send waits for the earlier steps, and starts to write what else is dirty before end.
// An error that it finds is not reported by a later sync.
func send(file *os.File, end int64) error {
	err := unix.SyncFileRange(int(file.Fd()), 0, end, unix.SYNC_FILE_RANGE_WAIT_BEFORE|unix.SYNC_FILE_RANGE_WRITE)
	if errors.Is(err, errors.ErrUnsupported) {
		return nil // as in some sandboxes
	}
	return err
}
