package auth

import "go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

// A Holder is who opened a long-lived call, and by what right. It lets the call be judged under
// later policies without its token, which may time out meanwhile: as in etcd, that ends no call.
// The zero Holder is anonymous.
type Holder struct {
	since   Identity
	byToken bool
	isUser  bool // a certificate may name somebody who never was one
}

// TokenHolder returns the Holder for a user whose token is good under p.
func (p *Policy) TokenHolder(user string) Holder {
	return Holder{since: Identity{user, p.revision}, byToken: true}
}

// NamedHolder returns the Holder for a caller who needs no token. Auth may still be off.
func (p *Policy) NamedHolder(user string) Holder {
	return Holder{since: Identity{user, p.revision}, isUser: p.users[user] != nil}
}

// User returns the holder's name, or "" if it is anonymous.
func (h Holder) User() string { return h.since.User }

// Honor returns the holder's identity under p, or an error if its credential has ended.
func (p *Policy) Honor(h Holder) (Identity, error) {
	switch user := h.since.User; {
	case !p.enabled:
		return Identity{}, nil
	case user == "":
		return Identity{}, rpctypes.ErrGRPCUserEmpty
	case h.byToken && h.since.Revision < p.revision && p.endedTokensOf(h.since):
		return Identity{}, rpctypes.ErrGRPCInvalidAuthToken
	case h.isUser && p.users[user] == nil:
		return Identity{}, rpctypes.ErrGRPCPermissionDenied
	default:
		return p.Identity(user), nil
	}
}

// HasUser reports whether a user of that name exists.
func (p *Policy) HasUser(name string) bool { return p.users[name] != nil }

// endedTokensOf reports whether the tokens that a user held at an earlier revision have ended since.
func (p *Policy) endedTokensOf(then Identity) bool {
	u := p.users[then.User]
	return u == nil || then.Revision < u.passwordSetAt || then.Revision < p.disabledAt
}

// datePasswords sets passwordSetAt in the users that p, which is not yet published, does not share with old.
func (p *Policy) datePasswords(old *Policy) {
	for name, u := range p.users {
		switch before := old.users[name]; {
		case u == before:
		case before.hasCredential(u.credential):
			u.passwordSetAt = before.passwordSetAt
		default:
			u.passwordSetAt = p.revision
		}
	}
}
