package mvcc

import (
	"cmp"
	"errors"
	"hash/crc32"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
)

// A Hash is a checksum of history up to a revision. Two members must agree on Sum if they agree on the rest.
type Hash struct {
	Sum            uint32
	Rev, Compacted keyspace.Revision
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func newHash(rev, compacted keyspace.Revision) Hash {
	return Hash{Sum: crc32.Checksum([]byte(schema.BucketKey.String()), castagnoli), Rev: rev, Compacted: compacted}
}

// Hash returns the value that etcd's HashKV gives at rev, or at the current revision if rev is zero.
// It reads all history, so it may wait for the backend.
func (s *Reader) Hash(rev keyspace.Revision) (Hash, error) {
	for {
		view := s.View()
		switch {
		case rev > view.Rev:
			return Hash{}, rpctypes.ErrGRPCFutureRev
		case rev > 0 && rev < view.Compacted:
			return Hash{}, rpctypes.ErrGRPCCompacted
		}
		if hash, err := view.hash(cmp.Or(rev, view.Rev)); !s.outdated(view, view.Compacted) {
			return hash, err
		}
	}
}

func (v *View) hash(rev keyspace.Revision) (hash Hash, err error) {
	hash = newHash(rev, v.Compacted)
	// Of the versions up to the compaction, etcd hashes those still current at rev. If no key
	// at all is, it hashes those that the compaction kept.
	current := rev
	if v.tree.Count(keyspace.Span{}, rev) == 0 {
		current = v.Compacted
	}
	var key []byte
	add := func(at keyspace.RevisionKey, value []byte) bool {
		if at.Rev <= v.Compacted {
			var kv keyspace.KeyValue
			kv, err = keyspace.ParseKeyValue(value)
			if kept := v.tree.Find(kv.Key).At(current); !kept.Live() || kept.RowKey() != at {
				return err == nil
			}
		}
		key = at.Append(key[:0])
		hash.Sum = crc32.Update(crc32.Update(hash.Sum, castagnoli, key), castagnoli, value)
		return true
	}
	if scanErr := v.backend.Scan(0, min(v.recentFrom, rev+1), add); scanErr != nil || err != nil {
		return hash, errors.Join(scanErr, err)
	}
	for _, c := range v.recent {
		if c.New.Rev > rev {
			break
		}
		data := c.New.Data()
		if !c.New.Live() {
			data = c.AppendDelete(nil)
		} else if data == nil {
			if data, err = v.fetch(c.New); errors.Is(err, errGone) && c.New.Rev < v.Compacted {
				continue
			} else if err != nil {
				return hash, err
			}
		}
		add(c.New.RowKey(), data)
	}
	return hash, nil
}
