package index

import (
	"iter"

	"github.com/plinthdb/plinth/internal/format/keyspace"
)

// Cells yields the keys in span that have any history, deleted ones too, in order.
func (t Tree) Cells(span keyspace.Span) iter.Seq[*Cell] {
	return func(yield func(*Cell) bool) {
		t.root.eachCell(span.From, func(c *Cell) bool { return span.EndsAfter(c.Key) && yield(c) })
	}
}

// Versions yields the key's versions, newest first, those that no view shows yet among them. A nil cell has none.
func (c *Cell) Versions() iter.Seq[*Version] {
	return func(yield func(*Version) bool) {
		for v := c.At(Latest); v != nil && yield(v); {
			v = v.older.Load()
		}
	}
}

func (n *node) eachCell(from string, visit func(*Cell) bool) bool {
	first, end := n.overlap(keyspace.Span{From: from})
	for i := first; i < end; i++ {
		if n.leaf() && !visit(n.cell(i)) || !n.leaf() && !n.children[i].eachCell(from, visit) {
			return false
		}
		from = ""
	}
	return true
}
