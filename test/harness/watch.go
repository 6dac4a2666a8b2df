package harness

import (
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// A Watcher is one watch on a stream of its own.
type Watcher struct {
	stream    pb.Watch_WatchClient
	responses chan *pb.WatchResponse
	Close     context.CancelFunc
	promised  int64 // no event at or before this revision may follow
}

var progressRequest = &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}

// OpenWatch returns once the member has created the watch.
func (m *Member) OpenWatch(r *pb.WatchCreateRequest) (_ *Watcher, err error) {
	ctx, cancel := context.WithCancel(m.cluster.t.Context())
	w := &Watcher{responses: make(chan *pb.WatchResponse, 1<<14), Close: cancel}
	defer time.AfterFunc(Patience, cancel).Stop()
	defer func() {
		if err != nil {
			cancel()
		}
	}()
	if w.stream, err = m.Watch(ctx); err != nil {
		return nil, err
	}
	if err = w.stream.Send(CreateWatch(r)); err != nil {
		return nil, err
	}
	first, err := w.stream.Recv()
	if err != nil {
		return nil, err
	}
	if !first.Created || first.Canceled {
		return nil, fmt.Errorf("watch refused: %q", first.CancelReason)
	}
	go func() {
		defer close(w.responses)
		for {
			response, err := w.stream.Recv()
			if err != nil {
				return
			}
			select {
			case w.responses <- response:
			case <-ctx.Done():
			}
		}
	}()
	return w, nil
}

// Drain returns the events that arrive before a progress notification reaches revision.
func (w *Watcher) Drain(revision int64) (events []*mvccpb.Event, err error) {
	ask, giveUp := time.After(0), time.After(Patience)
	for {
		select {
		case <-ask:
			_ = w.stream.Send(progressRequest) // a broken stream shows in responses
			ask = time.After(10 * time.Millisecond)
		case <-giveUp:
			return events, fmt.Errorf("no progress notification reached revision %d", revision)
		case r, open := <-w.responses:
			switch {
			case !open:
				return events, errors.New("watch stream broke")
			case r.CompactRevision != 0:
				return events, fmt.Errorf("watch canceled by compaction at %d", r.CompactRevision)
			case r.Canceled:
				return events, fmt.Errorf("watch canceled: %q", r.CancelReason)
			case len(r.Events) == 0:
				w.promised = max(w.promised, r.Header.Revision)
				if r.Header.Revision >= revision {
					return events, nil
				}
			case r.Events[0].Kv.ModRevision <= w.promised:
				return events, fmt.Errorf("event at revision %d after the watch had passed %d", r.Events[0].Kv.ModRevision, w.promised)
			default:
				events = append(events, r.Events...)
				w.promised = events[len(events)-1].Kv.ModRevision
			}
		}
	}
}
