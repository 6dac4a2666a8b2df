package peer

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/etcdversion"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/pb/leasepb"
)

// Handler serves every peer path. Its server must speak HTTP/1.1, and set neither ReadTimeout nor
// WriteTimeout, since a snapshot takes as long as it takes.
func (t *Transport) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST "+pathRaft, t.fromPeer(t.serveMessage))
	mux.Handle("POST "+pathSnapshot, t.fromPeer(t.serveSnapshot))
	for _, kind := range []streamKind{controlStream, entryStream} {
		mux.Handle("GET "+kind.path()+"{id}", t.fromPeer(func(w http.ResponseWriter, r *http.Request, sender membership.ID) {
			t.serveStream(w, r, sender, kind)
		}))
	}
	mux.Handle("POST "+pathOffer+"{id}", t.fromPeer(t.serveOffer))
	mux.Handle("GET "+pathCheckpoint+"{id}/{name}", t.fromPeer(t.serveFile))
	mux.Handle("POST "+pathReport, t.fromPeer(t.serveReport))
	mux.Handle("POST "+pathRenewAll, t.fromPeer(t.serveRenewAll))
	mux.HandleFunc("POST "+pathPlea, t.servePlea)
	mux.HandleFunc("GET "+pathLoan+"{patient}/{id}/{name}", t.serveLoan)
	mux.HandleFunc("GET "+pathProbe, t.serveProbe)
	mux.HandleFunc("GET "+pathVersion, t.serveVersion)
	mux.HandleFunc("GET "+pathMembers, t.serveMembers)
	mux.HandleFunc("GET "+pathHashKV, t.unlessAlone(t.serveHashKV))
	mux.HandleFunc("GET "+pathDowngrade, t.serveDowngrade)
	mux.HandleFunc("POST "+pathPromote+"{id}", t.unlessAlone(t.servePromote))
	mux.HandleFunc("POST "+pathRenew, t.unlessAlone(t.serveRenew))
	mux.HandleFunc("POST "+pathTimeToLive, t.unlessAlone(t.serveTimeToLive))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set(headerCluster, t.cfg.ClusterID.String())
		w.Header().Set(headerVersion, etcdversion.Server) // without it, etcd does not even read a stream's status
		if t.ctx.Err() != nil {
			refuse(w, rpctypes.ErrGRPCStopped, http.StatusServiceUnavailable)
			return
		}
		mux.ServeHTTP(w, r)
	})
}

var errAlone = errors.New("this member has no peers")

// unlessAlone guards the calls that do not say which member makes them.
func (t *Transport) unlessAlone(serve http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if t.cfg.Witness.Alone() {
			refuse(w, errAlone, http.StatusNotFound)
			return
		}
		serve(w, r)
	}
}

// fromPeer lets through the requests of this cluster's other members.
func (t *Transport) fromPeer(serve func(w http.ResponseWriter, r *http.Request, sender membership.ID)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		sender, err := membership.ParseID(r.Header.Get(headerFrom))
		if err != nil || !isMemberID(uint64(sender)) {
			http.Error(w, headerFrom+" does not name a member", http.StatusBadRequest)
			return
		}
		t.checkAddressee(r.Header)
		if err := t.checkRaftHeader(r.Header); err != nil {
			t.log.warn(logRefusedPeer, sender, t.explain(err, r.Header))
			refuse(w, err, http.StatusPreconditionFailed)
			return
		}
		w.Header().Set(headerGreeting, t.cfg.Witness.Greet(sender).String())
		if t.cfg.Local.IsRemoved(sender) {
			status := http.StatusForbidden
			if r.Method == http.MethodGet {
				status = http.StatusGone
			}
			http.Error(w, errRemoved.Error(), status)
			return
		}
		if _, err := t.meet(r.Context(), sender, r.Header); err != nil {
			refuse(w, err, http.StatusPreconditionFailed)
			return
		}
		if t.cfg.Witness.Alone() {
			refuse(w, errAlone, http.StatusNotFound)
			return
		}
		t.learn(sender, r.Header.Get(headerPeerURLs))
		serve(w, r, sender)
	}
}

// serveStream takes the connection over from the HTTP server, so that a batch is one plain write.
func (t *Transport) serveStream(w http.ResponseWriter, r *http.Request, sender membership.ID, kind streamKind) {
	l := t.link(sender)
	if l == nil || !l.admitted.Load() || r.PathValue("id") != sender.String() {
		http.Error(w, "error sender not found", http.StatusNotFound)
		return
	}
	if r.Header.Get(headerTo) != t.cfg.ID.String() {
		t.log.warn(markerOtherAddressee, sender, errWrongAddressee)
		refuse(w, errWrongAddressee, http.StatusPreconditionFailed)
		return
	}
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		http.Error(w, "a stream needs HTTP/1.1", http.StatusHTTPVersionNotSupported)
		return
	}
	_, err = fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nConnection: close\r\n%s: %s\r\n%s: %s\r\n%s: %s\r\n\r\n",
		headerCluster, t.cfg.ClusterID, headerVersion, etcdversion.Server, headerGreeting, w.Header().Get(headerGreeting))
	if err != nil {
		hangUp(conn)
		return
	}
	l.queues[kind].serve(conn)
}

func (t *Transport) serveMessage(w http.ResponseWriter, r *http.Request, sender membership.ID) {
	counters := t.metrics.counters(t.label(sender))
	fail := func(err error, status int) {
		counters.receiveFailures.Inc()
		refuse(w, err, status)
	}
	b, err := io.ReadAll(http.MaxBytesReader(w, io.NopCloser(patientBody(r.Context(), w, r, streamPatience)), maxMessageBytes))
	counters.received.Add(float64(len(b)))
	if err != nil {
		fail(err, http.StatusBadRequest)
		return
	}
	m, err := unmarshal(b)
	if err == nil {
		err = t.accept(m, sender, false)
	}
	if err != nil {
		fail(err, http.StatusBadRequest)
		return
	}
	if err := t.cfg.Local.Step(r.Context(), sender, m); err != nil {
		fail(err, http.StatusServiceUnavailable)
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

// label returns the ID under which to count a sender. Strangers share zero, which bounds the series.
func (t *Transport) label(sender membership.ID) membership.ID {
	if t.link(sender) == nil {
		return 0
	}
	return sender
}

// patientBody returns a request's body, whose reads fail once ctx has ended or the sender has been
// silent for the given time.
func patientBody(ctx context.Context, w http.ResponseWriter, r *http.Request, patience time.Duration) io.Reader {
	control := http.NewResponseController(w)
	return readerFunc(func(p []byte) (int, error) {
		if err := control.SetReadDeadline(time.Now().Add(patience)); err != nil {
			return 0, err
		}
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		n, err := r.Body.Read(p)
		if errors.Is(err, io.EOF) {
			_ = control.SetReadDeadline(time.Time{}) // or it would end the request while that is being answered
		}
		return n, err
	})
}

// readRequest decodes a short request, or refuses it and returns false.
func readRequest(w http.ResponseWriter, r *http.Request, decode func([]byte) error) bool {
	b, err := io.ReadAll(http.MaxBytesReader(w, io.NopCloser(patientBody(r.Context(), w, r, streamPatience)), maxSmallBody))
	if err == nil {
		err = decode(b)
	}
	if err != nil {
		http.Error(w, "read the request: "+err.Error(), http.StatusBadRequest)
	}
	return err == nil
}

func reply(w http.ResponseWriter, contentType string, body []byte, err error) {
	if err != nil {
		refuse(w, err, http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", contentType)
	_, _ = w.Write(body) // the caller has gone
}

func replyJSON[T any](w http.ResponseWriter, v T, failure error) {
	b, err := json.Marshal(v)
	reply(w, "application/json", b, cmp.Or(failure, err))
}

func replyProto(w http.ResponseWriter, m proto.Message, failure error) {
	b, err := proto.Marshal(m)
	reply(w, "application/protobuf", b, cmp.Or(failure, err))
}

func (t *Transport) serveProbe(w http.ResponseWriter, r *http.Request) {
	if sender, err := membership.ParseID(r.Header.Get(headerFrom)); err == nil {
		w.Header().Set(headerGreeting, t.cfg.Witness.Greet(sender).String())
	}
	type health struct {
		OK  bool
		Now time.Time
	}
	replyJSON(w, health{true, time.Now()}, nil)
}

func (t *Transport) serveVersion(w http.ResponseWriter, _ *http.Request) {
	replyJSON(w, etcdversion.Versions(t.cfg.Local.ClusterVersion()), nil)
}

func (t *Transport) serveMembers(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set(headerHistory, t.cfg.HistoryID.String())
	replyJSON(w, append([]membership.Member{}, t.cfg.Local.Members()...), nil)
}

func (t *Transport) serveHashKV(w http.ResponseWriter, r *http.Request) {
	if cluster := r.Header.Get(headerCluster); cluster != "" && cluster != t.cfg.ClusterID.String() {
		refuse(w, rpctypes.ErrGRPCClusterIDMismatch, http.StatusPreconditionFailed)
		return
	}
	var req pb.HashKVRequest
	if readRequest(w, r, intoJSON(&req)) {
		resp, err := t.cfg.Local.HashKV(r.Context(), req.Revision)
		if resp != nil && resp.Header == nil {
			resp.Header = &pb.ResponseHeader{} // etcd relies on there being one
		}
		replyJSON(w, resp, err)
	}
}

func (t *Transport) serveDowngrade(w http.ResponseWriter, r *http.Request) {
	enabled, err := t.cfg.Local.DowngradeEnabled(r.Context())
	reply(w, "text/plain", strconv.AppendBool(nil, enabled), err)
}

func (t *Transport) servePromote(w http.ResponseWriter, r *http.Request) {
	id, err := strconv.ParseUint(r.PathValue("id"), 10, 64)
	if err != nil {
		refuse(w, rpctypes.ErrGRPCMemberNotFound, http.StatusNotFound)
		return
	}
	members, err := t.cfg.Local.Promote(r.Context(), membership.ID(id), r.Header.Get("Authorization"))
	replyJSON(w, members, err)
}

func (t *Transport) serveTimeToLive(w http.ResponseWriter, r *http.Request) {
	var req leasepb.LeaseInternalRequest
	if readRequest(w, r, intoProto(&req)) {
		resp, err := t.cfg.Local.LeaseTimeToLive(r.Context(), cmp.Or(req.LeaseTimeToLiveRequest, &pb.LeaseTimeToLiveRequest{}))
		if resp != nil && resp.Header == nil {
			resp.Header = &pb.ResponseHeader{} // etcd panics without one
		}
		replyProto(w, &leasepb.LeaseInternalResponse{LeaseTimeToLiveResponse: resp}, err)
	}
}
