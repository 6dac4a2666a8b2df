package cache

// wasteShare is the part of the cache, as one in so many, that released values may take before
// slabs are packed. Less would save memory, but copy each surviving value more often.
const wasteShare = 6

// Fits reports whether so many bytes of values are within the budget. What they take beside
// depends on their sizes, so only trying shows whether all can stay.
func (c *Cache) Fits(bytes int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return bytes+slabBytes <= c.budget
}

// Trim does a bounded share of the packing and eviction that is due, and reports whether more is.
func (c *Cache) Trim() (more bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.trim(stepsAlways)
}

func (c *Cache) trim(steps int) (more bool) {
	steps, c.credit = steps+c.credit, 0
	for range steps {
		// The allowance covers the open slab, so that waste always means a slab in the ring that is worth packing.
		over, wasteful := c.held.Load() > c.budget, c.garbage > c.held.Load()/wasteShare+2*slabBytes
		if over && len(c.ring) == 0 {
			c.closeSlab()
		}
		if len(c.ring) == 0 || !over && !wasteful {
			return false
		}
		s := c.ring[0]
		c.ring[0], c.ring = nil, c.ring[1:]
		switch {
		case wasteful && s.waste()*wasteShare >= s.bytesHeld():
			c.pack(s, false)
		case wasteful:
			c.ring = append(c.ring, s)
		case s.newest > c.stored: // only the backend can make room now
			c.ring = append(c.ring, s)
			return false
		default:
			c.pack(s, true)
		}
		c.credit = 0 // survivors are not new
	}
	return true
}

func (s *slab) bytesHeld() int64 { return int64(cap(s.bytes) + entryBytes*len(s.versions)) }

func (s *slab) waste() (bytes int64) {
	for _, v := range s.versions {
		if v.Data() == nil {
			bytes += wasteOf(v)
		}
	}
	return bytes
}

// pack gives up a slab. Its values move to the open one or, if evicting, leave unless they are in use.
func (c *Cache) pack(s *slab, evicting bool) {
	c.held.Add(-s.bytesHeld())
	for _, v := range s.versions {
		switch data := v.Data(); {
		case data == nil:
			c.garbage = max(0, c.garbage-wasteOf(v))
		case v.Dropped() && v.Rev <= c.stored: // a read brought it back just as it was superseded
			c.evict(v)
		case evicting && !v.TakeUse():
			c.evict(v)
			c.markIncomplete()
		case len(data) > smallBytesMax:
			c.enter(v)
		default:
			v.SetData(append(c.place(v), data...))
		}
	}
}

// Complete reports whether every current value is known to be in memory.
func (c *Cache) Complete() bool { return !c.incomplete.Load() }

// Lose notes that current values may be missing, whatever a refill under way has seen.
func (c *Cache) Lose() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.markIncomplete()
}

func (c *Cache) markIncomplete() {
	c.losses++
	c.incomplete.Store(true)
}

// A Refill is an attempt to bring every current value into memory.
type Refill struct {
	cache  *Cache
	losses uint64
}

// BeginRefill marks the cache as incomplete. The caller then calls Fill for every current value, and Done.
func (c *Cache) BeginRefill() Refill {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.markIncomplete()
	return Refill{c, c.losses}
}

// Failed reports whether a value has left the cache since the attempt began.
func (r Refill) Failed() bool {
	r.cache.mu.Lock()
	defer r.cache.mu.Unlock()
	return r.cache.losses != r.losses
}

// Done marks the cache as complete, unless something has left it meanwhile.
func (r Refill) Done() {
	r.cache.mu.Lock()
	defer r.cache.mu.Unlock()
	r.cache.incomplete.Store(r.cache.losses != r.losses)
}
