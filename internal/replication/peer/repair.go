package peer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/repair"
)

// A member under repair has no ID to call under, so these paths take no greeting. A plea is heard
// only once its proof has been found at the member's own address, and only the answer to it names the loan.
const (
	pathPlea  = "/plinth/repair"
	pathProof = "/plinth/repair/proof"
	pathLoan  = "/plinth/repair/loan/" // and the patient's ID, the loan's and a file's name, with slashes between

	pleasMax = 8 // heard at once
)

// Plead puts a plea to a peer. One that does not answer, or does not know the call, is a Reply too.
func (c *Client) Plead(ctx context.Context, peerURL string, plea repair.Plea) repair.Reply {
	reply := repair.Reply{URL: peerURL}
	body, _ := json.Marshal(plea.For(peerURL)) // numbers and strings always encode
	_, err := c.call(ctx, peerURL, call{http.MethodPost, pathPlea, http.Header{"Content-Type": {"application/json"}}, body, maxMembersBody, intoJSON(&reply.Answer)})
	if r, refused := errors.AsType[*refusal](err); refused && r.status == http.StatusNotFound {
		view, _ := c.Members(ctx, peerURL) // without them, the patient has only the peers that it knew
		reply.Answer = repair.Answer{Verdict: repair.Unable, Reason: "it runs etcd or an earlier Plinth", Members: view.Members}
	} else if err != nil {
		reply.Answer = repair.Answer{Reason: err.Error()}
	}
	return reply
}

// Shows reports whether the server at a peer URL shows the proof of a plea.
func (c *Client) Shows(ctx context.Context, peerURL string, plea repair.Plea) bool {
	var proofs []string
	_, err := c.call(ctx, peerURL, call{method: http.MethodGet, path: pathProof, limit: maxSmallBody, decode: intoJSON(&proofs)})
	return err == nil && slices.Contains(proofs, plea.Proof())
}

// Borrow returns the way to the files of a state that a peer has lent to a patient.
func (c *Client) Borrow(peerURL string, patient, loan membership.ID) Fetch {
	return fetcher(nil, func(ctx context.Context, name string) (*http.Response, error) {
		return c.do(ctx, http.MethodGet, peerURL, fmt.Sprintf("%s%s/%s/%s", pathLoan, patient, loan, name), nil, nil)
	})
}

func (t *Transport) servePlea(w http.ResponseWriter, r *http.Request) {
	select {
	case t.pleas <- struct{}{}:
		defer func() { <-t.pleas }()
	default:
		http.Error(w, "too many pleas at once", http.StatusServiceUnavailable)
		return
	}
	var plea repair.Plea
	if !readRequest(w, r, intoJSON(&plea)) {
		return
	}
	if plea.Kind != repair.Member && (plea.Kind != repair.State || plea.Member == 0) {
		http.Error(w, "the plea is for no kind of repair that this member knows", http.StatusBadRequest)
		return
	}
	answer, err := t.cfg.Local.Hear(r.Context(), plea)
	replyJSON(w, answer, err)
}

func (t *Transport) serveLoan(w http.ResponseWriter, r *http.Request) {
	patient, err := membership.ParseID(r.PathValue("patient"))
	if err != nil {
		refuse(w, err, http.StatusBadRequest)
		return
	}
	t.serveFile(w, r, patient)
}

// Beckon calls an address at which no member is listed, to show that the cluster is there.
// The greeting also tells a process that still has the former ID what has become of that.
func (t *Transport) Beckon(ctx context.Context, peerURL string, former membership.ID) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if resp, err := t.cfg.Client.do(ctx, http.MethodPost, peerURL, pathReport, t.raftHeader(former), strings.NewReader("{}")); err == nil {
		_ = resp.Body.Close()
	}
}
