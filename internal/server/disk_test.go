package server

import (
	"cmp"
	"maps"
	"strings"
	"sync"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// A testDisk keeps real files, and can be frozen or filled. It never syncs, so that the machine's
// own disk has no say in a test.
type testDisk struct {
	vfs.FS
	frozen sync.RWMutex
	thaw   func()

	mu       sync.Mutex
	capacity int64
	sizes    map[string]int64
	refusal  error // of every call that would change something
	syncErr  error
}

const strangersFile = "someone else's"

func newTestDisk(capacity int64) *testDisk {
	return &testDisk{FS: vfs.Default, capacity: capacity, sizes: map[string]int64{}, thaw: func() {}}
}

// freeze holds every call, reads too, until thaw.
func (d *testDisk) freeze() {
	d.frozen.Lock()
	d.thaw = sync.OnceFunc(d.frozen.Unlock)
}

func (d *testDisk) pass() {
	d.frozen.RLock()
	defer d.frozen.RUnlock()
}

func (d *testDisk) do(change func() error) error {
	d.pass()
	d.mu.Lock()
	defer d.mu.Unlock()
	return change()
}

func (d *testDisk) free() int64 {
	free := d.capacity
	for _, size := range d.sizes {
		free -= size
	}
	return free
}

func (d *testDisk) fill() {
	_ = d.do(func() error { d.sizes[strangersFile] += d.free(); return nil })
}

func (d *testDisk) failSyncs(err error) { _ = d.do(func() error { d.syncErr = err; return nil }) }

func (d *testDisk) forget(path string) {
	_ = d.do(func() error {
		maps.DeleteFunc(d.sizes, func(name string, _ int64) bool { return name == path || strings.HasPrefix(name, path+"/") })
		return nil
	})
}

func (d *testDisk) grow(path string, size int64) error {
	return d.do(func() error {
		if size-d.sizes[path] > d.free() {
			return syscall.ENOSPC
		}
		d.sizes[path] = max(d.sizes[path], size)
		return d.refusal
	})
}

func (d *testDisk) GetDiskUsage(string) (usage vfs.DiskUsage, _ error) {
	err := d.do(func() error {
		usage = vfs.DiskUsage{TotalBytes: uint64(d.capacity), AvailBytes: uint64(d.free()), UsedBytes: uint64(d.capacity - d.free())}
		return nil
	})
	return usage, err
}

func (d *testDisk) Create(path string, category vfs.DiskWriteCategory) (vfs.File, error) {
	if err := d.grow(path, 0); err != nil {
		return nil, err
	}
	return d.wrap(path)(d.FS.Create(path, category))
}

func (d *testDisk) Open(path string, options ...vfs.OpenOption) (vfs.File, error) {
	return d.wrap(path)(d.FS.Open(path, options...))
}

func (d *testDisk) OpenDir(path string) (vfs.File, error) { return d.wrap(path)(d.FS.OpenDir(path)) }

func (d *testDisk) Remove(path string) error { d.forget(path); return d.FS.Remove(path) }

func (d *testDisk) RemoveAll(path string) error { d.forget(path); return d.FS.RemoveAll(path) }

func (d *testDisk) Rename(from, to string) error {
	return d.do(func() error {
		d.sizes[to] = d.sizes[from]
		delete(d.sizes, from)
		return d.FS.Rename(from, to)
	})
}

func (d *testDisk) wrap(path string) func(vfs.File, error) (vfs.File, error) {
	d.pass()
	return func(f vfs.File, err error) (vfs.File, error) {
		if err != nil {
			return nil, err
		}
		return &testFile{File: f, disk: d, path: path}, nil
	}
}

type testFile struct {
	vfs.File
	disk    *testDisk
	path    string
	written int64
}

func (f *testFile) Write(p []byte) (int, error) {
	if err := f.disk.grow(f.path, f.written+int64(len(p))); err != nil {
		return 0, err
	}
	f.written += int64(len(p))
	return f.File.Write(p)
}

func (f *testFile) WriteAt(p []byte, offset int64) (int, error) {
	if err := f.disk.grow(f.path, offset+int64(len(p))); err != nil {
		return 0, err
	}
	return f.File.WriteAt(p, offset)
}

func (f *testFile) ReadAt(p []byte, offset int64) (int, error) {
	f.disk.pass()
	return f.File.ReadAt(p, offset)
}

func (f *testFile) Preallocate(offset, length int64) error { return f.disk.grow(f.path, offset+length) }
func (f *testFile) SyncData() error                        { return f.Sync() }

func (f *testFile) Sync() error {
	return cmp.Or(f.disk.grow(f.path, 0), f.disk.do(func() error { return f.disk.syncErr }))
}
