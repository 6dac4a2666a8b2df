package mvcc

import (
	"bytes"
	"cmp"
	"slices"
	"sync"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/state/index"
)

// coldValues are the places in a result whose values are not in memory.
type coldValues []coldValue

type coldValue struct {
	position int
	version  *index.Version
}

// A block holds cold values of a long list. Left to the collector, those would cost as much again as reading them.
type block = [1 << 20]byte

// lentBytesMax is the largest value that goes into a block, and so the most of one that may be wasted.
const lentBytesMax = len(block{}) / 8

var blocks = sync.Pool{New: func() any { return new(block) }}

// lend puts an empty buffer in each place that it can, and returns the blocks that those are in.
func (cold coldValues) lend(into [][]byte) (lent []*block) {
	left := 0
	for _, c := range cold {
		if size := c.version.Size(); size <= lentBytesMax {
			left += size
		}
	}
	var free []byte
	for _, c := range cold {
		size := c.version.Size()
		if size > lentBytesMax {
			continue
		}
		if size > len(free) {
			if left < len(block{})-lentBytesMax {
				break
			}
			lent = append(lent, blocks.Get().(*block))
			free = lent[len(lent)-1][:]
		}
		into[c.position], free, left = free[:0:size], free[size:], left-size
	}
	return lent
}

// takeValues fills in those cold values that an earlier result has, and returns the others.
func (r *RangeResult) takeValues(earlier *RangeResult) (missing coldValues) {
	// A snapshot may have come between the two, so the place in history alone would not do.
	type name struct {
		at     keyspace.RevisionKey
		digest uint64
	}
	have, offered, taken := make(map[name][]byte, len(earlier.cold)), 0, 0
	for _, c := range earlier.cold {
		have[name{c.version.RowKey(), c.version.Digest}], offered = earlier.KVs[c.position], offered+c.version.Size()
	}
	for _, c := range r.cold {
		if data := have[name{c.version.RowKey(), c.version.Digest}]; len(data) == c.version.Size() {
			r.KVs[c.position], taken = data, taken+len(data)
		} else {
			missing = append(missing, c)
		}
	}
	// A few values would keep whole blocks, which nobody has been charged for.
	if taken < offered*7/8 {
		for _, c := range r.cold {
			r.KVs[c.position] = bytes.Clone(r.KVs[c.position])
		}
		recycle(earlier.lent)
	} else {
		r.lent = earlier.lent
	}
	*earlier = RangeResult{}
	return missing
}

// Recycler returns what lets later results use the memory of r's KVs, or nil if there is none to use.
// It may be called once, when nobody will read them again.
func (r *RangeResult) Recycler() func() {
	lent := r.lent
	if len(lent) == 0 {
		return nil
	}
	return func() { recycle(lent) }
}

func recycle(lent []*block) {
	for _, b := range lent {
		blocks.Put(b)
	}
}

// read fills the places in, using the buffers that are there. With keep, the values are current, and few.
func (cold coldValues) read(from values, into [][]byte, keep bool) error {
	// In the backend's order, so that neighbours are read together.
	slices.SortFunc(cold, func(a, b coldValue) int { return a.version.RowKey().Compare(b.version.RowKey()) })
	read := from.fetchInto
	if keep {
		read = func(v *index.Version, _ []byte) ([]byte, error) { return from.current(v) }
	}
	if _, onDisk := from.backend.(guesser); !onDisk || len(cold) <= manyKeys {
		return cold.readInTurn(read, into)
	}
	// The values of a list lie all over the disk, which serves several reads in the time of one.
	const readersMax = 8
	var readers sync.WaitGroup
	var failures [readersMax]error
	for i := range readersMax {
		part := cold[i*len(cold)/readersMax : (i+1)*len(cold)/readersMax]
		readers.Go(func() { failures[i] = part.readInTurn(read, into) })
	}
	readers.Wait()
	return cmp.Or(failures[:]...)
}

func (cold coldValues) readInTurn(read func(_ *index.Version, buffer []byte) ([]byte, error), into [][]byte) (err error) {
	for _, c := range cold {
		if into[c.position], err = read(c.version, into[c.position]); err != nil {
			return err
		}
	}
	return nil
}
