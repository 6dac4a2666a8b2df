package auth

import (
	"bytes"
	"fmt"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/schema"
)

// Keys in schema.BucketAuth.
const (
	rowEnabled  = schema.AuthEnabled
	rowRevision = "authRevision"
)

// firstRevision is the auth revision of a new cluster, which has no row for it.
const firstRevision = 1

// A Registry holds the current Policy. Apply and Restore belong to one goroutine; any may call the rest.
//
// A change builds a new Policy and publishes it whole, so a request is checked against one moment
// and takes no lock. Users and roles are replicated. Tokens are each member's own: they depend on its
// clock, and so nothing that an entry does may depend on them.
type Registry struct {
	tokens  *Tokens
	policy  atomic.Pointer[Policy]
	changed atomic.Pointer[chan struct{}]
}

// New returns the store of a new cluster: auth off, and no users or roles.
func New(tokens *Tokens) *Registry {
	s := &Registry{tokens: tokens}
	s.policy.Store(new(Loader).policy())
	s.changed.Store(new(make(chan struct{})))
	return s
}

// Policy returns the policy as of the last applied entry.
func (s *Registry) Policy() *Policy { return s.policy.Load() }

// Changed returns a channel that is closed when Policy next changes. Call it before Policy.
func (s *Registry) Changed() <-chan struct{} { return *s.changed.Load() }

func (s *Registry) publish(p *Policy) {
	s.policy.Store(p)
	close(*s.changed.Swap(new(make(chan struct{}))))
}

// Apply applies the entry at a log index if it is an auth entry, and records the rows that change.
// An entry that fails changes nothing. The response has no header.
func (s *Registry) Apply(r *pb.InternalRaftRequest, index uint64, edits *schema.Edits) (response proto.Message, handled bool, err error) {
	p, id := s.Policy(), IdentityOf(r)
	switch {
	case r.Authenticate != nil:
		response, err = s.authenticate(r.Authenticate, index)
	case r.AuthStatus != nil:
		response = p.Status()
	case r.AuthUserGet != nil:
		response, err = p.UserGet(id, r.AuthUserGet)
	case r.AuthUserList != nil:
		response, err = p.UserList(id)
	case r.AuthRoleGet != nil:
		response, err = p.RoleGet(id, r.AuthRoleGet)
	case r.AuthRoleList != nil:
		response, err = p.RoleList(id)
	default:
		var apply func(*change) error
		if response, apply = changeFor(r); apply == nil {
			return nil, false, nil
		}
		if err = p.Admin(id); err == nil {
			err = s.change(apply, edits)
		}
	}
	if err != nil {
		return nil, true, err
	}
	return response, true, nil
}

func (s *Registry) change(apply func(*change) error, edits *schema.Edits) error {
	c := newChange(s.Policy())
	if err := apply(c); err != nil {
		return err
	}
	*edits = append(*edits, c.edits...)
	// Tokens go first, so that no revoked token is paired with the new revision.
	if c.revoked != nil {
		s.tokens.revoke(c.revoked)
	}
	c.datePasswords(s.Policy())
	s.publish(c.Policy)
	return nil
}

func (s *Registry) authenticate(r *pb.InternalAuthenticateRequest, index uint64) (*pb.AuthenticateResponse, error) {
	p := s.Policy()
	if !p.enabled {
		return nil, rpctypes.ErrGRPCAuthNotEnabled
	}
	u := p.users[r.Name]
	if u == nil || u.Options.GetNoPassword() {
		return nil, rpctypes.ErrGRPCAuthFailed
	}
	return &pb.AuthenticateResponse{Token: s.tokens.assign(r.SimpleToken, index, u)}, nil
}

// Restore replaces the state with what a Loader has read, and takes the Loader over.
// The rows do not say whether auth was turned off and on again, or when a password was set.
// So if they skip any change, every token from before them ends, and its client logs in again.
func (s *Registry) Restore(l *Loader) {
	p, old := l.policy(), s.Policy()
	p.datePasswords(old)
	p.disabledAt = old.disabledAt
	skipsChanges := p.revision != old.revision
	if skipsChanges {
		p.disabledAt = p.revision
	}
	s.tokens.revoke(func(t *session) bool { return skipsChanges || !p.users[t.user].hasCredential(t.credential) })
	s.publish(p)
}

// A Loader gathers a Policy from rows. The zero Loader is ready for use.
type Loader struct {
	enabled  bool
	revision uint64
	users    []*authpb.User
	roles    []*authpb.Role
}

// Add reads a row, without keeping its bytes. It ignores the rows of other packages' buckets.
func (l *Loader) Add(row schema.Row) (err error) {
	switch {
	case row.Bucket == schema.BucketAuth && string(row.Key) == rowEnabled:
		l.enabled = bytes.Equal(row.Value, []byte{1})
	case row.Bucket == schema.BucketAuth && string(row.Key) == rowRevision:
		l.revision, err = schema.ParseUint64(row.Value)
	case row.Bucket == schema.BucketAuthUsers:
		record := new(authpb.User)
		err = decodeNamed(row, record)
		l.users = append(l.users, record)
	case row.Bucket == schema.BucketAuthRoles:
		record := new(authpb.Role)
		err = decodeNamed(row, record)
		l.roles = append(l.roles, record)
	}
	if err != nil {
		return fmt.Errorf("row %.64q in bucket %s: %w", row.Key, row.Bucket, err)
	}
	return nil
}

// A named record is a user or a role, and is stored under its name.
type named interface {
	proto.Message
	GetName() []byte
}

func decodeNamed(row schema.Row, record named) error {
	if err := proto.Unmarshal(row.Value, record); err != nil {
		return err
	}
	if !bytes.Equal(record.GetName(), row.Key) {
		return fmt.Errorf("it holds the record of %.64q", record.GetName())
	}
	return nil
}

func (l *Loader) policy() *Policy {
	p := &Policy{
		enabled:  l.enabled,
		revision: max(l.revision, firstRevision),
		users:    map[string]*user{},
		roles:    map[string]*authpb.Role{},
	}
	for _, role := range l.roles {
		p.roles[string(role.Name)] = role
	}
	for _, record := range l.users {
		p.users[string(record.Name)] = newUser(record, p.roles)
	}
	return p
}
