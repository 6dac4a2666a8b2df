// Package top owns plinth top: it polls members, turns their counts into rates, and draws them.
package top

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/term"

	"github.com/plinthdb/plinth/internal/serve/usage"
)

// Options are the command's flags.
type Options struct {
	Cluster  bool // ask every member, and not only the client's endpoints
	Format   string
	Sort     string // "" leaves it to the state of the store
	Scope    usage.Scope
	Clients  int // how many the text shows
	Interval time.Duration
	Timeout  time.Duration // of one round of calls
	TLS      *tls.Config   // the client's, or nil
}

const intervalMin, intervalMax = 100 * time.Millisecond, usage.Linger / 2

// Run shows a live view if stdout is a terminal, and otherwise prints what happened in one interval.
func Run(ctx context.Context, client *clientv3.Client, options Options, stdin *os.File, stdout io.Writer) error {
	switch {
	case options.Format != "text" && options.Format != "json":
		return fmt.Errorf("unknown --format %q: use text or json", options.Format)
	case options.Sort != "" && !slices.ContainsFunc(orders, func(o order) bool { return o.name == options.Sort }):
		return fmt.Errorf("unknown --sort %q: use requests, reads, writes, keys, bytes, history, watchers or sent", options.Sort)
	case options.Interval < intervalMin || options.Interval > intervalMax:
		return fmt.Errorf("--interval must be from %v to %v", intervalMin, intervalMax)
	case options.Clients < 0:
		return errors.New("--clients must not be negative")
	}
	if err := options.Scope.Validate(); err != nil {
		return err
	}
	p, err := connect(ctx, client, options)
	if err != nil {
		return err
	}
	defer p.close()
	if v := p.poll(ctx); v.failure != nil {
		return v.failure
	} else if file, ok := stdout.(*os.File); ok && options.Format == "text" && term.IsTerminal(int(file.Fd())) {
		return live(ctx, p, v, options, stdin, file)
	}
	select {
	case <-time.After(options.Interval):
	case <-ctx.Done():
		return ctx.Err()
	}
	v := p.poll(ctx)
	if v.failure != nil {
		return v.failure
	}
	if v.sort(options.Sort); options.Format == "json" {
		return json.NewEncoder(stdout).Encode(v)
	}
	_, err = io.WriteString(stdout, v.text(options.Clients))
	return err
}

// The live view has the alternate screen, with no cursor and no wrapping.
const (
	enterScreen, leaveScreen    = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
	home, clearLine, clearBelow = "\x1b[H", "\x1b[2K", "\r\n\x1b[J"
	controlC                    = 3
)

func live(ctx context.Context, p *poller, v view, options Options, stdin, screen *os.File) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	keys, views := make(chan byte), make(chan view)
	if fd := int(stdin.Fd()); term.IsTerminal(fd) {
		cooked, rawErr := term.MakeRaw(fd)
		if rawErr != nil {
			return rawErr
		}
		defer func() { err = errors.Join(err, term.Restore(fd, cooked)) }()
		go feed(ctx, keys, func() (byte, error) {
			var key [1]byte
			_, err := io.ReadFull(stdin, key[:])
			return key[0], err
		})
	}
	go feed(ctx, views, func() (view, error) {
		time.Sleep(options.Interval)
		return p.poll(ctx), nil
	})
	defer func() { _, _ = screen.WriteString(leaveScreen) }() // the terminal may be gone
	for setup := enterScreen; ; setup = "" {
		_, height, err := term.GetSize(int(screen.Fd()))
		if err != nil {
			return err
		}
		lines := strings.Split("By "+v.sort(options.Sort)+". "+keysHelp+"\n\n"+v.text(options.Clients), "\n")
		if height > 1 { // a serial line may not know its size
			lines = lines[:min(len(lines), height-1)]
		}
		if _, err := screen.WriteString(setup + home + clearLine + strings.Join(lines, "\r\n"+clearLine) + clearBelow); err != nil {
			return err
		}
		select {
		case v = <-views:
		case key := <-keys:
			if key == 'q' || key == controlC {
				return nil
			} else if i := slices.IndexFunc(orders, func(o order) bool { return o.key == key }); i >= 0 {
				options.Sort = orders[i].name
			}
		case <-ctx.Done():
			return nil
		}
	}
}

// feed sends what next returns, until that fails or ctx ends.
func feed[T any](ctx context.Context, to chan<- T, next func() (T, error)) {
	for value, err := next(); err == nil; value, err = next() {
		select {
		case to <- value:
		case <-ctx.Done():
			return
		}
	}
}
