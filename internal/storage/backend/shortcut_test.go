package backend

import (
	"bytes"
	"testing"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
)

func TestGuessFindsEveryFlushedRowAsTablesComeAndGo(t *testing.T) {
	const rows, size = 3000, 1000
	_, s := newStore(t)
	defer func() { must(t, s.Close()) }()
	batch := s.NewBatch()
	for n := uint64(1); n <= rows; n++ {
		if must(t, write(batch, n, size)); n%1000 == 0 {
			must(t, s.Flush())
		}
	}
	expectOddRows := func() {
		t.Helper()
		for n := uint64(1); n <= rows; n += 2 {
			if !bytes.Equal(s.Guess(keyspace.RevisionKey{Rev: keyspace.Revision(n)}, nil), value(n, size)) {
				t.Fatalf("revision %d was missed", n)
			}
		}
	}
	expectOddRows()

	var purged []keyspace.RevisionKey
	for rev := keyspace.Revision(2); rev <= rows; rev += 2 {
		purged = append(purged, keyspace.RevisionKey{Rev: rev})
		batch.Add(schema.Row{Bucket: schema.BucketKey, Key: keyspace.RevisionKey{Rev: rev}.Append(nil), Removed: true})
	}
	must(t, batch.Commit())
	must(t, s.Flush())
	expectOddRows()
	must(t, s.Reclaim(purged, int64(len(purged))*size))
	expectOddRows()
	if got := s.Guess(keyspace.RevisionKey{Rev: rows + 1}, nil); got != nil {
		t.Errorf("a row that was never written has %d bytes", len(got))
	}
}
