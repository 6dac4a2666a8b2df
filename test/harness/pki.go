package harness

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// A Cert is a certificate for 127.0.0.1 and its key, in memory and in files.
type Cert struct {
	CertFile, KeyFile string
	pair              tls.Certificate
}

// NewCA returns a self-signed certificate that can issue others.
func NewCA(t testing.TB) *Cert {
	return sign(t, &x509.Certificate{
		Subject: pkix.Name{CommonName: "ca"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}, nil)
}

// Issue returns a certificate that serves both ends of a connection.
func (ca *Cert) Issue(t testing.TB, name string, groups ...string) *Cert {
	return sign(t, &x509.Certificate{
		Subject:     pkix.Name{CommonName: name, Organization: groups},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, ca)
}

func sign(t testing.TB, template *x509.Certificate, ca *Cert) *Cert {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Check(t, err)
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	issuer := tls.Certificate{Leaf: template, PrivateKey: key}
	if ca != nil {
		issuer = ca.pair
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey)
	Check(t, err)
	keyDER, err := x509.MarshalECPrivateKey(key)
	Check(t, err)

	dir := t.TempDir()
	c := &Cert{CertFile: filepath.Join(dir, "cert.pem"), KeyFile: filepath.Join(dir, "key.pem")}
	Check(t, os.WriteFile(c.CertFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}), 0o600))
	Check(t, os.WriteFile(c.KeyFile, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: keyDER}), 0o600))
	c.pair, err = tls.LoadX509KeyPair(c.CertFile, c.KeyFile)
	Check(t, err)
	return c
}

// ClientTLS returns the settings of a client that trusts ca and presents own, if that is not nil.
func (ca *Cert) ClientTLS(own *Cert) *tls.Config {
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AddCert(ca.pair.Leaf)
	if own != nil {
		// Unlike Certificates, this presents it also to a server that asks for another issuer's.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &own.pair, nil }
	}
	return config
}

// HTTPClient returns a client that uses no proxy. For plain HTTP, config may be nil.
func HTTPClient(config *tls.Config) *http.Client {
	return &http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{TLSClientConfig: config}}
}
