package disk

import (
	"errors"
	"sync"
	"syscall"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// A Call is one call that changes a disk.
type Call struct {
	Name, Path string
	Began      time.Time
}

// A Monitor is a file system that knows which of its calls are under way, and that waits out a
// full disk instead of failing. To the rest of the member a full disk is then only a stall.
// A sync is never repeated: after one has failed, the next may succeed without the data.
type Monitor struct {
	FS
	// NoSpace, if set, is called each time that a call finds a disk full. It returns false to give up.
	NoSpace func(path string) bool

	mu    sync.Mutex
	calls map[*Call]struct{}
}

// retryFullAfter keeps a full disk from taking a processor too.
const retryFullAfter = 100 * time.Millisecond

// Calls returns the calls under way.
func (m *Monitor) Calls() (calls []Call) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for c := range m.calls {
		calls = append(calls, *c)
	}
	return calls
}

func (m *Monitor) once(name, path string, do func() error) error {
	call := &Call{name, path, time.Now()}
	m.mu.Lock()
	if m.calls == nil {
		m.calls = map[*Call]struct{}{}
	}
	m.calls[call] = struct{}{}
	m.mu.Unlock()
	defer func() {
		m.mu.Lock()
		delete(m.calls, call)
		m.mu.Unlock()
	}()
	return do()
}

func (m *Monitor) untilRoom(name, path string, do func() error) error {
	return m.once(name, path, func() error {
		err := do()
		for IsFull(err) && m.NoSpace != nil && m.NoSpace(path) {
			time.Sleep(retryFullAfter)
			err = do()
		}
		return err
	})
}

// IsFull reports whether err says that a disk, or the user's share of it, is full.
func IsFull(err error) bool { return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) }

func (m *Monitor) open(name, path string, open func() (vfs.File, error)) (file vfs.File, err error) {
	if err := m.untilRoom(name, path, func() error { file, err = open(); return err }); err != nil {
		return nil, err
	}
	return &monitoredFile{file, m, path}, nil
}

// Create implements FS.
func (m *Monitor) Create(path string, category vfs.DiskWriteCategory) (vfs.File, error) {
	return m.open("create", path, func() (vfs.File, error) { return m.FS.Create(path, category) })
}

// OpenReadWrite implements FS.
func (m *Monitor) OpenReadWrite(path string, category vfs.DiskWriteCategory, options ...vfs.OpenOption) (vfs.File, error) {
	return m.open("open", path, func() (vfs.File, error) { return m.FS.OpenReadWrite(path, category, options...) })
}

// OpenDir implements FS.
func (m *Monitor) OpenDir(path string) (vfs.File, error) {
	return m.open("open", path, func() (vfs.File, error) { return m.FS.OpenDir(path) })
}

// Rename implements FS.
func (m *Monitor) Rename(from, to string) error {
	return m.untilRoom("rename", to, func() error { return m.FS.Rename(from, to) })
}

// Remove implements FS.
func (m *Monitor) Remove(path string) error {
	return m.once("unlink", path, func() error { return m.FS.Remove(path) })
}

// Unwrap implements FS.
func (m *Monitor) Unwrap() FS { return m.FS }

type monitoredFile struct {
	vfs.File
	monitor *Monitor
	path    string
}

func (f *monitoredFile) Write(p []byte) (written int, err error) {
	err = f.monitor.untilRoom("write", f.path, func() error {
		n, err := f.File.Write(p[written:])
		written += n
		return err
	})
	return written, err
}

func (f *monitoredFile) WriteAt(p []byte, offset int64) (n int, err error) {
	err = f.monitor.untilRoom("write", f.path, func() error { n, err = f.File.WriteAt(p, offset); return err })
	return n, err
}

func (f *monitoredFile) Preallocate(offset, length int64) error {
	return f.monitor.untilRoom("fallocate", f.path, func() error { return f.File.Preallocate(offset, length) })
}

func (f *monitoredFile) Sync() error { return f.monitor.once("fsync", f.path, f.File.Sync) }

func (f *monitoredFile) SyncTo(length int64) (full bool, err error) {
	err = f.monitor.once("sync_file_range", f.path, func() error { full, err = f.File.SyncTo(length); return err })
	return full, err
}

func (f *monitoredFile) SyncData() error { return f.monitor.once("fdatasync", f.path, f.File.SyncData) }
