package etcdfile

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/coreos/go-semver/semver"
	"go.etcd.io/bbolt"

	"github.com/plinthdb/plinth/internal/format/etcdversion"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/host/trickle"
)

const (
	// bbolt holds a transaction's rows in memory, so each gets about this many bytes.
	chunkSize   = 4 << 20
	rowOverhead = 100

	authRevision = "authRevision"
)

// WriteDB writes a state as a database that etcd can start from, and syncs it. The path must be new or an empty
// file, and is removed on failure. The rows confState and storageVersion are derived from the others.
func WriteDB(path string, rows schema.Rows) (Written, error) {
	if info, err := os.Stat(path); err == nil && info.Size() > 0 {
		return Written{}, fmt.Errorf("%s: %w", path, os.ErrExist)
	}
	w := &dbWriter{meta: newMeta()}
	var err error
	if w.db, err = bbolt.Open(path, 0o600, &bbolt.Options{NoSync: true, NoGrowSync: true, PageSize: 4096, OpenFile: w.open}); err == nil {
		err = errors.Join(w.write(rows), w.db.Close())
	}
	info, unread := os.Stat(path)
	if err := cmp.Or(err, unread); err != nil {
		_ = os.Remove(path)
		return Written{}, fmt.Errorf("writing %s: %w", path, err)
	}
	for b := schema.BucketMeta; b <= schema.BucketKey; b++ {
		_, _ = io.WriteString(&w.content, b.String())
	}
	return Written{w.meta, info.Size(), path, w.content}, nil
}

// A dbWriter appends to bbolt's trees. That reads only their right edges, so little of the mapped file is ever resident.
type dbWriter struct {
	db      *bbolt.DB
	meta    Meta
	pending []schema.Row
	arena   []byte // the bytes of pending
	content pieceSum
	file    *trickle.File

	hasAuthRevision bool
}

func (w *dbWriter) open(path string, flags int, mode os.FileMode) (*os.File, error) {
	file, err := os.OpenFile(path, flags, mode)
	w.file = trickle.New(file)
	return file, err
}

func (w *dbWriter) write(rows schema.Rows) error {
	for row, err := range rows {
		if err == nil && !derived(row) {
			err = w.add(row)
		}
		if err != nil {
			return err
		}
	}
	if err := w.addDerived(); err != nil {
		return err
	}
	// The second commit is empty, and leaves no meta page that describes only a part of the state.
	for range 2 {
		if err := w.flush(); err != nil {
			return err
		}
	}
	return w.db.Sync()
}

func (w *dbWriter) add(row schema.Row) error {
	if row.Removed || row.Bucket < schema.BucketMeta || row.Bucket > schema.BucketKey {
		return rowError(row, errors.New("it is no part of a state"))
	}
	if err := w.meta.add(row); err != nil {
		return err
	}
	if row.Bucket == schema.BucketLease {
		value, err := exportLease(row.Value)
		if err != nil {
			return rowError(row, err)
		}
		row.Value = value
	}
	if row.Bucket == schema.BucketAuth && string(row.Key) == authRevision {
		w.hasAuthRevision = true
	}
	w.pending = append(w.pending, schema.Row{Bucket: row.Bucket, Key: w.keep(row.Key), Value: w.keep(row.Value)})
	if len(w.arena)+len(w.pending)*rowOverhead < chunkSize {
		return nil
	}
	return w.flush()
}

func (w *dbWriter) keep(b []byte) []byte {
	w.arena = append(w.arena, b...)
	return w.arena[len(w.arena)-len(b):]
}

func (w *dbWriter) addDerived() error {
	confState, err := json.Marshal(w.meta.ConfState())
	if err != nil {
		return err
	}
	w.pending = append(w.pending, schema.Row{Bucket: schema.BucketMeta, Key: []byte(schema.MetaConfState), Value: confState})
	// The auth revision starts at 1. Without this row, an etcd member that is sent the file would count from 0.
	if !w.hasAuthRevision {
		w.pending = append(w.pending, schema.Row{Bucket: schema.BucketAuth, Key: []byte(authRevision), Value: schema.Uint64(1)})
	}
	// A cluster that has no version yet counts as the oldest.
	if version := etcdversion.Series(w.meta.ClusterVersion); !version.LessThan(semver.Version{Major: 3, Minor: 6}) {
		w.pending = append(w.pending, schema.Row{Bucket: schema.BucketMeta, Key: []byte(schema.MetaStorageVersion), Value: []byte(version.String())})
	} else if w.meta.Term == 0 {
		return errors.New("etcd needs a term or a cluster version of 3.6 or later, and the state has neither")
	}
	return nil
}

func (w *dbWriter) flush() error {
	err := w.db.Update(func(tx *bbolt.Tx) (err error) {
		var buckets [schema.BucketKey + 1]*bbolt.Bucket
		for b := schema.BucketMeta; b <= schema.BucketKey; b++ {
			if buckets[b], err = tx.CreateBucketIfNotExists([]byte(b.String())); err != nil {
				return err
			}
			buckets[b].FillPercent = 1
		}
		for _, row := range w.pending {
			if err := buckets[row.Bucket].Put(row.Key, row.Value); err != nil {
				return rowError(row, err)
			}
			_, _ = w.content.Write(row.Key)
			_, _ = w.content.Write(row.Value)
		}
		return nil
	})
	if err == nil {
		err = w.db.View(func(tx *bbolt.Tx) error { return w.file.GrewTo(tx.Size()) })
	}
	w.pending, w.arena = w.pending[:0], w.arena[:0]
	return err
}
