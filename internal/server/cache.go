package server

import (
	"context"

	"github.com/plinthdb/plinth/internal/host/memory"
)

// sizeCache gives the cache whatever memory nothing else is using.
//
// Only a collection says how much is really in use, and by then the store may have grown or shrunk.
// So the store's own share is taken as the lesser of what it was before and after, which errs on the
// side of a smaller cache. Measuring, and not adding up budgets, also covers what no budget knows
// of: connections, a host program, or slabs that a slow client keeps alive.
func (s *Server) sizeCache(ctx context.Context) {
	keys := s.replica.KV
	var collections uint64
	var before int64
	each(ctx, lookEvery/2, func() {
		view := keys.View()
		held := view.IndexBytes - view.SparedBytes + keys.CacheBytes()
		if now := memory.Collections(); now != collections {
			collections = now
			keys.SetMemory(s.options.Memory.ForStore(memory.Live() - min(before, held)))
		}
		before = held
	})
}
