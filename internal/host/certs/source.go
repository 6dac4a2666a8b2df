package certs

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	reloadInterval = time.Second
	remindInterval = 10 * time.Minute // between repeats of one complaint
)

// Auto says where a self-signed certificate is kept and which hosts (names or
// IP addresses, without ports) it names. It matters only with Settings.AutoTLS.
type Auto struct {
	Dir   string
	Hosts []string
}

// A Source hands out TLS configurations built on the newest good files, and cuts the connections
// that those files no longer admit. One goroutine reads the files and publishes what it has parsed
// as an immutable whole, so a handshake takes no lock and never waits for a disk. Another judges
// the open connections, so that certificates expire on time while the disk is stalled.
type Source struct {
	settings   Settings
	selfSigned *Auto // nil if the operator supplies the certificate
	log        *slog.Logger
	resolver   resolver
	stop       context.CancelFunc
	sweeping   sync.WaitGroup

	connections connections
	current     atomic.Pointer[material] // never nil; the material is immutable

	// Only the reloading goroutine uses these.
	seen       files // as last parsed
	parseErr   error // what was wrong with seen
	complaint  string
	complained time.Time
	warned     [uses]warning
}

// Open loads the files that s names and rereads them every second until Close.
// Empty settings give a Source that can only dial.
//
// An expired certificate is logged, not refused: the member can then pick up
// the renewed one without a restart.
func Open(s Settings, auto Auto, log *slog.Logger) (*Source, error) {
	src, err := load(s, auto, log, time.Now())
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	src.stop = cancel
	go everyInterval(ctx, src.reload)
	src.sweeping.Go(func() { everyInterval(ctx, src.sweep) })
	return src, nil
}

func everyInterval(ctx context.Context, do func(now time.Time)) {
	tick := time.NewTicker(reloadInterval)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
			do(time.Now())
		}
	}
}

// Close stops the Source. It does not wait for the reloading, which may be reading a stalled disk.
func (s *Source) Close() {
	s.stop()
	s.sweeping.Wait()
}

func load(s Settings, auto Auto, log *slog.Logger, now time.Time) (*Source, error) {
	if err := s.Validate(); err != nil {
		return nil, err
	}
	src := &Source{settings: s, log: log, resolver: net.DefaultResolver}
	if s.SelfSigned() {
		src.selfSigned = &auto
		src.settings.CertFile, src.settings.KeyFile = auto.paths()
		if err := auto.ensure(s.ValidityYears, now, log); err != nil {
			return nil, err
		}
	}
	if usesTLS := s.CertFile != "" || s.ClientCertAuth; usesTLS && s.TrustedCAFile == "" {
		// Go reads the system's roots on first use, which would be a handshake.
		if _, err := x509.SystemCertPool(); err != nil {
			log.Warn("cannot load the system's CA certificates", "error", err)
		}
	}
	found, err := readFiles(src.settings)
	if err != nil {
		return nil, err
	}
	m, err := material{}.updated(src.settings, found, now)
	if err != nil {
		return nil, err
	}
	src.seen = found
	src.current.Store(&m)
	src.complain(m.checkDates(src.settings, now), now)
	src.warnAhead(now)
	return src, nil
}

func (s *Source) reload(now time.Time) {
	var renewErr error
	if s.selfSigned != nil && now.After(s.current.Load().serving.Leaf.NotAfter.Add(-renewMargin)) {
		renewErr = s.selfSigned.ensure(s.settings.ValidityYears, now, s.log)
	}
	found, readErr := readFiles(s.settings)
	// A refused file is tried again even if unchanged: its dates may have come.
	if changed := !maps.EqualFunc(found, s.seen, bytes.Equal); changed || errors.Is(s.parseErr, errNotYetValid) {
		m, err := s.current.Load().updated(s.settings, found, now)
		s.current.Store(&m)
		s.seen, s.parseErr = found, err
		if err == nil && readErr == nil {
			s.log.Info("reloaded TLS files", "cert-file", s.settings.CertFile)
		}
	}
	err := errors.Join(renewErr, readErr, s.parseErr)
	if err != nil {
		err = fmt.Errorf("still using the last good version: %w", err)
	}
	s.complain(errors.Join(err, s.CheckDates(now)), now)
	s.warnAhead(now)
}

// complain logs a problem when it appears, and now and then while it lasts.
func (s *Source) complain(err error, now time.Time) {
	if err == nil {
		s.complaint = ""
		return
	}
	if err.Error() != s.complaint || now.Sub(s.complained) >= remindInterval {
		s.complaint, s.complained = err.Error(), now
		s.log.Error("TLS files need attention", "error", err)
	}
}

// ServerConfig returns the configuration for a client or metrics listener. It follows
// reloads. Changes to the result have no effect, since each handshake builds its own.
func (s *Source) ServerConfig() *tls.Config { return s.serverConfig(false) }

// PeerServerConfig is ServerConfig for the peer listener. Unless SkipClientSAN
// is set, a peer must connect from an address that its certificate names.
func (s *Source) PeerServerConfig() *tls.Config { return s.serverConfig(!s.settings.SkipClientSAN) }

func (s *Source) serverConfig(checkAddress bool) *tls.Config {
	outer := s.baseConfig()
	outer.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		m := s.current.Load()
		if m.serving == nil {
			return nil, errors.New("no certificate to serve with: set cert-file and key-file, or auto-tls")
		}
		c := s.baseConfig()
		c.Certificates = []tls.Certificate{*m.serving}
		if !s.settings.VerifiesClients() {
			return c, nil
		}
		c.ClientAuth, c.ClientCAs = tls.RequireAndVerifyClientCert, m.pool
		c.VerifyConnection = func(state tls.ConnectionState) error {
			if err := m.admit(s.settings, state); err != nil || !checkAddress {
				return err
			}
			return matchAddress(hello.Context(), s.resolver, state.PeerCertificates[0], hello.Conn.RemoteAddr())
		}
		return c, nil
	}
	return outer
}

// ClientConfig returns the configuration for one connection to host (without a
// port). It does not follow reloads, so ask again for each connection.
func (s *Source) ClientConfig(host string) *tls.Config {
	m := s.current.Load()
	c := s.baseConfig()
	c.ServerName = host
	if s.settings.ServerName != "" {
		c.ServerName = s.settings.ServerName
	}
	c.RootCAs = m.pool
	noCAToAsk := s.selfSigned != nil && m.pool == nil
	c.InsecureSkipVerify = s.settings.InsecureSkipVerify || noCAToAsk
	c.VerifyConnection = func(state tls.ConnectionState) error { return m.admit(s.settings, state) }
	shown := m.dialling
	if shown == nil {
		shown = m.serving
	}
	if shown != nil {
		// Shown even if the server lists other CAs, so that its log names the
		// real fault instead of a missing certificate.
		c.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return shown, nil }
	}
	return c
}

// Handshake secures conn, which was dialled to host. On failure it closes conn,
// and so it does later if the server's certificate stops being trusted.
func (s *Source) Handshake(ctx context.Context, conn net.Conn, host string) (net.Conn, error) {
	dialled := &dialledConn{Conn: conn, forget: func() {}}
	secured := tls.Client(dialled, s.ClientConfig(host))
	if err := secured.HandshakeContext(ctx); err != nil {
		_ = conn.Close() // the handshake's error says more
		return nil, err
	}
	dialled.forget = s.connections.add(secured.ConnectionState(), x509.ExtKeyUsageServerAuth, func(reason error) {
		s.log.Warn("closed a connection whose certificate is no longer trusted", "remote-addr", conn.RemoteAddr().String(), "error", reason.Error())
		_ = conn.Close() // its user may have closed it already
	})
	return secured, nil
}

func (s *Source) baseConfig() *tls.Config {
	return &tls.Config{
		MinVersion:   max(s.settings.MinVersion, tls.VersionTLS12),
		MaxVersion:   s.settings.MaxVersion,
		CipherSuites: s.settings.CipherSuites,
		// Every connection is judged afresh against the current files.
		SessionTicketsDisabled: true,
	}
}
