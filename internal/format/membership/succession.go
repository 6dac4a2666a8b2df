package membership

import (
	"encoding/json"
	"slices"

	"github.com/plinthdb/plinth/internal/format/schema"
)

// A Succession is what a cluster remembers of a member that has replaced itself under a new ID.
// It is Plinth's own addition to etcd's records. etcd ignores it, and leaves it out of its snapshots.
type Succession struct {
	// Former holds the member's latest IDs, oldest first. It is never empty.
	Former []Former `json:"former"`
	// Voter says that the member is to vote again, once it has caught up.
	Voter bool `json:"voter,omitempty"`
}

// A Former is an ID that a repair has removed.
type Former struct {
	ID ID    `json:"id"`
	At int64 `json:"at"` // in Unix time, by the clock of the member that removed it
}

// Last returns the ID that was removed last.
func (s Succession) Last() Former { return s.Former[len(s.Former)-1] }

// Had reports whether id is one of the former IDs.
func (s Succession) Had(id ID) bool {
	return slices.ContainsFunc(s.Former, func(f Former) bool { return f.ID == id })
}

// A Vacancy is a member's place between the two entries that replace it. Raft changes one member
// at a time, and no two may share a URL, so the old ID must leave before the new one is added.
// The vacancy is what tells that from an operator's removal, whoever crashes in between.
type Vacancy struct {
	Succession
	Name     string   `json:"name,omitempty"`
	PeerURLs []string `json:"peerURLs"`
}

// IsOf reports whether the vacancy is well formed, and was left by the member with this ID.
func (v Vacancy) IsOf(id ID) bool { return len(v.Former) > 0 && v.Last().ID == id }

// Row returns the row of the removed ID, with the vacancy in place of a word that nobody reads.
func (v Vacancy) Row() schema.Row {
	row := RemovedRow(v.Last().ID)
	row.Value, _ = json.Marshal(v) // strings and numbers always encode
	return row
}

// Replaced reports whether a repair, and not an operator, has removed the member with this ID.
func (ms Membership) Replaced(id ID) bool {
	return slices.ContainsFunc(ms.Members, func(m Member) bool { return m.Succeeds.Had(id) }) ||
		slices.ContainsFunc(ms.Vacancies, func(v Vacancy) bool { return v.Had(id) })
}

// RestoredClusterID returns the ID of a cluster that is restored from a backup, given the ID that
// its flags would found, and the backup's history.
func RestoredClusterID(founded, history ID) ID {
	return ClusterID([]Member{{ID: founded}, {ID: history}})
}
