package server

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"al.essio.dev/pkg/shellescape"

	"github.com/plinthdb/plinth/internal/backup/archive"
	"github.com/plinthdb/plinth/internal/backup/upload"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/node"
)

// openBackup reads the key, and uses no network.
func (s *Server) openBackup() error {
	cfg := s.config.Backup
	if cfg.URL == "" {
		return nil
	}
	backup, err := archive.Open(cfg.URL, cfg.KeyFile)
	if err != nil {
		return fmt.Errorf("open the backup: %w", err)
	}
	s.backup = upload.New(upload.Config{
		Archive: backup, Journal: upload.NewJournal(int(s.options.Memory.Journal()), time.Now), Retention: cfg.Retention, Random: rand.Uint64, Logger: s.log,
	})
	return nil
}

func (s *Server) recorder() node.Recorder {
	if s.backup == nil {
		return nil
	}
	return s.backup.Journal
}

// runBackup waits until the member is ready, since by then it has compared its state with the others'.
func (s *Server) runBackup(ctx context.Context) {
	if s.backup == nil {
		return
	}
	select {
	case <-s.ready:
		s.backup.Run(ctx)
	case <-ctx.Done():
	}
}

func (s *Server) drainBackup() {
	if s.backup != nil && s.Err() == nil {
		s.backup.Drain()
	}
}

// ofBackup returns a figure of the uploader's, or zero if there is none.
func (s *Server) ofBackup(figure func(*upload.Uploader) int64) func() int64 {
	return func() int64 {
		if s.backup == nil {
			return 0
		}
		return figure(s.backup)
	}
}

func (s *Server) unsaved() time.Duration {
	return time.Duration(s.ofBackup(func(u *upload.Uploader) int64 { return int64(u.Unsaved(time.Now())) })())
}

// backupWarnings is for plinth top.
func (s *Server) backupWarnings() []string {
	if age := s.unsaved(); age >= 3*time.Second {
		return []string{fmt.Sprintf("the backup is behind: the oldest unsaved write is %s old", age.Round(time.Second))}
	}
	return nil
}

// checkNoBackup keeps a member that has lost its disk from founding an empty cluster beside its backup.
// The destination is read before the peers are asked. So if it holds what other founders have saved, they answer.
func (s *Server) checkNoBackup(ctx context.Context, self membership.Member, founders []membership.Member, otherURLs []string) error {
	for s.backup != nil {
		timelines, err := s.backup.Archive.TimelineIDs(ctx)
		if err == nil && len(timelines) == 0 {
			return nil
		}
		views, _ := s.askMembers(ctx, otherURLs, s.config.Cluster.ElectionTimeout)
		for _, view := range views {
			if _, ours := clusterOf(founders, view); ours {
				return nil
			}
		}
		if len(otherURLs) == 0 {
			if err := s.listenForPeers(ctx, self); err != nil {
				return err
			}
		}
		switch {
		case err == nil && len(views) > 0:
			return errors.New("the data directory is empty, and the peers belong to a cluster that these flags would not found: " +
				"start this member with --initial-cluster-state=existing. If `etcdctl member list` does not show its peer URL, run `etcdctl member add` first")
		case err == nil:
			return fmt.Errorf("the data directory is empty, no peer answers, and there is a backup at --backup-url, so no empty cluster is founded. "+
				"If the disk is not mounted, mount it. If other members still have their data, start them. For a new cluster, give another URL. "+
				"Otherwise restore: %s", s.restoreCommand())
		}
		s.log.Error("the data directory is empty, and the member founds no cluster until it can tell whether a backup exists", "error", err)
		select {
		case <-time.After(2 * time.Second):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (s *Server) restoreCommand() string {
	cfg, self := s.config, s.self()
	command := []string{"plinth", "backup", "restore", cfg.Backup.URL}
	for _, flag := range [][2]string{
		{"--backup-key-file", cfg.Backup.KeyFile}, {"--data-dir", cfg.Member.DataDir}, {"--wal-dir", cfg.Member.WALDir}, {"--name", self.Name},
		{"--initial-advertise-peer-urls", strings.Join(self.PeerURLs, ",")}, {"--initial-cluster", cfg.Cluster.Initial.String()}, {"--initial-cluster-token", cfg.Cluster.Token},
	} {
		if flag[1] != "" {
			command = append(command, flag[:]...)
		}
	}
	return shellescape.QuoteCommand(command)
}
