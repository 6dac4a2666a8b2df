// Package disk owns the way to the disks: the file system interface, the timing of its calls,
// and what happens when one is full.
package disk

import (
	"errors"
	"fmt"
	"io"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// An FS is a file system. Tests hand in one that stalls, fails or loses power.
type FS = vfs.FS

// ErrDamaged is the class of every error about stored bytes that are not what was written.
var ErrDamaged = errors.New("damaged data")

// Damage is an ErrDamaged that names the file or directory.
type Damage struct{ Path, Cause string }

// Damaged returns a *Damage.
func Damaged(path, format string, args ...any) error {
	return &Damage{path, fmt.Sprintf(format, args...)}
}

// Finding says what is wrong, and not what to do about it.
func (d *Damage) Finding() string { return fmt.Sprintf("%v in %s: %s", ErrDamaged, d.Path, d.Cause) }

func (d *Damage) Error() string {
	return d.Finding() + "; in a cluster, start the member and it repairs itself, or with --self-repair=false remove it and add it again with an empty data directory; " +
		"otherwise restore a snapshot or a backup, or get out what is sound with `plinth salvage`"
}

func (d *Damage) Unwrap() error { return ErrDamaged }

// SyncDir makes the creates, renames and removals in dir durable.
func SyncDir(fs FS, dir string) error {
	d, err := fs.OpenDir(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

// MakeDir creates dir, private to its owner, and any missing parents, durably.
func MakeDir(fs FS, dir string) error {
	parent := fs.PathDir(dir)
	if _, err := fs.Stat(parent); err != nil && parent != dir {
		if err := MakeDir(fs, parent); err != nil {
			return err
		}
	}
	if err := fs.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return SyncDir(fs, parent)
}

// WriteFile replaces a file durably: after a crash it holds either its old contents or data.
func WriteFile(fs FS, path string, data []byte) error {
	temporary := path + ".tmp"
	f, err := fs.Create(temporary, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	return Rename(fs, temporary, path)
}

// Rename moves a file or directory within one directory, durably.
func Rename(fs FS, from, to string) error {
	if err := fs.Rename(from, to); err != nil {
		return err
	}
	return SyncDir(fs, fs.PathDir(to))
}

// ReadFile returns a file's contents.
func ReadFile(fs FS, path string) ([]byte, error) {
	f, err := fs.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	data := make([]byte, info.Size())
	_, err = io.ReadFull(f, data)
	return data, err
}
