package top

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"
)

// A repair is one kind of repair that a member has made of itself.
type repair struct {
	Kind  string    `json:"kind"`
	Count int64     `json:"count"`
	Last  time.Time `json:"last"` // of the member's latest repair, of any kind
}

func (s sample) repairs() (repairs []repair) {
	for _, r := range s.usage.GetRepairs() {
		repairs = append(repairs, repair{printable(r.Kind), r.Count, time.Unix(r.LastUnixSeconds, 0).UTC()})
	}
	return repairs
}

func (r repair) String() string {
	times := "once"
	if r.Count > 1 {
		times = fmt.Sprintf("%d times", r.Count)
	}
	return fmt.Sprintf("has repaired itself by %s %s. Its last repair was at %s. Check its disk.", means(r.Kind), times, r.Last.Format(time.RFC3339))
}

func means(kind string) string {
	switch kind {
	case "state":
		return "fetching a peer's state"
	case "member":
		return "rejoining under a new ID"
	}
	return "a repair of the kind " + kind
}

func repairingNote(endpoint, kind string) string {
	return fmt.Sprintf("%s is repairing itself by %s, and serves no client until it is done.", printable(endpoint), means(kind))
}

// Repairing returns an error that names those of the endpoints that are repairing themselves, or nil.
// It explains why no connection could be made.
func Repairing(ctx context.Context, endpoints []string, options Options) (err error) {
	for _, endpoint := range endpoints {
		if kind := repairAt(ctx, endpoint, options); kind != "" {
			err = errors.Join(err, errors.New(repairingNote(endpoint, kind)))
		}
	}
	return err
}

const (
	metricsBytesMax = 4 << 20
	// metricsTimeout is short, since a member that is simply down has already cost a round its whole timeout.
	metricsTimeout = time.Second
)

// repairAt returns the kind of repair that a member is making, or "" if there is none or it cannot be told.
// Such a member serves no gRPC, so only its metrics can say.
func repairAt(ctx context.Context, endpoint string, options Options) (kind string) {
	ctx, cancel := context.WithTimeout(ctx, min(options.Timeout, metricsTimeout))
	defer cancel()
	url, transport := metricsOf(endpoint, options)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return ""
	}
	response, err := transport.RoundTrip(request) // which follows no redirect
	if err != nil {
		return ""
	}
	defer func() { _ = response.Body.Close() }() // it was only read
	for lines := bufio.NewScanner(io.LimitReader(response.Body, metricsBytesMax)); lines.Scan(); {
		if rest, ok := strings.CutPrefix(lines.Text(), `plinth_repair_in_progress{kind="`); ok {
			if kind, ok := strings.CutSuffix(rest, `"} 1`); ok {
				return printable(kind)
			}
		}
	}
	return ""
}

// metricsOf reads an endpoint as etcd's client does, so that both reach the same socket.
func metricsOf(endpoint string, options Options) (url string, _ *http.Transport) {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: options.TLS.Clone(), DisableKeepAlives: true}
	scheme, address, found := strings.Cut(endpoint, "://")
	if !found {
		if scheme, address, _ = strings.Cut(endpoint, ":"); scheme != "unix" && scheme != "unixs" {
			scheme, address = "", endpoint
		}
	}
	if path := address; strings.HasPrefix(scheme, "unix") {
		address, transport.Proxy = "localhost", nil
		transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		}
	}
	host, _, _ := strings.Cut(address, "/")
	if scheme == "https" || scheme == "unixs" || scheme != "http" && options.TLS != nil {
		return "https://" + host + "/metrics", transport
	}
	return "http://" + host + "/metrics", transport
}
