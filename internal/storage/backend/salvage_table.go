package backend

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"io/fs"
	"math/bits"
	"syscall"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/sstable"
	"github.com/cockroachdb/pebble/v2/sstable/block"
	"github.com/cockroachdb/pebble/v2/sstable/colblk"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/plinthdb/plinth/internal/storage/disk"
)

// A hole is a span of Pebble's keys in which a table held records that cannot be read.
type hole struct {
	from, to string        // to is excluded
	newest   pebble.SeqNum // none of those records was written later
}

// A tableRecord is one table's word on one of Pebble's keys. Its bytes are valid until the next is read.
type tableRecord struct {
	key, value []byte
	seq        pebble.SeqNum
	removed    bool
}

// A wreckTable is a table that may be damaged, or missing.
type wreckTable struct {
	path        string
	whole       hole   // what is unknown if none of it can be read
	first, last string // the keys of its sound records; empty if it has none
	holes       []hole
}

var tableDefaults = func() *pebble.Options {
	var options pebble.Options
	options.EnsureDefaults()
	return &options
}()

// scan visits the records of the sound blocks in order, until visit returns false, and reports each
// hole before the record that ends it. It checks the blocks itself, since Pebble stops at a bad
// one, after a search for the flipped bit that takes minutes if the block is large.
func (t *wreckTable) scan(fsys disk.FS, visit func(tableRecord) bool, missed func(hole)) error {
	var previous []byte
	inHole := false
	endHole := func(to string) {
		h := hole{t.whole.from, to, t.whole.newest}
		if previous != nil {
			h.from = string(previous) + "\x00"
		}
		if inHole && h.from < h.to {
			missed(h)
		}
		inHole = false
	}
	wanted := true
	var decoder colblk.DataBlockDecoder
	var it colblk.DataBlockIter
	keys := tableDefaults.KeySchemas[tableDefaults.KeySchema]
	it.InitOnce(keys, tableDefaults.Comparer, nil)
	err := eachBlock(fsys, t.path, func(data []byte) bool {
		if data == nil {
			inHole = true
			return true
		}
		decoder.Init(keys, data)
		_ = it.Init(&decoder, block.IterTransforms{}) // it has no way to fail
		for kv := it.First(); kv != nil && wanted; kv = it.Next() {
			if inHole {
				endHole(string(kv.K.UserKey))
			}
			previous = append(previous[:0], kv.K.UserKey...)
			wanted = visit(tableRecord{kv.K.UserKey, kv.InPlaceValue(), kv.SeqNum(), kv.Kind() == pebble.InternalKeyKindDelete})
		}
		return wanted
	})
	if err == nil && wanted {
		endHole(t.whole.to)
	}
	return err
}

// unreadable reports whether err means that bytes are gone, and not that this process may not have them.
func unreadable(err error) bool {
	return errors.Is(err, syscall.EIO) || errors.Is(err, syscall.EBADMSG) || errors.Is(err, fs.ErrNotExist) || !outside(err)
}

// eachBlock visits a table's data blocks, with nil for any that are damaged.
func eachBlock(fsys disk.FS, path string, visit func(data []byte) bool) error {
	file, err := fsys.Open(path)
	if err != nil && unreadable(err) {
		visit(nil)
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // it was only read
	handles, err := dataBlocks(fsys, path)
	if err != nil && unreadable(err) {
		return eachBlockUnindexed(file, visit)
	} else if err != nil {
		return err
	}
	var buffer []byte
	for _, h := range handles {
		buffer = blockBuffer(buffer, int(h.Length)+block.TrailerLen)
		n, err := file.ReadAt(buffer, int64(h.Offset))
		if n < len(buffer) && !unreadable(err) {
			return err
		}
		data := buffer[:h.Length]
		if n < len(buffer) || !endsBlock(crc32.Checksum(buffer[:h.Length+1], castagnoli), buffer[h.Length:]) {
			data = nil
		}
		if !visit(data) {
			break
		}
	}
	return nil
}

// blockBuffer returns size bytes that are aligned as Pebble's decoder needs them.
func blockBuffer(old []byte, size int) []byte {
	if size > cap(old) {
		return make([]byte, size, max(size, 16<<10))
	}
	return old[:size]
}

// endsBlock reports whether trailer ends an uncompressed block, whose checksum up to the trailer's first byte is sum.
func endsBlock(sum uint32, trailer []byte) bool {
	return trailer[0] == byte(block.NoCompressionIndicator) && bits.RotateLeft32(sum, -15)+0xa282ead8 == binary.LittleEndian.Uint32(trailer[1:])
}

func dataBlocks(fsys disk.FS, path string) ([]block.HandleWithProperties, error) {
	file, err := fsys.Open(path)
	if err != nil {
		return nil, err
	}
	readable, err := sstable.NewSimpleReadable(file)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	table, err := sstable.NewReader(context.Background(), readable, tableDefaults.MakeReaderOptions())
	if err != nil {
		return nil, errors.Join(err, readable.Close())
	}
	defer func() { _ = table.Close() }() // it was only read
	layout, err := table.Layout()
	if err != nil {
		return nil, err
	}
	return layout.Data, nil
}

// eachBlockUnindexed reads a table whose index or footer is damaged. Its data blocks come first, and
// each ends where its checksum fits. It does not search on after a bad one, in which a stored value
// could pass for a block.
func eachBlockUnindexed(file vfs.File, visit func(data []byte) bool) error {
	const tableBytesMax = 256 << 20 // many times the size at which a table is ended
	rest, err := io.ReadAll(io.LimitReader(file, tableBytesMax))
	if err != nil && !unreadable(err) {
		return err
	}
	var buffer []byte
	for {
		size := firstBlockSize(rest)
		if size < 0 {
			visit(nil)
			return nil
		}
		buffer = blockBuffer(buffer, size)
		copy(buffer, rest)
		if !isDataBlock(buffer) || !visit(buffer) {
			return nil
		}
		rest = rest[size+block.TrailerLen:]
	}
}

// firstBlockSize returns -1 if data does not start with a sound block.
func firstBlockSize(data []byte) int {
	var sum uint32
	for summed := 0; ; {
		i := bytes.IndexByte(data[summed:], byte(block.NoCompressionIndicator))
		end := summed + i
		if i < 0 || end+block.TrailerLen > len(data) {
			return -1
		}
		sum, summed = crc32.Update(sum, castagnoli, data[summed:end+1]), end+1
		if endsBlock(sum, data[end:]) {
			return end
		}
	}
}

// isDataBlock tells a sound data block from the index block that follows the last.
func isDataBlock(data []byte) bool {
	const headerAt, headerBytes, columns = 4, 7, 7
	if len(data) < headerAt+headerBytes {
		return false
	}
	header := colblk.DecodeHeader(data[headerAt:])
	return header.Version == colblk.Version1 && header.Columns == columns
}
