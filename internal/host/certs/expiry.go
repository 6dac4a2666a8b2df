package certs

import (
	"crypto/tls"
	"crypto/x509"
	"slices"
	"time"
)

const (
	// A certificate is due for renewal in the last fifth of its life, and at most a month before its end.
	// Tools that renew short-lived certificates do so earlier than that, and so cause no warning.
	dueWithinMax = 30 * 24 * time.Hour
	dueFraction  = 5
	// dueReminder is the time between two warnings about one certificate.
	dueReminder = 24 * time.Hour
)

// A Use is what a file's certificates are for.
type Use int

// A Source has at most one file for each use.
const (
	Serving   Use = iota // shown by listeners
	Dialling             // shown on outgoing connections, where that is another one
	Authority            // trusted to vouch for the other side
	uses
)

// A Validity is the period for which one file is good, as last loaded.
type Validity struct {
	Use                 Use
	File                string
	NotBefore, NotAfter time.Time
	SelfRenewing        bool // the Source replaces it in time
}

// Due reports whether the operator should have renewed the certificate by now.
func (v Validity) Due(now time.Time) bool {
	return !v.SelfRenewing && v.NotAfter.Sub(now) < min(dueWithinMax, v.NotAfter.Sub(v.NotBefore)/dueFraction)
}

// Validities returns the periods of the files in use. It reads only memory.
func (s *Source) Validities() (all []Validity) {
	m := s.current.Load()
	files := [uses]string{Serving: s.settings.CertFile, Dialling: s.settings.ClientCertFile, Authority: s.settings.TrustedCAFile}
	for use, cert := range m.deciding {
		if use := Use(use); cert != nil {
			all = append(all, Validity{use, files[use], cert.NotBefore, cert.NotAfter, use == Serving && s.selfSigned != nil})
		}
	}
	return all
}

// CheckDates says which files no handshake can succeed with at now, or returns nil. It reads only memory.
func (s *Source) CheckDates(now time.Time) error { return s.current.Load().checkDates(s.settings, now) }

// findDeciding picks from each file the certificate whose end will matter first.
//
// A chain ends with the first of its certificates to expire. A bundle may hold authorities that are retired,
// or that have signed nothing yet, so its end is that of the authority behind this member's own certificate.
// If that one is not in the bundle, all that is known is that nobody is trusted after the last has expired.
func (m *material) findDeciding() {
	m.deciding = [uses]*x509.Certificate{Authority: m.lastCA}
	var signers []*x509.Certificate
	for use, pair := range [...]*tls.Certificate{Serving: m.serving, Dialling: m.dialling} {
		if pair == nil {
			continue
		}
		chain := chainOf(pair)
		m.deciding[use] = slices.MinFunc(chain, byExpiry)
		own := slices.DeleteFunc(slices.Clone(m.cas), func(ca *x509.Certificate) bool {
			return !slices.ContainsFunc(chain, func(cert *x509.Certificate) bool { return signedBy(cert, ca) })
		})
		if len(own) > 0 { // several, once an authority has been reissued with the same key
			signers = append(signers, slices.MaxFunc(own, byExpiry))
		}
	}
	if len(signers) > 0 {
		m.deciding[Authority] = slices.MinFunc(signers, byExpiry)
	}
}

// chainOf leaves out what it cannot parse, as that is for the other side of a handshake to refuse.
func chainOf(pair *tls.Certificate) []*x509.Certificate {
	chain := []*x509.Certificate{pair.Leaf}
	for _, der := range pair.Certificate[1:] {
		if cert, err := x509.ParseCertificate(der); err == nil {
			chain = append(chain, cert)
		}
	}
	return chain
}

func signedBy(cert, ca *x509.Certificate) bool {
	return slices.Equal(cert.RawIssuer, ca.RawSubject) && cert.CheckSignatureFrom(ca) == nil
}

// warnAhead logs each certificate that is due: at once, and then daily. While CheckDates fails, complain says more.
func (s *Source) warnAhead(now time.Time) {
	for _, v := range s.Validities() {
		last := &s.warned[v.Use]
		if v.Due(now) && s.CheckDates(now) == nil && (!last.notAfter.Equal(v.NotAfter) || now.Sub(last.at) >= dueReminder) {
			*last = warning{at: now, notAfter: v.NotAfter}
			s.log.Warn("a certificate is due for renewal", "path", v.File, "not-after", v.NotAfter.Format(time.RFC3339),
				"advice", "replace the file (with kubeadm: kubeadm certs renew all); it is picked up without a restart")
		}
	}
}

// A warning is the last one that was logged about a file.
type warning struct{ at, notAfter time.Time }
