// Package kube runs a real Kubernetes control plane on a cluster. It has no kubelet: Pods are scheduled and never run.
package kube

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/plinthdb/plinth/test/harness"
)

// The options with which kubeadm runs its store, before and from the image tag 3.6.
var (
	Kubeadm35 = harness.Options{TLS: true, Flags: []string{
		"--experimental-initial-corrupt-check=true", "--experimental-watch-progress-notify-interval=5s",
		"--snapshot-count=10000", "--tls-min-version=TLS1.3",
	}}
	Kubeadm36 = harness.Options{TLS: true, Flags: []string{
		"--feature-gates=InitialCorruptCheck=true", "--watch-progress-notify-interval=5s",
		"--snapshot-count=10000", "--tls-min-version=TLS1.3",
	}}
)

// A ControlPlane is an API server, a controller manager and a scheduler. None is ever restarted.
type ControlPlane struct {
	store     *harness.Cluster
	url       string
	client    *http.Client
	processes []*harness.Process
	fixtures  []string // the paths of the objects that Populate made
	replicas  int
}

const kubeconfig = `apiVersion: v1
kind: Config
clusters: [{name: c, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: u, user: {client-certificate: %q, client-key: %q}}]
contexts: [{name: c, context: {cluster: c, user: u}}]
current-context: c
`

// Start starts a control plane on store, which must use TLS, and waits until its API server is ready.
func Start(t *testing.T, store *harness.Cluster) *ControlPlane {
	t.Helper()
	bin, dir, addr := harness.Peer(t, "kubernetes"), t.TempDir(), harness.FreeAddr(t)
	ca := harness.NewCA(t)
	serving, admin, accounts := ca.Issue(t, "kube-apiserver"), ca.Issue(t, "admin", "system:masters"), ca.Issue(t, "accounts")
	k := &ControlPlane{store: store, url: "https://" + addr, client: harness.HTTPClient(ca.ClientTLS(admin))}
	spawn := func(name string, args ...string) {
		args = append(args, "--bind-address=127.0.0.1")
		k.processes = append(k.processes, harness.Spawn(t, harness.NewLog(t, name), filepath.Join(bin, name), args...))
	}

	var endpoints []string
	for _, m := range store.Members {
		endpoints = append(endpoints, m.ClientURL)
	}
	spawn("kube-apiserver", "--secure-port="+strings.TrimPrefix(addr, "127.0.0.1:"),
		"--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--cert-dir="+dir,
		"--etcd-servers="+strings.Join(endpoints, ","), "--etcd-cafile="+store.CA.CertFile,
		"--etcd-certfile="+store.ClientCert.CertFile, "--etcd-keyfile="+store.ClientCert.KeyFile,
		"--tls-cert-file="+serving.CertFile, "--tls-private-key-file="+serving.KeyFile, "--client-ca-file="+ca.CertFile,
		"--service-account-key-file="+accounts.KeyFile, "--service-account-signing-key-file="+accounts.KeyFile,
		"--service-account-issuer="+k.url, "--service-cluster-ip-range=10.96.0.0/24", "--authorization-mode=RBAC",
		// ConfigMaps bypass the cache, so that their paged lists and watches reach the store.
		"--watch-cache-sizes=configmaps#0",
		// Both must happen during a test.
		"--etcd-compaction-interval=8s", "--event-ttl=5s")
	k.awaitReady(t)

	config := filepath.Join(dir, "kubeconfig")
	harness.Check(t, os.WriteFile(config, fmt.Appendf(nil, kubeconfig, k.url, ca.CertFile, admin.CertFile, admin.KeyFile), 0o600))
	common := []string{"--kubeconfig=" + config, "--secure-port=0", "--leader-elect-lease-duration=60s", "--leader-elect-renew-deadline=50s"}
	spawn("kube-scheduler", common...)
	spawn("kube-controller-manager", append(common, "--flex-volume-plugin-dir="+dir, "--kube-api-qps=200",
		"--service-account-private-key-file="+accounts.KeyFile, "--root-ca-file="+ca.CertFile)...)
	return k
}

func (k *ControlPlane) awaitReady(t *testing.T) {
	t.Helper()
	k.eventually(t, "the API server", func() error {
		_, err := harness.Get(k.client, k.url+"/readyz", http.StatusOK)
		return err
	})
}

// eventually is harness.Eventually for as long as the whole control plane lives.
func (k *ControlPlane) eventually(t *testing.T, what string, try func() error) {
	t.Helper()
	harness.Eventually(t, what, func() error {
		for _, p := range k.processes {
			harness.Check(t, p.Exited())
		}
		return try()
	})
}

// An object has the fields that the checks read, of any kind of object, list or status.
type object struct {
	Metadata struct {
		Name, UID, ResourceVersion, Continue string
		RemainingItemCount                   int
	}
	Data   map[string]string
	Spec   struct{ NodeName, RenewTime string }
	Items  []object
	Reason string
}

// call sends one request with a JSON body. A status other than want is an error.
func (k *ControlPlane) call(method, path, body string, want int) (o object, err error) {
	request, err := http.NewRequest(method, k.url+path, strings.NewReader(body))
	if err != nil {
		return o, err
	}
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := k.client.Do(request)
	if err != nil {
		return o, err
	}
	defer func() { _ = response.Body.Close() }()
	answer, err := io.ReadAll(response.Body)
	if err != nil {
		return o, err
	}
	if response.StatusCode != want {
		return o, fmt.Errorf("%s %s: got %s, want %d: %.500s", method, path, response.Status, want, bytes.TrimSpace(answer))
	}
	err = json.Unmarshal(answer, &o)
	return o, err
}

// must is call for a request that has to succeed at the first attempt.
func (k *ControlPlane) must(t *testing.T, method, path, body string, want int) object {
	t.Helper()
	o, err := k.call(method, path, body, want)
	harness.Check(t, err)
	return o
}

// await repeats a GET until it is answered with the status want.
func (k *ControlPlane) await(t *testing.T, path string, want int) (o object) {
	t.Helper()
	k.eventually(t, path, func() (err error) {
		o, err = k.call(http.MethodGet, path, "", want)
		return err
	})
	return o
}
