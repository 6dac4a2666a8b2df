package index

import (
	"slices"
	"sort"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/plinthdb/plinth/internal/format/keyspace"
)

// fanout is the most cells or children that a node holds.
const fanout = 32

// A slot holds a key's cell, or nil while the key is folded. In a node that readers may see, it changes only from nil.
type slot = atomic.Pointer[Cell]

type node struct {
	// epoch is the writer's epoch when the node was made. A node of an earlier epoch may be
	// visible to readers, and is copied before it is changed.
	epoch uint64

	// live counts the keys below that hold a value. It is right for every revision from
	// changed onward: no key below was created or deleted later than that.
	live    int64
	changed keyspace.Revision

	cells    []slot   // in a leaf
	records  *records // in a leaf, for its empty slots
	children []*node  // in an inner node, which has at least one
	bounds   []string // bounds[i] is at most every key in children[i+1], and above every key before it
	guide    guide    // to cells or bounds; copies of the node share it, so only its maker adds to it in place
}

// reguide must follow a change of cells or bounds.
func (n *node) reguide() {
	if n.leaf() {
		n.guide = newGuide(len(n.cells), n.key)
	} else {
		n.guide = newGuide(len(n.bounds), func(i int) string { return n.bounds[i] })
	}
}

func (n *node) leaf() bool { return n.children == nil }

func (n *node) width() int { return len(n.cells) + len(n.children) }

func (n *node) key(i int) string {
	if cell := n.cells[i].Load(); cell != nil {
		return cell.Key
	}
	key, _ := n.records.key(i)
	return key
}

// cell returns a stand-in for a folded key.
func (n *node) cell(i int) *Cell {
	if cell := n.cells[i].Load(); cell != nil {
		return cell
	}
	return n.records.standIn(i)
}

func (n *node) liveAt(i int, rev keyspace.Revision) bool {
	if cell := n.cells[i].Load(); cell != nil {
		return cell.At(rev).Live()
	}
	return n.records.rev(i) <= rev
}

func (n *node) leafFor(key string) *node {
	for !n.leaf() {
		n = n.children[n.childFor(key)]
	}
	return n
}

// childFor returns the position of the child that would hold key.
func (n *node) childFor(key string) int {
	first, end := n.guide.narrow(key)
	i, found := slices.BinarySearch(n.bounds[first:end], key)
	if found {
		i++
	}
	return first + i
}

func (n *node) cellFor(key string) (int, bool) {
	first, end := n.guide.narrow(key)
	i, found := sort.Find(end-first, func(i int) int { return strings.Compare(key, n.key(first+i)) })
	return first + i, found
}

// A Tree is a snapshot of the index. It answers for any revision from the last compaction up to
// the one at which it was taken. It does not pin history: a reader checks afterwards that no
// compaction has passed its revision.
type Tree struct{ root *node }

// Get returns the cell of a key that has any history, or nil.
func (t Tree) Get(key string) *Cell {
	n := t.root.leafFor(key)
	if i, found := n.cellFor(key); found {
		return n.cell(i)
	}
	return nil
}

// Find is Get without the copy that making a string would cost.
func (t Tree) Find(key []byte) *Cell { return t.Get(borrow(key)) }

// borrow is for a search, which keeps nothing of its key.
func borrow(key []byte) string { return unsafe.String(unsafe.SliceData(key), len(key)) }

// Ascend visits the keys in span that hold a value at rev, in order, until visit returns false.
func (t Tree) Ascend(span keyspace.Span, rev keyspace.Revision, visit func(*Cell, *Version) bool) {
	t.root.ascend(span, rev, visit)
}

func (n *node) ascend(span keyspace.Span, rev keyspace.Revision, visit func(*Cell, *Version) bool) bool {
	if n.live == 0 && n.changed <= rev {
		return true
	}
	first, end := n.overlap(span)
	if !n.leaf() {
		for i := first; i < end; i++ {
			if !n.children[i].ascend(narrow(span, i, first, end), rev, visit) {
				return false
			}
		}
		return true
	}
	// Cells and versions are scattered. In a loop of their own, the processor fetches many at once.
	var cells [fanout]*Cell
	var versions [fanout]*Version
	for i := first; i < end; i++ {
		cells[i] = n.cells[i].Load()
		versions[i] = cells[i].At(rev)
	}
	for i := first; i < end; i++ {
		cell, v := cells[i], versions[i]
		if cell == nil {
			cell = n.records.standIn(i)
			v = cell.At(rev)
		}
		if v.Live() && !visit(cell, v) {
			return false
		}
	}
	return true
}

// Count returns the number of keys in span that hold a value at rev. Its cost follows the
// creates and deletes in the span since rev, and not the number of keys.
func (t Tree) Count(span keyspace.Span, rev keyspace.Revision) int64 { return t.root.count(span, rev) }

func (n *node) count(span keyspace.Span, rev keyspace.Revision) (total int64) {
	if span == (keyspace.Span{}) && n.changed <= rev {
		return n.live
	}
	first, end := n.overlap(span)
	for i := first; i < end; i++ {
		if !n.leaf() {
			total += n.children[i].count(narrow(span, i, first, end), rev)
		} else if n.liveAt(i, rev) {
			total++
		}
	}
	return total
}

// overlap returns the positions of the cells or children that may hold keys of span.
func (n *node) overlap(span keyspace.Span) (first, end int) {
	end = n.width()
	switch {
	case span.From == "":
	case n.leaf():
		first, _ = n.cellFor(span.From)
	default:
		first = n.childFor(span.From)
	}
	switch {
	case span.To == "":
	case n.leaf():
		end, _ = n.cellFor(span.To)
	default:
		end = n.childFor(span.To) + 1
	}
	return first, end
}

// narrow drops the bounds of span that cannot fall inside child i of those in [first, end).
func narrow(span keyspace.Span, i, first, end int) keyspace.Span {
	if i > first {
		span.From = ""
	}
	if i < end-1 {
		span.To = ""
	}
	return span
}
