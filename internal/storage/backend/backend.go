// Package backend owns the state on disk: etcd's rows in Pebble, written behind the applier.
//
// Pebble's own log is off. Each batch carries the index of the last entry in it, and Pebble
// flushes batches whole and in order, so after a crash the store is the state at some index
// and the Raft log supplies the rest.
package backend

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"sync"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/sstable"
	"github.com/cockroachdb/pebble/v2/sstable/block"

	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

// ErrClosed is returned by a store that has been closed, as when a snapshot has replaced it.
var ErrClosed = errors.New("the backend is closed")

// Options say where a store is.
type Options struct {
	FS     disk.FS
	Dir    string
	Logger *slog.Logger
	// Failed, if set, is told of damage or a failed disk met in the background. The member must then stop.
	Failed   func(error)
	ReadOnly bool
}

// A DB is one state directory. It is safe for concurrent use.
type DB struct {
	db           *pebble.DB
	options      Options
	tableOptions sstable.ReaderOptions
	source       string // see listing.Source

	mu      sync.Mutex
	users   sync.WaitGroup  // calls under way, which Close waits for
	closing context.Context // ends, with the cause, when the store is closed or has failed
	cancel  context.CancelCauseFunc
	closed  bool
	// wedged ends when a write of Pebble's own has failed, after which a call into it may never return.
	wedged context.Context
	wedge  context.CancelCauseFunc

	shortcut shortcut
	settler  settler
	garbage  garbage // Reclaim's own
}

var keyBucket = pebble.KeyRange{Start: []byte{byte(schema.BucketKey)}, End: []byte{byte(schema.BucketKey) + 1}}

// Open opens a backend that Create has made, in this release or an earlier one.
// One of format 1 that is opened ReadOnly has Rows, but no Outline.
func Open(o Options) (*DB, error) {
	s, err := open(o, false)
	if err != nil || o.ReadOnly {
		return s, err
	}
	if err = s.addOutlines(); err == nil {
		err = s.dropUnfinished()
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func open(o Options, create bool) (*DB, error) {
	s := &DB{options: o, source: rand.Text(), shortcut: shortcut{open: map[uint64]*openTable{}, buffers: make(chan *block.BufferPool, buffersKept)}}
	s.shortcut.stale.Store(true)
	s.closing, s.cancel = context.WithCancelCause(context.Background())
	s.wedged, s.wedge = context.WithCancelCause(context.Background())
	options := &pebble.Options{
		FS: gatheredTables{orderedMarkers{o.FS}}, ReadOnly: o.ReadOnly, ErrorIfNotExists: !create, ErrorIfExists: create,
		FormatMajorVersion: pebble.FormatTableFormatV6, // pinned: raising it is a change of Plinth's format
		DisableWAL:         true,
		Logger:             pebbleLogger{s},
		EventListener: &pebble.EventListener{
			DataCorruption: func(info pebble.DataCorruptionInfo) {
				s.fail(disk.Damaged(info.Path, "a checksum does not match: %v", info.Details))
			},
			FlushEnd:      func(info pebble.FlushInfo) { s.shortcut.stale.Store(true); s.noteFlushed(info.Output) },
			CompactionEnd: func(pebble.CompactionInfo) { s.shortcut.stale.Store(true) },
			TableDeleted:  func(info pebble.TableDeleteInfo) { s.shortcut.forget(uint64(info.FileNum)) },
			BackgroundError: func(err error) {
				if !errors.Is(err, pebble.ErrCancelledCompaction) {
					err = s.classify(err)
					s.fail(err)
					s.wedge(err)
				}
			},
		},
		// Values have a cache of their own, so this one is mostly for the tables' indexes.
		CacheSize: 8 << 20, MemTableSize: 8 << 20, MemTableStopWritesThreshold: 3,
		// Key rows are written in ascending order, and once kept apart from the other buckets
		// their files do not overlap, so there is little to gain from merging them early.
		L0CompactionThreshold: 16, L0StopWritesThreshold: 1000,
	}
	options.Experimental.SpanPolicyFunc = pebble.MakeStaticSpanPolicyFunc(pebble.DefaultComparer.Compare, keyBucket, pebble.SpanPolicy{DisableValueSeparationBySuffix: true})
	options.Experimental.ReadSamplingMultiplier = -1
	for level := range options.TargetFileSizes { // small at every level, so that a rewrite can be narrow
		options.TargetFileSizes[level] = 16 << 20
	}
	// A cold value costs the reading of its block.
	options.Levels[0] = pebble.LevelOptions{BlockSize: 4 << 10, IndexBlockSize: 4 << 10, Compression: func() *sstable.CompressionProfile { return sstable.NoCompression }}
	options.EnsureDefaults()
	s.tableOptions = options.MakeReaderOptions()
	err := s.unlessWedged(func() (err error) {
		if !create {
			err = checkManifest(disk.Uncached(o.FS), o.Dir, false)
		}
		if err == nil {
			s.db, err = pebble.Open(o.Dir, options)
		}
		return err
	})
	switch {
	case err == nil:
		return s, nil
	case errors.Is(err, disk.ErrDamaged) || s.wedged.Err() != nil:
		return nil, err
	}
	if path := refusedOptionsFile(o, options); path != "" {
		return nil, disk.Damaged(path, "it has no checksum, and does not read as it was written: %v", err)
	}
	if !create && !pebble.IsCorruptionError(err) && (!outside(err) || errors.Is(err, fs.ErrNotExist)) {
		return nil, disk.Damaged(o.Dir, "a checksum does not match, or a file is missing: %v", err)
	}
	return nil, s.classify(err)
}

// refusedOptionsFile returns the path of Pebble's options file if Pebble refuses it, which it does without naming it.
func refusedOptionsFile(o Options, options *pebble.Options) string {
	if desc, err := pebble.Peek(o.Dir, o.FS); err == nil && desc.OptionsFilename != "" {
		if data, err := disk.ReadFile(o.FS, desc.OptionsFilename); err == nil && options.CheckCompatibility(o.Dir, string(data)) != nil {
			return desc.OptionsFilename
		}
	}
	return ""
}

// unlessWedged runs a call that may wait for Pebble's lock or its flushes, and abandons it if they are lost.
func (s *DB) unlessWedged(call func() error) error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	select {
	case err := <-result:
		return err
	case <-s.wedged.Done():
		return context.Cause(s.wedged)
	}
}

// fail ends every call under way. Pebble would retry a failed flush, and so its sync, for ever.
func (s *DB) fail(err error) {
	s.cancel(err)
	if s.options.Failed != nil {
		s.options.Failed(err)
	}
}

func (s *DB) classify(err error) error {
	dir := s.options.Dir
	if pebble.IsCorruptionError(err) {
		if info := pebble.ExtractDataCorruptionInfo(err); info != nil {
			dir = info.Path
		}
		return disk.Damaged(dir, "a checksum does not match, or a file is missing: %v", err)
	}
	return fmt.Errorf("backend %s: %w", dir, err)
}

// Create makes a store that holds rows, durably, in a directory that does not exist, and closes it.
func Create(o Options, rows schema.Rows) (err error) {
	if err := disk.MakeDir(o.FS, o.Dir); err != nil {
		return err
	}
	s, err := open(o, true)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	batch := s.NewBatch()
	batch.Add(outlinedRow)
	for row, err := range rows {
		if err != nil {
			return err
		}
		batch.Add(row)
		if batch.Bytes() >= BatchBytesMax {
			if err := batch.Commit(); err != nil {
				return err
			}
		}
	}
	if err := batch.Commit(); err != nil {
		return err
	}
	return s.Flush()
}

// use keeps the store open until done is called.
func (s *DB) use() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing.Err() != nil {
		return context.Cause(s.closing)
	}
	s.users.Add(1)
	return nil
}

func (s *DB) done() { s.users.Done() }

// Flush returns once every batch committed before the call is durable.
func (s *DB) Flush() error {
	if err := s.use(); err != nil {
		return err
	}
	err := s.unlessWedged(func() error {
		defer s.done()
		flushed, err := s.db.AsyncFlush()
		if err == nil {
			select {
			case <-flushed:
			case <-s.closing.Done():
			}
		}
		return err
	})
	return cmp.Or(context.Cause(s.closing), err)
}

// Close ends the calls under way and closes the store. It does not flush.
func (s *DB) Close() error {
	s.mu.Lock()
	closed := s.closed
	s.closed = true
	s.cancel(ErrClosed)
	s.mu.Unlock()
	if closed {
		return nil
	}
	return s.unlessWedged(func() error {
		s.users.Wait()
		defer s.shortcut.close()
		return s.db.Close()
	})
}

type pebbleLogger struct{ *DB }

func (l pebbleLogger) Infof(format string, args ...any) {
	l.options.Logger.Debug(fmt.Sprintf(format, args...))
}

func (l pebbleLogger) Errorf(format string, args ...any) {
	l.options.Logger.Warn(fmt.Sprintf(format, args...))
}

// Fatalf must not return: Pebble would go on as if the failed write had succeeded.
func (l pebbleLogger) Fatalf(format string, args ...any) {
	err := l.classify(fmt.Errorf(format, args...))
	l.fail(err)
	l.wedge(err)
	select {}
}
