package mvcc

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/plinthdb/plinth/internal/format/keyspace"
)

// A Hole is the place in a response where a cold value belongs.
type Hole struct {
	At     keyspace.RevisionKey
	Digest uint64
	Into   []byte // as long as the value
}

// Fill reads cold values from the backend, with up to readers reads under way at once. It reorders holes.
// If a compaction has removed one of the values, the error is ErrGRPCCompacted.
//
// Rows that lie together, as a replay's do, are read with one scan. The old values of a
// store's updates lie anywhere, and a disk answers many such reads at once in the time of one.
func (r *Replayer) Fill(holes []Hole, readers int) error {
	slices.SortFunc(holes, func(a, b Hole) int { return a.At.Compare(b.At) })
	view := r.keys.View()
	scattered, err := fillNeighbors(view.backend, holes)
	if err == nil {
		err = fillScattered(view.backend, scattered, readers)
	}
	var missing missingRowError
	switch now := r.keys.View(); {
	case err == nil:
		return nil
	case errors.As(err, &missing) && missing.rev <= now.Compacted:
		return rpctypes.ErrGRPCCompacted
	case now.backend != view.backend:
		return ErrReplaced
	}
	return err
}

type missingRowError struct{ rev keyspace.Revision }

func (e missingRowError) Error() string { return fmt.Sprintf("revision %d: %v", e.rev, errGone) }

func (h Hole) fill(value []byte) error {
	if len(value) != len(h.Into) {
		return fmt.Errorf("the row of revision %d has %d bytes, where the index says %d; run `plinth verify` on the data directory", h.At.Rev, len(value), len(h.Into))
	}
	copy(h.Into, value)
	return nil
}

// fillNeighbors scans for the holes that lie close together, and returns the others.
func fillNeighbors(backend Backend, holes []Hole) (scattered []Hole, err error) {
	const neighborsMin, gapMax = 4, 2
	scattered = holes[:0]
	for len(holes) > 0 && err == nil {
		n := 1
		for n < len(holes) && holes[n].At.Rev-holes[n-1].At.Rev <= gapMax {
			n++
		}
		left := holes[:n]
		if holes = holes[n:]; n >= neighborsMin {
			left, err = fillByScan(backend, left)
		}
		scattered = append(scattered, left...)
	}
	return scattered, err
}

// fillByScan returns the holes that it has not filled. Revisions may have many rows,
// so it gives up once it has passed over more of them than it has used.
func fillByScan(backend Backend, holes []Hole) (left []Hole, err error) {
	patience := 8
	scanErr := backend.Scan(holes[0].At.Rev, holes[len(holes)-1].At.Rev+1, func(at keyspace.RevisionKey, value []byte) bool {
		for patience--; len(holes) > 0 && holes[0].At == at && err == nil; patience += 2 {
			err, holes = holes[0].fill(value), holes[1:]
		}
		return err == nil && len(holes) > 0 && patience > 0
	})
	return holes, cmp.Or(scanErr, err)
}

func fillScattered(backend Backend, holes []Hole, readers int) error {
	const holesPerReaderMin = 4
	if readers = min(readers, len(holes)/holesPerReaderMin); readers <= 1 {
		return fillEach(backend, holes)
	}
	var reading sync.WaitGroup
	errs := make([]error, readers)
	for i := range readers {
		reading.Go(func() { errs[i] = fillEach(backend, holes[i*len(holes)/readers:(i+1)*len(holes)/readers]) })
	}
	reading.Wait()
	return cmp.Or(errs...)
}

func fillEach(backend Backend, holes []Hole) error {
	for _, hole := range holes {
		value, err := readRow(backend, Value{At: hole.At, Size: len(hole.Into), Digest: hole.Digest}, slices.Clip(hole.Into))
		if err != nil {
			return err
		} else if value == nil {
			return missingRowError{hole.At.Rev}
		}
		if err := hole.fill(value); err != nil {
			return err
		}
	}
	return nil
}
