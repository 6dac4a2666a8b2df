package doctor

import (
	"maps"
	"slices"
	"strings"
	"time"
)

const (
	eventsMax = 256 // in a track; past this the half that was read first is dropped
	peersMax  = 32  // that one source is followed with
)

type eventKind uint8

const (
	started eventKind = iota
	stopped           // on a signal, or with an error that is a trouble of its own
	lost              // the leader or the peer is missing
	starved           // the same, in a line that a member writes only after a long wait
	found
	dismissed // the peer was removed from the cluster, or is missing for another reason than that it stopped
)

// An event is a line that changes what is known about a member's process, its leader or one of its peers.
type event struct {
	evidence
	kind   eventKind
	source *source
	// reach is the time of the other end of a run, if this event stands for the complaints between.
	reach time.Time
	broke bool // the peer had been connected until now
}

func (e event) isComplaint() bool { return e.kind == lost || e.kind == starved }

// adjoins reports whether two complaints are so close that what they are about has lasted between them.
func (e event) adjoins(other event) bool {
	return e.reach.Equal(other.Time) || other.reach.Equal(e.Time) || e.Time.Sub(other.Time).Abs() <= repeatsWithin
}

func (e event) repeats(other event) bool { return e.kind == other.kind && e.adjoins(other) }

// asLine makes a line that is shown even beside one with the same words, since its time is the point.
func (e event) asLine() troubleLine { return troubleLine{evidence: e.evidence, key: e.Place()} }

// A track is the events on one subject. Some outages show in no single line: a kill is a start with no
// stop before it, and a lost quorum is a leader that is never found. So events are only collected as the
// lines come, in whatever order, and are judged once all of a member's files have been joined and sorted.
// Of a run of like complaints only the two ends are kept, so days of them take no room.
type track []event

func (t *track) add(e event) {
	events := *t
	if n := len(events); n >= 2 && e.isComplaint() && events[n-1].repeats(e) && events[n-2].repeats(events[n-1]) {
		e.reach = events[n-2].Time
		events[n-1] = e
		return
	}
	if len(events) == eventsMax {
		events = slices.Delete(events, 0, eventsMax/2)
	}
	*t = append(events, e)
}

func (t track) sorted() track {
	slices.SortStableFunc(t, func(a, b event) int { return a.Time.Compare(b.Time) })
	return t
}

// tracks are all that is followed about one member.
type tracks struct {
	process, leader track
	peers           map[string]*track // by ID
	configuration   event
}

func (t *tracks) peer(id string) *track {
	if t.peers[id] == nil {
		if len(t.peers) == peersMax || len(id) > nameBytesMax {
			return new(track)
		}
		t.peers[strings.Clone(id)] = new(track)
	}
	return t.peers[id]
}

func (t *tracks) join(other tracks) {
	t.process, t.leader = append(t.process, other.process...), append(t.leader, other.leader...)
	if other.configuration.Time.After(t.configuration.Time) {
		t.configuration = other.configuration
	}
	for id, events := range other.peers {
		joined := t.peer(id)
		*joined = append(*joined, *events...)
	}
}

func (s *source) event(kind eventKind, e *entry) event {
	return event{evidence: e.quote("error"), kind: kind, source: s}
}

// noteProcess puts a start or a stop on every track, since either ends what the process knew.
func (s *source) noteProcess(kind eventKind, e *entry) {
	ev := s.event(kind, e)
	s.process.add(ev)
	s.leader.add(ev)
	for _, t := range s.peers {
		t.add(ev)
	}
}

func (s *source) noteStop(e *entry) { s.noteProcess(stopped, e) }

// A gap is a time for which a leader or a peer was missing.
type gap struct {
	first, last event // the complaints
	end         time.Time
	starved     bool
	recovered   bool // what was missing came back
	ongoing     bool
}

func (g gap) length() time.Duration { return g.end.Sub(g.first.Time) }

func (g gap) trouble(how severity) trouble {
	return trouble{severity: how, last: g.end, lines: []troubleLine{g.first.asLine(), g.last.asLine()}}
}

// gaps are judged against the end of the member's log.
func (t track) gaps(logEnd time.Time) (gaps []gap) {
	open, running := false, true
	for _, e := range t.sorted() {
		if e.kind == started || e.kind == stopped {
			running = e.kind == started
		}
		switch {
		case e.isComplaint() && !running: // A member that is stopping loses everything.
		case e.isComplaint():
			if !open || !gaps[len(gaps)-1].last.adjoins(e) {
				gaps, open = append(gaps, gap{first: e}), true
			}
			g := &gaps[len(gaps)-1]
			g.last, g.end, g.starved = e, e.Time, g.starved || e.kind == starved
		case open:
			g := &gaps[len(gaps)-1]
			g.recovered, open = e.kind == found, false
			if g.recovered && e.Time.Sub(g.end) <= repeatsWithin {
				g.end = e.Time
			}
		}
	}
	if open {
		g := &gaps[len(gaps)-1]
		g.ongoing = logEnd.Sub(g.end) <= repeatsWithin
	}
	return gaps
}

// quorumGaps returns the times without a leader that were too long for an ordinary election.
func (m *source) quorumGaps() []gap {
	return slices.DeleteFunc(m.leader.gaps(m.To), func(g gap) bool {
		if g.ongoing {
			return !g.starved && g.length() < 2*m.electionTimeout
		}
		// At a first start, members wait for each other as a matter of course.
		return g.length() < 10*m.electionTimeout && (g.recovered || !g.starved)
	})
}

// addAbsences reports the peers that had stopped. It leaves out a planned restart, if the peer's own
// log shows that it was one, and the short waits while a cluster starts or stops.
func (all outages) addAbsences(m *source, members []*source) {
	for _, id := range slices.Sorted(maps.Keys(m.peers)) {
		planned := slices.ContainsFunc(members, func(peer *source) bool { return peer.ID == id && peer.stoppedOnPurpose() })
		if m.isPlinth && m.configuration.Text != "" && !strings.Contains(m.configuration.Text, id) {
			m.peers[id].add(m.configuration)
		}
		for _, g := range m.peers[id].gaps(m.To) {
			// etcd complains again within seconds, so a log that just ends is of a cluster that was killed whole.
			if g.ongoing && (m.isPlinth || m.To.Sub(g.first.Time) >= time.Second || !g.first.broke) {
				all.add(causeMemberDown, m, g.trouble(impaired), true)
			} else if g.length() >= time.Minute || g.recovered && g.first.broke && !planned && g.length() >= time.Second {
				all.add(causeMemberDown, m, g.trouble(notice), false)
			}
		}
	}
}

func (m *source) stoppedOnPurpose() bool {
	return len(m.kills()) == 0 && slices.ContainsFunc(m.process, func(e event) bool { return e.kind == stopped })
}

// kills returns the starts that follow a start, with no stop between them.
func (m *source) kills() (restarts []event) {
	events := m.process.sorted()
	for i := 1; i < len(events); i++ {
		// The same time means the same line, given twice.
		if events[i].kind == started && events[i-1].kind == started && events[i].Time.After(events[i-1].Time) {
			restarts = append(restarts, events[i])
		}
	}
	return restarts
}

func (all outages) addKills(m *source) {
	for _, e := range m.kills() {
		e.Text += " as " + m.Name + ", with no stop since the start before"
		all.add(causeKilled, m, trouble{severity: impaired, last: e.Time, lines: []troubleLine{e.asLine()}}, false)
		all[causeKilled].certainty = likely
	}
}
