package server

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/plinthdb/plinth/internal/replication/replica"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/wal"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/repair"
	"github.com/plinthdb/plinth/internal/storage/backend"
)

// ErrRepairDue is the class of the error with which a member stops whose next Start will repair it.
var ErrRepairDue = errors.New("the member will repair itself")

// An emptied is the finding that a member with no files has run before, with what showed that.
type emptied struct {
	error
	cluster membership.ID // that its flags would found; zero if they say nothing of it
	peers   []string
}

func (e *emptied) Unwrap() error { return e.error }

// diagnose returns the case for an error, if this member may repair what the error is about.
func (s *Server) diagnose(failure error) (_ repair.Case, repairable bool) {
	if failure == nil || s.ledger == nil || !s.config.Cluster.SelfRepair {
		return repair.Case{}, false
	}
	c, repairable := repair.Diagnose(failure, s.dir.InState)
	c.Cluster, c.Files = s.dir.Cluster, s.files(0)
	if e, ok := errors.AsType[*emptied](failure); ok {
		c.Cluster, c.Peers = e.cluster, e.peers
	}
	return c, repairable
}

func (s *Server) files(generation wal.Generation) repair.Files {
	return repair.Files{Member: s.dir.Member, Origin: s.dir.Log, History: s.dir.History, Generation: generation}
}

// Repairable reports whether the member has failed in such a way that Close will return ErrRepairDue.
func (s *Server) Repairable() bool {
	_, repairable := s.diagnose(s.Err())
	return repairable && (!s.replica.Alone() || errors.Is(s.Err(), history.ErrUnfit)) // it takes a peer to find one unfit
}

// caseOfRun records the failure of a running member, since a start would not find most damage again.
func (s *Server) caseOfRun() error {
	if !s.Repairable() {
		return s.Err()
	}
	c, _ := s.diagnose(s.Err())
	return s.openCase(c, s.replica.Cluster().Members)
}

// caseOfStart records why a start has failed, if the member has peers that can mend that.
func (s *Server) caseOfStart(ctx context.Context, failure error) error {
	c, repairable := s.diagnose(failure)
	if !repairable || s.forcing() {
		return s.withLastCopyAdvice(failure)
	}
	if err := s.dir.CheckReplaceable(); err != nil { // before the member has given up its ID
		return err
	}
	c.Unreadable = c.Kind == repair.Member && errors.Is(failure, disk.ErrDamaged) && !s.canReadLog()
	stored, authEnabled := s.storedMembers()
	known := slices.Concat(c.Peers, s.patient(nil).Others(stored), s.otherInitialURLs())
	if len(known) == 0 && !errors.Is(failure, history.ErrUnfit) {
		// The backend may not have flushed the peers' arrival, but then they call.
		if len(stored) > 0 && s.strangersKeptOut(authEnabled) {
			return s.withLastCopyAdvice(failure)
		}
		caller, err := s.awaitCaller(ctx)
		if caller.ID == 0 {
			return errors.Join(s.withLastCopyAdvice(failure), err)
		}
		c.Peers = strings.Split(caller.PeerURLs, ",")
	}
	return s.openCase(c, stored)
}

func (s *Server) canReadLog() bool {
	if s.dir.Log == 0 {
		return false
	}
	_, err := replica.ReadLog(s.dir)
	return err == nil
}

// forcing reports whether the operator means to go on from this member's data as it is.
func (s *Server) forcing() bool {
	if !s.config.Cluster.ForceNew || s.dir.Log == 0 {
		return false
	}
	contents, err := replica.ReadLog(s.dir)
	if err != nil {
		return false // the flag may have been left in, and can do nothing without a log
	}
	keeper, err := history.Load(history.Directory{}, contents.Note)
	return err == nil && !keeper.Forced()
}

// storedMembers returns what can still be read of the membership.
func (s *Server) storedMembers() (_ []membership.Member, authEnabled bool) {
	if s.replica != nil {
		return s.replica.Cluster().Members, s.replica.Auth.Policy().Enabled()
	}
	for _, generation := range s.dir.Generations() {
		if summary, err := backend.Summarize(backend.Options{FS: s.dir.FS, Dir: s.dir.StatePath(generation), Logger: s.log}); err == nil {
			return summary.Members.Members, summary.AuthEnabled
		}
	}
	return nil, false
}

func (s *Server) openCase(c repair.Case, members []membership.Member) error {
	members = slices.DeleteFunc(slices.Clone(members), func(m membership.Member) bool { return m.ID == s.dir.Member })
	c.Peers = slices.Concat(s.patient(nil).Others(members), s.otherInitialURLs(), c.Peers)
	if err := s.ledger.update(func(l *repair.Ledger) { l.Open(c) }); err != nil {
		return fmt.Errorf("%s; no repair can begin: %w", c.Finding, err)
	}
	s.log.Error("this member needs a repair, and will get it from its peers; the disk may be failing", "kind", c.Kind, "finding", c.Finding)
	return fmt.Errorf("%w: %s", ErrRepairDue, c.Finding)
}

// withLastCopyAdvice points a member that has a backup to that, if it stops for damage.
func (s *Server) withLastCopyAdvice(failure error) error {
	if s.backup == nil || !errors.Is(failure, disk.ErrDamaged) {
		return failure
	}
	return fmt.Errorf("%w. This member has a backup, so if no other member is left, move the data directory away and run: %s", failure, s.restoreCommand())
}

// lastCopyAdvice is for a member that waits for its peers.
func (s *Server) lastCopyAdvice() string {
	advice := "If a majority is gone for good, start the sound member with the newest data once with --force-new-cluster, and add the others to it. If none is sound, "
	if s.backup != nil {
		advice += "move the data directory away and run `" + s.restoreCommand() + "`, or else "
	}
	return advice + "stop this member, and restore a snapshot or what `plinth salvage` gets out of its data directory. " +
		"To have it start as if nothing had been found, remove " + s.dir.LedgerPath()
}

// keepDamagedFor is how long the latest files that a repair has replaced are kept, while the disk has room.
const keepDamagedFor = 7 * 24 * time.Hour

// finishRepair closes the case once the member is whole, and from then on bounds what it has set aside.
func (s *Server) finishRepair(ctx context.Context) {
	if s.replica.Await(ctx, s.replica.Whole) != nil {
		return
	}
	ledger := s.ledger.current()
	if c := ledger.Case; c != nil && c.Mended {
		if err := s.ledger.update((*repair.Ledger).Close); err != nil {
			s.replica.Fail(err)
			return
		}
		s.log.Warn("this member has repaired itself; check its disk", "kind", c.Kind, "finding", c.Finding, "local-member-id", s.dir.Member)
	}
	each(ctx, time.Minute, func() {
		keep := 1
		if s.replica.Err() != nil {
			return
		}
		if usage, err := s.dir.FS.GetDiskUsage(s.dir.Data); err == nil && usage.AvailBytes < usage.TotalBytes/10 || time.Since(time.Unix(ledger.Last, 0)) > keepDamagedFor {
			keep = 0
		}
		self, _ := s.replica.Cluster().Member(s.dir.Member)
		former := self.Succeeds.Former
		dropped, err := s.dir.DropDamaged(keep)
		logs, errLogs := s.dir.DropLogsOf(former[:max(0, len(former)-keep)])
		dropped = append(dropped, logs...)
		if err = errors.Join(err, errLogs, s.replica.DropIncoming()); err != nil || len(dropped) > 0 {
			s.log.Info("removed files that a repair had set aside", "paths", dropped, "error", err)
		}
	})
}
