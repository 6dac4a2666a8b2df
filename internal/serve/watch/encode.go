package watch

import (
	"cmp"
	"math/bits"
	"sync"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/protofield"
	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/state/mvcc"
)

const (
	// responseBytes bounds a response, unless one revision is larger.
	responseBytes = 256 << 10
	// smallBytes is the size up to which a response is copied by its client, and too small to count.
	smallBytes = 4 << 10
	// eventOverhead is at least what the response around an event adds to it.
	eventOverhead = 56
)

// A measure finds how many whole revisions go into a response, before any memory is taken for it.
type measure struct {
	bytesMax int
	mayRead  bool // cold values are taken too

	first keyspace.Revision // of the first event
	bytes int               // of the revisions that are taken
	stop  keyspace.Revision // the first that is not, or zero
	cold  bool              // it is for a cold value that stop is not taken

	rev      keyspace.Revision // the one under way
	revBytes int
}

// add takes the next event, and reports whether to go on.
func (m *measure) add(e *mvcc.Event) bool {
	if e.Rev() != m.rev {
		m.first = cmp.Or(m.first, e.Rev())
		m.bytes, m.rev, m.revBytes = m.bytes+m.revBytes, e.Rev(), 0
	}
	m.revBytes += protofield.SizeMessage(sizeEvent(e))
	m.cold = !m.mayRead && (e.New.Cold() || e.Old.Cold())
	if m.cold || m.bytes > 0 && m.bytes+m.revBytes > m.bytesMax {
		m.stop, m.revBytes = m.rev, 0
	}
	return m.stop == 0
}

func (m *measure) total() int { return m.bytes + m.revBytes }

func (m *measure) takes(rev keyspace.Revision) bool { return m.stop == 0 || rev < m.stop }

func sizeDeleted(e *mvcc.Event) int {
	return protofield.SizeBytes(len(e.Key)) + protofield.SizeInt(int64(e.Rev()))
}

func sizeEvent(e *mvcc.Event) int {
	if e.Deleted() {
		return protofield.SizeInt(1) + protofield.SizeMessage(sizeDeleted(e)) + protofield.SizeBytes(e.Old.Size)
	}
	return protofield.SizeBytes(e.New.Size) + protofield.SizeBytes(e.Old.Size)
}

// A parcel is whole revisions for one watcher, encoded as the events of a WatchResponse.
//
// It is a copy. A client may take any time over a response, and one that referred to the store's
// values would keep alive the whole block around each of them, which nothing could account for.
type parcel struct {
	buffer *[]byte
	claim  *memory.Claim
	events int
	rev    keyspace.Revision // of the last event
	holes  []mvcc.Hole       // where cold values are still to be put
}

// buffers has the free buffers of each power of two up to responseBytes.
var buffers [19]sync.Pool

// bufferBytes returns the memory that a parcel of a size takes.
func bufferBytes(size int) int {
	if size > responseBytes {
		return size
	}
	return 1 << bits.Len(uint(max(size, 512)-1))
}

func newParcel(size int, claim *memory.Claim) parcel {
	if size = bufferBytes(size); size <= responseBytes {
		if buffer, ok := buffers[bits.TrailingZeros(uint(size))].Get().(*[]byte); ok {
			return parcel{buffer: buffer, claim: claim}
		}
	}
	return parcel{buffer: new(make([]byte, 0, size)), claim: claim}
}

func (p parcel) small() bool { return len(*p.buffer) <= smallBytes }

// free gives back the parcel's memory, which nothing may refer to any more.
func (p parcel) free() {
	if p.buffer != nil && cap(*p.buffer) <= responseBytes {
		*p.buffer = (*p.buffer)[:0]
		buffers[bits.TrailingZeros(uint(cap(*p.buffer)))].Put(p.buffer)
	}
	p.claim.Release()
}

// add appends an event that has been measured.
func (p *parcel) add(e *mvcc.Event) {
	b := protofield.AppendLength(*p.buffer, 11, sizeEvent(e))
	if e.Deleted() {
		b = protofield.AppendLength(protofield.AppendInt(b, 1, 1), 2, sizeDeleted(e))
		b = append(protofield.AppendLength(b, 1, len(e.Key)), e.Key...)
		b = protofield.AppendInt(b, 3, int64(e.Rev()))
	}
	*p.buffer = p.appendValue(p.appendValue(b, 2, &e.New), 3, &e.Old)
	p.events, p.rev = p.events+1, e.Rev()
}

func (p *parcel) appendValue(b []byte, field protowire.Number, v *mvcc.Value) []byte {
	if !v.Cold() {
		return protofield.AppendBytes(b, field, v.Data)
	}
	b = protofield.AppendLength(b, field, v.Size)
	p.holes = append(p.holes, mvcc.Hole{At: v.At, Digest: v.Digest, Into: b[len(b) : len(b)+v.Size]})
	return b[:len(b)+v.Size]
}

// firstFragment returns the length of as many encoded events as stay under bytesMax, and at least of one.
func firstFragment(events []byte, bytesMax int) (length int) {
	for length < len(events) {
		_, _, n := protowire.ConsumeField(events[length:])
		if bytesMax -= n + eventOverhead; bytesMax <= 0 && length > 0 {
			break
		}
		length += n
	}
	return length
}
