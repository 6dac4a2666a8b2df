package top

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/plinthdb/plinth"
	"github.com/plinthdb/plinth/internal/format/pb/usagepb"
	"github.com/plinthdb/plinth/internal/serve/usage"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func statusOf(id, applied uint64) *pb.StatusResponse {
	return &pb.StatusResponse{Header: &pb.ResponseHeader{MemberId: id}, Leader: 1, RaftIndex: applied, RaftAppliedIndex: applied, Version: "3.6.1"}
}

func pods(epoch, seconds, keys, reads int64) *usagepb.ReportResponse {
	return &usagepb.ReportResponse{
		Epoch: epoch, CountedNanos: seconds * 1e9, Syncs: uint64(seconds), SyncSeconds: float64(seconds) / 4,
		Prefixes: []*usagepb.Prefix{{Name: []byte("/registry/pods/"), Keys: keys, Reads: reads, Watchers: 1}},
	}
}

func TestMixedCluster(t *testing.T) {
	leader := sample{name: "a", status: statusOf(1, 50), before: pods(1, 10, 7, 100), usage: pods(1, 12, 8, 120)}
	leader.usage.Warnings = []string{"the peer port is open"}
	v := newView([]sample{
		{name: "b", status: statusOf(2, 45), before: pods(1, 10, 7, 900), usage: pods(2, 1, 7, 5)}, // restarted
		leader, leader,
		{name: "c", status: statusOf(3, 50)},
		{endpoint: "d:2379", err: errors.New("refused")},
	}, usage.Whole)
	if want := []*prefix{{Prefix: "/registry/pods/", Resource: "pods", Keys: 8, Reads: 15, Watchers: 2}}; !reflect.DeepEqual(v.Prefixes, want) || v.failure != nil {
		t.Errorf("failure %v in\n%s", v.failure, v.text(5))
	}
	shows(t, v, "b follower 0 5 - ", "a leader 0 0 250.0ms", "- down", "c runs etcd 3.6.1, which reports no", "d:2379: refused", "! a: the peer port is open",
		"a runs an earlier Plinth", "8 0 B - 15.0")

	v = newView([]sample{leader}, usage.Scope{Depth: 2})
	if shows(t, v, "knows no --prefix or --depth"); len(v.Prefixes) > 0 {
		t.Errorf("prefixes of another depth are shown:\n%s", v.text(5))
	}
}

func shows(t *testing.T, v view, texts ...string) {
	t.Helper()
	for _, want := range texts {
		if !strings.Contains(strings.Join(strings.Fields(v.text(5)), " "), want) {
			t.Errorf("no %q in\n%s", want, v.text(5))
		}
	}
}

func trio() []sample {
	var samples []sample
	for i, name := range []string{"a", "b", "c"} {
		samples = append(samples, sample{name: name, status: statusOf(uint64(i+1), 9), usage: &usagepb.ReportResponse{Depth: 1, MemberIds: []uint64{1, 2, 3}}})
	}
	return samples
}

func TestDisagreements(t *testing.T) {
	for want, change := range map[string]func(a, c *sample){
		"": func(a, _ *sample) { a.usage.HistoryId = 7 },
		"their leader: a according to a, b; c according to c.":        func(_, c *sample) { c.status.Leader = 3 },
		"their leader: a according to a, b; none according to c.":     func(_, c *sample) { c.status.Leader = 0 },
		"their cluster: 0 according to a, b; f according to c.":       func(_, c *sample) { c.status.Header.ClusterId, c.status.Header.MemberId = 15, 1 },
		"who is a member: a+b+c according to a, b; c according to c.": func(_, c *sample) { c.usage.MemberIds = []uint64{3} },
		"restored: 7 according to a; 8 according to c.":               func(a, c *sample) { a.usage.HistoryId, c.usage.HistoryId, c.status.Leader = 7, 8, 0 },
	} {
		samples := trio()
		change(&samples[0], &samples[2])
		if notes := newView(samples, usage.Whole).Notes; len(notes) != min(len(want), 1) || want != "" && !strings.HasSuffix(notes[0], want) {
			t.Errorf("got %q, want %q", notes, want)
		}
	}
}

func TestBackupsRepairsAndClients(t *testing.T) {
	samples := trio()
	a, b := samples[0].usage, samples[1].usage
	a.Backup, b.Backup = &usagepb.Backup{UnsavedNanos: 4e8}, &usagepb.Backup{Standby: true}
	b.Repairs = []*usagepb.Repairs{{Kind: "state", Count: 2, LastUnixSeconds: 60}}
	for _, report := range []*usagepb.ReportResponse{a, b} {
		report.CountedNanos = 2e9
		report.Clients = []*usagepb.Client{{Certificate: []byte("\x1b[2J\t"), Address: "10.0.0.1", Reads: 6, SentBytes: 100}, {Writes: 1}, {User: []byte("idle")}}
	}
	v := newView(samples, usage.Whole)
	v.sort("")
	shows(t, v, "- 0.4s b follower", "- standby c follower", "b has repaired itself by fetching a peer's state 2 times. Its last repair was at 1970-01-01T00:01:00Z",
		`CLIENT 6.0 0.0 0.0 0 B 100 B 10.0.0.1 certificate \x1b[2J\t 0.0 1.0 0.0 0 B 0 B (local)`)
	if text := v.text(1); strings.Contains(text, localAddress) || !strings.Contains(text, "and 1 more") {
		t.Errorf("one client was asked for:\n%s", text)
	}
}

func TestMemberThatIsRepairingItself(t *testing.T) {
	metrics := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		must(io.WriteString(w, "plinth_repair_in_progress{kind=\"state\"} 0\nplinth_repair_in_progress{kind=\"member\"} 1\n"))
	})
	plain, secure := httptest.NewServer(metrics), httptest.NewTLSServer(metrics)
	defer plain.Close()
	defer secure.Close()
	options := Options{Scope: usage.Whole, Timeout: time.Minute, TLS: secure.Client().Transport.(*http.Transport).TLSClientConfig}
	// The metrics get only metricsTimeout to answer, so on a busy machine a round may learn nothing.
	deadline := time.Now().Add(time.Minute)
	var err error
	for err == nil && time.Now().Before(deadline) {
		err = Repairing(t.Context(), []string{secure.Listener.Addr().String()}, options)
	}
	if err == nil || !strings.Contains(err.Error(), "under a new ID") {
		t.Errorf("over TLS: %v", err)
	}
	client := must(clientv3.New(clientv3.Config{Endpoints: []string{plain.URL}, Logger: zap.NewNop()}))
	defer func() { _ = client.Close() }()
	p := must(connect(t.Context(), client, options))
	defer p.close()
	v := p.poll(t.Context())
	for !strings.Contains(v.text(5), "repairing") && time.Now().Before(deadline) {
		v = p.poll(t.Context())
	}
	shows(t, v, "- repairing -", plain.URL+" is repairing itself by rejoining under a new ID")
}

func TestFullStoreRanksWhatFillsIt(t *testing.T) {
	ctx := t.Context()
	member := must(plinth.Start(ctx, plinth.Config{Dir: t.TempDir(), Flags: []string{"--quota-backend-bytes=1048576"}}))
	defer func() { must(0, member.Close()) }()
	client := must(clientv3.New(clientv3.Config{Endpoints: member.Endpoints(), Logger: zap.NewNop()}))
	defer func() { _ = client.Close() }()
	poll := func(scope usage.Scope, meanwhile func()) view {
		p := must(connect(ctx, client, Options{Scope: scope, Timeout: time.Minute}))
		defer p.close()
		p.poll(ctx)
		meanwhile()
		v := p.poll(ctx)
		v.sort("")
		return v
	}
	must(client.Put(ctx, "/config/large", strings.Repeat("x", 100<<10)))
	must(client.Put(ctx, "/gone/k", strings.Repeat("x", 200<<10)))
	must(client.Delete(ctx, "/gone/k"))
	for err := error(nil); !errors.Is(err, rpctypes.ErrNoSpace); {
		must(0, err)
		_, err = client.Put(ctx, "/jobs/nightly/state", strings.Repeat("x", 50<<10))
	}
	v := poll(usage.Whole, func() { must(client.Get(ctx, "/config/large")) })
	var order []string
	unexplained := v.Members[0].Bytes
	for _, p := range v.Prefixes {
		order, unexplained = append(order, p.Prefix), unexplained-p.total()
	}
	const emptyStoreBytes = 4096
	if !slices.Equal(order, []string{"/jobs/", "/gone/", "/config/"}) || unexplained != emptyStoreBytes || v.Prefixes[1].Keys != 0 {
		t.Errorf("%d bytes belong to no prefix in\n%s", unexplained, v.text(5))
	}
	shows(t, v, "1.0 MiB -", "The store is full. A compaction would free")
	if v := poll(usage.Scope{Prefix: "/jobs/", Depth: 1}, func() {}); len(v.Prefixes) != 1 || v.Prefixes[0].Prefix != "/jobs/nightly/" {
		t.Errorf("under /jobs/:\n%s", v.text(5))
	}
}

func TestAgainstAMember(t *testing.T) {
	ctx := t.Context()
	member := must(plinth.Start(ctx, plinth.Config{Dir: t.TempDir(), Flags: []string{"--bcrypt-cost=4"}}))
	defer func() { must(0, member.Close()) }()
	dial := func(user string) *clientv3.Client {
		c := must(clientv3.New(clientv3.Config{Endpoints: member.Endpoints(), Username: user, Password: user, Logger: zap.NewNop()}))
		t.Cleanup(func() { _ = c.Close() })
		return c
	}
	client, options := dial(""), Options{Cluster: true, Format: "text", Sort: "bytes", Scope: usage.Whole, Interval: intervalMin, Timeout: time.Minute}
	p := must(connect(ctx, client, options))
	defer p.close()
	p.poll(ctx)
	const hostile = "/\x1b[2J\u009b\xff\n/"
	must(client.Put(ctx, hostile+"k", ""))
	must(client.Txn(ctx).Then(clientv3.OpPut("/registry/pods/a/b", strings.Repeat("x", 1000))).Commit())
	must(client.Get(ctx, "/registry/pods/", clientv3.WithPrefix()))
	watching, stop := context.WithCancel(ctx)
	defer stop()
	<-client.Watch(watching, "/registry/pods/", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
	v := p.poll(ctx)
	v.sort("bytes")
	if got := v.Prefixes[0]; got.Resource != "pods" || got.Keys != 1 || got.Bytes < 1000 || got.Reads == 0 || got.Writes != got.Reads || got.Watchers != 1 ||
		v.Members[0].Name != "default" || v.Members[0].Role != "leader" || v.Members[0].SyncMillis == nil {
		t.Errorf("got\n%s", v.text(5))
	}
	if c := v.Clients; len(c) != 1 || c[0].label() != "127.0.0.1" || c[0].Writes != 2*c[0].Reads || c[0].PutBytes < 1000*c[0].Reads || c[0].SentBytes < 1000*c[0].Reads {
		t.Errorf("got\n%s", v.text(5))
	}
	stop()

	run := func(client *clientv3.Client) (string, error) {
		var out strings.Builder
		err := Run(ctx, client, options, nil, &out)
		return out.String(), err
	}
	if text := must(run(client)); !strings.Contains(text, `/\x1b[2J\u009b\xff\n/`) {
		t.Errorf("the prefix is not escaped in %q", text)
	}

	for _, user := range []string{"root", "guest"} {
		must(client.UserAdd(ctx, user, user))
	}
	must(client.UserGrantRole(ctx, "root", "root"))
	must(client.AuthEnable(ctx))
	options.Format = "json"
	if out, err := run(dial("guest")); err == nil || !strings.Contains(err.Error(), "needs the root role") || out != "" {
		t.Errorf("a guest got %q, %v", out, err)
	}
	var decoded view
	if err := json.Unmarshal([]byte(must(run(dial("root")))), &decoded); err != nil || len(decoded.Prefixes) != 2 {
		t.Errorf("root got %+v, %v", decoded, err)
	}

	asRoot := must(connect(ctx, dial("root"), options))
	defer asRoot.close()
	guest := dial("guest")
	asRoot.poll(ctx)
	<-guest.Watch(ctx, "k", clientv3.WithCreatedNotify()) // a stream is admitted without a look at its token
	shows(t, asRoot.poll(ctx), "127.0.0.1 user root", "127.0.0.1 user guest")
}
