package harness

import (
	"crypto/tls"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// Options say how every member of a cluster runs.
type Options struct {
	Flags   []string
	TLS     bool // mutual TLS for clients and peers, as kubeadm sets it up
	Proxied bool // peers reach each other through proxies, so that Isolate works; excludes TLS
}

// A Cluster is a set of members that belong to one test.
type Cluster struct {
	Members        []*Member
	CA, ClientCert *Cert // nil without TLS

	t         testing.TB
	options   Options
	partition *partition // nil unless proxied
}

// Start starts a new cluster with one member for each binary, and waits until all serve.
func Start(t testing.TB, options Options, binaries ...string) *Cluster {
	t.Helper()
	c := New(t, options, binaries...)
	c.Start()
	return c
}

// New is Start without the start, for a caller that changes the members first.
func New(t testing.TB, options Options, binaries ...string) *Cluster {
	t.Helper()
	c := &Cluster{t: t, options: options}
	if options.TLS && options.Proxied {
		t.Fatal("the proxies cannot tell who is calling over TLS")
	}
	if options.TLS {
		c.CA = NewCA(t)
		c.ClientCert = c.CA.Issue(t, "kube-apiserver-etcd-client")
	}
	if options.Proxied {
		c.partition = newPartition()
	}
	var peers []string
	for _, binary := range binaries {
		m := c.Add(binary)
		peers = append(peers, m.Name+"="+m.PeerURL)
	}
	for _, m := range c.Members {
		m.bootstrap = []string{"--initial-cluster=" + strings.Join(peers, ",")}
	}
	return c
}

// Add sets up one more member. It neither starts it nor tells the others.
func (c *Cluster) Add(binary string) *Member {
	t := c.t
	t.Helper()
	scheme := "http://"
	if c.options.TLS {
		scheme = "https://"
	}
	name, clientAddr, peerAddr := fmt.Sprint("m", len(c.Members)), FreeAddr(t), FreeAddr(t)
	m := &Member{
		Binary: binary, DataDir: filepath.Join(t.TempDir(), "data"), Name: name,
		ClientURL: scheme + clientAddr, PeerURL: scheme + peerAddr, MetricsURL: "http://" + FreeAddr(t),
		cluster: c, clientAddr: clientAddr, logPath: NewLog(t, name),
	}
	if c.options.Proxied {
		m.PeerURL = scheme + c.partition.proxy(t, m, peerAddr)
	}
	m.flags = append([]string{
		"--listen-client-urls=" + m.ClientURL, "--advertise-client-urls=" + m.ClientURL,
		"--listen-peer-urls=" + scheme + peerAddr, "--initial-advertise-peer-urls=" + m.PeerURL,
		"--listen-metrics-urls=" + m.MetricsURL,
	}, c.options.Flags...)
	if c.options.TLS {
		for _, prefix := range []string{"--", "--peer-"} {
			cert := c.CA.Issue(t, name)
			m.flags = append(m.flags, prefix+"cert-file="+cert.CertFile, prefix+"key-file="+cert.KeyFile,
				prefix+"trusted-ca-file="+c.CA.CertFile, prefix+"client-cert-auth=true")
		}
	}
	conn := m.Dial()
	m.KVClient, m.WatchClient, m.LeaseClient = pb.NewKVClient(conn), pb.NewWatchClient(conn), pb.NewLeaseClient(conn)
	m.ClusterClient, m.MaintenanceClient, m.AuthClient = pb.NewClusterClient(conn), pb.NewMaintenanceClient(conn), pb.NewAuthClient(conn)
	c.Members = append(c.Members, m)
	return m
}

// ClientTLS returns the settings with which a client is let in, or nil if the cluster has no TLS.
func (c *Cluster) ClientTLS() *tls.Config {
	if c.CA == nil {
		return nil
	}
	return c.CA.ClientTLS(c.ClientCert)
}

// Start starts every member and waits until all serve.
func (c *Cluster) Start() {
	c.t.Helper()
	for _, m := range c.Members {
		m.Start()
	}
	c.AwaitReady()
}

// Kill kills every member.
func (c *Cluster) Kill() {
	for _, m := range c.Members {
		m.Kill()
	}
}

// AwaitReady waits until every member answers a linearizable read.
func (c *Cluster) AwaitReady() {
	c.t.Helper()
	for _, m := range c.Members {
		m.AwaitReady()
	}
}

// Leader waits for a member that says that it leads, and returns it and the others.
func (c *Cluster) Leader() (leader *Member, others []*Member) {
	c.t.Helper()
	Eventually(c.t, "a leader", func() error {
		for i, m := range c.Members {
			if s, err := m.Status(Within(time.Second), &pb.StatusRequest{}); err == nil && s.Leader == s.Header.MemberId {
				leader, others = m, slices.Concat(c.Members[:i], c.Members[i+1:])
				return nil
			}
		}
		return errors.New("no member leads")
	})
	return leader, others
}

// Isolate holds up all traffic between m and its peers until heal is called. Clients still reach m.
func (c *Cluster) Isolate(m *Member) (heal func()) {
	c.t.Helper()
	if c.partition == nil {
		c.t.Fatal("Isolate needs Options.Proxied")
	}
	c.partition.set(m, m.ID())
	return c.partition.heal
}
