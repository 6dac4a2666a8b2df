package index

import (
	"slices"
	"strings"
)

// Folding keeps the index of a store larger than memory cheap to collect.
//
// Most keys of such a store have one version, whose value is on the disk alone. As a cell, a key and
// a version, each would be three objects that every collection has to mark. A folded key is instead a
// record in its leaf, and its slot is empty. Whoever looks it up gets a stand-in, which says the same
// but is linked to nothing. To take a new version or a value in memory, the key is unfolded first.
//
// Unfolding fills the slot of the newest tree in place. Folding copies the leaf, and turns the cell
// that earlier snapshots still have into a stand-in. Either way a snapshot goes on seeing the same.
//
// A round through all leaves folds what it can, and drops the records that unfolding has left behind.
// One is due when the changes since the last amount to a share of the keys, so its cost follows theirs.
type round struct {
	underWay   bool
	next       string // at most the first key that it has yet to see
	buffer     []byte
	anyRecords bool // it has left some, so far
}

// keysPerChange bounds how much of the index is left to fold, or is waste, when a round begins.
const keysPerChange = 8

// SparedBytes returns about how much of Bytes the folded keys do not take at present.
func (w *Writer) SparedBytes() int64 {
	const spared = 64 + 24 + 8 - 28 // a version, a cell and its key's rounding, less a record's numbers
	return w.folded.Load() * spared
}

// Fold takes a round through about limit more leaves, if one is due. It reports whether one was, and how many keys it has folded.
// Unless more is set, it only drops waste.
func (w *Writer) Fold(limit int, more bool) (worked bool, folded int) {
	r := &w.round
	if !r.underWay {
		changes := w.changes.Load()
		if changes == 0 || changes*keysPerChange < w.keys || !more && !r.anyRecords {
			return false, 0
		}
		w.changes.Add(-changes)
		r.underWay, r.next, r.anyRecords = true, "", false
	}
	for ; limit > 0 && r.underWay; limit-- {
		folded += w.foldNextLeaf(more)
	}
	return true, folded
}

func (w *Writer) foldNextLeaf(more bool) (folded int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	r, n := &w.round, w.root
	key := r.next
	for r.underWay = false; !n.leaf(); {
		i := n.childFor(key)
		if i < len(n.bounds) {
			r.underWay, r.next = true, n.bounds[i]
		}
		n = n.children[i]
	}
	var folding [fanout]bool
	kept := 0
	for i := range n.cells {
		if cell := n.cells[i].Load(); cell == nil {
			kept++
		} else if folding[i] = more && cell.retire(); folding[i] {
			folded++
		}
	}
	if folded > 0 || n.records != nil && n.records.count != kept {
		w.rewrite(w.ownLeaf(key), &folding, kept+folded)
	}
	r.anyRecords = r.anyRecords || kept+folded > 0
	w.folded.Add(int64(folded))
	return folded
}

// retire makes c a stand-in if its key can be folded. That leaves out a leased key, whose bytes
// its lease would keep, and one whose value a reader is fetching.
func (c *Cell) retire() bool {
	v := c.newest.Load()
	return v.Data() == nil && v.Live() && v.older.Load() == nil && v.Lease == 0 && v.state.Load()&flagUsed == 0 &&
		len(c.Key) <= foldedKeyBytesMax && v.data.CompareAndSwap(nil, &standInMark)
}

func (w *Writer) ownLeaf(key string) *node {
	w.root = w.own(w.root)
	n := w.root
	for !n.leaf() {
		i := n.childFor(key)
		n.children[i] = w.own(n.children[i])
		n = n.children[i]
	}
	return n
}

// rewrite gives an owned leaf new records, of which there are count: those that it needs, and those of the slots that are folding.
func (w *Writer) rewrite(n *node, folding *[fanout]bool, count int) {
	fresh, b := &records{count: count}, w.round.buffer[:0]
	for i := range n.cells {
		fresh.at[i] = uint16(len(b))
		if cell := n.cells[i].Load(); cell == nil {
			var v Version
			b = appendRecord(b, n.records.read(i, &v), &v)
		} else if folding[i] {
			b = appendRecord(b, cell.Key, cell.newest.Load())
			n.cells[i].Store(nil)
		}
	}
	if w.round.buffer, n.records = b, nil; count > 0 {
		fresh.bytes, n.records = slices.Clone(b), fresh
	}
	if n.guide.prefix != "" && len(n.cells) > 0 { // or it would keep the old records alive
		n.guide.prefix = n.key(0)[:len(n.guide.prefix)]
	}
}

// Unfold returns the index's own cell for one that Tree has returned. Any cell but a stand-in is that already.
func (w *Writer) Unfold(cell *Cell) *Cell { return w.unfoldCell(cell, strings.Clone) }

// UnfoldInRange is Unfold for one of many neighbours. Their keys stay where they are, so that
// deleting all keys takes no more memory than if they had never been folded. One that is
// created again keeps its leaf's old records alive until it is folded anew, or deleted.
func (w *Writer) UnfoldInRange(cell *Cell) *Cell {
	return w.unfoldCell(cell, func(key string) string { return key })
}

func (w *Writer) unfoldCell(cell *Cell, keep func(key string) string) *Cell {
	if !cell.At(Latest).StandIn() {
		return cell
	}
	return w.unfoldKey(cell.Key, keep)
}

func (w *Writer) unfoldKey(key string, keep func(key string) string) *Cell {
	w.mu.Lock()
	defer w.mu.Unlock()
	n := w.root.leafFor(key)
	if i, found := n.cellFor(key); found {
		return w.unfold(n, i, keep)
	}
	return nil
}

func (w *Writer) unfold(n *node, i int, keep func(key string) string) *Cell {
	cell := n.cells[i].Load()
	if cell == nil {
		v := &Version{}
		cell = &Cell{Key: keep(n.records.read(i, v))}
		cell.newest.Store(v)
		n.cells[i].Store(cell)
		w.changes.Add(1)
		w.folded.Add(-1)
	}
	return cell
}

// An Unfolder is the one thing that readers may do to an index. It is for any goroutine.
type Unfolder struct{ w *Writer }

// Unfolder returns the index's unfolder.
func (w *Writer) Unfolder() Unfolder { return Unfolder{w} }

// Own returns the index's own version for v, which is one of key's. If v is a stand-in whose version
// has been superseded, that is nil.
func (u Unfolder) Own(key []byte, v *Version) *Version {
	if !v.StandIn() {
		return v
	}
	if own := u.w.unfoldKey(borrow(key), strings.Clone).At(Latest); own != nil && own.RowKey() == v.RowKey() {
		return own
	}
	return nil
}
