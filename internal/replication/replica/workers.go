package replica

import (
	"errors"
	"runtime"
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/node"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

const (
	// slowSync is the duration past which etcd logs a sync too.
	slowSync = time.Second
	// gatherFor lets batches pile up, so that a trickle of writes does not pay for one commit each.
	gatherFor = 20 * time.Millisecond
	// spareAfter lets a start's own few syncs go ahead of the making of the log's first spare segment.
	spareAfter = 50 * time.Millisecond
	// crowd is the number of waiting proposals past which more are likely to be on their way.
	crowd = 16
)

// host is the replica as its node sees it.
type host struct{ *Replica }

func (h host) Wake(w node.Worker)                        { h.bells[w].Ring() }
func (h host) Report(to membership.ID, r history.Report) { h.network.Report(to, r) }
func (h host) ClusterChanged(c *machine.Cluster)         { h.network.ClusterChanged(c) }

func (h host) Send(m *raftpb.Message) {
	if m.GetType() == raftpb.MsgSnap {
		h.running.Go(func() { h.sendSnapshot(m) })
	} else {
		h.network.Send(m)
	}
}

func (h host) Retire(old node.Backend, generation wal.Generation) {
	h.running.Go(func() {
		h.KV.FinishAll()
		if err := errors.Join(old.Close(), files(h).RemoveBackend(generation)); err != nil {
			h.config.Logger.Warn("cannot remove the replaced backend", "error", err)
		}
	})
}

func (r *Replica) runLoop() {
	ticker := time.NewTicker(r.config.Heartbeat)
	defer ticker.Stop()
	defer r.Stop()
	var messages []*raftpb.Message
	for {
		var ticked bool
		var now time.Time // only a tick needs it
		select {
		case m := <-r.messages:
			messages = append(messages, m)
		case <-r.bells[node.Loop]:
		case <-ticker.C:
			ticked, now = true, time.Now()
		case <-r.ctx.Done():
		}
		if r.ctx.Err() != nil {
			return
		}
		if r.Pending() > crowd {
			// A wake-up runs next, ahead of handlers that are about to propose. Letting them go first
			// doubles a busy member's batches, and costs nothing if no goroutine is waiting to run.
			runtime.Gosched()
		}
		for range len(r.messages) {
			messages = append(messages, <-r.messages)
		}
		r.noteTurn()
		r.Turn(now, ticked, messages)
		clear(messages)
		messages = messages[:0]
	}
}

// sleep waits for a worker's bell or for timer, which may be nil. It reports whether the timer rang,
// and whether the replica still runs.
func (r *Replica) sleep(w node.Worker, timer <-chan time.Time) (timed, running bool) {
	select {
	case <-r.bells[w]:
	case <-timer:
		timed = true
	case <-r.ctx.Done():
	}
	return timed, r.ctx.Err() == nil
}

func (r *Replica) runLogWriter() error {
	for {
		if _, running := r.sleep(node.LogWriter, nil); !running {
			return nil
		}
		began := time.Now()
		r.noteSync()
		wrote, err := r.WriteLog()
		r.noteSynced()
		if err != nil {
			return err
		}
		took := time.Since(began)
		if wrote {
			r.metrics.logSync.Observe(took.Seconds())
		}
		if took > slowSync {
			r.config.Logger.Warn("slow fdatasync", "took", took, "expected-duration", slowSync)
		}
	}
}

// drain calls a step until it has nothing more to do.
func (r *Replica) drain(step func(now time.Time) (worked bool, _ error)) (err error) {
	for worked := true; worked && err == nil && r.ctx.Err() == nil; {
		worked, err = step(time.Now())
	}
	return err
}

func (r *Replica) runApplier() error {
	idle := time.NewTicker(time.Second)
	defer idle.Stop()
	for {
		timed, running := r.sleep(node.Applier, idle.C)
		if !running {
			return nil
		} else if timed {
			r.Tidy()
		}
		if err := r.drain(r.apply); err != nil {
			return err
		}
	}
}

func (r *Replica) apply(now time.Time) (worked bool, _ error) {
	r.noteApply()
	return r.Apply(now)
}

func (r *Replica) runWriteBehind() (err error) {
	for waiting := false; err == nil; waiting, err = r.WriteBehind() {
		if !waiting {
			r.sleep(node.Writer, nil)
		}
		select {
		case <-time.After(gatherFor):
		case <-r.ctx.Done():
			return nil
		}
	}
	return err
}

func (r *Replica) runFlusher() error {
	ticker := time.NewTicker(node.FlushEvery)
	defer ticker.Stop()
	for {
		periodic, running := r.sleep(node.Flusher, ticker.C)
		if !running {
			return nil
		}
		began := time.Now()
		if flushed, err := r.Flush(began, periodic); err != nil {
			return err
		} else if flushed {
			r.metrics.backendFlush.Observe(time.Since(began).Seconds())
		}
	}
}

func (r *Replica) runPurger() error {
	for {
		if _, running := r.sleep(node.Purger, nil); !running {
			return nil
		}
		if err := r.drain(r.Purge); err != nil {
			return err
		}
	}
}

func (r *Replica) runDuties() {
	ticker := time.NewTicker(r.config.Heartbeat)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			r.Duties(time.Now())
		case <-r.ctx.Done():
			return
		}
	}
}

func (r *Replica) runWarmUp() error {
	const bytesPerStep = 4 << 20
	ticker := time.NewTicker(r.config.Heartbeat)
	defer ticker.Stop()
	for {
		if err := r.drain(func(time.Time) (bool, error) { return r.KV.WarmUp(bytesPerStep) }); err != nil {
			return err
		}
		select {
		case <-ticker.C:
		case <-r.ctx.Done():
			return nil
		}
	}
}
