package certs

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"
)

const maxFileBytes = 32 << 20 // room for a revocation list of half a million serials

var errNotYetValid = errors.New("is not valid yet")

// files maps a path to its contents. A file that could not be read is absent.
type files map[string][]byte

func readFiles(s Settings) (files, error) {
	found := files{}
	var errs []error
	for _, path := range []string{s.CertFile, s.KeyFile, s.ClientCertFile, s.ClientKeyFile, s.TrustedCAFile, s.CRLFile} {
		if path == "" {
			continue
		}
		data, err := readFile(path)
		if err != nil {
			errs = append(errs, fmt.Errorf("%w; check the path, and that user %d may read it", err, os.Getuid()))
			continue
		}
		found[path] = data
	}
	return found, errors.Join(errs...)
}

func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	data, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxFileBytes>>20)
	}
	return data, err
}

// material is what handshakes need. A field is nil if its file is not set.
type material struct {
	serving  *tls.Certificate
	dialling *tls.Certificate
	pool     *x509.CertPool
	cas      []*x509.Certificate     // those in pool
	lastCA   *x509.Certificate       // the one in pool that expires last
	deciding [uses]*x509.Certificate // see findDeciding
	revoked  map[string][]string     // the issuers of each revoked serial number, in hex
}

// updated returns m with each part replaced for which found holds a good
// version. Parts fail alone, so a broken key does not hold up a revocation.
func (m material) updated(s Settings, found files, now time.Time) (material, error) {
	var servingErr, diallingErr, caErr, crlErr error
	m.serving, servingErr = newerPair(m.serving, found, s.CertFile, s.KeyFile, now)
	m.dialling, diallingErr = newerPair(m.dialling, found, s.ClientCertFile, s.ClientKeyFile, now)
	if data, ok := found[s.TrustedCAFile]; ok {
		if caErr = m.setCAs(data); caErr != nil {
			caErr = fmt.Errorf("CA bundle %s: %w; it must hold whole certificates in PEM form", s.TrustedCAFile, caErr)
		}
	}
	if data, ok := found[s.CRLFile]; ok {
		if crlErr = m.setRevoked(data); crlErr != nil {
			crlErr = fmt.Errorf("revocation list %s: %w; it must be a CRL in DER or PEM form", s.CRLFile, crlErr)
		}
	}
	m.findDeciding()
	return m, errors.Join(servingErr, diallingErr, caErr, crlErr)
}

// newerPair returns the pair in found, or old if that is missing or worse.
func newerPair(old *tls.Certificate, found files, certFile, keyFile string, now time.Time) (*tls.Certificate, error) {
	certPEM, haveCert := found[certFile]
	keyPEM, haveKey := found[keyFile]
	if !haveCert || !haveKey {
		return old, nil
	}
	// X509KeyPair alone would accept a chain that is cut short.
	if _, err := decodePEM(certPEM, "CERTIFICATE"); err != nil {
		return old, fmt.Errorf("certificate %s: %w; it must hold whole certificates in PEM form", certFile, err)
	}
	pair, err := tls.X509KeyPair(WithoutBOM(certPEM), WithoutBOM(keyPEM))
	if err != nil {
		return old, fmt.Errorf("certificate %s with key %s: %w; give the unencrypted PEM key for which this certificate was issued", certFile, keyFile, err)
	}
	oldIsValid := old != nil && checkDates(old.Leaf, certFile, now) == nil
	if err := checkDates(pair.Leaf, certFile, now); err != nil && oldIsValid {
		return old, err
	}
	return &pair, nil
}

func (m *material) setCAs(data []byte) error {
	blocks, err := decodePEM(data, "CERTIFICATE")
	if err != nil {
		return err
	}
	cas, err := x509.ParseCertificates(slices.Concat(blocks...))
	if err != nil {
		return err
	}
	m.pool = x509.NewCertPool()
	for _, ca := range cas {
		m.pool.AddCert(ca)
	}
	m.cas, m.lastCA = cas, slices.MaxFunc(cas, byExpiry)
	return nil
}

func (m *material) setRevoked(data []byte) error {
	lists := [][]byte{data}
	if bytes.Contains(data, []byte(pemBegin)) {
		var err error
		if lists, err = decodePEM(data, "X509 CRL"); err != nil {
			return err
		}
	}
	revoked := map[string][]string{}
	for _, der := range lists {
		list, err := x509.ParseDERCRL(der) //nolint:staticcheck // its successor refuses version 1, which `openssl ca -gencrl` writes and etcd 3.5 takes
		if err != nil {
			return err
		}
		var issuer pkix.Name
		issuer.FillFromRDNSequence(&list.TBSCertList.Issuer)
		for _, entry := range list.TBSCertList.RevokedCertificates {
			serial := entry.SerialNumber.Text(16)
			revoked[serial] = append(revoked[serial], issuer.String())
		}
	}
	m.revoked = revoked
	return nil
}

const pemBegin = "-----BEGIN"

// decodePEM returns the blocks of one type, at least one and none empty. It
// fails on a damaged block, which package pem would skip in silence.
func decodePEM(data []byte, blockType string) ([][]byte, error) {
	var blocks [][]byte
	left := bytes.Count(data, []byte(pemBegin))
	for block, rest := pem.Decode(WithoutBOM(data)); block != nil; block, rest = pem.Decode(rest) {
		left--
		if block.Type == blockType && len(block.Bytes) > 0 {
			blocks = append(blocks, block.Bytes)
		}
	}
	switch {
	case left > 0:
		return nil, errors.New("a PEM block is damaged, indented or cut short")
	case len(blocks) == 0:
		return nil, fmt.Errorf("no %s block found", blockType)
	}
	return blocks, nil
}

// WithoutBOM removes every byte order mark from PEM text: a bundle is often several
// files joined, and a mark hides the block that follows it.
func WithoutBOM(text []byte) []byte { return bytes.ReplaceAll(text, []byte("\ufeff"), nil) }

func (m *material) checkDates(s Settings, now time.Time) error {
	var errs []error
	if m.serving != nil {
		errs = append(errs, checkDates(m.serving.Leaf, s.CertFile, now))
	}
	if m.dialling != nil {
		errs = append(errs, checkDates(m.dialling.Leaf, s.ClientCertFile, now))
	}
	if m.lastCA != nil {
		errs = append(errs, checkDates(m.lastCA, s.TrustedCAFile, now))
	}
	return errors.Join(errs...)
}

func checkDates(cert *x509.Certificate, path string, now time.Time) error {
	switch {
	case now.After(cert.NotAfter):
		return fmt.Errorf("certificate %s expired on %s; renew it (with kubeadm: kubeadm certs renew all) and it is picked up without a restart",
			path, cert.NotAfter.Format(time.RFC3339))
	case now.Before(cert.NotBefore):
		return fmt.Errorf("certificate %s %w, not before %s; check this machine's clock", path, errNotYetValid, cert.NotBefore.Format(time.RFC3339))
	}
	return nil
}
