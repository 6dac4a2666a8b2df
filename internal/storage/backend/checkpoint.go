package backend

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"io/fs"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

// A Summary says which state a store holds.
type Summary struct {
	Position       raftlog.Position
	Members        membership.Membership
	ClusterVersion string
	AuthEnabled    bool
}

// Summarize opens a closed store just long enough to read its first few rows.
func Summarize(o Options) (summary Summary, err error) {
	o.ReadOnly, o.Failed = true, nil
	s, err := Open(o)
	if err != nil {
		return summary, err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	for row, err := range s.Rows() {
		if err != nil || row.Bucket > schema.BucketAuth {
			return summary, err
		}
		if row.Bucket == schema.BucketCluster && string(row.Key) == schema.ClusterVersion {
			summary.ClusterVersion = string(row.Value)
		}
		if row.Bucket == schema.BucketAuth && string(row.Key) == schema.AuthEnabled {
			summary.AuthEnabled = bytes.Equal(row.Value, []byte{1})
		}
		if err := errors.Join(summary.Position.Load(row), summary.Members.Load(row)); err != nil {
			return summary, disk.Damaged(o.Dir, "row %.64q in bucket %s: %v", row.Key, row.Bucket, err)
		}
	}
	return summary, nil
}

// A Checkpoint is a store's files as they were at one moment, for another member to Fetch. Its
// tables are hard links, so it costs only the space of those that the store replaces meanwhile.
// It is safe for concurrent use.
//
// Its files are sent unchecked, since the receiver checks every block anyway. A receiver asks again
// for a file that fails, so a file that is asked for twice is checked here first. That way a member
// finds its own damage, and never has to take a peer's word for it.
type Checkpoint struct {
	Summary
	options Options
	listing []byte
	files   map[string]*offeredFile // fixed once made
	sent    atomic.Int64
}

type offeredFile struct {
	file
	asked atomic.Bool

	mu       sync.Mutex
	furthest int64 // that any reader has got
}

// Checkpoint flushes the store, and links its files into dir, which must not exist. The format is
// the data directory's. The caller must Remove the result.
func (s *DB) Checkpoint(dir string, format int) (*Checkpoint, error) {
	if err := s.Flush(); err != nil {
		return nil, err
	}
	if err := s.use(); err != nil {
		return nil, err
	}
	c := &Checkpoint{options: s.options, files: map[string]*offeredFile{}}
	c.options.Dir = dir
	err := s.unlessWedged(func() error { defer s.done(); return s.db.Checkpoint(dir) })
	if err != nil {
		err = s.classify(err)
	} else if c.Summary, err = Summarize(c.options); err == nil {
		err = c.list(listing{Format: format, Source: s.source})
	}
	if err != nil {
		return nil, errors.Join(err, c.Remove())
	}
	return c, nil
}

func (c *Checkpoint) list(l listing) error {
	names, err := c.options.FS.List(c.options.Dir)
	if err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range names {
		if kindOf(name) == otherFile {
			continue
		}
		info, err := c.options.FS.Stat(c.options.FS.PathJoin(c.options.Dir, name))
		if err != nil {
			return err
		}
		f := file{name, info.Size()}
		l.Files, c.files[name] = append(l.Files, f), &offeredFile{file: f}
	}
	c.listing, err = json.Marshal(l)
	return err
}

// Sent returns how many bytes of the files have been read, counting none twice.
func (c *Checkpoint) Sent() int64 { return c.sent.Load() }

// Remove deletes the checkpoint. Files that are open can still be read.
func (c *Checkpoint) Remove() error { return c.options.FS.RemoveAll(c.options.Dir) }

// Open returns the bytes that a Source must give for a name, which may be any string. If it finds
// the file damaged, it tells the store's Failed too.
func (c *Checkpoint) Open(name string) (io.ReadCloser, error) {
	if name == listingName {
		return withChecksum(io.NopCloser(bytes.NewReader(c.listing))), nil
	}
	f := c.files[name]
	if f == nil {
		return nil, fmt.Errorf("%.64q: %w", name, fs.ErrNotExist)
	}
	path := c.options.FS.PathJoin(c.options.Dir, name)
	if f.asked.Swap(true) {
		err := checkFile(disk.Uncached(c.options.FS), c.options.Dir, name)
		if err != nil && (!outside(err) || errors.Is(err, syscall.EIO)) {
			err = disk.Damaged(path, "a checksum does not match: %v", err)
			if c.options.Failed != nil {
				c.options.Failed(err)
			}
		}
		if err != nil {
			return nil, err
		}
	}
	opened, err := c.options.FS.Open(path, vfs.SequentialReadsOption)
	if err != nil {
		return nil, err
	}
	return withChecksum(&countedReader{ReadCloser: opened, file: f, total: &c.sent}), nil
}

type countedReader struct {
	io.ReadCloser
	file   *offeredFile
	offset int64
	total  *atomic.Int64
}

func (r *countedReader) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	r.offset += int64(n)
	r.file.mu.Lock()
	defer r.file.mu.Unlock()
	if r.offset > r.file.furthest {
		r.total.Add(r.offset - r.file.furthest)
		r.file.furthest = r.offset
	}
	return n, err
}

// withChecksum follows a reader's bytes with their CRC-32C.
func withChecksum(r io.ReadCloser) io.ReadCloser {
	sum := crc32.New(castagnoli)
	return struct {
		io.Reader
		io.Closer
	}{io.MultiReader(io.TeeReader(r, sum), &sumReader{sum: sum}), r}
}

// A sumReader gives a checksum as it stands at the first Read.
type sumReader struct {
	sum  hash.Hash
	rest *bytes.Reader
}

func (r *sumReader) Read(p []byte) (int, error) {
	if r.rest == nil {
		r.rest = bytes.NewReader(r.sum.Sum(nil))
	}
	return r.rest.Read(p)
}
