// Package wire owns etcd's encodings: IDs, member records, and the rows of its database.
// Plinth keeps its state in the same rows, so that a snapshot is a copy and not a translation.
package wire

import (
	"crypto/sha1"
	"encoding/binary"
	"slices"
	"strconv"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// EtcdVersion is the etcd release whose API and peer protocol Plinth speaks.
// Clients parse it as plain semver, so it carries no suffix.
const EtcdVersion = "3.7.4"

// An ID names a member or a cluster. Zero names none.
type ID uint64

// String returns the ID as etcd prints it, in hexadecimal.
func (id ID) String() string { return strconv.FormatUint(uint64(id), 16) }

// ParseID is the inverse of ID.String.
func ParseID(text string) (ID, error) {
	n, err := strconv.ParseUint(text, 16, 64)
	return ID(n), err
}

// A Member is etcd's record of one server. Name and ClientURLs are empty until it has started.
type Member struct {
	ID         ID       `json:"id"`
	PeerURLs   []string `json:"peerURLs"`
	IsLearner  bool     `json:"isLearner,omitempty"`
	Name       string   `json:"name,omitempty"`
	ClientURLs []string `json:"clientURLs,omitempty"`
}

// Proto returns the member as clients see it.
func (m Member) Proto() *pb.Member {
	return &pb.Member{ID: uint64(m.ID), Name: m.Name, PeerURLs: m.PeerURLs, ClientURLs: m.ClientURLs, IsLearner: m.IsLearner}
}

// A MemberChange is the context of a Raft configuration change that adds, promotes or updates a member.
type MemberChange struct {
	Member
	IsPromote bool `json:"isPromote"`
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
