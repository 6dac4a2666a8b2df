package etcdfile

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"hash/maphash"
	"io"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/etcdversion"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/schema"
)

// A DB is an etcd database or snapshot that is open for reading. etcd cannot open it until it is closed.
//
// It owns the file and a shared lock on it, and keeps in memory only the buckets' headers and the
// few rows that make up its Meta. Opening it therefore proves little about the rest. Rows checks the
// pages that it passes, and Check and Status read everything; a caller that will act on the state
// calls one of those two first, so that damage is found before anything has been written.
type DB struct {
	file           sharedFile
	bolt           *boltFile
	names          []string          // of the buckets, in the file's order
	buckets        map[string][]byte // their values in the root bucket
	meta           Meta
	storageVersion string
	conf           *raftpb.ConfState
	rolesSet       bool // the members in meta replace the file's
}

// OpenDB opens a database, and verifies the SHA-256 at its end if it has one.
func OpenDB(path string) (*DB, error) { return loadDB(path, verified) }

// OpenDBUnverified is OpenDB for an operator who has chosen to ignore the SHA-256.
func OpenDBUnverified(path string) (*DB, error) { return loadDB(path, unverified) }

type openMode int

const (
	verified openMode = iota
	unverified
	justWritten // see boltFile.own
)

func loadDB(path string, mode openMode) (*DB, error) {
	file, err := openShared(path)
	if err != nil {
		return nil, err
	}
	db := &DB{file: file, buckets: map[string][]byte{}, meta: newMeta()}
	if err := db.load(mode); err != nil {
		_ = file.Close()
		return nil, db.named(err)
	}
	return db, nil
}

// Close releases the file.
func (db *DB) Close() error { return db.file.Close() }

// Meta says which state the database holds.
func (db *DB) Meta() Meta { return db.meta }

// StoredConfState returns etcd's copy of Raft's configuration, or nil if there is none that can be
// read. A restore leaves that of the earlier cluster in it.
func (db *DB) StoredConfState() *raftpb.ConfState { return db.conf }

// SetRoles makes Meta and Rows give each member the role that it has in Raft's configuration.
// etcd keeps that apart from its rows, and some releases let the learner mark in a row go wrong.
func (db *DB) SetRoles(conf *raftpb.ConfState) {
	for i, m := range db.meta.Members {
		db.meta.Members[i] = m.WithRole(slices.Contains(conf.GetLearners(), uint64(m.ID)))
	}
	db.rolesSet = true
}

// StorageVersion returns the version that etcd has marked the file with, which 3.5 never does.
func (db *DB) StorageVersion() string { return db.storageVersion }

// Size returns the bytes of the file's pages, which bound those of its rows.
func (db *DB) Size() int64 { return int64(db.bolt.pages * db.bolt.pageSize) }

// HasChecksum reports whether a SHA-256 follows the last page, as it does in a saved snapshot.
func (db *DB) HasChecksum() bool { return db.file.size%512 == sha256.Size }

func (db *DB) named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", db.file.Name(), err)
}

func (db *DB) load(mode openMode) (err error) {
	if db.bolt, err = openBolt(db.file, db.file.size); err != nil {
		return err
	}
	db.bolt.own = mode == justWritten
	if mode == verified {
		if err := db.verifyChecksum(); err != nil {
			return err
		}
	}
	w := db.bolt.walker()
	err = w.bucket(db.bolt.root, bucketFlag, func(name, header []byte) error {
		db.names = append(db.names, string(name))
		db.buckets[string(name)] = bytes.Clone(header)
		return nil
	})
	if err != nil {
		return err
	}
	for _, bucket := range []schema.Bucket{schema.BucketMeta, schema.BucketKey} {
		if db.buckets[bucket.String()] == nil {
			return fmt.Errorf("not an etcd database: it has no bucket %q", bucket)
		}
	}
	for _, bucket := range []schema.Bucket{schema.BucketMeta, schema.BucketCluster, schema.BucketMembers, schema.BucketMembersRemoved, schema.BucketKey} {
		w.lastLeaf = bucket == schema.BucketKey
		if err := db.walk(w, bucket, db.loadRow); err != nil {
			return err
		}
	}
	return nil
}

func (db *DB) loadRow(row schema.Row) error {
	if row.Bucket == schema.BucketMeta && string(row.Key) == schema.MetaConfState {
		if conf := new(raftpb.ConfState); json.Unmarshal(row.Value, conf) == nil {
			db.conf = conf
		}
	}
	if row.Bucket != schema.BucketMeta || string(row.Key) != schema.MetaStorageVersion {
		return db.meta.add(row)
	}
	db.storageVersion = string(row.Value)
	if version, newest := etcdversion.Series(db.storageVersion), etcdversion.Series(etcdversion.Server); newest.LessThan(version) {
		return fmt.Errorf("storage version %s is newer than %s, the newest that Plinth reads", version, newest)
	}
	return rowError(row, checkVersion(db.storageVersion))
}

func (db *DB) verifyChecksum() error {
	if !db.HasChecksum() {
		return nil
	}
	size, stored, sum := db.file.size-sha256.Size, make([]byte, sha256.Size), sha256.New()
	if _, err := db.file.ReadAt(stored, size); err != nil {
		return err
	}
	if _, err := io.Copy(sum, io.NewSectionReader(db.file, 0, size)); err != nil {
		return err
	}
	if !bytes.Equal(stored, sum.Sum(nil)) {
		return fmt.Errorf("checksum mismatch: expected sha256 %x, got %x", stored, sum.Sum(nil))
	}
	return nil
}

func (db *DB) walk(w *walker, bucket schema.Bucket, visit func(schema.Row) error) error {
	header := db.buckets[bucket.String()]
	if header == nil {
		return nil
	}
	return w.rows(header, func(key, value []byte) error { return visit(schema.Row{Bucket: bucket, Key: key, Value: value}) })
}

// Rows yields the state, without the rows that WriteDB derives. It checks the pages that it reads, but not the values.
func (db *DB) Rows() schema.Rows {
	return func(yield func(schema.Row, error) bool) {
		w := db.bolt.walker()
		var err error
		for bucket := schema.BucketMeta; bucket <= schema.BucketKey && err == nil; bucket++ {
			err = db.walk(w, bucket, func(row schema.Row) error {
				if db.rolesSet && row.Bucket == schema.BucketMembers {
					id, _ := membership.ParseID(string(row.Key)) // loading has checked the row
					member, _ := db.meta.Member(id)
					row = member.Row()
				}
				if !derived(row) && !yield(row, nil) {
					return errStopped
				}
				return nil
			})
		}
		if err != nil && !errors.Is(err, errStopped) {
			yield(schema.Row{}, db.named(err))
		}
	}
}

// Check reads the whole file, and checks its structure and that every version of every key decodes.
// Pages carry no checksums, so only a snapshot's SHA-256 can show that a value was altered.
func (db *DB) Check() error {
	return db.named(db.scan(io.Discard, func(keyspace.RevisionKey, []byte) {}))
}

// scan writes every bucket's name, keys and values to content, and reports each change to a key.
func (db *DB) scan(content io.Writer, changed func(at keyspace.RevisionKey, key []byte)) error {
	w := db.bolt.walker()
	if err := w.bucket(db.bolt.root, bucketFlag, func(_, _ []byte) error { return nil }); err != nil {
		return err
	}
	var kv mvccpb.KeyValue
	for _, name := range db.names {
		_, _ = io.WriteString(content, name)
		err := w.rows(db.buckets[name], func(key, value []byte) error {
			_, _ = content.Write(key)
			_, _ = content.Write(value)
			if name != schema.BucketKey.String() {
				return nil
			}
			at, err := keyspace.ParseRevisionKey(key)
			if err == nil {
				err = proto.Unmarshal(value, &kv)
				changed(at, kv.Key)
			}
			return rowError(schema.Row{Bucket: schema.BucketKey, Key: key}, err)
		})
		if err != nil {
			return err
		}
	}
	return w.checkFreelist()
}

// Status is what "etcdutl snapshot status" reports, with its JSON names.
type Status struct {
	Hash      uint32 `json:"hash"`
	Revision  int64  `json:"revision"` // of the last row, which a compaction can leave below Meta.Revision
	TotalKey  int    `json:"totalKey"`
	TotalSize int64  `json:"totalSize"`
	Version   string `json:"version"`
	// Keys is TotalKey without the empty key, which marks a restore that raised the revision.
	Keys int `json:"-"`
}

// Status does all that Check does, and sums the file up. To count the live keys it holds a 16-byte hash of each.
func (db *DB) Status() (Status, error) {
	status := Status{TotalSize: db.Size(), Version: db.storageVersion}
	sum, live := crc32.New(castagnoli), map[[2]uint64]struct{}{}
	high, low := maphash.MakeSeed(), maphash.MakeSeed()
	err := db.scan(sum, func(at keyspace.RevisionKey, key []byte) {
		status.Revision = int64(at.Rev)
		if id := [2]uint64{maphash.Bytes(high, key), maphash.Bytes(low, key)}; at.Tombstone {
			delete(live, id)
		} else {
			live[id] = struct{}{}
		}
	})
	status.Hash, status.TotalKey = sum.Sum32(), len(live)
	delete(live, [2]uint64{maphash.Bytes(high, nil), maphash.Bytes(low, nil)})
	status.Keys = len(live)
	return status, db.named(err)
}
