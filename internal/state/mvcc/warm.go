package mvcc

import (
	"errors"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/state/cache"
)

// warming is a pass through the backend that brings the current values into memory. There is one
// after a start or a snapshot, and another whenever a store that had outgrown memory fits again.
type warming struct {
	cache    *cache.Cache // that all the rest is about
	underWay bool
	refill   cache.Refill
	next     keyspace.Revision

	// A store that nearly fits would be read over and over, so each pass that fails multiplies the
	// number of calls that go by before the next.
	pause, pauseLeft int
}

// pauseMax is about a quarter of an hour, at one call for each heartbeat.
const pauseMax = 8192

// WarmUp reads about bytesMax more of the backend into the cache, if values are missing that would
// all fit. It reports whether it did. It is for one goroutine, and waits for the disk.
func (s *Reader) WarmUp(bytesMax int) (worked bool, err error) {
	view, w := s.View(), &s.warming
	if w.cache != view.cache {
		*w = warming{cache: view.cache}
	}
	if !w.mayGoOn(view.CurrentBytes) {
		return false, nil
	}
	// A value that is not in memory is in the backend, so the backend's end is far enough.
	from, finished := w.next, true
	scanErr := view.backend.Scan(from, view.Rev+1, func(at keyspace.RevisionKey, value []byte) bool {
		if bytesMax <= 0 && at.Rev > w.next {
			w.next, finished = at.Rev, false
			return false
		}
		w.next, bytesMax = at.Rev, bytesMax-len(value)
		var kv keyspace.KeyValue
		if kv, err = keyspace.ParseKeyValue(value); err == nil && len(value) > 0 {
			if v := view.tree.Find(kv.Key).At(view.Rev); v.Live() && v.RowKey() == at {
				if own := view.unfolder.Own(kv.Key, v); own != nil {
					view.cache.Fill(own, value)
				}
			}
		}
		return err == nil
	})
	if err = errors.Join(scanErr, err); err != nil && s.View().backend != view.backend {
		return true, nil // a snapshot has replaced it
	}
	if finished && err == nil {
		w.refill.Done()
		w.end()
	}
	return !finished, err
}

// mayGoOn begins a pass or gives one up, as is due, and reports whether one is under way.
func (w *warming) mayGoOn(currentBytes int64) bool {
	switch {
	case w.underWay && w.refill.Failed():
		w.end()
	case w.cache.Complete() || !w.cache.Fits(currentBytes):
		w.underWay = false
	case w.underWay:
	case w.pauseLeft > 0 && !w.cache.Fits(2*currentBytes): // with that much room, values of any size fit
		w.pauseLeft--
	default:
		w.underWay, w.refill, w.next = true, w.cache.BeginRefill(), 0
	}
	return w.underWay
}

func (w *warming) end() {
	w.underWay, w.pause = false, min(max(4*w.pause, 1), pauseMax)
	if w.cache.Complete() {
		w.pause = 0
	}
	w.pauseLeft = w.pause
}
