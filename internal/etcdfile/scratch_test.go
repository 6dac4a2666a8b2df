package etcdfile

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/plinthdb/plinth/internal/wire"
)

func flip(t *testing.T, path string, bit int) {
	content := readFile(t, path)
	content[bit/8] ^= 1 << (bit % 8)
	must(t, os.WriteFile(path, content, 0o600))
}

func written(t *testing.T, rows []wire.Row) Written {
	db, err := WriteDB(filepath.Join(t.TempDir(), "db"), seq(rows))
	must(t, err)
	return db
}

func TestFlippedBitInAScratchFileIsNeverSent(t *testing.T) {
	db, random := written(t, state(t, "3.7.0", 40, 500)), rand.New(rand.NewPCG(3, 4))
	want, err := openDB(t, db.path).Status()
	must(t, err)
	refusals := 0
	for range 300 {
		bit := random.IntN(int(want.TotalSize) * 8)
		flip(t, db.path, bit)
		var sent bytes.Buffer
		if err := db.Save(t.Context(), &sent); err != nil {
			refusals++
			wantError(t, err, "checksum", db.path)
		} else { // the bit meant nothing
			must(t, ReceiveDB(t.Context(), t.TempDir(), &sent, func(got *DB) error {
				if status, err := got.Status(); err != nil || status.Hash != want.Hash {
					t.Fatalf("bit %d was sent: got %+v, %v", bit, status, err)
				}
				return nil
			}))
		}
		flip(t, db.path, bit)

		wantError(t, db.Send(t.Context(), func(body io.Reader) error {
			flip(t, db.path, bit)
			defer flip(t, db.path, bit)
			_, err := io.Copy(io.Discard, body)
			return err
		}), "checksum", db.path)
	}
	if refusals < 50 {
		t.Errorf("only %d files were refused", refusals)
	}
}

func TestFlippedBitInAReceivedFileIsNoticed(t *testing.T) {
	dir, body := t.TempDir(), readFile(t, writeDB(t, state(t, "3.7.0", 40, 500)))
	err := ReceiveDB(t.Context(), dir, bytes.NewReader(body), func(db *DB) error {
		flip(t, db.file.Name(), 8*len(body)/2)
		return nil
	})
	wantError(t, err, "checksum", dir)
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("left %v", left)
	}
}

// The auth revision that WriteDB supplies must not count if a later chunk brings the state's own.
func TestStateOfSeveralChunksIsSent(t *testing.T) {
	large := wire.Row{Bucket: wire.BucketLease, Key: wire.Uint64(1), Value: make([]byte, chunkSize)}
	db := written(t, append([]wire.Row{large}, state(t, "3.7.0", 3, 10)...))
	must(t, db.Save(t.Context(), io.Discard))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := db.Save(ctx, io.Discard); !errors.Is(err, context.Canceled) {
		t.Errorf("a canceled save returned %v", err)
	}
}
