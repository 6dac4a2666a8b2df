package backend

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs/atomicfs"

	"github.com/plinthdb/plinth/internal/storage/disk"
)

// liveTables returns the tables that a store's manifest lists, by file name. Pebble reads a manifest
// only to open the store, which it refuses if a table is missing or cut short.
func liveTables(fsys disk.FS, dir string) (map[string]*wreckTable, error) {
	name, err := atomicfs.ReadMarker(fsys, dir, "manifest")
	if err != nil {
		return nil, err
	} else if name == "" {
		return nil, errors.New("no marker file names a manifest")
	}
	data, err := disk.ReadFile(fsys, fsys.PathJoin(dir, name))
	if err != nil {
		return nil, err
	}
	const chunkKindFull, chunkKindLast = 1, 4
	tables := map[string]*wreckTable{}
	var edit []byte
	for offset := 0; offset < len(data) || offset == 0 || len(edit) > 0; {
		end, valid := chunkAt(data, offset)
		if !valid || end < offset+chunkHeaderBytes {
			return nil, fmt.Errorf("the record at offset %d of %s fails its checksum", offset, name)
		}
		edit = append(edit, data[offset+chunkHeaderBytes:end]...)
		if kind := data[offset+6]; kind == chunkKindFull || kind == chunkKindLast {
			if !applyEdit(tables, &editFields{rest: edit}) {
				return nil, fmt.Errorf("the record at offset %d of %s is of an unknown kind", offset, name)
			}
			edit = nil
		}
		if offset = end; manifestBlockBytes-offset%manifestBlockBytes < chunkHeaderBytes {
			offset += manifestBlockBytes - offset%manifestBlockBytes
		}
	}
	return tables, nil
}

// The tags of a manifest's record. Pebble has more, for features that a backend does not use.
const (
	tagComparer, tagLog, tagNextFile, tagLastSequence, tagEarlierLog = 1, 2, 3, 4, 9
	tagRemoved, tagAdded, tagAddedWithExtras                         = 6, 100, 103
	extrasEnd, extrasOptionalBelow                                   = 1, 64
)

// applyEdit reports whether it understood all of a record.
func applyEdit(tables map[string]*wreckTable, f *editFields) bool {
	name := func() string {
		f.number() // the level
		return fmt.Sprintf("%06d.sst", f.number())
	}
	// A table that moves to another level is both removed and added.
	added := map[string]*wreckTable{}
	for len(f.rest) > 0 && !f.malformed {
		switch tag := f.number(); tag {
		case tagComparer:
			f.bytes()
		case tagLog, tagNextFile, tagLastSequence, tagEarlierLog:
			f.number()
		case tagRemoved:
			delete(tables, name())
		case tagAdded, tagAddedWithExtras:
			t := &wreckTable{}
			added[name()] = t
			f.number() // the size
			t.whole.from, t.whole.to = f.userKey(), f.userKey()+"\x00"
			f.number() // the oldest sequence number
			t.whole.newest = pebble.SeqNum(f.number())
			for tag == tagAddedWithExtras && !f.malformed {
				extra := f.number()
				if extra == extrasEnd {
					break
				}
				f.bytes()
				f.malformed = f.malformed || extra >= extrasOptionalBelow
			}
		default:
			return false
		}
	}
	for name, t := range added {
		tables[name] = t
	}
	return !f.malformed
}

// editFields reads one field after another. Once one is malformed, the rest mean nothing.
type editFields struct {
	rest      []byte
	malformed bool
}

func (f *editFields) number() uint64 {
	value, n := binary.Uvarint(f.rest)
	f.rest, f.malformed = f.rest[max(n, 0):], f.malformed || n <= 0
	return value
}

func (f *editFields) bytes() (b []byte) {
	n := f.number()
	if f.malformed = f.malformed || n > uint64(len(f.rest)); !f.malformed {
		b, f.rest = f.rest[:n], f.rest[n:]
	}
	return b
}

func (f *editFields) userKey() string {
	const trailerBytes = 8
	b := f.bytes()
	return string(b[:max(len(b)-trailerBytes, 0)])
}
