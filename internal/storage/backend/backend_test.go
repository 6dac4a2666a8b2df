package backend

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/record"
	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/fuzztest"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/disk/disktest"
)

var must, refused = disktest.Must, disktest.Refused

const dir = "/state"

func on(fs disk.FS) Options { return Options{FS: fs, Dir: dir, Logger: slog.New(slog.DiscardHandler)} }

func newStore(t testing.TB) (*disktest.FS, *DB) {
	fs := disktest.New()
	must(t, Create(on(fs), func(func(schema.Row, error) bool) {}))
	s, err := Open(on(fs))
	must(t, err)
	return fs, s
}

// value returns the encoded key-value of revision n.
func value(n uint64, size int) []byte {
	data, _ := proto.Marshal(&mvccpb.KeyValue{Key: []byte("k"), ModRevision: int64(n), Version: 1, Value: bytes.Repeat([]byte{byte(n)}, size)})
	return data
}

// write commits revision n as the effect of entry n.
func write(b *Batch, n uint64, size int) error {
	b.Add(schema.Row{Bucket: schema.BucketKey, Key: keyspace.RevisionKey{Rev: keyspace.Revision(n)}.Append(nil), Value: value(n, size)})
	for _, row := range (raftlog.Position{Index: raftlog.Index(n), Term: 1}).Rows() {
		b.Add(row)
	}
	return b.Commit()
}

// load returns the index at which a closed store stands, having checked that it holds exactly the revisions up to it.
func load(t *testing.T, fs disk.FS) (index uint64, _ error) {
	t.Helper()
	s, err := Open(on(fs))
	if err != nil {
		return 0, err
	}
	defer func() { _ = s.Close() }()
	var n uint64
	for row, err := range s.Rows() {
		if err != nil {
			return 0, err
		} else if row.Bucket == schema.BucketKey {
			kv, _ := keyspace.ParseKeyValue(row.Value)
			if n++; !bytes.Equal(row.Value, value(n, len(kv.Value))) {
				t.Fatalf("revision %d has the wrong value", n)
			}
		} else if string(row.Key) == schema.MetaIndex {
			index, _ = schema.ParseUint64(row.Value)
		}
	}
	var outlined uint64
	err = s.ScanOutline(0, math.MaxInt64, func(at keyspace.RevisionKey, o *schema.Outline) bool {
		row, err := s.Get(at)
		outlined++
		return err == nil && o.Digest == schema.Digest(row) && o.Size == len(row) && string(o.Key) == "k"
	})
	if err != nil {
		return 0, err
	} else if n != index || outlined != n {
		t.Fatalf("the store stands at %d with %d revisions and %d outlines", index, n, outlined)
	}
	return index, nil
}

func TestPowerCutLeavesTheStateAtSomeIndex(t *testing.T) {
	fs, s := newStore(t)
	var flushed atomic.Uint64
	for _, c := range disktest.Crashes(fs, []int{0, 50}, flushed.Load, func() {
		batch := s.NewBatch()
		for n := uint64(1); n <= 15; n++ {
			must(t, write(batch, n, 2000))
			if n%3 == 0 {
				must(t, s.Flush())
				flushed.Store(n)
			}
		}
		must(t, s.Close())
	}) {
		if index, err := load(t, c.FS); err != nil || index < c.Promised {
			t.Fatalf("power cut before %+v: at %d, %v; %d was flushed", c.Before, index, err, c.Promised)
		}
	}
}

func TestPowerCutDuringTheUpgradeFromFormat1(t *testing.T) {
	const revisions = 3
	fs, s := newStore(t)
	batch := s.NewBatch()
	batch.add(schema.Row{Bucket: outlinedRow.Bucket, Key: outlinedRow.Key, Removed: true})
	for n := uint64(1); n <= revisions; n++ {
		batch.add(schema.Row{Bucket: schema.BucketKey, Key: keyspace.RevisionKey{Rev: keyspace.Revision(n)}.Append(nil), Value: value(n, 2000)})
	}
	for _, row := range (raftlog.Position{Index: revisions, Term: 1}).Rows() {
		batch.add(row)
	}
	must(t, errors.Join(batch.Commit(), s.Flush(), s.Close()))
	for _, c := range disktest.Crashes(fs, []int{0, 50, 100}, func() uint64 { return revisions }, func() {
		_, err := load(t, fs)
		must(t, err)
	}) {
		if index, err := load(t, c.FS); index != c.Promised {
			t.Fatalf("power cut before %+v: at %d, %v", c.Before, index, err)
		}
	}
}

func TestPowerCutWhileTheManifestIsReplaced(t *testing.T) {
	fs, s := threeFlushes(t)
	must(t, s.Close())
	for _, c := range disktest.Crashes(fs, slices.Repeat([]int{50}, 8), func() uint64 { return 3 }, func() {
		_, err := load(t, fs)
		must(t, err)
	}) {
		if index, err := load(t, c.FS); index != c.Promised {
			t.Fatalf("power cut before %+v: at %d, %v", c.Before, index, err)
		}
	}
}

// Pebble keeps a large batch's own memory in place of a memtable.
func TestBatchIsReusedAfterALargeOne(t *testing.T) {
	fs, s := newStore(t)
	batch := s.NewBatch()
	for i, size := range []int{10, 5 << 20, 10, 3 << 19, 10} {
		must(t, write(batch, uint64(i+1), size))
	}
	must(t, s.Flush())
	must(t, s.Close())
	if index, err := load(t, fs); index != 5 {
		t.Fatalf("at %d, %v", index, err)
	}
}

func threeFlushes(t testing.TB) (*disktest.FS, *DB) {
	fs, s := newStore(t)
	for n := uint64(1); n <= 3; n++ {
		must(t, write(s.NewBatch(), n, 100))
		must(t, s.Flush())
		if n == 2 { // leaves Pebble no reason to rewrite a table during the test
			must(t, s.db.Compact(t.Context(), []byte{0}, keyBucket.End, false))
		}
	}
	return fs, s
}

func TestFlippedBitInAnyFile(t *testing.T) {
	whole, s := threeFlushes(t)
	must(t, s.Close())
	rng := rand.New(rand.NewPCG(1, 1))
	for _, path := range whole.Files(t, dir, "") {
		size := len(whole.Read(t, path))
		for range min(size, 40) {
			fs, bit := whole.Cut(0, 0), rng.IntN(8*size)
			fs.Flip(t, path, bit)
			switch index, err := load(t, fs); {
			case err != nil:
				refused(t, err, "checksum", path, "restore a snapshot")
			case index == 2 && strings.Contains(path, "MANIFEST"):
				// Its last record passes for a torn one. The log then supplies the entry, or the replica refuses to start.
			case index != 3:
				t.Fatalf("bit %d of %s took the store back to %d", bit, path, index)
			}
		}
	}
}

func TestDeletedFileIsNoticedOrHarmless(t *testing.T) {
	whole, s := threeFlushes(t)
	must(t, s.Close())
	for _, path := range append(whole.Files(t, dir, ""), dir) {
		fs := whole.Cut(0, 0)
		must(t, fs.RemoveAll(path))
		if index, err := load(t, fs); index != 3 || strings.HasSuffix(path, ".sst") {
			refused(t, err, "missing", "restore a snapshot")
		}
	}
}

func TestScrubReadsPastTheCache(t *testing.T) {
	fs, s := threeFlushes(t)
	defer func() { must(t, s.Close()) }()
	for _, err := range s.Rows() {
		must(t, err)
	}
	must(t, s.Scrub(fs))
	tables, err := s.tables()
	must(t, err)
	manifests := fs.Files(t, dir, "MANIFEST")
	manifest := manifests[len(manifests)-2] // the last is its marker
	for _, path := range append(tables, manifest) {
		for offset := 0; offset < len(fs.Read(t, path)); offset += 3 {
			fs.Flip(t, path, 8*offset)
			// A longer length makes the manifest's last record look unfinished.
			if err := s.Scrub(fs); err != nil || path != manifest {
				refused(t, err, "checksum", path)
			} else if end, _ := chunkAt(fs.Read(t, path), offset-4); end < len(fs.Read(t, path)) {
				t.Errorf("byte %d of the manifest is not checked", offset)
			}
			fs.Flip(t, path, 8*offset)
		}
	}
	must(t, fs.Remove(tables[0]))
	refused(t, s.Scrub(fs), "missing", tables[0])
}

func TestManifestOfManyBlocks(t *testing.T) {
	fs, s := newStore(t)
	batch := s.NewBatch()
	for n := range 12 { // the manifest holds each table's first and last key
		batch.Add(schema.Row{Bucket: schema.BucketAuthUsers, Key: value(uint64(n), 7000)})
		must(t, batch.Commit())
		must(t, s.Flush())
		must(t, s.Scrub(fs))
	}
	must(t, s.Close())
	_, err := load(t, fs)
	must(t, err)
}

// FuzzManifest reads its input as a manifest, and again as a record that Pebble has written between two others.
func FuzzManifest(f *testing.F) {
	whole, s := threeFlushes(f)
	must(f, s.Close())
	manifests := whole.Files(f, dir, "MANIFEST")
	for _, path := range manifests[:len(manifests)-1] { // the last is the marker
		data := whole.Read(f, path)
		f.Add(data, uint32(0))
		f.Add(data[:len(data)-1], uint32(8*len(data)/2))
	}
	f.Add(value(1, manifestBlockBytes-2*chunkHeaderBytes-3), uint32(40)) // leaves its block too little for a header
	f.Fuzz(func(t *testing.T, input []byte, bit uint32) {
		const name = "MANIFEST-000001"
		check := func(data []byte, running bool) (err error) {
			fs := vfs.NewMem()
			must(t, errors.Join(disk.MakeDir(fs, dir), disk.WriteFile(fs, dir+"/"+name, slices.Clone(data)), disk.WriteFile(fs, dir+"/marker.manifest.000001."+name, nil)))
			fuzztest.BoundedStateless(t, len(data), func() { err = checkManifest(fs, dir, running) })
			if err != nil {
				refused(t, err, "checksum", name, "restore a snapshot")
			}
			return err
		}
		if atStart, running := check(input, false), check(input, true); atStart != nil && running == nil {
			t.Fatalf("the scrub passes what a start refuses: %v", atStart)
		}

		var written bytes.Buffer
		w := record.NewWriter(&written)
		for _, payload := range [][]byte{nil, input, nil} {
			_, err := w.WriteRecord(payload)
			must(t, err)
		}
		must(t, w.Close())
		data := written.Bytes()
		must(t, errors.Join(check(data, false), check(data, true)))
		bit %= 8 * uint32(min(2*chunkHeaderBytes+len(input), manifestBlockBytes))
		data[bit/8] ^= 1 << (bit % 8)
		if check(data, false) == nil {
			t.Fatalf("a flip of bit %d passed for a torn tail", bit)
		}
	})
}

func TestFailedSyncEndsEveryCall(t *testing.T) {
	for _, file := range []string{".sst", "MANIFEST"} {
		t.Run(file, func(t *testing.T) {
			fs, s := newStore(t)
			must(t, s.Close())
			failed := make(chan error, 1)
			o := on(fs)
			o.Failed = func(err error) {
				select {
				case failed <- err:
				default:
				}
			}
			s, err := Open(o)
			must(t, err)
			var once atomic.Bool
			fs.Hook(func(op errorfs.Op) error {
				if disktest.IsSync(op) && strings.Contains(op.Path, file) && !once.Swap(true) {
					return syscall.EIO
				}
				return nil
			})
			must(t, write(s.NewBatch(), 1, 10))
			refused(t, s.Flush(), syscall.EIO.Error())
			refused(t, <-failed, syscall.EIO.Error())
			refused(t, write(s.NewBatch(), 2, 10), syscall.EIO.Error())
			if err := s.Close(); err != nil {
				refused(t, err, syscall.EIO.Error())
			}
		})
	}
}

func TestOpenOnAFullDiskReturns(t *testing.T) {
	fs, s := newStore(t)
	must(t, s.Close())
	fs.Hook(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpFileWrite {
			return fmt.Errorf("write %s: %w", op.Path, syscall.ENOSPC)
		}
		return nil
	})
	o := on(fs)
	o.Failed = func(error) {}
	_, err := Open(o)
	if refused(t, err, syscall.ENOSPC.Error()); errors.Is(err, disk.ErrDamaged) {
		t.Fatalf("a full disk passed for damage: %v", err)
	}
}
