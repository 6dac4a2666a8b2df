package repair

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"time"

	"github.com/plinthdb/plinth/internal/storage/wal"
)

// A Ledger is a member's own record of its repairs. It is kept beside the member's files and not
// among them, so it outlives those that a repair replaces.
//
// The host must save it after each change, before it acts on that change.
type Ledger struct {
	Case   *Case        `json:"case,omitempty"` // nil while the member is whole
	Counts map[Kind]int `json:"counts,omitempty"`
	Last   int64        `json:"last,omitempty"` // when the files were last replaced, in Unix time
	// Grafts holds the times of the latest repairs of kind State. The cluster counts those of kind Member.
	Grafts []int64 `json:"grafts,omitempty"`
}

// A Case is one repair, from the finding until the member is whole.
type Case struct {
	Kind    Kind   `json:"kind"`
	Finding string `json:"finding"`
	// Cluster is the one that the member is of or, if it has lost its ID, that its flags would found. It may be zero.
	Cluster ID       `json:"cluster,omitempty"`
	Peers   []string `json:"peers,omitempty"` // their URLs
	// Files are those that the finding is about.
	Files Files `json:"files"`
	// Unreadable says that the whole finding is that a start could not read the log. A disk that is mounted
	// late looks like that, on every member at once, so the case ends as soon as the log can be read.
	Unreadable bool `json:"unreadable,omitempty"`

	NewID ID `json:"newID,omitempty"`
	// Voter says that the new ID is to be promoted.
	Voter bool `json:"voter,omitempty"`
	// Mended means that the member has sound files again, and has only to catch up.
	Mended bool `json:"mended,omitempty"`
}

// Files says whose a data directory is. What is missing or cannot be read is zero.
type Files struct {
	Member     ID             `json:"member,omitempty"`
	Origin     ID             `json:"origin,omitempty"`
	History    ID             `json:"history,omitempty"`
	Generation wal.Generation `json:"generation,omitempty"`
}

// Open takes a finding. It keeps what an earlier case has learnt, since that one never ended.
func (l *Ledger) Open(c Case) {
	if old := l.Case; old != nil {
		c.Peers, c.Voter = append(c.Peers, old.Peers...), old.Voter
	}
	peers := c.Peers
	c.Peers = nil
	c.Learn(peers)
	l.Case = &c
}

// peersMax bounds the URLs that a patient asks. Anyone who calls it can add one.
const peersMax = 64

// Learn adds peer URLs, and reports whether any was new. The first ones stay, as they are the member's own knowledge.
func (c *Case) Learn(urls []string) (changed bool) {
	const bytesMax = 1 << 10
	for _, url := range urls {
		if url != "" && len(url) <= bytesMax && len(c.Peers) < peersMax && !slices.Contains(c.Peers, url) {
			c.Peers, changed = append(c.Peers, url), true
		}
	}
	return changed
}

// Due reports whether the member must be repaired before it may start.
func (l *Ledger) Due() bool { return l.Case != nil && !l.Case.Mended }

// Review holds the case against the files as they are now: at a start, and after they have been replaced.
// So a crash just after that neither repeats the repair nor counts it twice.
func (l *Ledger) Review(now time.Time, files Files) {
	if !l.Due() {
		return
	}
	c := l.Case
	if c.Files.Generation == 0 { // only the log says which state is in use, and it is read once the member has stopped
		c.Files.Generation = files.Generation
	}
	switch same := files.Origin == c.Files.Origin; {
	case files.Member != 0 && files.Member == c.NewID:
		l.count(now, Member)
	case same && c.Kind == State && files.Generation > c.Files.Generation:
		l.count(now, State)
	case files.Origin == 0 && !same: // what was left has gone too
		c.Kind, c.Files = Member, Files{}
	case !same, c.Unreadable && files.Generation != 0: // an operator has put other files there, or the missing ones
		l.Case = nil
	}
}

func (l *Ledger) count(now time.Time, kind Kind) {
	if l.Counts == nil {
		l.Counts = map[Kind]int{}
	}
	l.Counts[kind]++
	l.Last, l.Case.Mended = now.Unix(), true
	if kind == State {
		l.Grafts = append(l.Grafts[max(0, len(l.Grafts)+1-repairsMax):], l.Last)
	}
}

// Close ends the case of a member that has caught up, unless there has been a new finding.
func (l *Ledger) Close() {
	if !l.Due() {
		l.Case = nil
	}
}

// Clone returns a ledger that shares nothing with l.
func (l *Ledger) Clone() Ledger {
	clone := Ledger{Counts: maps.Clone(l.Counts), Last: l.Last, Grafts: slices.Clone(l.Grafts)}
	if l.Case != nil {
		clone.Case = new(*l.Case)
		clone.Case.Peers = slices.Clone(l.Case.Peers)
	}
	return clone
}

// Encode returns a line of JSON, and a line with its checksum.
func (l *Ledger) Encode() []byte {
	text, _ := json.Marshal(l) // numbers and strings always encode
	return fmt.Appendf(text, "\n%08x\n", crc32.ChecksumIEEE(text))
}

// DecodeLedger is the inverse of Encode.
func DecodeLedger(data []byte) (l Ledger, _ error) {
	text, sum, _ := bytes.Cut(data, []byte("\n"))
	if string(sum) != fmt.Sprintf("%08x\n", crc32.ChecksumIEEE(text)) {
		return l, errors.New("its checksum does not match")
	}
	if err := json.Unmarshal(text, &l); err != nil {
		return Ledger{}, err
	}
	return l, nil
}
