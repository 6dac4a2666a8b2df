// Package membership owns etcd's records of a cluster's members, and the way their IDs are derived.
package membership

import (
	"cmp"
	"crypto/sha1"
	"encoding/binary"
	"encoding/json"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/schema"
)

// An ID names a member or a cluster, and prints in hexadecimal. Zero names none.
type ID = types.ID

// ParseID is the inverse of ID.String.
func ParseID(text string) (ID, error) { return types.IDFromString(text) }

// A Member is etcd's record of one server. Name and ClientURLs are empty until it has started.
type Member struct {
	ID         ID       `json:"id"`
	PeerURLs   []string `json:"peerURLs"`
	IsLearner  bool     `json:"isLearner,omitempty"`
	Name       string   `json:"name,omitempty"`
	ClientURLs []string `json:"clientURLs,omitempty"`
	// MarkLost is Plinth's own note about a learner that early patches of etcd may list as a voter:
	// see etcdversion.DropsLearnerMark. Members need not agree on it.
	MarkLost bool `json:"markLost,omitempty"`
	// Succeeds is empty unless a repair has added the member. Members need not agree on it either.
	Succeeds Succession `json:"succeeds,omitzero"`
}

// SharesAddress reports whether two members have a peer URL in common, as a member and its replacement do.
func (m Member) SharesAddress(other Member) bool {
	return slices.ContainsFunc(m.PeerURLs, func(url string) bool { return slices.Contains(other.PeerURLs, url) })
}

// CompareIDs orders members by ID.
func CompareIDs(a, b Member) int { return cmp.Compare(a.ID, b.ID) }

// WithRole returns the member with the role that it has in Raft, which its row in etcd may not show.
func (m Member) WithRole(learner bool) Member {
	m.MarkLost = learner && (m.MarkLost || !m.IsLearner)
	m.IsLearner = learner
	return m
}

// Proto returns the member as clients see it.
func (m Member) Proto() *pb.Member {
	return &pb.Member{ID: uint64(m.ID), Name: m.Name, PeerURLs: m.PeerURLs, ClientURLs: m.ClientURLs, IsLearner: m.IsLearner}
}

// A MemberChange is the context of a Raft configuration change that adds, promotes or updates a member.
type MemberChange struct {
	Member
	IsPromote bool `json:"isPromote"`
	// Vacancy goes with a removal that is part of a repair. etcd reads no context of a removal.
	Vacancy *Vacancy `json:"vacancy,omitempty"`
}

// Row returns the member's row.
func (m Member) Row() schema.Row {
	value, _ := json.Marshal(m) // strings and numbers always encode
	return schema.Row{Bucket: schema.BucketMembers, Key: []byte(m.ID.String()), Value: value}
}

// Entry returns the log entry that makes a change to a member, for the request with the given ID.
func (c MemberChange) Entry(kind raftpb.ConfChangeType, requestID uint64) *raftpb.Entry {
	change := &raftpb.ConfChange{Id: new(requestID), Type: kind.Enum(), NodeId: new(uint64(c.ID))}
	if kind != raftpb.ConfChangeRemoveNode || c.Vacancy != nil {
		change.Context, _ = json.Marshal(c)
	}
	data, _ := proto.Marshal(change) // so do bytes and numbers
	return &raftpb.Entry{Type: raftpb.EntryConfChange.Enum(), Data: data}
}

// FoundingEntries returns the start of a new cluster's log, which each founder writes for itself.
// They are all of term 1, and committed.
func FoundingEntries(founders []Member) (entries []*raftpb.Entry) {
	for _, m := range slices.SortedFunc(slices.Values(founders), CompareIDs) {
		e := MemberChange{Member: m}.Entry(raftpb.ConfChangeAddNode, 0)
		e.Term, e.Index = new(uint64(1)), new(uint64(len(entries)+1))
		entries = append(entries, e)
	}
	return entries
}

// MemberID derives a member's ID. The salt is the cluster token for a founding member,
// and the Unix time in decimal for one that is added later.
func MemberID(peerURLs []string, salt string) ID {
	return hashID([]byte(strings.Join(slices.Sorted(slices.Values(peerURLs)), "") + salt))
}

// ClusterID derives a cluster's ID from its founding members.
func ClusterID(founders []Member) ID {
	ids := make([]ID, len(founders))
	for i, m := range founders {
		ids[i] = m.ID
	}
	slices.Sort(ids)
	var b []byte
	for _, id := range ids {
		b = binary.BigEndian.AppendUint64(b, uint64(id))
	}
	return hashID(b)
}

func hashID(b []byte) ID {
	sum := sha1.Sum(b)
	return ID(binary.BigEndian.Uint64(sum[:]))
}
