package peer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/membership"
)

// Between members that greet, a snapshot is a checkpoint: a set of files that has an ID. The leader
// offers it with a MsgSnap, and the receiver fetches the files, one request each. The leader repeats
// its offer until it is told the outcome. No connection lasts for the whole transfer, so one that
// breaks costs only the file that it carried. Fetching does not depend on how the ID was learnt.
const (
	pathOffer      = "/plinth/snapshot/"   // and the ID
	pathCheckpoint = "/plinth/checkpoint/" // and the ID, a slash and a file's name

	offerWait     = 2 * time.Second // for the outcome, before the answer is that there is none yet
	offerPatience = time.Minute     // with a receiver that does not answer
	filePatience  = 30 * time.Second
	fileChunk     = 256 << 10
)

// A Fetch opens a file of a peer's checkpoint. fs.ErrNotExist means that the peer does not have it.
type Fetch = func(ctx context.Context, name string) (io.ReadCloser, error)

// An outcome is the answer to an offer.
type outcome struct {
	Ended       bool   `json:"ended"`
	Failure     string `json:"failure,omitempty"`
	Unsupported bool   `json:"unsupported,omitempty"` // the receiver needs a database file instead
}

var errNotAPeer = errors.New("it is not a peer")

// TakesFiles asks a peer whether it knows of checkpoints.
func (t *Transport) TakesFiles(ctx context.Context, id membership.ID) (bool, error) {
	l := t.link(id)
	if l == nil {
		return false, errNotAPeer
	}
	ctx, cancel := context.WithTimeout(ctx, streamPatience)
	defer cancel()
	resp, err := l.do(ctx, http.MethodGet, pathProbe, nil)
	if err != nil {
		return false, err
	}
	return l.greets.Load(), resp.Body.Close()
}

// OfferFiles offers a MsgSnap whose state is a checkpoint of the Local's, and returns once the peer has
// installed it or given up. errors.ErrUnsupported means that SendSnapshot must be used instead.
func (t *Transport) OfferFiles(ctx context.Context, m *raftpb.Message, checkpoint membership.ID) (err error) {
	to := membership.ID(m.GetTo())
	l := t.link(to)
	if l == nil {
		return errNotAPeer
	}
	message, err := proto.Marshal(m)
	if err != nil {
		return err
	}
	done := t.metrics.snapshotsSent.begin(to)
	defer func() { done(err) }()
	for answered := time.Now(); ; {
		result, err := l.offer(ctx, checkpoint, message)
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			if time.Since(answered) > offerPatience || !l.sleep(redialInterval) {
				return err
			}
		case !result.Ended:
			answered = time.Now()
		case result.Unsupported:
			return fmt.Errorf("%.300q: %w", result.Failure, errors.ErrUnsupported)
		case result.Failure != "":
			return fmt.Errorf("the peer answered %.300q", result.Failure)
		default:
			return nil
		}
	}
}

func (l *link) offer(ctx context.Context, checkpoint membership.ID, message []byte) (result outcome, _ error) {
	ctx, cancel := context.WithTimeout(ctx, offerWait+streamPatience)
	defer cancel()
	resp, err := l.do(ctx, http.MethodPost, pathOffer+checkpoint.String(), bytes.NewReader(message))
	if err != nil {
		return result, err
	}
	defer func() { _ = resp.Body.Close() }()
	body, err := readBody(resp.Body, maxSmallBody)
	if err == nil {
		err = intoJSON(&result)(body)
	}
	return result, err
}

// An intake is the receiving of one checkpoint.
type intake struct {
	sender, checkpoint membership.ID
	term               uint64
	cancel             context.CancelCauseFunc
	ended              chan struct{}
	err                error // set before ended is closed
}

func (in *intake) hasEnded() bool {
	select {
	case <-in.ended:
		return true
	default:
		return false
	}
}

// intakes runs one intake at a time, and remembers the last for a sender that has missed its outcome.
type intakes struct {
	mu      sync.Mutex
	last    *intake
	running sync.WaitGroup
}

var errSuperseded = errors.New("a newer snapshot has been offered")

// supersede ends the intake under way, unless it is of a later term. It does not wait.
func (all *intakes) supersede(term uint64) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.last != nil && all.last.term <= term {
		all.last.cancel(errSuperseded)
	}
}

// wait is for after the transport's context has ended, when no intake can begin.
func (all *intakes) wait() {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.running.Wait()
}

// intakeFor returns the intake of a checkpoint, which it begins if need be, or nil while another is in the way.
func (t *Transport) intakeFor(l *link, checkpoint membership.ID, m *raftpb.Message) *intake {
	all := &t.intakes
	all.mu.Lock()
	defer all.mu.Unlock()
	switch last := all.last; {
	case t.ctx.Err() != nil:
		return nil
	case last == nil:
	case last.sender == l.id && last.checkpoint == checkpoint:
		return last
	case !last.hasEnded():
		if last.term <= m.GetTerm() {
			last.cancel(errSuperseded)
		}
		return nil
	}
	ctx, cancel := context.WithCancelCause(t.ctx)
	in := &intake{sender: l.id, checkpoint: checkpoint, term: m.GetTerm(), cancel: cancel, ended: make(chan struct{})}
	all.last = in
	all.running.Go(func() {
		defer close(in.ended)
		defer cancel(nil)
		done := t.metrics.snapshotsReceived.begin(l.id)
		in.err = t.cfg.Local.ReceiveFiles(ctx, l.id, m, l.fetcher(checkpoint))
		if done(in.err); in.err != nil {
			l.counters.receiveFailures.Inc()
			t.log.warn("could not receive a snapshot", l.id, in.err)
		}
	})
	return in
}

func (t *Transport) serveOffer(w http.ResponseWriter, r *http.Request, sender membership.ID) {
	var m *raftpb.Message
	checkpoint, err := membership.ParseID(r.PathValue("id"))
	if err == nil {
		var body []byte
		body, err = readBody(patientBody(r.Context(), w, r, streamPatience), maxMembersBody)
		if err == nil {
			m, err = unmarshal(body)
		}
	}
	if err == nil {
		err = t.accept(m, sender, true)
	}
	l := t.link(sender)
	if err == nil && l == nil {
		err = errNoURL
	}
	if err != nil {
		refuse(w, err, http.StatusBadRequest)
		return
	}
	in := t.intakeFor(l, checkpoint, m)
	if in == nil {
		http.Error(w, "another snapshot is being received", http.StatusServiceUnavailable)
		return
	}
	var result outcome
	select {
	case <-in.ended:
		if result.Ended = true; in.err != nil {
			result.Failure, result.Unsupported = in.err.Error(), errors.Is(in.err, errors.ErrUnsupported)
		}
	case <-time.After(offerWait):
	case <-r.Context().Done():
	}
	replyJSON(w, result, nil)
}

// errNoSuchFile is recognised by its text, since a bare 404 may come from a proxy.
var errNoSuchFile = errors.New("no such checkpoint or file")

func (l *link) fetcher(checkpoint membership.ID) Fetch {
	return fetcher(l.counters.received, func(ctx context.Context, name string) (*http.Response, error) {
		return l.do(ctx, http.MethodGet, pathCheckpoint+checkpoint.String()+"/"+name, nil)
	})
}

// fetcher returns the Fetch that asks for each file with get, and counts the bytes in received unless that is nil.
func fetcher(received prometheus.Counter, get func(ctx context.Context, name string) (*http.Response, error)) Fetch {
	return func(ctx context.Context, name string) (io.ReadCloser, error) {
		ctx, cancel := context.WithCancel(ctx)
		body := &fetchedFile{received: received, cancel: cancel, watchdog: time.AfterFunc(filePatience, cancel)}
		resp, err := get(ctx, name) //nolint:bodyclose // fetchedFile.Close does
		body.watchdog.Stop()
		if err == nil {
			body.from = resp.Body
			return body, nil
		}
		cancel()
		if r, ok := errors.AsType[*refusal](err); ok && r.text == errNoSuchFile.Error() {
			return nil, fmt.Errorf("the peer has given the snapshot up: %w", fs.ErrNotExist)
		}
		return nil, errors.New(err.Error()) // a missing Unix socket is an fs.ErrNotExist too
	}
}

// A fetchedFile is the body of an answer, whose reads fail once the peer has been silent for filePatience.
type fetchedFile struct {
	received prometheus.Counter
	from     io.ReadCloser
	cancel   context.CancelFunc
	watchdog *time.Timer // runs only during reads: a slow disk here is not the peer's fault
}

func (f *fetchedFile) Read(p []byte) (int, error) {
	f.watchdog.Reset(filePatience)
	defer f.watchdog.Stop()
	n, err := f.from.Read(p)
	if f.received != nil {
		f.received.Add(float64(n))
	}
	return n, err
}

func (f *fetchedFile) Close() error {
	defer f.cancel()
	return f.from.Close()
}

func (t *Transport) serveFile(w http.ResponseWriter, r *http.Request, sender membership.ID) {
	checkpoint, err := membership.ParseID(r.PathValue("id"))
	if err != nil {
		refuse(w, err, http.StatusBadRequest)
		return
	}
	file, err := t.cfg.Local.OpenFile(sender, checkpoint, r.PathValue("name"))
	if errors.Is(err, fs.ErrNotExist) {
		refuse(w, errNoSuchFile, http.StatusNotFound)
		return
	} else if err != nil {
		refuse(w, err, http.StatusInternalServerError)
		return
	}
	defer func() { _ = file.Close() }()
	control, counters := http.NewResponseController(w), t.metrics.counters(t.label(sender))
	defer t.onClose(func() { _ = control.SetWriteDeadline(time.Now()) })()
	w.Header().Set("Content-Type", "application/octet-stream")
	for chunk := make([]byte, fileChunk); err == nil; {
		var n int
		n, err = file.Read(chunk)
		// In this order, a Close either is seen here or comes after the deadline has been set.
		if control.SetWriteDeadline(time.Now().Add(filePatience)) != nil || t.ctx.Err() != nil {
			panic(http.ErrAbortHandler)
		}
		if _, err := w.Write(chunk[:n]); err != nil {
			return
		}
		counters.sent.Add(float64(n))
	}
	if !errors.Is(err, io.EOF) {
		panic(http.ErrAbortHandler) // breaks the answer off, so that the peer asks again
	}
}

// onClose calls interrupt if the transport closes before release is called. A handler defers
// release, which waits for interrupt, since nothing may use a ResponseWriter after its handler.
func (t *Transport) onClose(interrupt func()) (release func()) {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(t.ctx, func() {
		defer close(interrupted)
		interrupt()
	})
	return func() {
		if !stop() {
			<-interrupted
		}
	}
}
