// Package plinth runs a member of an etcd-compatible cluster inside a Go program.
// Talk to it with etcd's client, go.etcd.io/etcd/client/v3.
//
// A member installs no signal handler, reads no ETCD_* variable and leaves the garbage collector's
// settings alone. It refuses to grow when the whole process nears its memory limit.
package plinth

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/server"
	"github.com/plinthdb/plinth/internal/server/config"
)

// Config says how to run a member.
type Config struct {
	// Dir is the data directory. It is required, and is created if it is missing.
	Dir string
	// Flags are any further flags of the plinth command, such as "--name=a". Without
	// --listen-client-urls or --listen-peer-urls, that side listens on a free port of 127.0.0.1.
	// --config-file is refused, and the flags that set up logging or lock memory have no effect.
	Flags []string
	// Logger receives the member's log. If it is nil, the log is discarded.
	// Requests may wait for its handler.
	Logger *slog.Logger
}

// A Member is a running member. Its methods are safe for concurrent use.
type Member struct {
	server *server.Server
	close  func() error
}

// Start starts a member and returns once it serves clients. That needs a quorum, so start the
// members of a cluster concurrently. A member whose files are damaged or lost first gets them back
// from its peers. ctx bounds only the start.
func Start(ctx context.Context, c Config) (*Member, error) {
	for {
		if m, err := c.startAndWait(ctx); !errors.Is(err, server.ErrRepairDue) || ctx.Err() != nil {
			return m, err
		}
	}
}

func (c Config) startAndWait(ctx context.Context) (*Member, error) {
	s, err := c.start(ctx)
	// Another program may take a free port before the member binds it.
	for retries := 3; retries > 0 && errors.Is(err, syscall.EADDRINUSE) && !c.sets("listen-client-urls"); retries-- {
		s, err = c.start(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("plinth: %w", err)
	}
	select {
	case <-s.Ready():
		return &Member{s, sync.OnceValue(s.Close)}, nil
	case <-s.Done():
		err = errors.New("the member has failed, or was removed from its cluster")
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	return nil, fmt.Errorf("plinth: not ready: %w", errors.Join(err, s.Close()))
}

func (c Config) sets(flag string) bool {
	return slices.ContainsFunc(c.Flags, func(arg string) bool {
		name, _, _ := strings.Cut(arg, "=")
		return name == "-"+flag || name == "--"+flag
	})
}

func (c Config) start(ctx context.Context) (*server.Server, error) {
	if c.Dir == "" || c.sets("data-dir") || c.sets("config-file") {
		return nil, errors.New("set Config.Dir, and neither --data-dir nor --config-file")
	}
	args := []string{"--data-dir=" + c.Dir}
	if !c.sets("listen-peer-urls") {
		args = append(args, "--listen-peer-urls=http://127.0.0.1:0")
	}
	if !c.sets("listen-client-urls") { // the port is chosen here because the member must advertise it
		free, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		url := "http://" + free.Addr().String()
		if err := free.Close(); err != nil {
			return nil, err
		}
		args = append(args, "--listen-client-urls="+url, "--advertise-client-urls="+url)
	}
	cfg, err := config.Parse(append(args, c.Flags...), nil)
	if err != nil {
		return nil, err
	}
	if c.Logger == nil {
		c.Logger = slog.New(slog.DiscardHandler)
	}
	return server.Start(ctx, cfg, server.Options{Logger: c.Logger, Memory: memory.Detect(), Embedded: true})
}

// Endpoints returns the URLs on which the member serves clients.
func (m *Member) Endpoints() []string { return m.server.ClientURLs() }

// Done is closed once the member has failed, been removed from its cluster, or been closed.
// In the first two cases it must still be closed.
func (m *Member) Done() <-chan struct{} { return m.server.Done() }

// Close hands over any leadership, stops the member, and releases its ports and its directory.
// If the member has failed, Close says why. Later calls return the same result.
func (m *Member) Close() error { return m.close() }
