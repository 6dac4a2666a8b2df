package sim

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/plinthdb/plinth/internal/backup/archive"
	"github.com/plinthdb/plinth/internal/backup/bucket"
	"github.com/plinthdb/plinth/internal/backup/upload"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/replication/node"
)

// A destination is a bucket that goes down for a while, and may store an object but lose the answer.
type destination struct {
	bucket.Memory
	c            *cluster
	downUntil    millis
	flaky        float64
	journalBytes int
	retention    time.Duration
}

var errDown = errors.New("the destination is down")

func (d *destination) Put(ctx context.Context, name string, body io.Reader) error {
	if d.downUntil > d.c.now {
		return errDown
	}
	must(d.Memory.Put(ctx, name, body))
	if d.c.chance(d.flaky) {
		d.downUntil = d.c.now + d.c.upTo(oneOf(d.c.rng, 0, 2*second, 10*second))
		return errDown
	}
	return nil
}

func (d *destination) Delete(ctx context.Context, name string) error {
	if d.c.chance(d.flaky) {
		return errDown
	}
	d.c.seen["object dropped"]++
	return d.Memory.Delete(ctx, name)
}

// backedUp is a process as the uploader sees it. Its barrier cannot wait, so it fails where a real one would.
type backedUp struct{ *process }

func (b backedUp) Barrier(context.Context) error {
	if int(b.Applied().Index) < len(b.c.history.entries) {
		return errDown
	}
	return nil
}

// newUploader returns the recorder for the process's node.
func (p *process) newUploader() node.Recorder {
	c := p.c
	if !c.backup {
		return nil
	}
	if c.destination == nil {
		c.destination = &destination{c: c, flaky: oneOf(c.rng, 0, 0.2), journalBytes: oneOf(c.rng, 2<<10, 8<<10, 1<<20), retention: oneOf(c.rng, 2*time.Second, time.Hour)}
	}
	d := c.destination
	p.uploader = upload.New(upload.Config{
		Archive: archive.Archive{Bucket: d}, Member: backedUp{p}, Journal: upload.NewJournal(d.journalBytes, c.clock),
		Retention: d.retention, Random: c.rng.Uint64, Logger: slog.New(slog.DiscardHandler),
	})
	return p.uploader.Journal
}

func (p *process) runUploader() {
	step := func(do func(context.Context, time.Time) error) {
		p.every(tick, &p.backendStalled, func() {
			if !p.ready {
				return
			}
			gaps := p.uploader.Counts.Gaps.Load()
			if err := do(context.Background(), p.c.clock()); !errors.Is(err, errDown) {
				must(err)
			}
			p.c.seen["gap in the backup"] += int(p.uploader.Counts.Gaps.Load() - gaps)
		})
	}
	if p.uploader != nil {
		step(func(ctx context.Context, now time.Time) error {
			_, err := p.uploader.SaveChanges(ctx, now)
			return err
		})
		step(p.uploader.Maintain)
	}
}

// checkBackup restores every revision that the backup claims to hold.
func (c *cluster) checkBackup() {
	ctx, h := context.Background(), &c.history
	timelines, err := archive.Archive{Bucket: c.destination}.Timelines(ctx)
	must(err)
	for _, t := range timelines {
		whole, gaps := t.Stretches()
		faults, err := t.Verify(ctx, func(float64) {})
		if must(err); len(faults) != len(gaps) {
			failf("the backup has faults: %v", faults)
		}
		for _, s := range whole {
			for rev := s.From.Rev; rev <= s.To.Rev; rev += 1 + keyspace.Revision(c.upTo(6)) {
				c.checkRestore(t, archive.Target{Rev: rev}, rev)
			}
		}
		if slices.ContainsFunc(t.Changes, func(o archive.Object) bool { return o.Kind == archive.Bridge }) {
			c.seen["bridge"]++
		}
		if len(whole) > 1 && c.seen["gap in the backup"] == 0 {
			failf("the backup has gaps that no member reported: %+v", gaps)
		}
	}
	newest := timelines[len(timelines)-1]
	c.seen["timeline"] += len(timelines)
	c.checkRestore(newest, archive.Target{}, h.rev())
}

func (c *cluster) checkRestore(t *archive.Timeline, target archive.Target, rev keyspace.Revision) {
	plans, err := t.Plans(target)
	must(err)
	var got revision
	var reached archive.Point
	leases := map[int64]bool{0: true}
	for row, err := range oneOf(c.rng, plans...).Rows(context.Background(), &reached) {
		must(err)
		switch row.Bucket {
		case schema.BucketLease:
			id, _ := schema.ParseUint64(row.Key)
			leases[int64(id)] = true
		case schema.BucketKey:
			kv, err := keyspace.ParseKeyValue(row.Value)
			must(err)
			key := keyNumber(kv.Key)
			got.values[key], got.mods[key], got.leases[key] = string(kv.Value), kv.Mod, kv.Lease
		default:
		}
	}
	if want := &c.history.revisions[rev]; reached.Rev != rev || got.values != want.values || got.mods != want.mods || got.leases != want.leases {
		failf("a restore of %+v holds %.20q, changed at %v, which is not revision %d", target, got.values, got.mods, rev)
	}
	if slices.ContainsFunc(got.leases[:], func(id int64) bool { return !leases[id] }) {
		failf("a restore of %+v has a key without its lease", target)
	}
	c.seen["restore"]++
}

func TestSeedsWithABackup(t *testing.T) {
	first, count := *firstSeed, max(*seedCount/3, 1)
	if *onlySeed != 0 {
		first, count = *onlySeed, 1
	}
	seen := map[string]int{}
	for seed := first; seed < first+count; seed++ {
		// Two collections empty the pool of decompressors, whose channels belong to the last seed's bubble.
		runtime.GC()
		runtime.GC()
		c, err := simulate(t, seed, func(rng *rand.Rand) settings {
			s := anySettings(rng)
			s.backup = true
			return s
		}, func(c *cluster) {
			if troubleThenHeal(c); c.leader() == nil {
				return
			}
			c.destination.flaky, c.destination.downUntil = 0, 0
			c.expect("the backup to catch up", 30*second, func() bool {
				leader := c.leader()
				return leader != nil && leader.process.KV.View().Rev == c.history.rev() && leader.process.uploader.Unsaved(c.clock().Add(time.Second)) == 0
			})
			c.checkBackup()
		})
		if err != nil {
			t.Fatalf("seed %d fails %v\nreplay it: go test -tags audit ./internal/sim -run TestSeedsWithABackup -seed %d -events", seed, err, seed)
		}
		for what, n := range c.seen {
			seen[what] += n
		}
	}
	for _, what := range []string{"timeline", "restore", "bridge", "gap in the backup", "object dropped"} {
		if t.Logf("%9d %s", seen[what], what); seen[what] == 0 && count >= 30 {
			t.Errorf("no seed reached this: %s", what)
		}
	}
}
