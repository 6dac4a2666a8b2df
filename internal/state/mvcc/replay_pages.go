package mvcc

import (
	"cmp"
	"slices"
	"sync"
	"unsafe"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
)

const (
	// outlineRowBytes is what a row takes beside its key.
	outlineRowBytes = int64(unsafe.Sizeof(outlineRow{}))
	// outlinePageBytesMax keeps the time that one watcher spends on a page well under a millisecond.
	outlinePageBytesMax = 1 << 20
)

// An outlineRow is a row of the backend without its value. It refers to nothing in the index.
type outlineRow struct {
	key string
	rowName
	old             rowName // if linked, the row that the key had at the revision before, unless its size is zero
	creates, linked bool
}

// A rowName finds a row in the backend, and tells it from any other.
type rowName struct {
	at     keyspace.RevisionKey
	size   uint32
	digest uint64
}

// An outlinePage is the outline of the revisions from from up to, not including, next. It never changes.
type outlinePage struct {
	from, next keyspace.Revision
	rows       []outlineRow
	bytes      int64
	tooLarge   bool // it is one revision whose rows would not fit, so each watcher reads them for itself
}

// outlinePages holds the pages that were last used.
//
// Watchers resume in crowds, after a restart or a cut in the network. The one in front waits for each
// page to be read, and the others find it here, so they gather behind it and one scan serves them all.
type outlinePages struct {
	bytesMax, pageBytesMax int64

	reading chan struct{} // full while a page is read, so that those who want it wait and do not read it too

	mu    sync.Mutex     // never held while reading
	pages []*outlinePage // the last to be used is last
	bytes int64
}

func newOutlinePages(bytesMax int64) outlinePages {
	return outlinePages{bytesMax: bytesMax, pageBytesMax: min(bytesMax/4, outlinePageBytesMax), reading: make(chan struct{}, 1)}
}

// get returns a page that holds revision rev, which must not be recent in view.
// check turns the outcome of a scan into an error if the rows cannot be trusted.
func (p *outlinePages) get(view *View, rev keyspace.Revision, mayWait bool, check func(error) error) (*outlinePage, error) {
	if page := p.find(rev); page != nil {
		return page, nil
	} else if !mayWait {
		return nil, ErrCold
	}
	p.reading <- struct{}{}
	defer func() { <-p.reading }()
	if page := p.find(rev); page != nil {
		return page, nil
	}
	page, err := p.read(view, rev)
	if err = check(err); err != nil {
		return nil, err
	}
	page.link(p.find(rev - 1))
	p.keep(page)
	return page, nil
}

func (p *outlinePages) find(rev keyspace.Revision) *outlinePage {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, page := range slices.Backward(p.pages) {
		if page.from <= rev && rev < page.next {
			p.pages = append(slices.Delete(p.pages, i, i+1), page)
			return page
		}
	}
	return nil
}

func (p *outlinePages) keep(page *outlinePage) {
	const pagesMax = 64 // find looks at each
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pages, p.bytes = append(p.pages, page), p.bytes+page.bytes
	for len(p.pages) > pagesMax || p.bytes > p.bytesMax && len(p.pages) > 1 {
		p.bytes -= p.pages[0].bytes
		p.pages = slices.Delete(p.pages, 0, 1)
	}
}

func (p *outlinePages) forget() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pages, p.bytes = nil, 0
}

func (p *outlinePages) read(view *View, from keyspace.Revision) (*outlinePage, error) {
	page := &outlinePage{from: from, next: view.recentFrom}
	whole := 0 // how many rows belong to revisions that have ended
	err := scanOutline(view.backend, from, view.recentFrom, func(row *outlineRow) bool {
		if n := len(page.rows); n > 0 && page.rows[n-1].at.Rev != row.at.Rev {
			whole = n
		}
		if page.bytes += outlineRowBytes + int64(len(row.key)); page.bytes <= p.pageBytesMax {
			page.rows = append(page.rows, *row)
			return true
		}
		if page.rows, page.next = page.rows[:whole], row.at.Rev; whole == 0 {
			*page = outlinePage{from: from, next: row.at.Rev + 1, tooLarge: true}
		}
		return false
	})
	page.rows = slices.Clone(page.rows)
	return page, err
}

// link tells each row which one it replaced, as far as this page and the one before it show.
// Asking the index means a walk from the key's newest version, which is long for just the keys that recur here.
func (page *outlinePage) link(before *outlinePage) {
	latest := make(map[string]*outlineRow, len(page.rows))
	if before != nil {
		for i := range before.rows {
			if row := &before.rows[i]; row.at.Rev < page.from {
				latest[row.key] = row
			}
		}
	}
	for i := range page.rows {
		row := &page.rows[i]
		switch last := latest[row.key]; {
		case last == nil:
		case last.at.Rev == row.at.Rev:
			row.linked, row.old = last.linked, last.old
		case last.at.Tombstone:
			row.linked = true
		default:
			row.linked, row.old = true, last.rowName
		}
		latest[row.key] = row
	}
}

// each visits the page's rows of the revisions from from up to, not including, to.
func (page *outlinePage) each(backend Backend, from, to keyspace.Revision, visit func(*outlineRow) bool) error {
	if page.tooLarge {
		return scanOutline(backend, from, to, visit)
	}
	i, _ := slices.BinarySearchFunc(page.rows, from, func(row outlineRow, rev keyspace.Revision) int { return cmp.Compare(row.at.Rev, rev) })
	for i < len(page.rows) && page.rows[i].at.Rev < to && visit(&page.rows[i]) {
		i++
	}
	return nil
}

// scanOutline visits the backend's rows. Each is valid only during the call.
func scanOutline(backend Backend, from, to keyspace.Revision, visit func(*outlineRow) bool) error {
	var row outlineRow
	return backend.ScanOutline(from, to, func(at keyspace.RevisionKey, o *schema.Outline) bool {
		row = outlineRow{key: string(o.Key), rowName: rowName{at, uint32(o.Size), o.Digest}, creates: o.Create == at.Rev}
		return visit(&row)
	})
}
