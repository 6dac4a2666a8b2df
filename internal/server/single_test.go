package server

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/plinthdb/plinth/internal/host/memory"
)

// expectEveryRead needs the key k, the lease 1, the user u and the role r.
func (m *member) expectEveryRead() {
	m.t.Helper()
	for line, want := range map[string]string{
		`Range key:"k"`:       `value:"before"`,
		`RangeStream key:"k"`: `value:"before"`,
		`Txn compare:{key:"k" target:VALUE value:"before"} success:{request_range:{key:"k"}}`: "succeeded:true",
		`LeaseKeepAlive ID:1`:            "TTL:600",
		`LeaseTimeToLive ID:1 keys:true`: `keys:"k"`,
		`LeaseLeases`:                    "ID:1",
		`Status`:                         "leader:",
		`Alarm`:                          "header",
		`MemberList linearizable:true`:   m.name,
		`AuthStatus`:                     "authRevision",
		`UserList`:                       `users:"u"`,
		`UserGet name:"u"`:               "header",
		`RoleList`:                       `roles:"r"`,
		`RoleGet role:"r"`:               "header",
		`HealthCheck`:                    "SERVING",
	} {
		m.expect(line, want)
	}
	m.stream(`Watch create_request:{key:"k" start_revision:1}`).expect("created:true").expect(`value:"before"`)
	// That watcher may still be reading history, and then a request for progress goes unanswered.
	watch := m.stream(`Watch create_request:{key:"k"}`).expect("created:true")
	watch.send("progress_request:{}")
	watch.expect("watch_id:-1")
	m.expectProbes(http.StatusOK, "/health", "/livez", "/readyz", "/version", "/metrics")
}

func (m *member) prepareEveryRead() {
	m.t.Helper()
	m.must(`LeaseGrant ID:1 TTL:600`, `Put key:"k" value:"before" lease:1`, `UserAdd name:"u" password:"p"`, `RoleAdd name:"r"`)
}

var stallLine = regexp.MustCompile(`disk stall .*`)

func TestFrozenDiskDelaysOnlyWrites(t *testing.T) {
	t.Parallel()
	m := startOne(t, unhurried)
	m.prepareEveryRead()
	watch := m.stream(`Watch create_request:{key:"k"}`).expect("created:true")
	m.disk.freeze()
	write, answered := m.stream(`Put key:"k" value:"after"`), make(chan string, 1)
	go func() { answered <- write.next() }()
	// A busy machine may add stalls of its own, before this one and after it.
	stallLines := func() []string { return stallLine.FindAllString(m.logged.String(), -1) }
	var frozen int
	eventually(t, "the write to wait in a stall", func() bool {
		frozen = len(stallLines())
		return m.replica.Pending() > 0 && frozen%2 == 1
	})
	m.expectEveryRead()
	if len(answered) > 0 {
		t.Fatalf("the write was answered while the disk was frozen: %s", <-answered)
	}
	m.disk.thaw()
	if answer := <-answered; !matches(answer, "revision:3") {
		t.Fatal(answer)
	}
	watch.expect(`value:"after"`)
	eventually(t, "the stall's end", func() bool { return len(stallLines()) > frozen })
	lines := stallLines()
	for i, line := range lines {
		if strings.HasPrefix(line, "disk stall began") != (i%2 == 0) || i == frozen && !strings.Contains(line, "writes-waited=1 ") {
			t.Fatalf("want one line at each end of the stall, the second with the write that waited: %q", lines)
		}
	}
}

func TestRenewalThatWaitsForTheDiskHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	m := startOne(t, unhurried)
	m.must(`LeaseGrant ID:1 TTL:600`, `LeaseGrant ID:2 TTL:30`)
	_, err := m.replica.Propose(m.ctx, &pb.InternalRaftRequest{LeaseCheckpoint: &pb.LeaseCheckpointRequest{Checkpoints: []*pb.LeaseCheckpoint{{ID: 1, Remaining_TTL: 540}}}})
	check(t, err)
	m.disk.freeze()
	renewals := m.stream("LeaseKeepAlive ID:1")
	renewals.send("ID:2")
	check(t, renewals.CloseSend())
	renewals.expect("ID:2 TTL:30")
	m.disk.thaw()
	renewals.expect("ID:1 TTL:600").expect("end")
}

func TestLeaseGrantedRightAfterTheStartGetsNoExtraTime(t *testing.T) {
	t.Parallel()
	m := startOne(t, "--heartbeat-interval=4000", "--election-timeout=20000")
	m.must("LeaseGrant ID:1 TTL:40")
	left, err := pb.NewLeaseClient(m.conn).LeaseTimeToLive(m.ctx, &pb.LeaseTimeToLiveRequest{ID: 1})
	if check(t, err); left.TTL > 40 {
		t.Errorf("%d s are left of 40", left.TTL)
	}
}

func TestQuotaRaisesAnAlarmThatOutlastsARestart(t *testing.T) {
	t.Parallel()
	m := startOne(t, "--quota-backend-bytes=100000")
	m.load("k", 9, 10000)
	m.expect(fmt.Sprintf(`Put key:"big" value:"%s"`, strings.Repeat("v", 20000)), noSpace)
	m.stop()
	m.start()
	m.expect("Alarm", "NOSPACE")
	m.expectProbes(http.StatusServiceUnavailable, "/health")
	m.expectProbes(http.StatusOK, "/livez", "/readyz", "/health?exclude=NOSPACE")
	m.expect(countAll, "count:9")
	m.must(`DeleteRange key:"k" range_end:"l"`, `Compact revision:11 physical:true`)
	for _, line := range []string{`Put key:"k"`, `LeaseGrant TTL:5`, `Txn failure:{request_put:{key:"k"}}`} {
		m.expect(line, noSpace)
	}
	m.must(fmt.Sprint("Alarm action:DEACTIVATE alarm:NOSPACE memberID:", uint64(m.replica.ID())))
	check(t, m.put("big", 50000))
}

func TestFullDisk(t *testing.T) {
	t.Parallel()
	const size = 100 << 10
	for name, fill := range map[string]func(*member) (added int){
		"filled by another": func(m *member) int { m.disk.fill(); return 0 },
		"filled while the member is stopped": func(m *member) int {
			m.stop()
			m.disk.fill()
			m.start()
			return 0
		},
		"filled by the member": func(m *member) (added int) {
			_ = m.disk.grow(strangersFile, 24<<20)
			for ; m.put(fmt.Sprint("xx", added), size) == nil; added++ {
				time.Sleep(5 * time.Millisecond)
			}
			return added
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := startOne(t)
			m.prepareEveryRead()
			m.load("x", 10, size)
			acknowledged := 10 + fill(m)
			expectFull := func() {
				m.await(`Put key:"refused"`, noSpace)
				m.expectEveryRead()
				m.expect("Status", "is full")
				got, err := pb.NewKVClient(m.conn).Range(m.ctx, &pb.RangeRequest{Key: []byte("x"), RangeEnd: []byte("y")})
				check(t, err)
				if len(got.Kvs) != acknowledged {
					t.Fatalf("got %d keys, want %d", len(got.Kvs), acknowledged)
				}
				for _, kv := range got.Kvs {
					if string(kv.Value) != strings.Repeat("v", size) {
						t.Fatalf("%s has the wrong value", kv.Key)
					}
				}
			}
			expectFull()
			m.stop()
			m.start()
			expectFull()
			m.must(`DeleteRange key:"x" range_end:"y"`, `DeleteRange key:"refused"`)
			m.must(fmt.Sprint("Compact physical:true revision:", m.replica.KV.View().Rev))
			m.disk.forget(strangersFile)
			m.await(`Put key:"accepted"`, "header")
			m.awaitLog("disk has room again")
			m.stop()
			m.start()
			m.expect(countAll, "count:2")
		})
	}
}

func TestFullMemoryRefusesGrowthOnly(t *testing.T) {
	t.Parallel()
	m := newCluster(t, 1, "--quota-backend-bytes=-1")[0]
	m.memory = 64 << 10
	m.start()
	m.await(`Put key:"k"`, noSpace)
	m.must(`DeleteRange key:"k"`, `Range key:"k"`)
}

func TestClientThatStopsReadingHoldsOnlyItsShare(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	const list = `Range key:"k" range_end:"l"`
	ops := strings.Repeat(`success:{request_range:{key:"k" range_end:"l"}} `, 128)
	for i := range 5 {
		var puts strings.Builder
		for j := range 100 {
			fmt.Fprintf(&puts, `success:{request_put:{key:"k%d.%d" value:"%0150d"}} `, i, j, 0)
		}
		m.must("Txn " + puts.String())
	}
	ctx, leave := context.WithCancel(m.ctx)
	defer leave()
	greedy := m.with(ctx)
	greedy.conn = m.dial(grpc.WithStaticStreamWindowSize(64 << 10))
	watch := greedy.stream(`Watch create_request:{key:"w" range_end:"x"}`)
	// Each answer is 11 MB, of which the client takes only a window's worth.
	const asked = 40
	for range asked {
		greedy.stream("Txn " + ops)
	}
	eventually(t, "the client to wait for itself", func() bool { return m.waiting(memory.Reads) > asked/2 })
	other := m.with(ctx)
	other.conn = m.dial()
	if header, _ := other.stream("Txn " + ops).Header(); header == nil {
		t.Fatal("another client was refused as large an answer")
	}
	m.load("w", 20, 20<<10)
	m.expect(list, "count:500")
	for seen := 0; seen < 20; {
		answer := watch.next()
		if seen += strings.Count(answer, "events:"); !matches(answer, "header") {
			t.Fatal(answer)
		}
	}
	leave()
	greedy.with(m.ctx).await(list, "count:500")
}
