package history

import (
	"cmp"
	"encoding/json"
	"errors"
	"slices"
)

// A Run is the life of one process on a data directory.
type Run struct {
	ID    ID     `json:"id"`    // random
	After uint64 `json:"after"` // how many records the log held when the run began
}

// A Mark is how far a member's log is known to have got.
type Mark struct {
	Origin  ID     `json:"origin"` // random, drawn when the directory was made
	Run     Run    `json:"run"`
	Records uint64 `json:"records"` // synced by then
}

func (m Mark) before(other Mark) bool {
	return cmp.Or(cmp.Compare(m.Run.After, other.Run.After), cmp.Compare(m.Records, other.Records)) < 0
}

func (m Mark) sameRun(other Mark) bool { return m.Origin == other.Origin && m.Run == other.Run }

// A Memory is what one member knows of another's log. A sound member bears out every mark that
// was ever taken of it, so no mark does harm, however old.
//
// Only the member's own Lineage shows that a later run goes on from an earlier one. A peer that
// could not tell may have taken the later mark from a directory that was set back. So hearsay about
// another run is kept beside the mark, and never in its place.
type Memory struct {
	Mark
	Heard Mark `json:"heard,omitzero"` // the latest of another run that a third member has passed on
}

// marks returns the one or two marks.
func (m Memory) marks() []Mark {
	return slices.DeleteFunc([]Mark{m.Mark, m.Heard}, func(mark Mark) bool { return mark == Mark{} })
}

// with returns the memory with one more mark. That is vouched for if the member's lineage has just borne out the others.
func (m Memory) with(mark Mark, vouchedFor bool) Memory {
	switch {
	case m.sameRun(mark):
		m.Records = max(m.Records, mark.Records)
	case vouchedFor, m.Mark == Mark{}:
		m.Mark = mark
	case m.Heard.before(mark):
		m.Heard = mark
	}
	return m
}

// runsMax is how many runs a member remembers. A peer that has missed more starts than that cannot
// tell that it was set back, and leaves that to the other peers and the fingerprints.
const runsMax = 32

// A Lineage is a data directory's account of itself.
type Lineage struct {
	Origin ID    `json:"origin"`
	Runs   []Run `json:"runs"` // oldest first; the last is under way
}

// markAt returns the mark of the run under way.
func (l Lineage) markAt(records uint64) Mark { return Mark{l.Origin, l.Runs[len(l.Runs)-1], records} }

// bearsOut reports whether the directory has been where a mark says, and has lost nothing since.
// Comparing runs alone would miss a copy that was taken while the member ran, as a disk snapshot is.
func (l Lineage) bearsOut(m Mark) bool {
	if m.Origin != l.Origin {
		return false
	}
	i := slices.Index(l.Runs, m.Run)
	switch {
	case i < 0:
		return len(l.Runs) == runsMax && m.Run.After < l.Runs[0].After
	case i == len(l.Runs)-1:
		return true
	}
	return m.Records <= l.Runs[i+1].After
}

// gap returns a mark that the directory does not bear out, if there is one.
func (l Lineage) gap(m Memory) (_ Mark, found bool) {
	for _, mark := range m.marks() {
		if !l.bearsOut(mark) {
			return mark, true
		}
	}
	return Mark{}, false
}

// A Greeting goes with every request and answer between two members. With it each can judge both
// itself and the other before any Raft message passes, so there is no handshake to get wrong.
// etcd and the first release of Plinth send none, and ignore it.
type Greeting struct {
	From    ID `json:"from"`
	History ID `json:"history,omitempty"` // zero if it is not known
	Lineage
	Records uint64 `json:"records"`
	// Marks has the addressee's, and those of the other members: what one has seen, all can tell.
	Marks map[ID]Memory `json:"marks,omitempty"`
	// Replaced is the addressee's ID, if a repair has removed it. That member must not take it for an operator's removal.
	Replaced ID `json:"replaced,omitempty"`
}

// ParseGreeting is the inverse of Greeting.String. It returns nil for no text.
func ParseGreeting(text string) (*Greeting, error) {
	const bytesMax = 64 << 10
	if text == "" {
		return nil, nil
	}
	var g Greeting
	if len(text) > bytesMax || json.Unmarshal([]byte(text), &g) != nil || len(g.Runs) == 0 || len(g.Runs) > runsMax {
		return nil, errors.New("the peer's greeting is malformed")
	}
	return &g, nil
}

// String returns one line of ASCII, or nothing for nil.
func (g *Greeting) String() string {
	if g == nil {
		return ""
	}
	text, _ := json.Marshal(g) // numbers always encode
	return string(text)
}
