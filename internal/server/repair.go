package server

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/peer"
	"github.com/plinthdb/plinth/internal/replication/repair"
	"github.com/plinthdb/plinth/internal/replication/replica"
	"github.com/plinthdb/plinth/internal/storage/datadir"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

const (
	// pleaTimeout leaves a sponsor the time for two changes of membership, or for a flush of its backend.
	pleaTimeout = time.Minute
	// remindEvery is how often a repair that waits for the same thing says so again.
	remindEvery = 30 * time.Second
	// roundsBetweenLooksMax bounds how long a log that has come back goes unnoticed. A round takes half an election timeout.
	roundsBetweenLooksMax = 16
)

func (s *Server) patient(ledger *repair.Ledger) *repair.Patient {
	return &repair.Patient{
		Ledger: ledger, Self: s.self(), Secret: [2]uint64{rand.Uint64(), rand.Uint64()}, DrawID: func() membership.ID { return membership.ID(rand.Uint64()) },
	}
}

// repairIfDue returns once the directory holds sound files, as far as is known. For a member that
// has just been given a new ID, it returns the others.
func (s *Server) repairIfDue(ctx context.Context) (remotes []membership.Member, _ error) {
	file := &ledgerFile{dir: s.dir}
	ledger, damage, err := file.load()
	if err != nil {
		return nil, err
	} else if damage != nil {
		s.log.Warn("the ledger of repairs is damaged, and starts anew", "path", s.dir.LedgerPath(), "error", damage)
	}
	s.ledger = file
	if err := s.review(&ledger); err != nil || !ledger.Due() {
		return nil, err
	}
	if s.forcing() {
		ledger.Case = nil
		return nil, s.ledger.save(ledger)
	}
	if !s.config.Cluster.SelfRepair {
		return nil, s.byHand(ledger.Case, errors.New("it has --self-repair=false"))
	}
	porter, dismiss, err := s.postPorter()
	if err != nil {
		return nil, err
	}
	defer dismiss()
	if err := s.openWaitingRoom(); err != nil {
		return nil, err
	}
	return s.pleadUntilMended(ctx, s.patient(&ledger), porter)
}

// review has the ledger look at the files, and saves it.
func (s *Server) review(ledger *repair.Ledger) error {
	if !ledger.Due() {
		return nil
	}
	var generation wal.Generation
	kind, err := s.dir.Kind()
	if kind == datadir.Plinth && err == nil {
		err = s.dir.Open()
	}
	if c := ledger.Case; err == nil && kind == datadir.Plinth && (c.Kind == repair.State || c.Unreadable) {
		var contents wal.Contents
		if contents, err = replica.ReadLog(s.dir); err == nil {
			generation = contents.Generation
		}
	}
	switch {
	case err != nil && !errors.Is(err, disk.ErrDamaged):
		return err
	case kind == datadir.Etcd:
		ledger.Case = nil
	case err != nil:
		ledger.Case.Kind = repair.Member
	}
	ledger.Review(time.Now(), s.files(generation))
	// The old state is moved before the ledger says that the new one is in use, since a start removes it.
	if c := ledger.Case; c != nil && c.Mended && c.Kind == repair.State {
		if err := s.dir.SetStateAside(c.Files.Generation); err != nil {
			return datadir.Explain(err)
		}
	}
	return s.ledger.save(*ledger)
}

func (s *Server) byHand(c *repair.Case, why error) error {
	self := s.self()
	self.ID = c.Files.Member
	return fmt.Errorf("%w: %s. It cannot repair itself: %w. %s", history.ErrUnfit, c.Finding, why, history.ByHand(self))
}

func (s *Server) pleadUntilMended(ctx context.Context, patient *repair.Patient, porter *peer.Porter) (remotes []membership.Member, _ error) {
	ledger := patient.Ledger
	var said string
	var saidAt time.Time
	s.ledger.waitsFor.Store(new("is asking its peers"))
	for round, nextLook := 0, 1; ; round++ {
		c := ledger.Case
		if c.Unreadable && round == nextLook { // ever less often, since the disk may be failing
			nextLook += min(round, roundsBetweenLooksMax)
			if err := s.review(ledger); err != nil || !ledger.Due() {
				return nil, err
			}
		}
		for len(porter.Called()) > 0 {
			c.Learn(strings.Split((<-porter.Called()).PeerURLs, ","))
		}
		plea, waitsFor := patient.Plea(time.Now())
		if err := s.ledger.save(*ledger); err != nil {
			return nil, err
		}
		if waitsFor == "" {
			porter.Show(plea.Proofs(c.Peers))
			reply, err := patient.Decide(s.plead(ctx, c.Peers, plea))
			if err = errors.Join(s.explainRefusal(c, err), s.ledger.save(*ledger), ctx.Err()); err != nil {
				return nil, err
			}
			if waitsFor = reply.Reason; reply.Verdict != repair.Wait {
				if waitsFor, err = s.mend(ctx, patient, reply); err != nil {
					return nil, err
				} else if err := s.review(ledger); err != nil || !ledger.Due() {
					return reply.Members, err
				}
			}
		}
		if s.ledger.waitsFor.Store(new("waits: " + waitsFor)); waitsFor != said || time.Since(saidAt) > remindEvery {
			said, saidAt = waitsFor, time.Now()
			s.log.Warn("the repair of this member waits", "for", waitsFor, "finding", c.Finding, "advice", s.lastCopyAdvice())
		}
		select {
		case <-time.After(s.config.Cluster.ElectionTimeout / 2):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (s *Server) explainRefusal(c *repair.Case, err error) error {
	switch {
	case errors.Is(err, repair.ErrUnable):
		return s.byHand(c, err)
	case errors.Is(err, history.ErrForeign):
		return fmt.Errorf("%w. To have this member join them, move its data directory away. The finding was: %s", err, c.Finding)
	case errors.Is(err, repair.ErrRemoved):
		return fmt.Errorf("%w, so it does not repair itself. To have it join again, run `etcdctl member add`, and start it with an empty data directory", err)
	}
	return err
}

// plead asks every peer at once, until one settles the round.
func (s *Server) plead(ctx context.Context, urls []string, plea repair.Plea) (replies []repair.Reply) {
	ctx, cancel := context.WithTimeout(ctx, pleaTimeout)
	var asking sync.WaitGroup
	defer asking.Wait()
	defer cancel()
	answered := make(chan repair.Reply, len(urls))
	for _, url := range urls {
		asking.Go(func() { answered <- s.ports.peerClient.Plead(ctx, url, plea) })
	}
	for range urls {
		reply := <-answered
		if replies = append(replies, reply); reply.Settles() {
			break
		} else if reply.Verdict == repair.Wait { // a peer that hangs must not hold up the next round for long
			defer time.AfterFunc(3*s.config.Cluster.ElectionTimeout, cancel).Stop()
		}
	}
	return replies
}

// mend does what a round has decided. What may go better another time is something to wait for, and not an error.
func (s *Server) mend(ctx context.Context, patient *repair.Patient, reply repair.Reply) (waitsFor string, err error) {
	c := patient.Ledger.Case
	switch reply.Verdict {
	case repair.Join:
		s.log.Warn("joining under a new ID, as a learner", "local-member-id", c.NewID)
		return "", s.dir.Replace(datadir.Seed{Cluster: reply.Cluster, History: reply.History, Member: c.NewID}, s.log)
	case repair.Fetch:
		s.log.Warn("fetching the state from a peer", "address", reply.URL)
		s.ledger.waitsFor.Store(new("is fetching the state from " + reply.URL))
		if err := replica.MendState(ctx, s.dir, s.ports.peerClient.Borrow(reply.URL, c.Files.Member, reply.Loan), s.log); err != nil {
			return patient.Failed(time.Now(), datadir.Explain(err)), nil
		}
	}
	return "", nil
}
