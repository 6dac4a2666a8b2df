// Package migration moves running clusters from real etcd to the server, and back.
package migration

import (
	"path/filepath"
	"testing"

	"github.com/plinthdb/plinth/test/harness"
	"github.com/plinthdb/plinth/test/kube"
)

// TestKubernetesInPlace changes nothing but the binary under one API server, which runs throughout.
func TestKubernetesInPlace(t *testing.T) {
	for _, from := range []struct {
		series  string
		options harness.Options
	}{{"3.5", kube.Kubeadm35}, {"3.6", kube.Kubeadm36}} {
		t.Run(from.series, func(t *testing.T) {
			server, etcd, etcdutl := harness.Server(t), harness.Peer(t, "etcd-"+from.series), harness.Peer(t, "etcdutl-"+from.series)
			snapshot, restored := filepath.Join(t.TempDir(), "snapshot.db"), filepath.Join(t.TempDir(), "data")
			store := harness.Start(t, from.options, etcd)
			m := store.Members[0]
			k := kube.Start(t, store)
			k.Populate(t)
			// The API server panics if it loses the key in which it notes its compactions.
			k.AwaitCompaction(t)

			k.Survive(t, func() {
				m.Kill()
				m.Binary = server
				store.Start()
			})
			k.AwaitCompaction(t)

			k.Survive(t, func() {
				m.Kill()
				harness.Run(t, server, "snapshot", "save", "--data-dir", m.DataDir, snapshot)
				harness.Run(t, etcdutl, "snapshot", "restore", snapshot, "--data-dir="+restored, "--name="+m.Name,
					"--initial-cluster="+m.Name+"="+m.PeerURL, "--initial-advertise-peer-urls="+m.PeerURL)
				m.Binary, m.DataDir = etcd, restored
				store.Start()
			})
			k.AwaitCompaction(t)
		})
	}
}
