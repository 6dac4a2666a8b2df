package backend

import (
	"bytes"
	"cmp"
	"fmt"
	"iter"
	"slices"

	"github.com/plinthdb/plinth/internal/format/schema"
)

// A merge gives the newest sound record of each key in some buckets, in order. It opens a table
// only when it reaches that table's keys, so its memory does not grow with the store.
type merge struct {
	wreck    *Wreck
	from, to []byte
	waiting  []*wreckTable // by first key
	open     []*tableCursor
	err      error

	tableRecord // the current one; its key is nil after the last
}

type tableCursor struct {
	tableRecord
	next func() (tableRecord, bool)
	stop func()
}

func (w *Wreck) merge(from, through schema.Bucket) *merge {
	m := &merge{wreck: w, from: []byte{byte(from)}, to: []byte{byte(through) + 1}}
	for _, t := range w.tables {
		if t.first != "" && t.first < string(m.to) && t.last >= string(m.from) {
			m.waiting = append(m.waiting, t)
		}
	}
	slices.SortFunc(m.waiting, func(a, b *wreckTable) int { return cmp.Compare(a.first, b.first) })
	m.advance()
	return m
}

func (m *merge) advance() {
	passed := bytes.Clone(m.key)
	m.open = slices.DeleteFunc(m.open, func(c *tableCursor) bool {
		more := true
		for more && bytes.Equal(c.key, passed) {
			c.tableRecord, more = c.next()
		}
		return !more
	})
	m.tableRecord = tableRecord{}
	for _, c := range m.open {
		m.consider(c.tableRecord)
	}
	for len(m.waiting) > 0 && (m.key == nil || m.waiting[0].first <= string(m.key)) {
		c, more := &tableCursor{}, false
		c.next, c.stop = iter.Pull(m.records(m.waiting[0]))
		if c.tableRecord, more = c.next(); more {
			m.open = append(m.open, c)
			m.consider(c.tableRecord)
		}
		m.waiting = m.waiting[1:]
	}
	if m.err != nil {
		m.tableRecord = tableRecord{}
	}
}

func (m *merge) consider(r tableRecord) {
	if order := bytes.Compare(r.key, m.key); m.key == nil || order < 0 || order == 0 && r.seq > m.seq {
		m.tableRecord = r
	}
}

func (m *merge) records(t *wreckTable) iter.Seq[tableRecord] {
	return func(yield func(tableRecord) bool) {
		err := t.scan(m.wreck.fs, func(r tableRecord) bool {
			return bytes.Compare(r.key, m.from) < 0 || bytes.Compare(r.key, m.to) < 0 && yield(r)
		}, func(h hole) {
			if !slices.Contains(t.holes, h) {
				m.err = fmt.Errorf("%s does not read the same twice: copy the directory to a sound disk, and salvage the copy", t.path)
			}
		})
		m.err = cmp.Or(m.err, err)
	}
}

func (m *merge) close() {
	for _, c := range m.open {
		c.stop()
	}
}
