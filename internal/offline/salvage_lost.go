package offline

import (
	"bytes"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/state/mvcc"
	"github.com/plinthdb/plinth/internal/storage/backend"
)

// lostValues are the versions of which only the outline is sound.
type lostValues struct {
	byKey map[string][]lostVersion // oldest first, and never empty
}

type lostVersion struct {
	schema.Outline
	at keyspace.RevisionKey
	// until is the revision of the key's next version, or zero if it has none.
	until keyspace.Revision
}

func newLostValues() *lostValues { return &lostValues{map[string][]lostVersion{}} }

func (v *lostVersion) row(value []byte) schema.Row {
	kv := keyspace.KeyValue{Key: v.Key, Value: value, Create: v.Create, Mod: v.at.Rev, Version: v.Version, Lease: v.Lease}
	return schema.Row{Bucket: schema.BucketKey, Key: v.at.Append(nil), Value: kv.Encode()}
}

// standIn yields a wreck's rows with an empty value for each that is lost, and adds up their size.
func (l *lostValues) standIn(rows schema.Rows, size *int64) schema.Rows {
	return func(yield func(schema.Row, error) bool) {
		for row, err := range rows {
			if row.Bucket != schema.BucketOutline {
				l.see(row)
			} else {
				var v lostVersion
				v.at, _ = keyspace.ParseRevisionKey(row.Key) // the wreck has parsed both
				v.Outline, _ = schema.ParseOutline(bytes.Clone(row.Value))
				row = v.row(nil)
				l.see(row)
				l.byKey[string(v.Key)] = append(l.byKey[string(v.Key)], v)
			}
			if *size += int64(len(row.Key) + len(row.Value)); !yield(row, err) {
				return
			}
		}
	}
}

// see is shown every row that is added, in order.
func (l *lostValues) see(row schema.Row) {
	if row.Bucket != schema.BucketKey || row.Removed || len(l.byKey) == 0 {
		return
	}
	kv, _ := keyspace.ParseKeyValue(row.Value) // the backend reports a row that is malformed
	if l.current(string(kv.Key)) {
		at, _ := keyspace.ParseRevisionKey(row.Key)
		versions := l.byKey[string(kv.Key)]
		versions[len(versions)-1].until = at.Rev
	}
}

// current reports whether the value of a key's newest version is lost.
func (l *lostValues) current(key string) bool {
	versions := l.byKey[key]
	return len(versions) > 0 && versions[len(versions)-1].until == 0
}

// pastReadable reports whether an earlier version is lost that a compaction has not yet made unreadable.
func (l *lostValues) pastReadable(compacted keyspace.Revision) bool {
	for _, versions := range l.byKey {
		if slices.ContainsFunc(versions, func(v lostVersion) bool { return v.until > max(compacted, 0) }) {
			return true
		}
	}
	return false
}

// decide reports whether a lost value may decide what a request does.
func (l *lostValues) decide(r *pb.InternalRaftRequest) (needed bool) {
	mvcc.ValuesNeeded(r.Put, r.Txn, func(key, end []byte) {
		if needed = needed || l.current(string(key)); len(end) > 0 {
			span := keyspace.SpanOf(key, end)
			for key := range l.byKey {
				needed = needed || span.Contains(key) && l.current(key)
			}
		}
	})
	return needed
}

// recover puts back into state the values that the log still has. It need not know which entry made
// which version, since an outline has the hash of its row.
func (l *lostValues) recover(log entries, state *backend.DB) error {
	var decoder raftlog.EntryDecoder
	batch := state.NewBatch()
	for e, err := range log {
		if err != nil || len(l.byKey) == 0 {
			return err
		}
		for op := range operationsOf(requestOf(e, &decoder)) {
			put := op.GetRequestPut()
			key := string(put.GetKey())
			left := slices.DeleteFunc(l.byKey[key], func(v lostVersion) bool {
				if v.Size < len(put.GetValue()) {
					return false
				}
				row := v.row(put.GetValue())
				found := len(row.Value) == v.Size && schema.Digest(row.Value) == v.Digest
				if found {
					batch.Add(row)
				}
				return found
			})
			if len(left) == len(l.byKey[key]) {
				continue
			}
			if l.byKey[key] = left; len(left) == 0 {
				delete(l.byKey, key)
			}
			if err := batch.Commit(); err != nil {
				return err
			}
		}
	}
	return nil
}
