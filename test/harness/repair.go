package harness

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// Empty kills the member, removes its data directory, and starts it with the flags that it had.
func (m *Member) Empty() {
	m.Kill()
	Check(m.cluster.t, os.RemoveAll(m.DataDir))
	m.Start()
}

// Forget leaves the member's flags naming only itself, as kubeadm's upgrade does on every node.
func (m *Member) Forget() { m.bootstrap = []string{"--initial-cluster=" + m.Name + "=" + m.PeerURL} }

// AwaitVote waits until the member is ready, and counts itself among as many voters as the cluster has servers.
func (m *Member) AwaitVote() {
	t := m.cluster.t
	t.Helper()
	Eventually(t, m.Name+" to vote", func() error {
		Check(t, m.Exited())
		if _, err := Get(HTTPClient(nil), m.MetricsURL+"/readyz", http.StatusOK); err != nil {
			return err
		}
		list, err := m.MemberList(Within(time.Second), &pb.MemberListRequest{Linearizable: true})
		if err == nil && (len(list.Members) != len(m.cluster.Members) || slices.ContainsFunc(list.Members, (*pb.Member).GetIsLearner)) {
			return fmt.Errorf("the members are %v", list.Members)
		}
		return err
	})
}
