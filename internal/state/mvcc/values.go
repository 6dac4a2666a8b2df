package mvcc

import (
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/state/cache"
	"github.com/plinthdb/plinth/internal/state/index"
)

// values is where the values of one index are. A snapshot replaces all parts together.
type values struct {
	unfolder index.Unfolder
	backend  Backend
	cache    *cache.Cache
}

// A guesser is a Backend with a cheaper Get, whose answer may be missing or wrong.
type guesser interface {
	Guess(at keyspace.RevisionKey, buffer []byte) []byte
}

// readRow returns a value that is not in memory, or nil if its row is gone. It may use buffer for it.
func readRow(from Backend, want Value, buffer []byte) ([]byte, error) {
	if g, ok := from.(guesser); ok {
		if data := g.Guess(want.At, buffer); len(data) == want.Size && schema.Digest(data) == want.Digest {
			return data, nil
		}
	}
	data, err := from.Get(want.At)
	if len(data) > 0 && len(data) <= cap(buffer) { // or the caller would hold both
		data = append(buffer[:0], data...)
	}
	return data, err
}

// errGone means that a version's row was not in the backend, as happens after a compaction.
var errGone = errors.New("a version in the index has no row in the backend; run `plinth verify` on the data directory")

// fetch reads a version's encoded key-value from the backend.
func (from values) fetch(v *index.Version) ([]byte, error) { return from.fetchInto(v, nil) }

func (from values) fetchInto(v *index.Version, buffer []byte) ([]byte, error) {
	if v.Size() == 0 {
		return []byte{}, nil
	}
	data, err := readRow(from.backend, Value{At: v.RowKey(), Size: v.Size(), Digest: v.Digest}, buffer)
	if err == nil && data == nil {
		return nil, errGone
	}
	return data, err
}

// current returns a current value that somebody has asked for by itself, and so keeps it in memory.
func (from values) current(v *index.Version) ([]byte, error) {
	v.Use()
	if data := v.Data(); data != nil {
		return data, nil
	}
	data, err := from.fetch(v)
	if err != nil || len(data) == 0 {
		return data, err
	}
	kv, err := keyspace.ParseKeyValue(data)
	if err != nil {
		return nil, err
	}
	if own := from.unfolder.Own(kv.Key, v); own != nil {
		own.Use()
		from.cache.Fill(own, data)
	}
	return data, nil
}

// SetMemory says how much the index and the cache may take together. The index takes what it needs,
// and the cache the rest. It takes effect at the applier's next step.
func (s *Reader) SetMemory(bytes int64) { s.memory.Store(bytes) }

// CacheBytes returns how much memory the values take.
func (s *Reader) CacheBytes() int64 { return s.View().cache.Bytes() }

// Warm reports whether every current value is in memory, so that no read of one waits for the disk.
func (s *Reader) Warm() bool { return s.View().cache.Complete() }

// Prefetch brings into memory the values that applying a write will need, so that the caller waits
// for the disk and not the applier. It is only a hint, so it passes over errors.
func (s *Reader) Prefetch(put *pb.PutRequest, txn *pb.TxnRequest) {
	view := s.View()
	if view.cache.Complete() {
		return
	}
	f := s.finder(view)
	ValuesNeeded(put, txn, func(key, end []byte) {
		left := manyKeys
		f.each(key, end, view.Rev, func(_ *index.Cell, v *index.Version) bool {
			_, _ = view.current(v)
			left--
			return left > 0
		})
	})
}

// ValuesNeeded visits the keys whose values may decide what a put or a transaction does. Either may be nil.
func ValuesNeeded(put *pb.PutRequest, txn *pb.TxnRequest, visit func(key, end []byte)) {
	if put.GetIgnoreValue() {
		visit(put.Key, nil)
	}
	for _, c := range txn.GetCompare() {
		if c.Target == pb.Compare_VALUE {
			visit(c.Key, c.RangeEnd)
		}
	}
	for _, branch := range [...][]*pb.RequestOp{txn.GetSuccess(), txn.GetFailure()} {
		for _, op := range branch {
			ValuesNeeded(op.GetRequestPut(), op.GetRequestTxn(), visit)
		}
	}
}
