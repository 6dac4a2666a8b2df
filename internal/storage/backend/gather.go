package backend

import (
	"bufio"
	"cmp"
	"strings"
	"sync"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/plinthdb/plinth/internal/storage/disk"
)

// gatherBytes is as much as still fits in a processor's cache.
const gatherBytes = 256 << 10

var gatherBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, gatherBytes) }}

// gatheredTables writes Pebble's tables in large pieces. Pebble would make a system call for every
// 4 KiB, which costs more than all the rest of a flush. Nothing reads a table before it has been synced.
type gatheredTables struct{ disk.FS }

func (g gatheredTables) Create(path string, category vfs.DiskWriteCategory) (vfs.File, error) {
	file, err := g.FS.Create(path, category)
	if err != nil || !strings.HasSuffix(path, ".sst") {
		return file, err
	}
	buffer := gatherBuffers.Get().(*bufio.Writer)
	buffer.Reset(file)
	return &gatheredFile{file, buffer}, nil
}

func (g gatheredTables) Unwrap() disk.FS { return g.FS }

// A gatheredFile is only appended to, synced and closed.
type gatheredFile struct {
	vfs.File
	buffer *bufio.Writer // nil once it is closed
}

func (f *gatheredFile) Write(p []byte) (int, error) { return f.buffer.Write(p) }

func (f *gatheredFile) Sync() error {
	if err := f.buffer.Flush(); err != nil {
		return err
	}
	return f.File.Sync()
}

func (f *gatheredFile) SyncData() error {
	if err := f.buffer.Flush(); err != nil {
		return err
	}
	return f.File.SyncData()
}

// SyncTo is a hint about bytes well before the end. It never reports the whole file as durable, because the buffer is not.
func (f *gatheredFile) SyncTo(length int64) (full bool, _ error) {
	_, err := f.File.SyncTo(length)
	return false, err
}

func (f *gatheredFile) Close() (err error) {
	if f.buffer != nil {
		err = f.buffer.Flush()
		f.buffer.Reset(nil)
		gatherBuffers.Put(f.buffer)
		f.buffer = nil
	}
	return cmp.Or(err, f.File.Close())
}
