package server

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

// writeCertificate replaces path with a certificate of one year, and its key.
func writeCertificate(t *testing.T, path string, notAfter time.Time) {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	check(t, err)
	template := &x509.Certificate{NotBefore: notAfter.AddDate(-1, 0, 0), NotAfter: notAfter}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	check(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	check(t, err)
	text := slices.Concat(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
	check(t, os.WriteFile(path+".new", text, 0o600))
	check(t, os.Rename(path+".new", path))
}

// securePeerPort returns the flags that give a lone member's peer port the certificate in file.
func securePeerPort(file string) []string {
	peerURL := strings.Replace(freeURL(), "http", "https", 1)
	return []string{
		"--listen-peer-urls=" + peerURL, "--initial-advertise-peer-urls=" + peerURL, "--initial-cluster=m0=" + peerURL,
		"--peer-cert-file=" + file, "--peer-key-file=" + file,
	}
}

func TestNotReadyUntilAnExpiredCertificateIsRenewed(t *testing.T) {
	t.Parallel()
	file, unused := filepath.Join(t.TempDir(), "peer.pem"), filepath.Join(t.TempDir(), "server.pem")
	writeCertificate(t, file, time.Now().Add(-time.Hour))
	writeCertificate(t, unused, time.Now().Add(-time.Hour))
	m := startOne(t, append(securePeerPort(file), "--cert-file="+unused, "--key-file="+unused)...)
	if code, body := m.get("/readyz"); code != http.StatusServiceUnavailable || !strings.Contains(body, "[-]certificates failed: certificate "+file+" expired on") {
		t.Errorf("got %d: %s", code, body)
	}
	m.expectProbes(http.StatusOK, "/livez", "/readyz?exclude=certificates")

	end := time.Now().Add(72 * time.Hour)
	writeCertificate(t, file, end)
	eventually(t, "readiness", func() bool { code, _ := m.get("/readyz"); return code == http.StatusOK })
	want := fmt.Sprintf(`plinth_certificate_expiry_timestamp_seconds{certificate="peer",file=%q,self_renewing="false"} %g`, file, float64(end.Unix()))
	if _, page := m.get("/metrics"); !strings.Contains(page, want) || strings.Contains(page, unused) {
		t.Errorf("the metrics lack %s, or name a file that no port uses", want)
	}
	m.expect("Report", "renew the certificate "+file)
}
