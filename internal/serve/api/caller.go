package api

import (
	"context"
	"crypto/x509"

	"github.com/plinthdb/plinth/internal/format/raftlog"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/plinthdb/plinth/internal/state/auth"
)

// carriedUser is the metadata in which the Lock and Election services name their caller.
// It is believed only from their own in-process connection.
const carriedUser = "plinth-user-bin"

type callerKey struct{}

// A knownCaller spares a second look at a token, for as long as the policy is the same.
type knownCaller struct {
	policy *auth.Policy
	who    auth.Identity
}

func withCaller(ctx context.Context, policy *auth.Policy, who auth.Identity) context.Context {
	return context.WithValue(ctx, callerKey{}, knownCaller{policy, who})
}

// caller returns the current policy, and who is calling under it.
func (s *Server) caller(ctx context.Context) (policy *auth.Policy, who auth.Identity, err error) {
	policy = s.replica.Auth.Policy()
	if !policy.Enabled() {
		return policy, who, nil
	}
	if known, ok := ctx.Value(callerKey{}).(knownCaller); ok && known.policy == policy {
		return policy, known.who, nil
	}
	return s.identify(ctx)
}

// identify is caller without the shortcut, so that it also keeps a simple token from expiring.
func (s *Server) identify(ctx context.Context) (policy *auth.Policy, who auth.Identity, err error) {
	if token := tokenOf(ctx); token != "" {
		if index, ok := auth.TokenIndex(token); ok && raftlog.Index(index) > s.replica.Applied().Index {
			if err := s.replica.Barrier(ctx); err != nil { // the login may have been through another member
				return s.replica.Auth.Policy(), who, err
			}
		}
		// The policy is read first, so that the identity is never older than it.
		policy = s.replica.Auth.Policy()
		who, err = s.replica.Auth.Identify(token)
		return policy, who, err
	}
	policy = s.replica.Auth.Policy()
	if user := s.userWithoutToken(ctx); user != "" {
		who = policy.Identity(user)
	}
	return policy, who, nil
}

func tokenOf(ctx context.Context) string {
	return firstValue(ctx, rpctypes.TokenFieldNameGRPC, rpctypes.TokenFieldNameSwagger)
}

func firstValue(ctx context.Context, keys ...string) string {
	for _, key := range keys {
		if values := metadata.ValueFromIncomingContext(ctx, key); len(values) > 0 {
			return values[0]
		}
	}
	return ""
}

func (s *Server) userWithoutToken(ctx context.Context) string {
	if s.recipeListener.Accepted(ctx) {
		return firstValue(ctx, carriedUser)
	}
	if p, ok := peer.FromContext(ctx); ok && s.config.CertNamesUser {
		if cert := certificateOf(p); cert != nil {
			return cert.Subject.CommonName
		}
	}
	return ""
}

// certificateOf returns the certificate that a client has proved to be its own, or nil.
func certificateOf(p *peer.Peer) *x509.Certificate {
	if info, ok := p.AuthInfo.(credentials.TLSInfo); ok && len(info.State.VerifiedChains) > 0 {
		return info.State.VerifiedChains[0][0]
	}
	return nil
}

// carryCaller returns a context in which a recipe's own calls are made as its caller.
func (s *Server) carryCaller(ctx context.Context) context.Context {
	policy, who, _ := s.caller(ctx) // on an error they are anonymous, and refused
	if !policy.Enabled() {
		who.User = s.userWithoutToken(ctx) // auth may be turned on while the call waits
	}
	return metadata.AppendToOutgoingContext(ctx, carriedUser, who.User)
}
