package history

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/plinthdb/plinth/internal/format/membership"
)

// Flags are what a member has been told about itself and its cluster.
type Flags struct {
	Self membership.Member // its name and peer URLs
	// OtherURLs are the peer URLs of the other members in --initial-cluster.
	OtherURLs []string
	// Force is --force-new-cluster, if that is about to act.
	Force bool
	// SameURL compares two URLs by what they mean.
	SameURL func(a, b string) bool
}

func (f Flags) overlap(these, those []string) bool {
	return slices.ContainsFunc(these, func(a string) bool {
		return slices.ContainsFunc(those, func(b string) bool { return f.SameURL(a, b) })
	})
}

// Stored is what a data directory says of its member.
type Stored struct {
	ID      ID
	Members membership.Membership // after the whole log
	// JustRestored means that the directory was made from a backup, and has never been started.
	JustRestored bool
}

// CheckFlags refuses a directory that evidently does not go with the flags. If moved is true, the
// member is not at the address that its cluster knows, and CheckMove must decide.
func CheckFlags(s Stored, f Flags) (moved bool, _ error) {
	self, known := s.Members.Member(s.ID)
	alone := len(s.Members.Members) == 1
	if !known || f.Force {
		return false, nil
	}
	if s.JustRestored && alone && len(f.OtherURLs) > 0 {
		return false, errors.New("the data directory was restored as the only member of its cluster, but --initial-cluster lists others, " +
			"so each would serve data of its own. To restore them as one cluster, move the directory away and run `plinth snapshot restore` " +
			"on each with that --initial-cluster. To run this one alone, list only itself")
	}
	atItsAddress := f.overlap(self.PeerURLs, f.Self.PeerURLs)
	keptItsName := self.Name == "" || self.Name == f.Self.Name
	switch {
	case atItsAddress, alone && (keptItsName || len(f.OtherURLs) == 0):
		return false, nil
	case keptItsName:
		return true, nil
	}
	return false, fmt.Errorf("the data directory belongs to another member, %s at %v, and not to %s at %v: check --data-dir, or keep either the name or a peer URL",
		self.Name, self.PeerURLs, f.Self.Name, f.Self.PeerURLs)
}

// Whereabouts is what a member that has moved found out by asking around.
type Whereabouts struct {
	// Here means that its stored peer URL still leads to this very process, as behind a proxy.
	Here bool
	// Original means that a member of its cluster answers at that URL instead.
	Original bool
	// Listed holds its peer URLs as the other members know them now, which may be news to it.
	Listed []string
}

// CheckMove tells a member whose address has changed from a copy of its directory that has been
// started elsewhere. It takes some sign that the member is meant to be in this cluster.
func CheckMove(s Stored, f Flags, found Whereabouts) error {
	self, _ := s.Members.Member(s.ID)
	var others []string
	for _, m := range s.Members.Members {
		if m.ID != s.ID {
			others = append(others, m.PeerURLs...)
		}
	}
	switch {
	case found.Here, f.overlap(found.Listed, f.Self.PeerURLs):
		return nil
	case !found.Original && f.overlap(others, f.OtherURLs):
		return nil
	}
	return fmt.Errorf("the data directory is that of member %s at %v, in a cluster with %v, but this process is at %v, so the directory may be a copy. "+
		"If the member has moved, stop it at its old address, run `etcdctl member update %s --peer-urls %s`, and start it again. "+
		"To make a separate cluster of this data, start once with --force-new-cluster. To start without the data, move the directory away",
		s.ID, self.PeerURLs, others, f.Self.PeerURLs, s.ID, strings.Join(f.Self.PeerURLs, ","))
}

// CheckForce refuses --force-new-cluster while the cluster that it would cut down is alive without
// this member, given which of the others answer. A copy that runs elsewhere takes nothing from it.
func CheckForce(s Stored, f Flags, answering []ID) error {
	self, _ := s.Members.Member(s.ID)
	voters := s.Members.Voters()
	alive := slices.DeleteFunc(slices.Clone(answering), func(id ID) bool { return !slices.Contains(voters, id) })
	if len(alive) <= len(voters)/2 || !f.overlap(self.PeerURLs, f.Self.PeerURLs) {
		return nil
	}
	return fmt.Errorf("--force-new-cluster would split a live cluster: members %v answer, and are a quorum without this one. "+
		"Take the flag off to rejoin them or, to replace their data with this member's, stop them first", alive)
}

// ForceIsSpent is what an operator is told of a flag that has been left in.
const ForceIsSpent = "--force-new-cluster has acted already and is ignored; to force a new cluster again, start once without it and then with it"

// HasStarted reports whether a cluster's list of members shows that one of them has run before.
// A member announces its client URLs when it first serves.
func HasStarted(members []membership.Member, id ID) bool {
	return slices.ContainsFunc(members, func(m membership.Member) bool { return m.ID == id && len(m.ClientURLs) > 0 })
}

// Emptied is the finding about a member with no past that HasStarted. Scripts look for its first words.
const Emptied = "it has already been bootstrapped, but its data directory is empty, so it has forgotten what it acknowledged"

// Replaced is the finding about a directory whose ID a repair has removed.
const Replaced = "a repair has replaced its ID since this data directory was last used"
