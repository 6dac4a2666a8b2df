// Package history lets a member tell which history it belongs to. Raft trusts an index and a term,
// and a member's IDs follow from its flags, so Raft alone cannot tell a member from an emptied,
// older, cloned or restored one. Two checks do, and a third looks at the flags:
//
//   - Runs (Keeper). Members remember how far each other's logs had got. One whose log no longer
//     bears that out has forgotten promises, and must never vote again.
//   - Fingerprints (Tally). Members compare their states at equal indexes, which catches a
//     difference whatever its cause.
//   - The start (CheckFlags). A directory must fit the flags that it is started with.
//
// Nothing here does I/O or reads a clock.
package history

import (
	"errors"
	"fmt"
	"strings"

	"github.com/plinthdb/plinth/internal/format/membership"
)

// ID is membership.ID. It also serves for the random IDs of directories and runs.
type ID = membership.ID

// ErrUnfit is the class of every finding after which this member must stay out of its cluster.
var ErrUnfit = errors.New("this member cannot take part in its cluster")

// ErrForeign is the class of the error with which a member stops whose peers are not of its cluster.
var ErrForeign = errors.New("the data directory belongs to another cluster or history than its peers")

// Unfitness is an ErrUnfit that says what was found, and gives the commands that mend it by hand.
type Unfitness struct {
	Self    membership.Member
	Finding string
	// StateOnly means that nothing is held against the log.
	StateOnly bool
}

// Unfit returns an *Unfitness that concerns the whole member.
func Unfit(self membership.Member, finding string) error {
	return &Unfitness{Self: self, Finding: finding}
}

func (u *Unfitness) Error() string {
	return fmt.Sprintf("%v: %s. %s", ErrUnfit, u.Finding, ByHand(u.Self))
}
func (u *Unfitness) Unwrap() error { return ErrUnfit }

// ByHand says how an operator replaces a member. Its ID is zero if that is not known.
func ByHand(self membership.Member) string {
	id := "ID"
	if self.ID != 0 {
		id = self.ID.String()
	}
	return fmt.Sprintf("To mend it, run `etcdctl member remove %s` and `etcdctl member add %s --peer-urls %s` against a sound member, "+
		"move this member's data directory away, and start it with the --initial-cluster that `member add` prints and --initial-cluster-state=existing. "+
		"If no quorum of sound members is left, stop them all and start the one with the newest data once with --force-new-cluster, or restore a snapshot",
		id, self.Name, strings.Join(self.PeerURLs, ","))
}
