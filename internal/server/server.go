// Package server wires one member together, starts its parts in order, and stops them in reverse.
// It holds no state of the member's own.
package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/plinthdb/plinth/internal/backup/upload"

	"github.com/plinthdb/plinth/internal/replication/node"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/replication/cluster"
	"github.com/plinthdb/plinth/internal/replication/replica"
	"github.com/plinthdb/plinth/internal/serve/api"
	"github.com/plinthdb/plinth/internal/serve/watch"
	"github.com/plinthdb/plinth/internal/server/config"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/storage/datadir"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

// Options are what a member is given beside its configuration.
type Options struct {
	Logger *slog.Logger
	Memory memory.Limit
	FS     disk.FS // nil for the operating system's
	// Embedded means that a program runs the member, and expects it to start at once.
	Embedded bool

	scrubPause time.Duration // in place of the usual ones, for tests
}

// A Server is a running member.
type Server struct {
	config   *config.Config
	options  Options
	log      *slog.Logger
	registry *prometheus.Registry

	dir       *datadir.Dir
	ledger    *ledgerFile
	resources *resourceMonitor
	replica   *replica.Replica
	member    *cluster.Participant
	watches   *watch.Hub
	pool      *memory.Pool
	api       *api.Server
	backup    *upload.Uploader // nil without --backup-url
	ports     ports

	ready, done chan struct{}
	background  sync.WaitGroup
	closers     []func() error // run last first
}

// Start recovers, creates or repairs a member, and opens its ports. ctx bounds only that.
// The member serves clients once it has caught up with its cluster: see Ready.
func Start(ctx context.Context, cfg *config.Config, options Options) (*Server, error) {
	for {
		if s, err := start(ctx, cfg, options); !errors.Is(err, ErrRepairDue) || ctx.Err() != nil {
			return s, err
		}
	}
}

func start(ctx context.Context, cfg *config.Config, options Options) (_ *Server, err error) {
	s := &Server{config: cfg, options: options, log: options.Logger, registry: prometheus.NewRegistry(), ready: make(chan struct{}), done: make(chan struct{})}
	defer func() {
		if err != nil {
			err = errors.Join(s.caseOfStart(ctx, err), s.closeAll())
		}
	}()
	s.logStart()
	tokens, err := auth.NewTokens(cfg.Auth.Token, cfg.Auth.TokenTTL, time.Now)
	if err != nil {
		return nil, err
	}
	s.resources = newResourceMonitor(cmp.Or(options.FS, vfs.Default), s.log, s.registry)
	dir, err := datadir.Lock(datadir.Paths{FS: s.resources.fs, Data: cfg.Member.DataDir, WAL: cfg.Member.WALDir, Failover: cfg.Member.WALFailoverDir})
	if err != nil {
		return nil, err
	}
	s.dir = dir
	s.atClose(dir.Close)
	if err := s.loadCertificates(); err != nil {
		return nil, err
	}
	if err := s.openBackup(); err != nil {
		return nil, err
	}
	sponsors, err := s.repairIfDue(ctx)
	if err != nil {
		return nil, err
	}
	remotes, err := s.prepare(ctx, dir)
	if err != nil {
		return nil, err
	}
	if err := dir.SignLogs(); err != nil {
		s.log.Warn("cannot note whose the log is, so no repair will remove it", "error", err)
	}
	s.resources.protect(dir)
	if err := s.openReplica(ctx, dir, tokens); err != nil {
		return nil, err
	}
	if err := s.assemble(append(remotes, sponsors...)); err != nil {
		return nil, err
	}
	if err := s.openPorts(); err != nil {
		return nil, err
	}
	s.run()
	return s, nil
}

func (s *Server) atClose(closer func() error) { s.closers = append(s.closers, closer) }

func (s *Server) closeAll() (err error) {
	for _, closer := range slices.Backward(s.closers) {
		err = errors.Join(err, closer())
	}
	s.closers = nil
	return err
}

func (s *Server) backlog() int64 {
	return cmp.Or(s.config.Limits.BacklogBytes, s.options.Memory.Backlog())
}

// streams returns how many calls one connection may have open.
func (s *Server) streams() uint32 {
	if n := s.config.Limits.MaxConcurrentStreams; n != 0 && n != math.MaxUint32 { // etcd's two ways to say "no bound"
		return n
	}
	return s.options.Memory.Streams()
}

func (s *Server) self() membership.Member {
	return membership.Member{Name: s.config.Member.Name, PeerURLs: s.config.Advertise.Peer.StringSlice(), ClientURLs: s.config.Advertise.Client.StringSlice()}
}

func (s *Server) openReplica(ctx context.Context, dir *datadir.Dir, tokens *auth.Tokens) (err error) {
	cfg, began, repairing := s.config, time.Now(), s.ledger.current().Case
	s.replica, err = replica.Open(replica.Config{
		Dir: dir, SegmentBytes: segmentBytes(dir), Registerer: s.registry,
		Config: node.Config{
			Self: s.self(), Machine: machine.Config{
				LeaseTTLMin: machine.LeaseTTLMin(cfg.Cluster.ElectionTimeout), LearnersMax: cfg.Cluster.MaxLearners,
				RecentBytes: int(s.options.Memory.Recent()), Tokens: tokens,
			},
			Heartbeat: cfg.Cluster.Heartbeat, ElectionTimeout: cfg.Cluster.ElectionTimeout,
			BacklogBytes: s.backlog(), RequestBytesMax: cfg.Limits.MaxRequestBytes,
			FlushEntries: cfg.History.SnapshotCount, CatchUpEntries: cfg.History.CatchupEntries,
			StoreMemory: s.options.Memory.ForStore(0), HashEveryCompaction: cfg.Gates.CompactHashCheck,
			RetainPeriod: cfg.History.RetainPeriod, RetainRevisions: cfg.History.RetainRevisions,
			Repaired: repairing != nil && repairing.NewID == dir.Member, SeeksPromotion: repairing != nil && repairing.Voter, MayHaveLostPeers: s.mayHaveLostPeers(),
			StrangersKeptOut: s.strangersKeptOut, Recorder: s.recorder(), Logger: s.log,
		},
	})
	if err != nil {
		return err
	}
	s.atClose(s.replica.Close)
	if s.backup != nil {
		s.backup.Member = s.replica
	}
	s.log.Info("recovered the local member", "cluster-id", dir.Cluster, "local-member-id", dir.Member,
		"applied-index", s.replica.Applied().Index, "revision", s.replica.KV.View().Rev, "took", time.Since(began))
	if err := s.checkDirectory(ctx); err != nil {
		return fmt.Errorf("%s: %w", cfg.Member.DataDir, err)
	}
	return s.replica.Begin(cfg.Cluster.ForceNew)
}

// strangersKeptOut reports whether the peer port lets in callers whom the client port would not.
func (s *Server) strangersKeptOut(authEnabled bool) bool {
	return !s.peerPortChecksCallers() && (authEnabled || s.config.ClientTLS.VerifiesClients())
}

// assemble builds what stands on the replica.
func (s *Server) assemble(remotes []membership.Member) (err error) {
	cfg := s.config
	settings := cluster.Config{
		Self: s.self(), Remotes: remotes, Client: s.ports.peerClient, PeerQueueBytes: s.options.Memory.PeerQueue(),
		Heartbeat: cfg.Cluster.Heartbeat, ElectionTimeout: cfg.Cluster.ElectionTimeout,
		StrictReconfig: cfg.Cluster.StrictReconfig, RaiseVersion: cfg.Cluster.RaiseVersion, Sponsors: cfg.Cluster.SelfRepair, LearnersMax: cfg.Cluster.MaxLearners,
		HashCheckEvery: cfg.Checks.CorruptInterval, Logger: s.log, Registerer: s.registry,
	}
	if cfg.Gates.CompactHashCheck {
		settings.CompactionCheckEvery = cfg.Checks.CompactHashInterval
	}
	s.member = cluster.New(s.replica, settings)
	s.atClose(func() error { s.member.Close(); return nil })
	if err := s.assembleServices(); err != nil {
		return err
	}
	s.registerMetrics()
	s.registry.MustRegister(s.ledger)
	return nil
}

func (s *Server) run() {
	ctx, cancel := context.WithCancel(context.Background())
	s.atClose(func() error { cancel(); s.background.Wait(); return nil })
	s.replica.Start(s.member)
	s.background.Go(func() { s.watches.Run(ctx) })
	s.background.Go(func() { s.member.Run(ctx) })
	s.background.Go(func() { s.resources.pollStalls(ctx, s.replica.Pending, s.api.Reads.Load) })
	s.background.Go(func() { s.resources.pollRoom(ctx) })
	s.background.Go(func() { s.sizeCache(ctx) })
	s.background.Go(func() { s.scrub(ctx) })
	s.background.Go(func() { s.runBackup(ctx) })
	s.background.Go(func() { s.finishRepair(ctx) })
	s.background.Go(func() { s.logWarnings(ctx) })
	s.background.Go(func() {
		if err := s.becomeReady(ctx); err != nil && ctx.Err() == nil {
			s.replica.Fail(err)
		}
	})
	s.background.Go(func() {
		defer close(s.done)
		select {
		case <-s.replica.Done():
		case <-s.member.Gone():
		case <-ctx.Done():
		}
	})
}

func (s *Server) becomeReady(ctx context.Context) error {
	if s.config.Gates.InitialCorruptCheck {
		if err := s.member.CheckAtStart(ctx); err != nil {
			return err
		}
	}
	if err := s.member.Arrive(ctx); err != nil {
		return err
	}
	s.openServices()
	s.logReady()
	close(s.ready)
	return nil
}

// scrub looks for damage at a pace that a disk does not notice. A value that is served from
// memory, or never asked for, would otherwise not be read from the disk for a long time.
func (s *Server) scrub(ctx context.Context) {
	const bytesPerSecond = 8 << 20
	for pause := time.Minute; ; pause = 15 * time.Minute {
		select {
		case <-ctx.Done():
			return
		case <-time.After(cmp.Or(s.options.scrubPause, pause)):
		}
		if err := s.replica.Scrub(ctx, bytesPerSecond); err != nil && ctx.Err() == nil {
			s.log.Warn("the scrub did not finish", "error", err)
		}
	}
}

// Ready is closed once the member serves clients.
func (s *Server) Ready() <-chan struct{} { return s.ready }

// Done is closed once the member has failed, or has been removed from its cluster. It must still be closed.
func (s *Server) Done() <-chan struct{} { return s.done }

// Err returns why the member has failed, or nil.
func (s *Server) Err() error { return s.withLastCopyAdvice(s.replica.Err()) }

// Close hands over any leadership, lets calls under way finish, and stops the member.
// It returns the error with which the member has failed, if it has: see ErrRepairDue. Call it once.
func (s *Server) Close() error {
	s.log.Info("closing etcd server", "name", s.config.Member.Name)
	grace, failure := 2*s.config.Cluster.ElectionTimeout, s.Err()
	if failure != nil {
		grace, failure = 0, s.caseOfRun()
	}
	s.drainBackup()
	if s.replica.Leading() != 0 {
		ctx, cancel := context.WithTimeout(context.Background(), grace)
		defer cancel()
		if err := s.replica.HandOver(ctx, 0); err != nil {
			s.log.Warn("leadership transfer failed", "error", err)
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	s.api.Shutdown(ctx)
	s.drainBackup() // again, for a member that had nobody to hand over to
	if err := errors.Join(s.closeAll(), cmp.Or(failure, s.Err())); err != nil {
		return err
	}
	s.log.Info("closed etcd server", "name", s.config.Member.Name)
	return nil
}
