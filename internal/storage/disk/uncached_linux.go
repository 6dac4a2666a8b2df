package disk

import (
	"github.com/cockroachdb/pebble/v2/vfs"
	"golang.org/x/sys/unix"
)

func dropCache(f vfs.File) {
	if fd := f.Fd(); fd != vfs.InvalidFd {
		_ = unix.Fadvise(int(fd), 0, 0, unix.FADV_DONTNEED) // only advice
	}
}

// BypassCache has a file's writes go straight to the disk, if its file system says that they can.
// Each must then be whole blocks from AlignedBytes, and still needs a sync.
func BypassCache(f vfs.File) {
	var stat unix.Statx_t
	fd := f.Fd()
	if fd == vfs.InvalidFd || unix.Statx(int(fd), "", unix.AT_EMPTY_PATH, unix.STATX_DIOALIGN, &stat) != nil {
		return
	}
	if need := max(stat.Dio_mem_align, stat.Dio_offset_align); need > 0 && need <= BlockBytes {
		_, _ = unix.FcntlInt(fd, unix.F_SETFL, unix.O_DIRECT) // without it, writes only cost more
	}
}
