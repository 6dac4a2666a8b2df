package peer

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"sync/atomic"

	"github.com/plinthdb/plinth/internal/format/etcdversion"
	"github.com/plinthdb/plinth/internal/format/membership"
)

// A Porter answers the peer port of a member that has not opened its cluster's state yet, so that
// the member can find out who is calling it, and whether a URL leads to it.
type Porter struct {
	token  membership.ID // random
	called chan Caller
	proofs atomic.Pointer[[]string]
}

// A Caller is a member that has sent a request meant for one of its peers.
type Caller struct {
	ID, Cluster membership.ID
	Wants       membership.ID // the member that it takes this one for
	PeerURLs    string
}

// NewPorter returns a porter that nobody has called.
func NewPorter() *Porter {
	return &Porter{token: membership.ID(rand.Uint64()), called: make(chan Caller, 16)}
}

// Called receives the callers. It drops those that come faster than they are taken.
func (p *Porter) Called() <-chan Caller { return p.called }

// Show has the porter show the proofs of a plea to whoever asks, in place of any earlier ones.
func (p *Porter) Show(proofs []string) { p.proofs.Store(&proofs) }

// ServeHTTP refuses every other request in a way that makes a peer try again.
func (p *Porter) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if proofs := p.proofs.Load(); proofs != nil && r.URL.Path == pathProof {
		replyJSON(w, proofs, nil)
		return
	}
	from, errFrom := membership.ParseID(r.Header.Get(headerFrom))
	cluster, errCluster := membership.ParseID(r.Header.Get(headerCluster))
	if errFrom == nil && errCluster == nil {
		wants, _ := membership.ParseID(r.Header.Get(headerTo)) // etcd names it only when it opens a stream
		select {
		case p.called <- Caller{from, cluster, wants, r.Header.Get(headerPeerURLs)}:
		default:
		}
	}
	w.Header().Set(headerVersion, etcdversion.Server)
	http.Error(w, p.answer(), http.StatusServiceUnavailable)
}

func (p *Porter) answer() string { return "this member is starting, as " + p.token.String() }

// AnswersAt reports whether a peer URL leads to this very porter.
func (p *Porter) AnswersAt(ctx context.Context, client *Client, peerURL string) bool {
	_, err := client.Members(ctx, peerURL)
	refused, ok := errors.AsType[*refusal](err)
	return ok && refused.text == p.answer()
}
