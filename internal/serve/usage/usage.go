// Package usage owns the figures that plinth top shows, by key prefix and by client. Its memory is
// bounded, and it counts requests only while someone is looking.
package usage

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Linger is for how long requests are counted after a report.
	Linger = time.Minute
	// namesMax bounds the clients that are named, and the prefixes: once for their requests, once for their watchers and once for their size.
	namesMax = 1024
	// scopesMax bounds the scopes that are counted at once, since each costs every request two lookups.
	scopesMax = 4
)

// A Meter counts one member's requests. The zero value is ready for use.
//
// Requests are grouped as they come, since a count for each key would have no bound. So each scope
// that somebody is looking at has a tally of its own, and two operators do not disturb each other.
type Meter struct {
	on atomic.Bool // lets a request pass without the lock while nobody looks

	mu      sync.Mutex
	tallies []*tally // the one that was last reported comes last
	expiry  *time.Timer

	reporting sync.Mutex // so that reports, which visit every key, take one processor at most
}

// A tally is the requests within one scope since its epoch.
type tally struct {
	scope           Scope
	epoch, reported time.Time

	prefixes                    map[string]*Load
	clients                     map[Client]*Load
	otherPrefixes, otherClients Load
}

func newTally(scope Scope, now time.Time) *tally {
	return &tally{scope: scope, epoch: now, reported: now, prefixes: map[string]*Load{}, clients: map[Client]*Load{}}
}

// Counting reports whether anybody is looking. If not, a caller can spare itself finding out what to count.
func (m *Meter) Counting() bool { return m.on.Load() }

// Count adds a client's load. One that neither reads nor writes has no key, and counts only in a scope of all keys.
func (m *Meter) Count(client Client, key []byte, load Load) {
	client.User, client.Certificate = clip(client.User), clip(client.Certificate)
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, t := range m.tallies {
		end, within := groupLen(t.scope, key)
		if !within {
			continue
		}
		t.ofClient(client).add(load)
		if load.Reads+load.Writes > 0 {
			t.ofPrefix(key[:end]).add(load)
		}
	}
}

func clip(name string) string { return name[:min(len(name), nameBytesMax)] }

func (t *tally) ofPrefix(prefix []byte) *Load {
	if load := t.prefixes[string(prefix)]; load != nil {
		return load
	} else if len(t.prefixes) == namesMax {
		return &t.otherPrefixes
	}
	load := &Load{}
	t.prefixes[string(prefix)] = load
	return load
}

func (t *tally) ofClient(c Client) *Load {
	if load := t.clients[c]; load != nil {
		return load
	} else if len(t.clients) == namesMax {
		return &t.otherClients
	}
	load := &Load{}
	// The copies let go of whatever the names were cut from.
	t.clients[Client{strings.Clone(c.User), strings.Clone(c.Certificate), c.Address}] = load
	return load
}

// renewLocked returns the tally of a scope, and has it kept for the next Linger. With too many
// scopes the one that was reported longest ago ends, so a forgotten view never shuts out a new one.
func (m *Meter) renewLocked(scope Scope, now time.Time) *tally {
	t := newTally(scope, now)
	if i := slices.IndexFunc(m.tallies, func(t *tally) bool { return t.scope == scope }); i >= 0 {
		t = m.tallies[i]
		m.tallies = slices.Delete(m.tallies, i, i+1)
	} else if len(m.tallies) == scopesMax {
		m.tallies = slices.Delete(m.tallies, 0, 1)
	}
	t.reported, m.tallies = now, append(m.tallies, t)
	if !m.on.Swap(true) {
		m.expiry = time.AfterFunc(Linger, m.expire)
	}
	return t
}

func (m *Meter) expire() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.tallies = slices.DeleteFunc(m.tallies, func(t *tally) bool { return time.Since(t.reported) >= Linger })
	if len(m.tallies) == 0 {
		m.on.Store(false)
		return
	}
	m.expiry.Reset(Linger - time.Since(m.tallies[0].reported))
}
