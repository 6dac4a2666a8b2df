package api

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/state/mvcc"
)

const (
	// A page that took less from the disk is too quick to be worth a guess at the next.
	aheadBytesMin = 256 << 10
	// aheadKeptFor is how long a page waits for a client that may have stopped listing.
	aheadKeptFor = time.Second
)

// pagesAhead reads the next page of a list of cold values while the client takes the last one, so
// that the disk and the client do not wait for each other. Such a page is never an answer itself. The
// next call checks permissions and walks the index as ever, and only takes values from it. The pool bounds the pages.
type pagesAhead struct {
	keys  *mvcc.Reader
	pool  *memory.Pool
	cost  func(*pb.RangeRequest) cost
	owner memory.Owner

	mu    sync.Mutex
	pages map[pageName]*pageAhead // whoever removes one closes its taken
}

type pageName struct{ key, rangeEnd string }

type pageAhead struct {
	read, taken chan struct{}
	result      *mvcc.RangeResult // set before read is closed; nil if it could not be read
}

// plan returns the job of reading the page after one that took so much from the disk, or nil. The job ends with ctx at the latest.
func (a *pagesAhead) plan(r *pb.RangeRequest, page *mvcc.RangeResult, fetched int64) (job func(ctx context.Context)) {
	if fetched < aheadBytesMin {
		return nil
	}
	next := page.NextPage(r)
	if next == nil {
		return nil
	}
	name, claim := pageName{string(next.Key), string(next.RangeEnd)}, a.pool.Empty(memory.Ahead, &a.owner)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.pages[name] != nil || !claim.TryResize(fetched) {
		return nil
	}
	p := &pageAhead{read: make(chan struct{}), taken: make(chan struct{})}
	a.pages[name] = p
	return func(ctx context.Context) {
		defer claim.Release()
		if claim.TryResize(a.cost(next).total()) {
			p.result, _ = a.keys.Range(next) // the next call meets any error again
		}
		close(p.read)
		select {
		case <-p.taken:
		case <-time.After(aheadKeptFor):
			a.remove(name, p)
		case <-ctx.Done():
			a.remove(name, p)
		}
	}
}

// remove takes out the page of that name if it is p, or any such page if p is nil.
func (a *pagesAhead) remove(name pageName, p *pageAhead) *pageAhead {
	a.mu.Lock()
	defer a.mu.Unlock()
	found := a.pages[name]
	if found == nil || p != nil && found != p {
		return nil
	}
	delete(a.pages, name)
	close(found.taken)
	return found
}

// take returns what has been read ahead for r, or nil. It may wait for the disk, so it is for a range that will anyway.
func (a *pagesAhead) take(r *pb.RangeRequest) *mvcc.RangeResult {
	p := a.remove(pageName{string(r.Key), string(r.RangeEnd)}, nil)
	if p == nil {
		return nil
	}
	<-p.read
	return p.result
}
