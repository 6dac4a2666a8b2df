//go:build linux

package bench

import (
	"context"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/plinthdb/plinth/test/harness"
)

// A disk is a FUSE file system on which fsync takes a millisecond, or as long as the disk is stalled.
type disk struct {
	mountPoint string
	stalled    sync.RWMutex // held for writing during a stall
}

func newDisk(b *testing.B) *disk {
	d := &disk{mountPoint: b.TempDir()}
	backing, err := fs.NewLoopbackRoot(b.TempDir())
	harness.Check(b, err)
	cacheFor := time.Minute
	server, err := fs.Mount(d.mountPoint, &node{LoopbackNode: backing.(*fs.LoopbackNode), disk: d}, &fs.Options{
		EntryTimeout: &cacheFor, AttrTimeout: &cacheFor,
		MountOptions: fuse.MountOptions{
			DirectMount: true, DisableXAttrs: true, MaxWrite: 1 << 20,
			DisabledCapabilities: fuse.CAP_PASSTHROUGH, ExplicitDataCacheControl: true,
		},
	})
	if err != nil {
		b.Fatalf("mounting a FUSE file system needs root or fusermount: %v", err)
	}
	b.Cleanup(func() { harness.Check(b, server.Unmount()) })
	return d
}

// stall returns once length has passed. It calls began as soon as no sync can complete.
func (d *disk) stall(length time.Duration, began func()) {
	d.stalled.Lock()
	defer d.stalled.Unlock()
	began()
	time.Sleep(length)
}

type node struct {
	*fs.LoopbackNode
	disk *disk
}

func (n *node) WrapChild(_ context.Context, child fs.InodeEmbedder) fs.InodeEmbedder {
	return &node{LoopbackNode: child.(*fs.LoopbackNode), disk: n.disk}
}

func (n *node) Fsync(context.Context, fs.FileHandle, uint32) syscall.Errno {
	time.Sleep(time.Millisecond)
	n.disk.stalled.RLock()
	defer n.disk.stalled.RUnlock()
	return 0
}

// A listing is a directory handle without its own sync, which then goes through node.Fsync.
type listing interface {
	fs.FileReaddirenter
	fs.FileSeekdirer
	fs.FileReleasedirer
}

func (n *node) OpendirHandle(ctx context.Context, flags uint32) (fs.FileHandle, uint32, syscall.Errno) {
	handle, fuseFlags, errno := n.LoopbackNode.OpendirHandle(ctx, flags)
	if errno != 0 {
		return nil, 0, errno
	}
	return struct{ listing }{handle.(listing)}, fuseFlags, 0
}
