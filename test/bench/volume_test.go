//go:build linux

package bench

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/plinthdb/plinth/test/harness"
)

const (
	volumeBytes          = 4 << 30
	volumeBytesPerSecond = 100 << 20 // as a general-purpose volume in a cloud
	serveVolume          = "serve-volume"
)

// formatters make a file system that does no work of its own in the background.
var formatters = map[string][]string{
	"ext4": {"mkfs.ext4", "-q", "-N", "50000", "-E", "lazy_itable_init=0,lazy_journal_init=0,nodiscard"},
	"xfs":  {"mkfs.xfs", "-q", "-K"},
}

// TestMain lets the benchmarks' program serve a volume's device. That needs a process of its own,
// since one that is blocked on the volume could not be killed while it served it.
func TestMain(m *testing.M) {
	if len(os.Args) != 3 || os.Args[1] != serveVolume {
		m.Run()
	} else if err := serveDevice(os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// onVolume calls use with a journalled file system, whose device writes at a fixed rate and in the order of arrival.
func onVolume(b *testing.B, fileSystem string, use func(mountPoint string)) {
	format := formatters[fileSystem]
	if _, err := exec.LookPath(format[0]); err != nil || os.Geteuid() != 0 {
		b.Skipf("it needs root and %s", format[0])
	}
	self, err := os.Executable()
	harness.Check(b, err)
	device, mountPoint := b.TempDir(), b.TempDir()
	server := harness.Spawn(b, harness.NewLog(b, "volume"), self, serveVolume, device)
	defer server.Kill()
	image := filepath.Join(device, "image")
	harness.Eventually(b, "the device", func() error { _, err := os.Stat(image); return err })
	defer func() { harness.Check(b, syscall.Unmount(device, syscall.MNT_DETACH)) }()
	harness.Run(b, format[0], append(format[1:], image)...)
	harness.Run(b, "mount", "-o", "loop", image, mountPoint)
	defer func() { harness.Check(b, syscall.Unmount(mountPoint, 0)) }()
	use(mountPoint)
}

func serveDevice(mountPoint string) error {
	data, err := syscall.Mmap(-1, 0, volumeBytes, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		return err
	}
	root := &fs.Inode{}
	server, err := fs.Mount(mountPoint, root, &fs.Options{
		MountOptions: fuse.MountOptions{DirectMount: true, MaxWrite: 1 << 20},
		OnAdd: func(ctx context.Context) {
			root.AddChild("image", root.NewPersistentInode(ctx, &image{data: data}, fs.StableAttr{}), false)
		},
	})
	if err == nil {
		server.Wait()
	}
	return err
}

// An image is the file behind a volume. It is held in memory.
type image struct {
	fs.Inode
	data []byte

	mu     sync.Mutex
	idleAt time.Time // when the writes taken so far are done
}

func (f *image) Getattr(_ context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	out.Mode, out.Size = 0o600, volumeBytes
	return 0
}

func (f *image) Open(context.Context, uint32) (fs.FileHandle, uint32, syscall.Errno) {
	return nil, fuse.FOPEN_DIRECT_IO, 0
}

func (f *image) Read(_ context.Context, _ fs.FileHandle, into []byte, offset int64) (fuse.ReadResult, syscall.Errno) {
	return fuse.ReadResultData(f.data[offset:min(offset+int64(len(into)), volumeBytes)]), 0
}

func (f *image) Write(_ context.Context, _ fs.FileHandle, data []byte, offset int64) (uint32, syscall.Errno) {
	f.mu.Lock()
	if now := time.Now(); f.idleAt.Before(now) {
		f.idleAt = now
	}
	f.idleAt = f.idleAt.Add(time.Duration(len(data)) * time.Second / volumeBytesPerSecond)
	done := f.idleAt
	f.mu.Unlock()
	copy(f.data[offset:], data)
	if wait := time.Until(done); wait > time.Millisecond { // a shorter sleep would take too long
		time.Sleep(wait)
	}
	return uint32(len(data)), 0
}

func (f *image) Fsync(context.Context, fs.FileHandle, uint32) syscall.Errno { return 0 }
