package etcdfile

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"os"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/host/trickle"
)

// A state travels through a scratch file, whose pages have no checksums. The code here holds them
// in memory, so that a bit which flips in that file reaches no other member and no backup.

var errAltered = errors.New("this scratch file fails its checksum, so the snapshot is given up; try again, and have the disk checked")

// A pieceSum is a checksum of the pieces written to it, in any order.
type pieceSum uint64

func (s *pieceSum) Write(piece []byte) (int, error) {
	*s += pieceSum(crc32.Checksum(piece, castagnoli))
	return len(piece), nil
}

// Written is a database that WriteDB has made.
type Written struct {
	Meta
	Size    int64 // of the file
	path    string
	content pieceSum // of its buckets' names, keys and values
}

// Send calls use with the file's bytes. If they are not as written, it fails, or else the last read does.
func (w Written) Send(ctx context.Context, use func(io.Reader) error) error {
	// In this order, a flip is either in what the rows are read from, or comes after the sum.
	sum, err := sumFile(ctx, w.path)
	if err == nil {
		err = w.checkRows(ctx)
	}
	if err != nil {
		return err
	}
	file, err := os.Open(w.path)
	if err != nil {
		return err
	}
	return errors.Join(use(&summedReader{file, crc32.New(castagnoli), sum}), file.Close())
}

// Save writes a snapshot: the file in pieces of up to 32 KiB, and then its SHA-256 as a piece of its own.
func (w Written) Save(ctx context.Context, to io.Writer) error {
	return w.Send(ctx, func(body io.Reader) error {
		sum := sha256.New()
		if _, err := io.Copy(io.MultiWriter(to, sum), body); err != nil {
			return err
		}
		_, err := to.Write(sum.Sum(nil))
		return err
	})
}

func (w Written) checkRows(ctx context.Context) error {
	db, err := loadDB(w.path, justWritten)
	if err == nil {
		defer func() { _ = db.Close() }()
		defer context.AfterFunc(ctx, func() { _ = db.Close() })() // which ends the scan
		var content pieceSum
		if err = db.scan(&content, func(keyspace.RevisionKey, []byte) {}); err == nil && content == w.content && db.bolt.bothMetaPagesSound() {
			return nil
		}
	}
	if ctx.Err() != nil || errors.As(err, new(*os.PathError)) {
		return cmp.Or(ctx.Err(), err)
	}
	return errors.Join(fmt.Errorf("%s: %w", w.path, errAltered), err)
}

type summedReader struct {
	file *os.File
	sum  hash.Hash32
	want uint32
}

func (r *summedReader) Read(p []byte) (int, error) {
	n, err := r.file.Read(p)
	if _, _ = r.sum.Write(p[:n]); errors.Is(err, io.EOF) && r.sum.Sum32() != r.want {
		err = fmt.Errorf("%s: %w", r.file.Name(), errAltered)
	}
	return n, err
}

func sumFile(ctx context.Context, path string) (uint32, error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }()
	defer context.AfterFunc(ctx, func() { _ = file.Close() })()
	sum := crc32.New(castagnoli)
	_, err = io.Copy(sum, file)
	return sum.Sum32(), errors.Join(ctx.Err(), err)
}

// ReceiveDB keeps a database in a scratch file in dir while use reads it. After an error, the
// caller must discard what use has made: the file may have changed under it.
func ReceiveDB(ctx context.Context, dir string, body io.Reader, use func(*DB) error) error {
	file, err := os.CreateTemp(dir, "in-*.db")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	received := crc32.New(castagnoli)
	_, err = io.Copy(io.MultiWriter(trickle.New(file), received), body)
	if err := errors.Join(err, file.Close()); err != nil {
		return fmt.Errorf("receive a snapshot: %w", errors.Join(err, io.ErrUnexpectedEOF))
	}
	db, err := OpenDB(file.Name())
	if err == nil {
		err = errors.Join(use(db), db.Close())
	}
	sum, unread := sumFile(ctx, file.Name())
	if unread == nil && sum != received.Sum32() {
		return fmt.Errorf("%s: %w", file.Name(), errAltered)
	}
	return errors.Join(err, unread)
}
