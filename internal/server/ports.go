package server

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/plinthdb/plinth/internal/host/certs"
	"github.com/plinthdb/plinth/internal/host/listen"
	"github.com/plinthdb/plinth/internal/host/logging"
	"github.com/plinthdb/plinth/internal/replication/peer"
	"github.com/plinthdb/plinth/internal/replication/replica"
	"github.com/plinthdb/plinth/internal/serve/web"
)

// sideConnectionsMax bounds the peer port and the metrics port, each apart from the clients.
const sideConnectionsMax = 4096

// ports is the member's sockets, and the certificates that secure them.
type ports struct {
	clientTLS, peerTLS *certs.Source
	peerClient         *peer.Client
	client             []*listen.Port
	closeWaitingRoom   func() error // nil unless the member has been repaired in this start
	// members is empty until the replica is open, which the peer port may be before.
	members atomic.Pointer[replica.Replica]
}

func (s *Server) loadCertificates() (err error) {
	cfg, p := s.config, &s.ports
	open := func(settings certs.Settings, kind string, urls []url.URL) (*certs.Source, error) {
		auto := certs.Auto{Dir: filepath.Join(cfg.Member.DataDir, "fixtures", kind)}
		for _, u := range urls {
			auto.Hosts = append(auto.Hosts, u.Hostname())
		}
		source, err := certs.Open(settings, auto, s.log)
		if err == nil {
			s.atClose(func() error { source.Close(); return nil })
		}
		return source, err
	}
	if p.clientTLS, err = open(cfg.ClientTLS, "client", slices.Concat(cfg.Listen.Client, cfg.Listen.ClientHTTP)); err != nil {
		return err
	}
	peerSettings := cfg.PeerTLS
	if peerSettings.TrustedCAFile == "" { // as in etcd, peers found in DNS must then prove that they are of the domain
		peerSettings.ServerName = cmp.Or(peerSettings.ServerName, cfg.Discovery.SRVDomain)
	}
	if p.peerTLS, err = open(peerSettings, "peer", cfg.Listen.Peer); err != nil {
		return err
	}
	p.peerClient = peer.NewClient(s.dialPeer, func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := s.dialPeer(ctx, network, address)
		if err != nil {
			return nil, err
		}
		host, _, _ := net.SplitHostPort(address) // a unix socket may have none
		return p.peerTLS.Handshake(ctx, conn, cmp.Or(host, "localhost"))
	})
	s.atClose(func() error { p.peerClient.CloseIdleConnections(); return nil })
	return nil
}

func (s *Server) dialPeer(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: time.Second + s.config.Cluster.ElectionTimeout}
	if local := s.config.PeerLocalAddr(); local.IsValid() && network == "tcp" {
		dialer.LocalAddr = &net.TCPAddr{IP: local.AsSlice()}
	}
	return dialer.DialContext(ctx, network, address)
}

func (s *Server) openPorts() error {
	cfg, p := s.config, &s.ports
	p.members.Store(s.replica)
	site := web.New(web.Config{
		Probed: probes{s}, Versions: s.versions, ReadTimeout: s.replica.RequestTimeout(), Registerer: s.registry, Gatherer: s.registry, Log: s.log,
		Certificates: certificates{s}.check(),
	})
	clientHandler, err := s.clientHandler(site)
	if err != nil {
		return err
	}
	if p.closeWaitingRoom != nil {
		if err := p.closeWaitingRoom(); err != nil {
			return err
		}
	}
	sides := s.clientSides(s.api.Opened())
	if _, err := s.serve(cfg.Listen.Peer, s.peerPortOptions(), s.member.Handler()); err != nil {
		return err
	}
	if p.client, err = s.serve(sides[0].urls, sides[0].options, clientHandler); err != nil {
		return err
	}
	if _, err := s.serve(sides[1].urls, sides[1].options, clientHandler); err != nil {
		return err
	}
	opened, err := s.serve(sides[2].urls, sides[2].options, s.access(cfg.HTTP.CORS).Protect(site.MetricsHandler()))
	for _, port := range opened {
		s.log.Info("serving metrics", "address", port.Addr().String())
	}
	return err
}

// A side is some URLs, and how to listen at them.
type side struct {
	urls    []url.URL
	options listen.Options
}

// clientSides returns the client port, its HTTP-only twin, and the metrics port.
func (s *Server) clientSides(grpcReady <-chan struct{}) [3]side {
	cfg := s.config
	clients := listen.Options{Limit: listen.NewLimit(cfg.Limits.MaxConnections), Pool: s.pool, MaxStreams: s.streams(), GRPCReady: grpcReady}
	if cfg.ClientTLS.CanServe() {
		clients.TLS, clients.Supervise = s.ports.clientTLS.ServerConfig(), s.ports.clientTLS.Supervise
	}
	clientsHTTP := clients
	clientsHTTP.Mode = listen.HTTPOnly
	if len(cfg.Listen.ClientHTTP) > 0 {
		clients.Mode = listen.GRPCOnly
	}
	metrics := listen.Options{Mode: listen.HTTPOnly, Limit: listen.NewLimit(sideConnectionsMax), TLS: clients.TLS, Supervise: clients.Supervise}
	return [3]side{{cfg.Listen.Client, clients}, {cfg.Listen.ClientHTTP, clientsHTTP}, {cfg.Listen.Metrics, metrics}}
}

func (s *Server) peerPortOptions() listen.Options {
	options := listen.Options{Mode: listen.HTTPOnly, Limit: listen.NewLimit(sideConnectionsMax), Peer: true}
	if s.config.PeerTLS.CanServe() {
		options.TLS, options.Supervise = s.ports.peerTLS.PeerServerConfig(), s.ports.peerTLS.Supervise
	}
	return options
}

// peerPortChecksCallers reports whether every caller of the peer port has shown a trusted certificate.
func (s *Server) peerPortChecksCallers() bool {
	hasPlainURL := slices.ContainsFunc(s.config.Listen.Peer, func(u url.URL) bool { return !listen.IsTLS(u) })
	return s.config.PeerTLS.VerifiesClients() && !hasPlainURL
}

func (s *Server) clientHandler(site *web.Site) (http.Handler, error) {
	cfg := s.config
	settings := web.ClientConfig{
		MaxRequestBytes: cfg.Limits.MaxRequestBytes, Pool: s.pool, Pprof: cfg.HTTP.Pprof,
		CertNamesUser: func() bool { return cfg.ClientTLS.ClientCertAuth && s.replica.Auth.Policy().Enabled() },
	}
	if cfg.HTTP.Gateway {
		settings.Gateway = s.api.Gateway()
	}
	handler, err := site.ClientHandler(settings)
	if err != nil {
		return nil, err
	}
	access := s.access(cfg.HTTP.CORS)
	access.HostsBindAll = len(cfg.HTTP.Hosts) > 0 // which is what the flag means to etcd
	return access.Protect(handler), nil
}

// access returns the rules for a port that pages from origins may call.
func (s *Server) access(origins []string) web.Access {
	return web.Access{Origins: origins, Hosts: s.config.HTTP.Hosts, OwnNames: s.ownNames, Refusals: logging.NewThrottle(s.log)}
}

// ownNames returns the hosts in the flags and in the member list.
func (s *Server) ownNames() (names []string) {
	cfg := s.config
	urls := slices.Concat(cfg.Listen.Client, cfg.Listen.ClientHTTP, cfg.Listen.Peer, cfg.Listen.Metrics, cfg.Advertise.Client, cfg.Advertise.Peer)
	for _, initial := range cfg.Cluster.Initial {
		urls = append(urls, initial...)
	}
	if r := s.ports.members.Load(); r != nil {
		for _, m := range r.Cluster().Members {
			for _, text := range slices.Concat(m.ClientURLs, m.PeerURLs) {
				if u, err := url.Parse(text); err == nil {
					urls = append(urls, *u)
				}
			}
		}
	}
	for _, u := range urls {
		names = append(names, u.Hostname())
	}
	return names
}

// serve opens ports until the member closes.
func (s *Server) serve(urls []url.URL, options listen.Options, handler http.Handler) ([]*listen.Port, error) {
	opened, closer, err := s.listen(urls, options, handler, s.api.Serve)
	if err == nil {
		s.atClose(closer)
	}
	return opened, err
}

// listen opens ports, and returns what closes them. No page may call a peer port, whatever --cors says.
func (s *Server) listen(urls []url.URL, options listen.Options, handler http.Handler, serveGRPC func(net.Listener) error) (_ []*listen.Port, closer func() error, _ error) {
	if options.Peer {
		handler = s.access(nil).Protect(handler)
	}
	options.ReusePort, options.Log = s.config.Listen.ReusePort, s.log
	opened, err := listen.Open(urls, options)
	if err != nil {
		return nil, nil, err
	}
	httpServer := listen.NewHTTPServer(handler, options.MaxStreams, s.log)
	for _, port := range opened {
		port.Serve(serveGRPC, httpServer.Serve)
	}
	return opened, func() error {
		for _, port := range opened {
			_ = port.Close() // the servers may have closed it already
		}
		err := httpServer.Close()
		for _, port := range opened {
			port.Wait()
		}
		return err
	}, nil
}

func (p *ports) logServing(log *slog.Logger) {
	for _, port := range p.client {
		if port.Secure() {
			log.Info("serving client traffic securely", "address", port.Addr().String())
		}
		if port.Plain() {
			log.Info("serving client traffic insecurely", "address", port.Addr().String())
		}
	}
}

// ClientURLs returns where the member listens for clients, with any port that the kernel chose.
func (s *Server) ClientURLs() (urls []string) {
	for _, port := range s.ports.client {
		scheme := strings.Replace(port.Addr().Network(), "tcp", "http", 1)
		if port.Secure() {
			scheme += "s"
		}
		urls = append(urls, scheme+"://"+port.Addr().String())
	}
	return urls
}
