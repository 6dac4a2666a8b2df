package auth

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"sort"
	"strings"
	"sync"

	"go.etcd.io/etcd/api/v3/authpb"
)

// A user is a stored record and what follows from it. It is replaced when it or one of its roles changes.
type user struct {
	*authpb.User
	// credential changes whenever the password is set. It ties a token to the password that earned it,
	// and reveals nothing, since the hash that it is made from holds a random salt.
	credential string
	granted    func() [2]spans // indexed by READ and WRITE; merged on first use
}

func newUser(record *authpb.User, roles map[string]*authpb.Role) *user {
	var held []*authpb.Role
	for _, name := range record.Roles {
		held = append(held, roles[name])
	}
	sum := sha256.Sum256(record.Password)
	return &user{record, hex.EncodeToString(sum[:8]), sync.OnceValue(func() [2]spans {
		return [2]spans{merge(held, authpb.Permission_READ), merge(held, authpb.Permission_WRITE)}
	})}
}

func (u *user) hasRole(name string) bool { return u != nil && slices.Contains(u.Roles, name) }

func (u *user) hasCredential(credential string) bool { return u != nil && u.credential == credential }

func (u *user) withRoles(roles []string) *authpb.User {
	return &authpb.User{Name: u.Name, Password: u.Password, Roles: roles, Options: u.Options}
}

func (u *user) withoutRole(name string) *authpb.User {
	return u.withRoles(slices.DeleteFunc(slices.Clone(u.Roles), func(role string) bool { return role == name }))
}

// openEnd, as the end of a range, means every key from its start onward.
const openEnd = "\x00"

// A span is the keys from start up to, but without, end, which may be openEnd.
type span struct{ start, end string }

// reaches reports whether the span ends at or after end.
func (s span) reaches(end string) bool { return s.end == openEnd || end != openEnd && s.end >= end }

// spans are in order, and neither overlap nor touch.
type spans []span

func validRange(perm *authpb.Permission) bool {
	key, end := string(perm.Key), string(perm.RangeEnd)
	return key != "" && (end == "" || end == openEnd || key < end)
}

// merge returns the keys to which any of the roles gives one kind of access.
func merge(roles []*authpb.Role, access authpb.Permission_Type) spans {
	var all, merged spans
	for _, role := range roles {
		for _, perm := range role.GetKeyPermission() {
			if validRange(perm) && (perm.PermType == access || perm.PermType == authpb.Permission_READWRITE) {
				s := span{string(perm.Key), string(perm.RangeEnd)}
				if s.end == "" {
					s.end = s.start + "\x00"
				}
				all = append(all, s)
			}
		}
	}
	slices.SortFunc(all, func(a, b span) int { return strings.Compare(a.start, b.start) })
	for _, s := range all {
		last := len(merged) - 1
		if last < 0 || merged[last].end != openEnd && merged[last].end < s.start {
			merged = append(merged, s)
		} else if !merged[last].reaches(s.end) {
			merged[last].end = s.end
		}
	}
	return merged
}

// cover reports whether one span holds both key and all keys from there up to end.
func (ss spans) cover(key, end []byte) bool {
	after := sort.Search(len(ss), func(i int) bool { return ss[i].start > string(key) })
	if after == 0 {
		return false
	}
	s := ss[after-1]
	return s.end == openEnd || string(key) < s.end && s.reaches(string(end))
}
