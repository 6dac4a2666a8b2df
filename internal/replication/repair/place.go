package repair

import (
	"slices"
	"time"

	"go.etcd.io/raft/v3"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/node"
)

const (
	// formerMax bounds the IDs that a member is remembered by. It is enough to apply the limit on repairs.
	formerMax = 2 * repairsMax
	// vacancyLasts bounds how long a member that is in no list can still come back by itself.
	vacancyLasts = 24 * time.Hour
)

// A place is what one server is to its cluster, whatever its ID: a member, or a vacancy, whose ID is zero.
type place struct{ membership.Member }

func vacant(v membership.Vacancy) place {
	return place{membership.Member{Name: v.Name, PeerURLs: v.PeerURLs, Succeeds: v.Succession}}
}

// placeOf finds a patient's place. One that knows its ID has no other, so an operator's removal
// stands even if a new member has been given its address.
func placeOf(members membership.Membership, plea Plea) (_ place, found bool) {
	var places []place
	for _, m := range members.Members {
		places = append(places, place{m})
	}
	for _, v := range members.Vacancies {
		places = append(places, vacant(v))
	}
	tests := []func(place) bool{func(p place) bool { return p.ID == plea.Member || p.Succeeds.Had(plea.Member) }}
	if plea.Member == 0 { // URLs can be spelled in many ways, and the Proof has the last word
		tests = []func(place) bool{
			func(p place) bool { return p.ID != 0 && p.ID == plea.NewID },
			func(p place) bool {
				return slices.ContainsFunc(p.PeerURLs, func(url string) bool { return slices.Contains(plea.PeerURLs, url) })
			},
			func(p place) bool { return p.Name != "" && p.Name == plea.Name },
		}
	}
	for _, test := range tests {
		if i := slices.IndexFunc(places, test); i >= 0 {
			return places[i], true
		}
	}
	return place{}, false
}

// isUnused reports whether a repair has added this member, and nothing shows that it has run.
func (p place) isUnused(n *node.Node) bool {
	return p.IsLearner && len(p.Succeeds.Former) > 0 && len(p.ClientURLs) == 0 && !n.Remembers(p.ID)
}

func (p place) lapsed(now time.Time) bool {
	return p.ID == 0 && now.Sub(time.Unix(p.Succeeds.Last().At, 0)) > vacancyLasts
}

func (p place) repairTimes() (times []int64) {
	for _, former := range p.Succeeds.Former {
		times = append(times, former.At)
	}
	return times
}

// vacate returns the change that removes the member, and keeps its place.
func (p place) vacate(now time.Time) membership.MemberChange {
	former := append(slices.Clone(p.Succeeds.Former), membership.Former{ID: p.ID, At: now.Unix()})
	return membership.MemberChange{Member: membership.Member{ID: p.ID}, Vacancy: &membership.Vacancy{
		Succession: membership.Succession{Former: former[max(0, len(former)-formerMax):], Voter: !p.IsLearner || p.Succeeds.Voter},
		Name:       p.Name, PeerURLs: p.PeerURLs,
	}}
}

// isFree reports whether id can be a new member's. An ID is used once, for all time.
func isFree(members membership.Membership, id ID) bool {
	_, taken := members.Member(id)
	return id != 0 && !raft.IsLocalMsgTarget(uint64(id)) && !taken && !slices.Contains(members.Removed, id)
}

// Awaited returns the vacancies whose members may still come back. The others go on calling those
// addresses, so that a founder with an empty directory knows better than to found a new cluster.
func Awaited(members membership.Membership, now time.Time) []membership.Vacancy {
	return slices.DeleteFunc(slices.Clone(members.Vacancies), func(v membership.Vacancy) bool { return vacant(v).lapsed(now) })
}
