package cluster

import (
	"context"
	"time"

	"github.com/plinthdb/plinth/internal/replication/repair"
)

// Hear runs a repair.Hearing, and does for it what needs the network or the disk.
func (p forPeers) Hear(ctx context.Context, plea repair.Plea) (answer repair.Answer, err error) {
	if !p.config.Sponsors {
		return repair.Answer{Verdict: repair.Unable, Reason: "it has --self-repair=false", Members: p.Members()}, nil
	}
	hearing := p.sponsor.Hear(plea, p.findProof(ctx, plea))
	defer hearing.Close()
	err = p.replica.Await(ctx, func() (done bool) {
		answer, done = hearing.Step(time.Now())
		return done
	})
	if err == nil && answer.Verdict == repair.Fetch {
		answer.Loan, err = p.replica.LendState(ctx, plea.Member)
	}
	if err == nil && (answer.Verdict == repair.Fetch || answer.Verdict == repair.Join) {
		p.config.Logger.Warn("another member is repairing itself", "kind", plea.Kind, "remote-peer-name", plea.Name, "old-member-id", plea.Member, "new-member-id", plea.NewID)
	}
	return answer, err
}

// findProof returns the member's peer URL at which the plea's proof is shown, if there is one.
func (m *Participant) findProof(ctx context.Context, plea repair.Plea) string {
	for _, url := range m.sponsor.Addresses(plea) {
		attempt, cancel := context.WithTimeout(ctx, time.Second+m.config.ElectionTimeout)
		shown := m.config.Client.Shows(attempt, url, plea)
		if cancel(); shown {
			return url
		}
	}
	return ""
}

// beckon calls the members that are between two IDs: see repair.Awaited.
func (m *Participant) beckon(ctx context.Context) {
	for _, vacancy := range repair.Awaited(m.replica.Cluster().Membership, time.Now()) {
		for _, url := range vacancy.PeerURLs {
			m.transport.Beckon(ctx, url, vacancy.Last().ID)
		}
	}
}
