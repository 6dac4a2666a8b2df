package mvcc

import (
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/state/index"
)

// An Interest says which changes a watcher hears of, and what it is told about each.
type Interest struct {
	Span                  keyspace.Span
	NoPut, NoDelete, Prev bool
	// Changes up to NoPrevThrough go without their old value, which has been compacted.
	NoPrevThrough keyspace.Revision
}

// Takes reports whether the filters let a change through. They do not look at its key.
func (i *Interest) Takes(deleted bool) bool { return deleted && !i.NoDelete || !deleted && !i.NoPut }

func (i *Interest) wantsPrevAt(rev keyspace.Revision) bool { return i.Prev && rev > i.NoPrevThrough }

// A Value is an encoded key-value, wherever it lies. The zero Value is none.
type Value struct {
	At     keyspace.RevisionKey
	Size   int
	Digest uint64
	Data   []byte // nil if it is cold; it may be part of a larger block, so copy it and let go
}

// Cold reports whether the value must be read from the backend.
func (v *Value) Cold() bool { return v.Size > 0 && v.Data == nil }

func valueOfVersion(v *index.Version) Value {
	if !v.Live() {
		return Value{At: v.RowKey()}
	}
	return Value{At: v.RowKey(), Size: v.Size(), Digest: v.Digest, Data: v.Data()}
}

// An Event is a change as one watcher hears of it. Of a delete, New has only the place.
type Event struct {
	Key      string
	New, Old Value
}

// Rev returns the revision that made the change.
func (e *Event) Rev() keyspace.Revision { return e.New.At.Rev }

// Deleted reports whether the change is a delete.
func (e *Event) Deleted() bool { return e.New.At.Tombstone }

// Event returns what the watcher is told about c.
func (i *Interest) Event(c *Change) Event {
	e := Event{Key: c.Key, New: valueOfVersion(c.New)}
	// A put that follows a delete in the same revision creates the key anew, and replaces nothing.
	if i.wantsPrevAt(c.New.Rev) && c.Old != nil && c.New.Create != c.New.Rev {
		e.Old = valueOfVersion(c.Old)
	}
	return e
}
