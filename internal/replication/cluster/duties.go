package cluster

import (
	"context"
	"sync"
	"time"
)

// Arrive returns once this member has caught up with its cluster, and may serve clients.
func (m *Participant) Arrive(ctx context.Context) error {
	err := m.replica.AwaitArrival(ctx)
	if err == nil && m.replica.Alone() {
		m.decideVersion(ctx) // so that the first client sees one
	}
	return err
}

// Run does those of a member's duties that need the others' answers, until ctx ends.
func (m *Participant) Run(ctx context.Context) {
	var running sync.WaitGroup
	every := func(interval time.Duration, duty func(context.Context)) {
		if interval <= 0 {
			return
		}
		running.Go(func() {
			ticker := time.NewTicker(interval)
			defer ticker.Stop()
			for {
				select {
				case <-ticker.C:
					duty(ctx)
				case <-ctx.Done():
					return
				}
			}
		})
	}
	every(m.config.ElectionTimeout/2, m.decideVersion)
	every(m.config.Heartbeat, m.newJudge().run)
	every(2*m.config.Heartbeat, m.beckon)
	every(2*m.config.ElectionTimeout, m.restoreLearnerMarks)
	every(m.config.HashCheckEvery, m.checkCurrentHashes)
	every(m.config.CompactionCheckEvery, m.compactionCheck())
	running.Wait()
}
