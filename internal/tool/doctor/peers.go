package doctor

import (
	"maps"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// readPeerError tells a peer that cannot be reached from one that has stopped,
// whose host closes or refuses the connection.
func (a *analysis) readPeerError(s *source, e *entry) {
	a.sawPeers = true
	kind, reason := signPeerStopped, e.text("error")
	for _, word := range []string{"timeout", "timed out", "deadline exceeded", "no route", "unreachable", "no such host", "was silent"} {
		if strings.Contains(reason, word) {
			kind = signNetwork
		}
	}
	if reason == "" && strings.HasPrefix(e.msg, "prober ") { // Its first probe has got neither an answer nor a refusal.
		kind = signNetwork
	}
	line := e.quote("peer", "peer-id", "remote-peer-id", "remote-member-id", "error")
	a.timeline.addSign(s, kind, e.time, 0, line)
	broke := strings.Contains(reason, "EOF") || strings.Contains(reason, "connection reset")
	switch {
	case kind == signPeerStopped && (broke || strings.Contains(reason, "connection refused")):
		s.peer(e.peer()).add(event{evidence: line, kind: lost, source: s, broke: broke})
	case kind == signNetwork, patternFor(e) != nil:
		s.peer(e.peer()).add(s.event(dismissed, e))
	case reason != "" && !strings.Contains(reason, "context canceled"):
		s.readUnknown(e)
	}
}

// isStopped reports whether the last word on a peer was that it has stopped.
func (t track) isStopped() bool { return len(t) > 0 && t[len(t)-1].kind == lost }

// readDropped blames the network only if the peer was running. Messages to a dead one pile up too.
func (a *analysis) readDropped(s *source, e *entry) {
	kind := signNetwork
	if s.peer(e.peer()).isStopped() || e.get("remote-peer-active").Type == gjson.False {
		kind = signPeerStopped
	}
	a.timeline.addSign(s, kind, e.time, 0, e.quote("remote-peer-id", "peer"))
}

// readSilence takes a line that says that no quorum answered, and notes if that is because a peer has stopped.
func (a *analysis) readSilence(s *source, e *entry) {
	a.timeline.addSign(s, signPeersSilent, e.time, 0, e.quote("timeout"))
	for _, id := range slices.Sorted(maps.Keys(s.peers)) {
		if t := *s.peers[id]; t.isStopped() {
			a.timeline.addSign(s, signPeerStopped, e.time, 0, t[len(t)-1].evidence)
		}
	}
}

func peerEvent(kind eventKind) handler {
	return func(a *analysis, s *source, e *entry) {
		a.sawPeers = true
		s.peer(e.peer()).add(s.event(kind, e))
	}
}

func (*analysis) readMembership(s *source, e *entry) {
	if strings.Contains(e.text("change"), "Remove") {
		s.peer(e.text("member-id")).add(s.event(dismissed, e))
	}
}

// readConfiguration keeps Raft's latest list of members. It is all that most Plinth members log of a peer's removal.
func (a *analysis) readConfiguration(s *source, e *entry) {
	a.sawPeers = a.sawPeers || strings.Contains(between(e.msg, "(", ")"), " ")
	if !e.time.Before(s.configuration.Time) {
		s.configuration = event{evidence: evidence{Time: e.time, Text: clip(e.msg, wholeBytesMax)}, kind: dismissed, source: s}
	}
}

// readDisconnect takes the peer to have stopped if the line has no reason, as in Plinth's first release.
// A later line may correct that.
func (a *analysis) readDisconnect(s *source, e *entry) {
	if e.failure() != "" {
		a.readPeerError(s, e)
		return
	}
	a.sawPeers = true
	s.peer(e.peer()).add(event{evidence: e.quote("peer"), kind: lost, source: s, broke: true})
}
