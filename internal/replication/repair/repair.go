// Package repair decides how a member that has lost something gets it back from the others.
// Nothing here does I/O or reads a clock, and the simulation runs all of it.
//
// The member under repair is the patient. It sends no Raft message, and puts one Plea to its peers
// again and again. A Sponsor, usually the leader, hears it. There are two kinds of repair:
//
//   - State. The log is sound, so the member still knows its promises. It keeps its ID, and
//     grafts its log onto a copy of the sponsor's state (node.Graft).
//   - Member. The log is lost, and with it what the member voted for and acknowledged. The sponsor
//     removes its ID and adds a new one as a learner, which proposes itself as a voter once it has caught up.
//
// A sponsor remembers nothing between two pleas. Each step follows from the membership, which is
// replicated, and from the patient's Ledger, which is on its disk. So any of them may crash at any time.
package repair

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"time"

	"github.com/plinthdb/plinth/internal/format/membership"
)

// ID is membership.ID.
type ID = membership.ID

// A Kind says what a repair replaces.
type Kind string

// The kinds.
const (
	State  Kind = "state"
	Member Kind = "member"
)

// A member is repaired at most repairsMax times in limitPeriod, in each way. More than that is a
// failing disk or a volume that is not mounted, which copying the store once more does not mend.
const (
	repairsMax  = 8
	limitPeriod = 24 * time.Hour
)

// overLimit returns why one more repair must wait, given the Unix times of the earlier ones, oldest first.
func overLimit(now time.Time, times []int64) (reason string) {
	if len(times) < repairsMax {
		return ""
	}
	until := time.Unix(times[len(times)-repairsMax], 0).Add(limitPeriod)
	if !now.Before(until) {
		return ""
	}
	return fmt.Sprintf("the member has been repaired %d times within a day, so the next repair waits until %s; check its disk, and that its volume is mounted",
		repairsMax, until.UTC().Format(time.RFC3339))
}

// A Plea is a patient's request.
type Plea struct {
	Kind Kind `json:"kind"`
	// Each of these is zero if the patient has lost it. With no Member, Cluster is what its flags would found.
	Cluster ID `json:"cluster,omitempty"`
	History ID `json:"history,omitempty"`
	Member  ID `json:"member,omitempty"`

	Name     string   `json:"name"`
	PeerURLs []string `json:"peerURLs"`
	// NewID is the ID that a patient of kind Member asks for. It never asks for one that it has run under.
	NewID ID `json:"newID,omitempty"`
	// To is the peer URL that this copy of the plea is for: see For.
	To string `json:"to,omitempty"`
	// Secret is random, so that nobody can work the plea out from its Proof.
	Secret [2]uint64 `json:"secret"`
}

// For returns the copy of a plea that goes to one peer URL, and is good for no other. A patient also
// asks addresses that are no member's, and those must not be able to plead in its name.
func (p Plea) For(url string) Plea {
	sum := sha256.Sum256(fmt.Append(nil, p.Secret, url))
	p.To, p.Secret = url, [2]uint64{binary.BigEndian.Uint64(sum[:]), binary.BigEndian.Uint64(sum[8:])}
	return p
}

// Proofs returns the Proof of the copy for each URL.
func (p Plea) Proofs(urls []string) (proofs []string) {
	for _, url := range urls {
		proofs = append(proofs, p.For(url).Proof())
	}
	return proofs
}

// Proof returns what a patient shows at its peer URL. A sponsor that finds it there knows that the
// plea comes from whoever holds that address.
func (p Plea) Proof() string {
	text, _ := json.Marshal(p) // numbers and strings always encode
	return fmt.Sprintf("%x", sha256.Sum256(text))
}

// A Verdict is the gist of an Answer.
type Verdict string

// The verdicts.
const (
	Wait  Verdict = "wait"  // for the Reason
	Refer Verdict = "refer" // this member cannot tell; another may
	Join  Verdict = "join"  // the new ID is a learner now
	Fetch Verdict = "fetch" // the sponsor's state

	Spent    Verdict = "spent"    // the new ID has been used; draw another
	Replaced Verdict = "replaced" // the patient's ID is gone, so its state alone will not do

	Removed Verdict = "removed" // the patient is no member
	Foreign Verdict = "foreign" // it is of another cluster or history
	Unable  Verdict = "unable"  // the peer takes no part in repairs
)

// An Answer is what a peer says to a plea.
type Answer struct {
	Verdict Verdict `json:"verdict"`
	Reason  string  `json:"reason,omitempty"`

	Cluster ID                  `json:"cluster,omitempty"`
	History ID                  `json:"history,omitempty"`
	Members []membership.Member `json:"members,omitempty"`
	// Loan comes with Fetch, and names a copy of the state. Nobody else is told it.
	Loan ID `json:"loan,omitempty"`
}
