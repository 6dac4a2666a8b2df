package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/grpclog"

	"github.com/plinthdb/plinth/internal/format/etcdversion"
	"github.com/plinthdb/plinth/internal/host/cores"
	"github.com/plinthdb/plinth/internal/host/logging"
	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/server"
	"github.com/plinthdb/plinth/internal/server/config"
)

// closeTimeout bounds a clean stop, which a stalled disk can hold up. Nothing is lost by giving up on one.
const closeTimeout = 20 * time.Second

// versionText starts as etcd's does, since tools parse that line.
func versionText() string {
	version, commit := server.Version()
	return fmt.Sprintf("etcd Version: %s\nPlinth Version: %s\nGit SHA: %s\nGo Version: %s\nGo OS/Arch: %s/%s\n",
		etcdversion.Server, version, commit, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}

// serve runs a member, and returns the process's exit status.
func serve(args []string) int {
	cfg, err := config.Parse(args, os.Environ())
	switch {
	case errors.Is(err, config.ErrHelp):
		fmt.Print(config.Help(), "\nCommands (plinth COMMAND --help says more):\n")
		for _, command := range commands().Commands() {
			fmt.Printf("  %-17s%s\n", command.Name(), command.Short)
		}
		return 0
	case errors.Is(err, config.ErrVersion):
		fmt.Print(versionText())
		return 0
	case errors.As(err, new(*config.UsageError)):
		fmt.Fprintln(os.Stderr, "plinth:", err)
		return 2
	}
	var log *logging.Log
	if err == nil {
		log, err = logging.Open(cfg.Logging)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "plinth:", err)
		return 1
	}
	defer func() { _ = log.Close(time.Second) }() // there is nowhere left to say that it failed
	grpclog.SetLoggerV2(log.GRPC())
	log.Info("Running: ", "args", append(os.Args[:1:1], config.Redact(args)...))
	if err := runMember(cfg, log); err != nil {
		log.Fatal("the member has stopped", err)
		return 1
	}
	return 0
}

func runMember(cfg *config.Config, log *logging.Log) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	if cfg.Member.LockMemory {   // so that not even a page of the binary waits for a disk
		if err := unix.Mlockall(unix.MCL_CURRENT); err != nil {
			return fmt.Errorf("--memory-mlock needs CAP_IPC_LOCK or a higher RLIMIT_MEMLOCK: %w", err)
		}
	}
	cores.KeepThreadFree()
	limit := memory.Detect()
	go limit.Govern(ctx)
	for {
		member, err := server.Start(ctx, cfg, server.Options{Logger: log.Logger, Memory: limit})
		if err == nil {
			err = runUntilStopped(ctx, member, log)
		}
		if ctx.Err() != nil && (errors.Is(err, context.Canceled) || errors.Is(err, server.ErrRepairDue)) {
			return nil
		} else if !errors.Is(err, server.ErrRepairDue) {
			return err
		}
	}
}

func runUntilStopped(ctx context.Context, member *server.Server, log *logging.Log) error {
	for ready, running := member.Ready(), true; running; {
		select {
		case <-ready:
			ready = nil
			log.Info("notifying init daemon")
			if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
				log.Warn("failed to notify systemd", "error", err)
			}
		case <-member.Done():
			running = false
		case <-ctx.Done():
			log.Info("received signal; shutting down")
			running = false
		}
	}
	if err := member.Err(); err != nil && !member.Repairable() {
		return err // a failed disk may never let a clean stop finish
	}
	closed := make(chan error, 1)
	go func() { closed <- member.Close() }()
	select {
	case err := <-closed:
		return err
	case <-time.After(closeTimeout):
		return errors.New("gave up waiting for the disk to finish a clean stop; nothing acknowledged is lost")
	}
}
