package peer

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/history"
)

// A Witness decides which peers are of this member's history: see package history. Its methods are
// called concurrently, and must not block.
type Witness interface {
	Greet(to membership.ID) *history.Greeting
	// Meet is given the greeting of every request and answer, or nil. An error refuses that one.
	Meet(peer membership.ID, g *history.Greeting) error
	// Tried reports a request to a peer that has failed.
	Tried(peer membership.ID)
	// Foreign reports that a peer's own address has answered from another cluster or history.
	Foreign(peer membership.ID, why error)
	// Mistaken is given the greeting of a request that was meant for another member, or for one of another cluster.
	Mistaken(wanted membership.ID, g *history.Greeting)
	// While Newborn, each peer's list of members goes to Listed before anything else of that peer's.
	Newborn() bool
	Listed([]membership.Member) error
	Reported(from membership.ID, r history.Report)
	// Alone means that this member is its whole cluster, so that it has no peer to serve.
	Alone() bool
}

// meet shows the Witness the greeting in the header of a peer's request or answer.
func (t *Transport) meet(ctx context.Context, id membership.ID, header http.Header) (greets bool, _ error) {
	g, err := history.ParseGreeting(header.Get(headerGreeting))
	if err == nil && g != nil && g.From != id {
		err = errWrongAddressee
	}
	if l := t.link(id); err == nil && l != nil && t.cfg.Witness.Newborn() && !l.listed.Load() {
		if err := l.showMembers(ctx); err != nil {
			return false, err
		}
	}
	if err == nil {
		err = t.cfg.Witness.Meet(id, g)
	}
	if err != nil {
		t.log.warn(logRefusedPeer, id, err)
	}
	return g != nil, err
}

// checkAddressee shows the Witness a request that has come to this address for somebody else.
func (t *Transport) checkAddressee(header http.Header) {
	wanted, err := membership.ParseID(header.Get(headerTo))
	if err != nil || wanted == t.cfg.ID && header.Get(headerCluster) == t.cfg.ClusterID.String() {
		return
	}
	if g, _ := history.ParseGreeting(header.Get(headerGreeting)); g != nil {
		t.cfg.Witness.Mistaken(wanted, g)
	}
}

func (l *link) meet(ctx context.Context, answer http.Header) error {
	greets, err := l.t.meet(ctx, l.id, answer)
	if l.greets.Store(greets); errors.Is(err, history.ErrOtherHistory) {
		l.t.cfg.Witness.Foreign(l.id, err)
	}
	return err
}

// showMembers fetches the peer's list of members for the Witness.
func (l *link) showMembers(ctx context.Context) error {
	l.mu.Lock()
	urls := l.urls
	l.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, streamPatience)
	defer cancel()
	err := errNoURL
	for _, url := range urls {
		var view View
		if view, err = l.t.cfg.Client.Members(ctx, url); err == nil && view.Cluster != l.t.cfg.ClusterID {
			err = rpctypes.ErrGRPCClusterIDMismatch
		}
		if err == nil {
			err = l.t.cfg.Witness.Listed(view.Members)
			l.listed.Store(err == nil)
			break
		}
	}
	return err
}

// refused learns what it can from a refusal, whose greeting may be just what shows this member unfit.
// A member of another history may have removed one with this ID, and that must not stop this one.
func (l *link) refused(r *refusal) {
	var err error
	if g, _ := history.ParseGreeting(r.greeting); g != nil && g.From == l.id {
		err = l.t.cfg.Witness.Meet(l.id, g)
	}
	if errors.Is(r.cause(), rpctypes.ErrGRPCClusterIDMismatch) {
		l.t.cfg.Witness.Foreign(l.id, fmt.Errorf("cluster ID mismatch: this member is of cluster %s, and the peer of cluster %.20q", l.t.cfg.ClusterID, r.cluster))
	} else if errors.Is(err, history.ErrOtherHistory) {
		l.t.cfg.Witness.Foreign(l.id, err)
	}
	// A member that is unfit may have been removed by its own repair. If an operator did it, the repair finds that out.
	if !r.saysRemoved() || errors.Is(err, history.ErrOtherHistory) || errors.Is(err, history.ErrUnfit) {
		return
	}
	// A peer with a new past has been forced into a cluster of its own. The members that it dropped
	// may still be a quorum, and must not acknowledge writes in the seconds that a clean stop takes.
	if errors.Is(err, history.ErrPeerUnfit) {
		l.t.dropped.Store(true)
	}
	l.t.removed()
}

// Report sends a report to a peer that greets, in place of any that has not left yet. It never blocks.
func (t *Transport) Report(to membership.ID, r history.Report) {
	if l := t.link(to); l != nil && l.greets.Load() {
		l.report.Store(&r)
		l.reportDue.Ring()
	}
}

func (l *link) sendReports() {
	for {
		select {
		case <-l.reportDue:
		case <-l.ctx.Done():
			return
		}
		body, _ := json.Marshal(l.report.Load()) // numbers always encode
		ctx, cancel := context.WithTimeout(l.ctx, streamPatience)
		if resp, err := l.do(ctx, http.MethodPost, pathReport, bytes.NewReader(body)); err == nil {
			_ = resp.Body.Close() // a report that is lost is made good by the next
		}
		cancel()
	}
}

func (t *Transport) serveReport(w http.ResponseWriter, r *http.Request, sender membership.ID) {
	var report history.Report
	if readRequest(w, r, intoJSON(&report)) {
		t.cfg.Witness.Reported(sender, report)
		w.WriteHeader(http.StatusNoContent)
	}
}
