// Package schema owns the rows of etcd's database. Plinth keeps its state in the same rows, so
// that the same code fills its backend, a snapshot file and a peer.
package schema

import (
	"encoding/binary"
	"fmt"
	"iter"
)

// A Bucket is one table of etcd's database. The numbers are stored on disk, and fix the order of rows.
type Bucket byte

// The buckets.
const (
	BucketMeta Bucket = iota + 1
	BucketCluster
	BucketMembers
	BucketMembersRemoved
	BucketAlarm
	BucketAuth
	BucketAuthUsers
	BucketAuthRoles
	BucketLease
	BucketKey // last, so that whoever loads a key has already seen its lease
)

var bucketNames = [...]string{"", "meta", "cluster", "members", "members_removed", "alarm", "auth", "authUsers", "authRoles", "lease", "key"}

// String returns the bucket's name in a bbolt file.
func (b Bucket) String() string {
	if int(b) >= len(bucketNames) {
		return fmt.Sprintf("bucket %d", b)
	}
	return bucketNames[b]
}

// Keys in BucketMeta and BucketCluster.
const (
	MetaIndex            = "consistent_index"
	MetaTerm             = "term"
	MetaConfState        = "confState"
	MetaStorageVersion   = "storageVersion"
	MetaScheduledCompact = "scheduledCompactRev"
	MetaFinishedCompact  = "finishedCompactRev"
	ClusterVersion       = "clusterVersion"
	ClusterDowngrade     = "downgrade"
)

// A Row is one record of etcd's database, in etcd's encoding, or the removal of one.
type Row struct {
	Bucket     Bucket
	Key, Value []byte
	Removed    bool
}

// Rows yields a whole state, ordered by bucket and then by key, and ends after the first error.
// A row's bytes are valid only until the next one is asked for.
type Rows = iter.Seq2[Row, error]

// Edits collects the rows that applying entries has changed. It keeps the slices that it is given.
type Edits []Row

// Put records a row's new value.
func (e *Edits) Put(b Bucket, key, value []byte) {
	*e = append(*e, Row{Bucket: b, Key: key, Value: value})
}

// Remove records that a row is gone.
func (e *Edits) Remove(b Bucket, key []byte) {
	*e = append(*e, Row{Bucket: b, Key: key, Removed: true})
}

// Uint64 encodes a number as rows hold it.
func Uint64(n uint64) []byte { return binary.BigEndian.AppendUint64(nil, n) }

// ParseUint64 is the inverse of Uint64.
func ParseUint64(b []byte) (uint64, error) {
	if len(b) != 8 {
		return 0, fmt.Errorf("a number has %d bytes, not 8", len(b))
	}
	return binary.BigEndian.Uint64(b), nil
}

// AtPosition returns rows that say that they stand at the given log index and term. The two rows
// that say so come last, out of order, which suits only a store that sorts.
func AtPosition(rows Rows, index, term uint64) Rows {
	return func(yield func(Row, error) bool) {
		for row, err := range rows {
			if !yield(row, err) || err != nil {
				return
			}
		}
		_ = yield(Row{Bucket: BucketMeta, Key: []byte(MetaIndex), Value: Uint64(index)}, nil) &&
			yield(Row{Bucket: BucketMeta, Key: []byte(MetaTerm), Value: Uint64(term)}, nil)
	}
}

// AuthEnabled is the key in BucketAuth whose value is the byte 1 while auth is on.
const AuthEnabled = "authEnabled"
