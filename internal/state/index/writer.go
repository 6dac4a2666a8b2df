package index

import (
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/host/invariant"
)

// Latest stands for the newest revision in a call that takes one.
const Latest keyspace.Revision = math.MaxInt64

// A Writer changes the index. Its Tree shows every change at once, and is for the writer's
// goroutine alone; other goroutines read what Snapshot returns.
type Writer struct {
	Tree
	// mu is held to change the tree's shape or a slot, since an Unfolder walks this very tree. No reader of a snapshot takes it.
	mu    sync.Mutex
	epoch uint64
	bytes int64
	keys  int64 // deleted ones too
	// superseding holds, in order, the versions that will give a compaction something to drop.
	superseding successions
	// lingering holds the deletes that the last compaction had to keep, as they were at its very revision.
	lingering successions

	round   round
	changes atomic.Int64 // versions added or dropped, and keys unfolded, since the last round began
	folded  atomic.Int64
}

// What the index spends, as measured on a tree of random keys.
const (
	versionBytes = 64 + 16     // with its place among the successions
	cellBytes    = 24 + 8 + 32 // with its key's rounding, and its share of the tree
)

// Bytes returns about how much memory the index holds with no key folded. A restart or a single entry may unfold them all.
func (w *Writer) Bytes() int64 { return w.bytes }

// NewWriter returns a writer for an empty index.
func NewWriter() *Writer { return &Writer{Tree: Tree{&node{}}} }

// Snapshot returns a tree that later changes leave as it is.
func (w *Writer) Snapshot() Tree {
	w.epoch++
	return w.Tree
}

// CellLike returns a cell for Add that shares its key's bytes with a cell of another index, or nil if there is none to share.
// The key must have no cell here.
func (w *Writer) CellLike(other *Cell) *Cell {
	if other == nil || other.At(Latest).StandIn() {
		return nil
	}
	w.bytes += cellBytes + int64(len(other.Key))
	return &Cell{Key: other.Key}
}

// Add makes v the newest version of key, and returns the key's cell.
// The caller passes the cell that Get and Unfold have just returned for the key, which may be nil.
func (w *Writer) Add(cell *Cell, key []byte, v *Version) *Cell {
	if cell == nil {
		cell = &Cell{Key: string(key)}
		w.bytes += cellBytes + int64(len(key))
	}
	w.bytes += versionBytes
	w.changes.Add(1)
	older := cell.newest.Load()
	if older.StandIn() {
		invariant.Broken("revision %d would be added to a stand-in for revision %d", v.Rev, older.Rev)
	}
	v.older.Store(older)
	cell.newest.Store(v)
	if older != nil || !v.Live() {
		w.superseding.push(succession{cell, v})
	}
	if older != nil && older.Live() == v.Live() {
		return cell
	}

	var gain int64
	if v.Live() {
		gain = 1
	} else if older != nil {
		gain = -1
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.root = w.own(w.root)
	w.insert(w.root, cell, gain, v.Rev)
	if w.root.width() > fanout {
		w.root = &node{epoch: w.epoch, live: w.root.live, changed: w.root.changed, children: []*node{w.root}}
		w.split(w.root, 0)
	}
	return cell
}

// own returns n, or a copy of it if readers may see it.
func (w *Writer) own(n *node) *node {
	if n.epoch == w.epoch {
		return n
	}
	owned := &node{epoch: w.epoch, live: n.live, changed: n.changed, guide: n.guide}
	owned.guide.heads = slices.Clip(n.guide.heads) // so that the first insertion copies them
	if n.leaf() {
		owned.cells, owned.records = append(make([]slot, 0, len(n.cells)+1), n.cells...), n.records
	} else {
		// Bounds change only in a split or a merge, which replace the slice, so copies share it.
		owned.children, owned.bounds = slices.Clone(n.children), n.bounds
	}
	return owned
}

// insert counts a create or delete on the path from n, which is owned, and adds the cell if it is new.
func (w *Writer) insert(n *node, cell *Cell, gain int64, rev keyspace.Revision) {
	n.live, n.changed = n.live+gain, max(n.changed, rev)
	if n.leaf() {
		if i, found := n.cellFor(cell.Key); !found {
			n.addCell(i, cell)
			w.keys++
		}
		return
	}
	i := n.childFor(cell.Key)
	n.children[i] = w.own(n.children[i])
	w.insert(n.children[i], cell, gain, rev)
	if n.children[i].width() > fanout {
		w.split(n, i)
	}
}

func (n *node) addCell(i int, cell *Cell) {
	const spareHeads = 6 // or each key of a load would leave a whole guide to the collector
	n.cells, n.records = slices.Insert(n.cells, i, slot{}), n.records.moved(i, i+1)
	n.cells[i].Store(cell)
	if g := &n.guide; strings.HasPrefix(cell.Key, g.prefix) {
		if len(g.heads) == cap(g.heads) {
			g.heads = append(make([]uint64, 0, len(g.heads)+spareHeads), g.heads...)
		}
		g.heads = slices.Insert(g.heads, i, g.head(cell.Key))
	} else {
		n.reguide()
	}
}

// split halves child i of parent. Both are owned.
func (w *Writer) split(parent *node, i int) {
	left := parent.children[i]
	right := &node{epoch: w.epoch, changed: left.changed}
	half := left.width() / 2
	var bound string
	if left.leaf() {
		left.cells, right.cells = slices.Clone(left.cells[:half]), slices.Clone(left.cells[half:])
		right.records = left.records.moved(half, 0)                // both keep all the bytes until the next round
		if bound = right.key(0); len(bound) <= foldedKeyBytesMax { // it may lie in records
			bound = strings.Clone(bound)
		}
		for i := range right.cells {
			if right.liveAt(i, Latest) {
				right.live++
			}
		}
	} else {
		left.children, right.children = slices.Clone(left.children[:half]), slices.Clone(left.children[half:])
		left.bounds, bound, right.bounds = slices.Clone(left.bounds[:half-1]), left.bounds[half-1], slices.Clone(left.bounds[half:])
		for _, child := range right.children {
			right.live += child.live
		}
	}
	left.live -= right.live
	parent.children = slices.Insert(parent.children, i+1, right)
	parent.bounds = slices.Concat(parent.bounds[:i], []string{bound}, parent.bounds[i:])
	left.reguide()
	right.reguide()
	parent.reguide()
}

// remove takes a deleted key's cell out from below n, which is owned.
func (w *Writer) remove(n *node, key string) {
	if n.leaf() {
		i, _ := n.cellFor(key)
		n.cells, n.guide.heads = slices.Delete(n.cells, i, i+1), slices.Concat(n.guide.heads[:i], n.guide.heads[i+1:])
		n.records = n.records.moved(i+1, i)
		return
	}
	i := n.childFor(key)
	n.children[i] = w.own(n.children[i])
	w.remove(n.children[i], key)
	if n.children[i].width() < fanout/4 && len(n.children) > 1 {
		w.merge(n, min(i, len(n.children)-2))
	}
}

// merge joins children i and i+1 of parent, which is owned, and halves the result if it is too wide.
func (w *Writer) merge(parent *node, i int) {
	left, right := parent.children[i], parent.children[i+1]
	joined := &node{epoch: w.epoch, live: left.live + right.live, changed: max(left.changed, right.changed)}
	if left.leaf() {
		joined.cells = make([]slot, len(left.cells)+len(right.cells))
		for i := range left.cells {
			joined.cells[i].Store(w.unfold(left, i, strings.Clone))
		}
		for i := range right.cells {
			joined.cells[len(left.cells)+i].Store(w.unfold(right, i, strings.Clone))
		}
	} else {
		joined.children = slices.Concat(left.children, right.children)
		joined.bounds = slices.Concat(left.bounds, parent.bounds[i:i+1], right.bounds)
	}
	parent.children = slices.Replace(parent.children, i, i+2, joined)
	parent.bounds = slices.Concat(parent.bounds[:i], parent.bounds[i+1:])
	joined.reguide()
	parent.reguide()
	if joined.width() > fanout {
		w.split(parent, i)
	}
}
