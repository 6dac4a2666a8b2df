package membership

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"slices"

	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/schema"
)

// A Membership is a cluster's present and former members.
type Membership struct {
	Members []Member // by ID
	Removed []ID
	// Vacancies each belong to a removed ID, in whose row they are kept.
	Vacancies []Vacancy
}

// Founders returns the members of a new cluster, given their peer URLs by name, and the one named self.
func Founders(peerURLs types.URLsMap, token, self string) (founders []Member, local Member) {
	for _, name := range slices.Sorted(maps.Keys(peerURLs)) {
		urls := peerURLs[name].StringSlice()
		m := Member{ID: MemberID(urls, token), Name: name, PeerURLs: urls}
		founders = append(founders, m)
		if name == self {
			local = m
		}
	}
	return founders, local
}

func (ms Membership) find(id ID) (int, bool) {
	return slices.BinarySearchFunc(ms.Members, id, func(m Member, id ID) int { return cmp.Compare(m.ID, id) })
}

// Member returns the member with an ID.
func (ms Membership) Member(id ID) (Member, bool) {
	if i, found := ms.find(id); found {
		return ms.Members[i], true
	}
	return Member{}, false
}

// Set adds a member, or replaces the one with its ID.
func (ms *Membership) Set(m Member) {
	if i, found := ms.find(m.ID); found {
		ms.Members[i] = m
	} else {
		ms.Members = slices.Insert(ms.Members, i, m)
	}
}

// ConfState returns the members as Raft sees them.
func (ms Membership) ConfState() *raftpb.ConfState {
	conf := &raftpb.ConfState{AutoLeave: new(false)}
	for _, m := range ms.Members {
		if m.IsLearner {
			conf.Learners = append(conf.Learners, uint64(m.ID))
		} else {
			conf.Voters = append(conf.Voters, uint64(m.ID))
		}
	}
	return conf
}

// Load reads the row of a present or a former member, and ignores any other.
func (ms *Membership) Load(row schema.Row) error {
	switch row.Bucket {
	case schema.BucketMembers:
		var m Member
		if err := json.Unmarshal(row.Value, &m); err != nil {
			return err
		}
		if m.ID.String() != string(row.Key) {
			return errors.New("it holds another member")
		}
		ms.Set(m)
	case schema.BucketMembersRemoved:
		id, err := ParseID(string(row.Key))
		if err != nil {
			return err
		}
		ms.Removed = append(ms.Removed, id)
		var v Vacancy
		if json.Unmarshal(row.Value, &v) == nil && v.IsOf(id) { // otherwise it is etcd's one word
			ms.Vacancies = append(ms.Vacancies, v)
		}
	}
	return nil
}

// Rows is the inverse of Load.
func (ms Membership) Rows() (rows []schema.Row) {
	for _, m := range ms.Members {
		rows = append(rows, m.Row())
	}
	for _, id := range ms.Removed {
		row := RemovedRow(id)
		if i := slices.IndexFunc(ms.Vacancies, func(v Vacancy) bool { return v.IsOf(id) }); i >= 0 {
			row = ms.Vacancies[i].Row()
		}
		rows = append(rows, row)
	}
	return rows
}

// RemovedRow returns the row of a former member.
func RemovedRow(id ID) schema.Row {
	return schema.Row{Bucket: schema.BucketMembersRemoved, Key: []byte(id.String()), Value: []byte("removed")}
}

// Voters returns the IDs of the members that are not learners.
func (ms Membership) Voters() (ids []ID) {
	for _, m := range ms.Members {
		if !m.IsLearner {
			ids = append(ids, m.ID)
		}
	}
	return ids
}
