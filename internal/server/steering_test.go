package server

import (
	"fmt"
	"net/http"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"
)

// expectNoPutLost writes through a client that knows all the members.
func expectNoPutLost(members []*member) {
	m := members[0]
	m.t.Helper()
	settings := clientv3.Config{Logger: zap.NewNop()}
	for _, m := range members {
		settings.Endpoints = append(settings.Endpoints, m.ClientURLs()...)
	}
	client, err := clientv3.New(settings)
	check(m.t, err)
	defer func() { _ = client.Close() }()
	for i := range 30 {
		_, err := client.Put(m.ctx, fmt.Sprint("steered", i), "v")
		check(m.t, err)
	}
}

func TestAMemberThatIsNotReadyTakesNoCalls(t *testing.T) {
	t.Parallel()
	waiting := newCluster(t, 3)[0]
	check(t, waiting.open())
	waiting.conn.Connect()
	eventually(t, "the member to give up on a leader", func() bool { return waiting.replica.Status().NoLeader })
	waiting.expectProbes(http.StatusOK, "/livez", "/version", "/metrics")
	waiting.expectProbes(http.StatusServiceUnavailable, "/readyz", "/health")
	for _, path := range []string{"/v3/maintenance/status", "/v3/cluster/member/list", "/v3/kv/range"} {
		if got := waiting.send("POST", waiting.ClientURLs()[0]+path, `{"key":"aw==","serializable":true}`); got != http.StatusServiceUnavailable {
			t.Errorf("%s: got %d", path, got)
		}
	}
	expectNoPutLost([]*member{waiting, startOne(t)})
	if waiting.conn.GetState() == connectivity.Ready {
		t.Error("a gRPC connection has completed")
	}
}

func TestClientsTakeWritesPastAMemberThatIsBehind(t *testing.T) {
	t.Parallel()
	all := newCluster(t, 3, "--backlog-bytes=1048576")
	leader, followers := startSteady(all)
	stalled := followers[0]
	stalled.disk.freeze()
	leader.load("k", 60, 64<<10)
	eventually(t, "a refusal", func() bool { return status.Code(stalled.put("k0", 1)) == codes.Unavailable })
	expectNoPutLost(all)
	leader.expect(`Range key:"steered" range_end:"steeree" count_only:true`, "count:30")
}
