package envelope

import (
	"errors"
	"fmt"
	"io"
	"sync"

	"filippo.io/age"
	"github.com/cespare/xxhash/v2"
	"github.com/klauspost/compress/zstd"
)

var errClosed = errors.New("the envelope is closed")

// An encoder costs more to make than a small object costs to compress. With a
// concurrency of one it starts no goroutines. It only finds repeats: coding the bytes
// that are left costs twice as much again, and gains nothing on values that are encrypted.
var encoders = sync.Pool{New: func() any {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1),
		zstd.WithWindowSize(windowBytes), zstd.WithZeroFrames(true), zstd.WithNoEntropyCompression(true))
	if err != nil {
		panic(fmt.Sprintf("options of the zstd encoder: %v", err))
	}
	return encoder
}}

// Seal returns a writer that wraps what it is given, and writes that to w. key may be nil.
// The envelope is whole only once Close has returned nil. Close does not close w.
// A writer that is dropped without it leaks nothing, and leaves an envelope that reads as damaged.
func Seal(w io.Writer, key *Key) (io.WriteCloser, error) {
	h := newHeader(key)
	if _, err := w.Write(h[:]); err != nil {
		return nil, err
	}
	s := &sealer{out: w, check: xxhash.New()}
	payload := io.MultiWriter(w, s.check)
	if key != nil {
		var err error
		if s.cipher, err = age.Encrypt(payload, key.recipient); err != nil {
			return nil, err
		}
		payload = s.cipher
	}
	s.encoder = encoders.Get().(*zstd.Encoder)
	s.encoder.Reset(payload)
	return s, nil
}

type sealer struct {
	out     io.Writer
	check   *xxhash.Digest
	cipher  io.WriteCloser // nil without a key
	encoder *zstd.Encoder  // nil once closed
	err     error          // the first failure, after which the envelope is never finished
}

func (s *sealer) Write(p []byte) (n int, _ error) {
	if s.encoder == nil {
		return 0, errClosed
	}
	if s.err == nil {
		n, s.err = s.encoder.Write(p)
	}
	return n, s.err
}

func (s *sealer) Close() error {
	if s.encoder == nil {
		return s.err
	}
	if s.err == nil {
		s.err = s.finish()
	}
	s.encoder.Reset(nil)
	encoders.Put(s.encoder)
	s.encoder = nil
	return s.err
}

func (s *sealer) finish() error {
	if err := s.encoder.Close(); err != nil {
		return err
	}
	if s.cipher != nil {
		if err := s.cipher.Close(); err != nil {
			return err
		}
	}
	_, err := s.out.Write(s.check.Sum(nil))
	return err
}
