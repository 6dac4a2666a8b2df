package doctor

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

const (
	unknownKindsMax = 64 // for each source; further messages are counted as one
	repeatsMin      = 3
)

// An unknown is a warning or an error that says nothing that doctor understands.
type unknown struct {
	count    int
	line     evidence // the latest
	isError  bool
	isEffect bool
	isDenial bool // It is understood after all, and is only counted in the same way.
}

var (
	// routine matches what healthy members log as they start, stop and meet careless clients.
	routine = regexp.MustCompile(`^(Running http and grpc|simple token is not|check file permission|unrecognized environment variable|` +
		`it isn't recommended|closed (existing )?TCP streaming|failed to find remote peer in cluster|Failed to detect schema version|` +
		`peer became inactive .* failed to find local node|rejected connection.*(EOF|connection reset by peer)$|failed to (receive|send) .* gRPC stream)|` +
		`(?i:deprecated)|missing term information|use of closed network connection|[Ss]erver closed$`)
	// effect matches what follows from any stall or outage, and from clients' mistakes.
	effect = regexp.MustCompile(`^(waiting for ReadIndex|ignored out-of-date read index|failed to (apply request|revoke lease|get version|process Raft message)|` +
		`serving /health false|leadership transfer failed)`)
	// figure matches the words of a message that differ between its repeats.
	figure = regexp.MustCompile(`\S*\d\S*`)
)

func (s *source) readUnknown(e *entry) {
	if e.level == "info" || e.level == "debug" {
		return
	}
	line := e.quoteWhole()
	if routine.MatchString(line.Text) {
		return
	}
	kind := figure.ReplaceAllString(clip(e.msg, nameBytesMax), "")
	s.addUnknown(kind, unknown{1, line, e.level == "error", effect.MatchString(e.msg), false})
}

// readDenial passes over a token that has run out, since its client just logs in again.
func (*analysis) readDenial(s *source, e *entry) {
	if !strings.Contains(e.failure(), "invalid auth token") {
		s.addUnknown(clip(e.msg, nameBytesMax), unknown{count: 1, line: e.quoteWhole("method", "user-name"), isDenial: true})
	}
}

func (s *source) addUnknown(kind string, other unknown) {
	if _, known := s.unknowns[kind]; !known && len(s.unknowns) >= unknownKindsMax {
		kind = ""
	}
	u := s.unknowns[kind]
	if u.count == 0 || other.line.Time.After(u.line.Time) {
		u.line, u.isEffect, u.isDenial = other.line, other.isEffect, other.isDenial
	}
	u.count += other.count
	u.isError = u.isError || other.isError
	s.unknowns[kind] = u
}

// unknownsOf returns the lines that must not be passed over. Effects, and errors
// that came only once, are left out if something else has been found, since that probably explains them.
func unknownsOf(members []*source, foundOther bool) (shown, denials []unknown) {
	for _, m := range members {
		for _, u := range m.unknowns {
			// A remark on the settings comes once for each start.
			repeated := u.count >= repeatsMin && (u.isError || u.count > m.Starts)
			if u.isDenial && u.count >= repeatsMin {
				denials = append(denials, u)
			} else if repeated && !u.isEffect || !foundOther && (repeated || u.isError) {
				shown = append(shown, u)
			}
		}
	}
	return shown, denials
}

// countedFinding shows the most frequent lines first.
func countedFinding(c cause, unknowns []unknown) finding {
	const shownMax = 5
	slices.SortFunc(unknowns, func(a, b unknown) int {
		return cmp.Or(cmp.Compare(b.count, a.count), strings.Compare(a.line.Text, b.line.Text))
	})
	f := newFinding(c, etcd, confirmed, explanations[c].reasoning)
	for _, u := range unknowns[:min(shownMax, len(unknowns))] {
		if u.count > 1 {
			u.line.Text += fmt.Sprintf(" (%d times)", u.count)
		}
		f.Evidence = append(f.Evidence, u.line)
	}
	if more := len(unknowns) - shownMax; more > 0 {
		f.Reasoning += fmt.Sprintf(" Only the most frequent are shown; there are %d more.", more)
	}
	return f
}
