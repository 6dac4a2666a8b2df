package bucket

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"syscall"
	"time"

	"github.com/plinthdb/plinth/internal/host/trickle"
)

const (
	// stagingDir holds the files that are still being written. One place for all of
	// them lets every Put find what a killed process has left.
	stagingDir = ".partial"
	// staleAfter is long, since another machine with another clock may share the directory.
	staleAfter = time.Hour
	placeTries = 10
)

// A directory keeps each object in a file. Several processes may share it.
type directory struct{ root string }

func (d *directory) path(name string) string { return filepath.Join(d.root, filepath.FromSlash(name)) }

func (d *directory) Put(ctx context.Context, name string, body io.Reader) error {
	if err := admit(ctx, name); err != nil {
		return err
	}
	staged, err := d.stage(contextReader{ctx, body})
	if err != nil {
		return fmt.Errorf("put %s: %w", name, err)
	}
	if err := d.place(staged, name); err != nil {
		_ = os.Remove(staged) // a later sweep tries again
		return fmt.Errorf("put %s: %w", name, err)
	}
	return nil
}

// stage copies body to a synced file that only its owner can read, and returns its path.
func (d *directory) stage(body io.Reader) (string, error) {
	staging := d.path(stagingDir)
	if err := makeDurably(staging); err != nil {
		return "", err
	}
	sweep(staging)
	f, err := os.CreateTemp(staging, "")
	if err != nil {
		return "", err
	}
	if _, err = io.Copy(trickle.New(f), body); err == nil {
		err = f.Sync()
	}
	if err := errors.Join(err, f.Close()); err != nil {
		_ = os.Remove(f.Name()) // a later sweep tries again
		return "", err
	}
	return f.Name(), nil
}

// sweep removes abandoned files. It reports nothing, since a leftover must not stop a backup.
func sweep(staging string) {
	entries, _ := os.ReadDir(staging)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > staleAfter {
			_ = os.Remove(filepath.Join(staging, entry.Name()))
		}
	}
}

// place gives a staged file its name.
func (d *directory) place(staged, name string) (err error) {
	// A Delete may prune the folder between the two steps.
	for range placeTries {
		if err = os.MkdirAll(d.path(path.Dir(name)), 0o700); err == nil {
			err = os.Rename(staged, d.path(name))
		}
		if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrExist) {
			break
		}
	}
	// Each level is synced, since whoever made a folder may not have synced it yet.
	for folder := name; err == nil && folder != "."; {
		folder = path.Dir(folder)
		err = syncDir(d.path(folder))
	}
	return err
}

func makeDurably(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makeDurably(filepath.Dir(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return syncDir(filepath.Dir(dir))
}

func syncDir(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

func (d *directory) Get(ctx context.Context, name string) (io.ReadCloser, error) {
	if err := admit(ctx, name); err != nil {
		return nil, err
	}
	if err := d.find(name); err != nil {
		return nil, err
	}
	f, err := os.Open(d.path(name))
	if err != nil {
		return nil, err
	}
	return readCloser{contextReader{ctx, f}, f}, nil
}

// find returns nil if name is an object, and fs.ErrNotExist if it is known to be none.
func (d *directory) find(name string) error {
	info, err := os.Stat(d.path(name))
	if err != nil {
		if err := unlessAbsent(d.path(name), err); err != nil {
			return err
		}
	} else if info.Mode().IsRegular() {
		return nil
	}
	return notFound(name)
}

// unlessAbsent returns nil if err shows that there is nothing at path. A link that leads
// nowhere shows no such thing: the disk that it points to may just not be mounted.
func unlessAbsent(path string, err error) error {
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for ; path != filepath.Dir(path); path = filepath.Dir(path) {
		if target, err := os.Readlink(path); err == nil {
			if _, err := os.Stat(path); err != nil {
				return fmt.Errorf("%s is a link to %s, which cannot be reached: %v", path, target, err)
			}
		}
	}
	return nil
}

// Delete does not sync. An object that comes back after a power cut is only deleted again.
func (d *directory) Delete(ctx context.Context, name string) error {
	if err := admit(ctx, name); err != nil {
		return err
	}
	err := d.find(name)
	if err == nil {
		err = os.Remove(d.path(name))
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// Unlike os.Remove, Rmdir takes nothing but an empty folder, and so leaves links alone.
	for folder := path.Dir(name); folder != "." && syscall.Rmdir(d.path(folder)) == nil; {
		folder = path.Dir(folder)
	}
	return nil
}
