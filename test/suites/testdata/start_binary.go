// The apiserver script copies this file into a package of k8s.io/apiserver.

package testserver

import (
	"bufio"
	"os"
	"os/exec"
	"strings"
	"testing"

	"go.etcd.io/etcd/server/v3/embed"
)

// A binary is a server process with as much of embed.Etcd's shape as its one caller uses.
type binary struct {
	Server *binary // itself

	process      *exec.Cmd
	clientURL    string
	ready, ended chan struct{}
}

func startBinary(t testing.TB, cfg *embed.Config) (*binary, error) {
	b := &binary{clientURL: cfg.ListenClientUrls[0].String(), ready: make(chan struct{}), ended: make(chan struct{})}
	b.Server = b
	peerURL := cfg.ListenPeerUrls[0].String()
	args := []string{
		"--name=" + cfg.Name, "--data-dir=" + cfg.Dir, "--initial-cluster=" + cfg.InitialCluster,
		"--listen-client-urls=" + b.clientURL, "--advertise-client-urls=" + b.clientURL,
		"--listen-peer-urls=" + peerURL, "--initial-advertise-peer-urls=" + peerURL,
	}
	if cfg.WatchProgressNotifyInterval > 0 {
		args = append(args, "--watch-progress-notify-interval="+cfg.WatchProgressNotifyInterval.String())
	}
	if tls := cfg.ClientTLSInfo; !tls.Empty() {
		args = append(args, "--cert-file="+tls.CertFile, "--key-file="+tls.KeyFile, "--trusted-ca-file="+tls.TrustedCAFile)
	}
	b.process = exec.Command(os.Getenv("PLINTH_BIN"), args...)
	stderr, err := b.process.StderrPipe()
	if err != nil {
		return nil, err
	}
	if err := b.process.Start(); err != nil {
		return nil, err
	}

	var log strings.Builder
	t.Cleanup(func() { // runs after the caller's Close
		if t.Failed() {
			t.Logf("the server's log:\n%s", &log)
		}
	})
	go func() {
		defer close(b.ended)
		ready := false
		for lines := bufio.NewReader(stderr); ; {
			line, err := lines.ReadString('\n')
			log.WriteString(line)
			if err != nil {
				return
			}
			if !ready && strings.Contains(line, "ready to serve client requests") {
				ready = true
				close(b.ready)
			}
		}
	}()
	return b, nil
}

func (b *binary) ReadyNotify() <-chan struct{} { return b.ready }
func (b *binary) Cluster() *binary             { return b }
func (b *binary) ClientURLs() []string         { return []string{b.clientURL} }
func (b *binary) Stop()                        { _ = b.process.Process.Kill() }

func (b *binary) Close() {
	b.Stop()
	<-b.ended
	_ = b.process.Wait()
}

// Err has nothing to report: a server that dies fails its test's next request.
func (b *binary) Err() <-chan error {
	none := make(chan error)
	close(none)
	return none
}
