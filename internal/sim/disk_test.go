package sim

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
)

var errPowerCut = errors.New("the power is off")

// sectorBytes is the unit in which a write tears. It is far below a real one, as the records here are.
const sectorBytes = 32

type inode struct{ data, synced []byte }

// A link is a change to a directory. It has no inode if it removes the name.
type link struct {
	name  string
	inode *inode
	from  string // the name that a rename removes
}

// A drive holds one directory. A power cut keeps any of a file's unsynced sectors, and a prefix of
// the directory's unsynced changes, as a journalling file system does.
type drive struct {
	mu            sync.Mutex
	names, synced map[string]*inode
	unsynced      []link
	fuse          int // if positive, the number of changes after which the power fails
	off           bool

	// These matter only to a log with two directories, whose goroutines run on synctest's clock.
	syncTakes time.Duration
	stall     chan struct{} // syncs wait until it is closed
}

func newDrive() *drive { return &drive{names: map[string]*inode{}, synced: map[string]*inode{}} }

// copy returns what a snapshot of the drive would hold if the page cache were written out first.
func (d *drive) copy() *drive {
	copied := newDrive()
	for name, f := range d.names {
		copied.names[name] = &inode{slices.Clone(f.data), slices.Clone(f.data)}
	}
	copied.synced, copied.syncTakes = maps.Clone(copied.names), d.syncTakes
	return copied
}

func (d *drive) locked(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f()
}

func (d *drive) change(f func()) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.fuse--; d.fuse == 0 || d.off {
		d.off = true
		return errPowerCut
	}
	f()
	return nil
}

func (l link) applyTo(names map[string]*inode) {
	delete(names, l.from)
	if names[l.name] = l.inode; l.inode == nil {
		delete(names, l.name)
	}
}

func (d *drive) link(l link) error {
	return d.change(func() {
		l.applyTo(d.names)
		d.unsynced = append(d.unsynced, l)
	})
}

func (d *drive) thaw() {
	d.locked(func() {
		if d.stall != nil {
			close(d.stall)
			d.stall = nil
		}
	})
}

func (d *drive) losePower(rng *rand.Rand) {
	for _, l := range d.unsynced[:rng.IntN(len(d.unsynced)+1)] {
		l.applyTo(d.synced)
	}
	d.names, d.unsynced = maps.Clone(d.synced), nil
	for _, name := range slices.Sorted(maps.Keys(d.names)) {
		f, kept := d.names[name], []float64{0, 0.5, 0.9, 1}[rng.IntN(4)]
		if kept > 0 {
			f.synced = append(f.synced, make([]byte, len(f.data)-len(f.synced))...)
		}
		for at := 0; at < len(f.synced); at += sectorBytes {
			if rng.Float64() < kept {
				copy(f.synced[at:], f.data[at:min(at+sectorBytes, len(f.data))])
			}
		}
		f.data = slices.Clone(f.synced)
	}
}

// flipBit damages a segment, as often as not the newest.
func (d *drive) flipBit(rng *rand.Rand) {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(d.names)), func(name string) bool {
		return !strings.HasSuffix(name, ".log") || len(d.names[name].data) == 0
	})
	if len(names) > 0 {
		f := d.names[names[min(rng.IntN(2*len(names)), len(names)-1)]]
		f.data[rng.IntN(len(f.data))] ^= 1 << rng.IntN(8)
		f.synced = slices.Clone(f.data)
	}
}

// drives is the part of a file system that the log uses. Drive 0 is at "0", and drive 1 at "1".
type drives struct {
	vfs.FS
	all []*drive
}

func (s drives) at(name string) *drive        { return s.all[name[0]-'0'] }
func (drives) PathJoin(elem ...string) string { return path.Join(elem...) }

func (s drives) Create(name string, _ vfs.DiskWriteCategory) (vfs.File, error) {
	f := &file{drive: s.at(name), inode: &inode{}}
	if err := f.drive.link(link{name: name, inode: f.inode}); err != nil {
		return nil, err
	}
	return f, nil
}

func (s drives) Open(name string, _ ...vfs.OpenOption) (vfs.File, error) {
	var node *inode
	if s.at(name).locked(func() { node = s.at(name).names[name] }); node != nil {
		return &file{drive: s.at(name), inode: node}, nil
	}
	return nil, fs.ErrNotExist
}

func (s drives) OpenReadWrite(name string, _ vfs.DiskWriteCategory, _ ...vfs.OpenOption) (vfs.File, error) {
	return s.Open(name)
}

func (s drives) OpenDir(name string) (vfs.File, error) {
	if name == "." {
		return &file{drive: newDrive()}, nil
	}
	return &file{drive: s.at(name)}, nil
}

func (s drives) Remove(name string) error         { return s.at(name).link(link{name: name}) }
func (drives) MkdirAll(string, fs.FileMode) error { return nil }
func (drives) PathDir(name string) string         { return path.Dir(name) }
func (drives) Stat(string) (vfs.FileInfo, error)  { return fileInfo{}, nil }

func (drives) GetDiskUsage(string) (vfs.DiskUsage, error) { return vfs.DiskUsage{}, vfs.ErrUnsupported }

// Rename renames a file, or moves a drive's whole directory out of the way, for RemoveAll.
func (s drives) Rename(from, to string) error {
	d := s.at(from)
	if path.Dir(from) == "." {
		return d.change(func() { d.names, d.synced, d.unsynced = map[string]*inode{}, map[string]*inode{}, nil })
	}
	var node *inode
	if d.locked(func() { node = d.names[from] }); node == nil {
		return fs.ErrNotExist
	}
	return d.link(link{name: to, inode: node, from: from})
}

func (drives) RemoveAll(string) error { return nil }

func (s drives) List(dir string) (names []string, _ error) {
	s.at(dir).locked(func() {
		for name := range s.at(dir).names {
			names = append(names, path.Base(name))
		}
	})
	slices.Sort(names)
	return names, nil
}

type file struct {
	vfs.File
	drive  *drive
	inode  *inode // nil for the directory
	offset int
}

func (f *file) Close() error                 { return nil }
func (f *file) Fd() uintptr                  { return vfs.InvalidFd }
func (f *file) Preallocate(_, _ int64) error { return nil }
func (f *file) SyncTo(int64) (bool, error)   { return false, nil }

func (f *file) Stat() (info vfs.FileInfo, _ error) {
	f.drive.locked(func() { info = fileInfo{size: len(f.inode.data)} })
	return info, nil
}

func (f *file) Read(p []byte) (int, error) {
	f.drive.mu.Lock()
	defer f.drive.mu.Unlock()
	if f.offset == len(f.inode.data) {
		return 0, io.EOF
	}
	n := copy(p, f.inode.data[f.offset:])
	f.offset += n
	return n, nil
}

func (f *file) ReadAt(p []byte, offset int64) (int, error) {
	f.drive.mu.Lock()
	defer f.drive.mu.Unlock()
	return bytes.NewReader(f.inode.data).ReadAt(p, offset)
}

func (f *file) WriteAt(p []byte, offset int64) (int, error) {
	return len(p), f.drive.change(func() {
		f.inode.data = append(f.inode.data, make([]byte, max(0, int(offset)+len(p)-len(f.inode.data)))...)
		copy(f.inode.data[offset:], p)
	})
}

func (f *file) SyncData() error {
	var stall chan struct{}
	if f.drive.locked(func() { stall = f.drive.stall }); stall != nil {
		<-stall
	}
	time.Sleep(f.drive.syncTakes)
	return f.Sync()
}

func (f *file) Sync() error {
	d := f.drive
	if f.inode != nil {
		return d.change(func() { f.inode.synced = append(f.inode.synced[:0], f.inode.data...) })
	}
	// Pebble's marker files panic on an error here. The next call reports the power cut instead.
	_ = d.change(func() { d.synced, d.unsynced = maps.Clone(d.names), nil })
	return nil
}

type fileInfo struct {
	vfs.FileInfo
	size int
}

func (i fileInfo) Size() int64 { return int64(i.size) }
