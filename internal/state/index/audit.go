package index

import (
	"strings"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/host/invariant"
)

// Audit walks the whole tree, and panics if its order, counts or guides are wrong.
func (w *Writer) Audit() { w.root.audit(keyspace.Span{}) }

func (n *node) audit(within keyspace.Span) {
	keys, live := n.bounds, int64(0)
	for i := range n.cells {
		keys = append(keys, n.key(i))
		if n.liveAt(i, Latest) {
			live++
		}
		if n.cells[i].Load().At(Latest).StandIn() {
			invariant.Broken("key %d of %d in a leaf has a stand-in for its own cell", i, len(n.cells))
		}
	}
	for i, child := range n.children {
		span := within
		if i > 0 {
			span.From = n.bounds[i-1]
		}
		if i < len(n.bounds) {
			span.To = n.bounds[i]
		}
		child.audit(span)
		live += child.live
	}
	if live != n.live || len(keys) != len(n.guide.heads) {
		invariant.Broken("a node counts %d live keys and has %d; it has %d keys and %d heads", n.live, live, len(keys), len(n.guide.heads))
	}
	for i, key := range keys {
		inOrder := within.Contains(key) && (i == 0 || keys[i-1] < key)
		guided := strings.HasPrefix(key, n.guide.prefix) && n.guide.head(key) == n.guide.heads[i]
		if !inOrder || !guided {
			invariant.Broken("key %d of %d in a node: in order %v, and matches its guide %v", i, len(keys), inOrder, guided)
		}
	}
}
