package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/plinthdb/plinth/internal/host/memory"
)

func (m *member) held(class memory.Class) int64 {
	bytes, _ := m.pool.Usage(class)
	return bytes
}

func (m *member) waiting(class memory.Class) int {
	_, calls := m.pool.Usage(class)
	return calls
}

// exhaust takes all the room that a class has, until the function that it returns is called.
func (m *member) exhaust(class memory.Class) (release func()) {
	large, err := m.pool.Reserve(m.ctx, class, &memory.Owner{}, m.pool.Ceiling(class))
	check(m.t, err)
	claims := []*memory.Claim{large}
	for c := m.pool.Empty(class, &memory.Owner{}); c.TryResize(4 << 10); c = m.pool.Empty(class, &memory.Owner{}) {
		claims = append(claims, c)
	}
	return func() {
		for _, c := range claims {
			c.Release()
		}
	}
}

func startWithMemory(t *testing.T, limit memory.Limit, flags ...string) *member {
	m := newCluster(t, 1, flags...)[0]
	m.memory = limit
	m.start()
	return m
}

func TestListsWaitForMemoryAndSmallCallsDoNot(t *testing.T) {
	t.Parallel()
	m := startWithMemory(t, 256<<20)
	m.load("k", 100, 10<<10)
	const list = `key:"k" range_end:"l"`
	var releases []func()
	for _, class := range []memory.Class{memory.Reads, memory.ColdReads, memory.Chunks, memory.Outcomes} {
		releases = append(releases, m.exhaust(class))
	}
	lists := []*stream{m.stream("Range " + list), m.stream("RangeStream " + list), m.stream("Txn success:{request_range:{" + list + "}}")}
	write := m.stream(`Txn success:{request_put:{key:"w"}} success:{request_range:{` + list + "}}")
	eventually(t, "every list to wait", func() bool {
		return m.waiting(memory.Reads) == 2 && m.waiting(memory.Chunks) == 1 && m.waiting(memory.Outcomes) == 1
	})
	m.expect(`Txn compare:{key:"w" target:MOD mod_revision:0} success:{request_put:{key:"w" prev_kv:true}} failure:{request_range:{key:"w"}}`, "succeeded:true")
	m.expect(`Range key:"w"`, "version:1")
	for _, release := range releases {
		release()
	}
	for _, s := range append(lists, write) {
		s.expect("count:100")
	}
	eventually(t, "the memory to come back", func() bool {
		return m.held(memory.Reads)+m.held(memory.Chunks)+m.held(memory.Outcomes)+m.held(memory.Pages)+m.held(memory.Writes) == 0
	})
}

func TestListThatWaitedSeesNothingThatItMayNoLongerRead(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	m.load("k", 100, 10)
	release := m.exhaust(memory.Reads)
	list := m.stream(`Range key:"k" range_end:"l"`)
	eventually(t, "the list to wait", func() bool { return m.waiting(memory.Reads) == 1 })
	m.must(`UserAdd name:"root" password:"p"`, `RoleAdd name:"root"`, `UserGrantRole user:"root" role:"root"`, "AuthEnable")
	release()
	list.expect("error user name is empty")
}

func TestAbandonedWriteKeepsItsRoomUntilItIsApplied(t *testing.T) {
	t.Parallel()
	m := startOne(t, unhurried)
	m.disk.freeze()
	ctx, giveUp := context.WithCancel(m.ctx)
	m.with(ctx).stream(`Put key:"k"`)
	eventually(t, "the proposal", func() bool { return m.replica.Pending() > 0 })
	giveUp()
	eventually(t, "the call's end", func() bool {
		_, page := m.get("/metrics")
		return strings.Contains(page, `{grpc_code="Canceled",grpc_method="Put",grpc_service="etcdserverpb.KV",grpc_type="unary"} 1`)
	})
	if m.held(memory.Writes) == 0 {
		t.Error("the write is no longer counted")
	}
	m.disk.thaw()
	eventually(t, "the room to come back", func() bool { return m.held(memory.Writes) == 0 })
}

func TestConnectionThatBreaksGivesItsMemoryBack(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	m.load("k", 100, 20<<10)
	before, deaf := m.held(memory.Connections), m.with(m.ctx)
	deaf.conn = m.dial(grpc.WithStaticStreamWindowSize(64 << 10))
	for _, call := range []string{"Range", "RangeStream"} {
		_, err := deaf.stream(call + ` key:"k" range_end:"l"`).Header()
		check(t, err)
	}
	if m.held(memory.Reads) == 0 || m.held(memory.Chunks) == 0 || m.held(memory.Connections) <= before {
		t.Fatal("the unread answers, or their connection, are not counted")
	}
	check(t, deaf.conn.Close())
	eventually(t, "the memory to come back", func() bool {
		return m.held(memory.Reads)+m.held(memory.Chunks) == 0 && m.held(memory.Connections) <= before
	})
}

func TestStreamsAndConnectionsPastTheirMemoryAreTurnedAway(t *testing.T) {
	t.Parallel()
	m := startWithMemory(t, 128<<20)
	m.must(`Put key:"k"`)
	release := m.exhaust(memory.Connections)
	const watch = `Watch create_request:{key:"k"}`
	m.expect(watch, "error no memory for another stream")
	m.awaitLog(`"refused a call under overload" method=/etcdserverpb.Watch/Watch`)
	if _, err := pb.NewKVClient(m.dial()).Range(m.ctx, &pb.RangeRequest{Key: []byte("k")}, grpc.WaitForReady(false)); status.Code(err) != codes.Unavailable {
		t.Errorf("a new connection: %v", err)
	}
	m.must(`Put key:"k"`)
	release()
	m.expect(watch, "created:true")
}

func TestThoseWhoWaitForALockLeaveItsHolderAStream(t *testing.T) {
	t.Parallel()
	const waiters = 4
	m := startOne(t, "--max-concurrent-streams=2")
	m.must("LeaseGrant ID:1 TTL:600", `Lock name:"l" lease:1`)
	for id := range waiters {
		m.must(fmt.Sprintf("LeaseGrant ID:%d TTL:600", id+2))
		waiter := m.with(m.ctx)
		waiter.conn = m.dial()
		waiter.stream(fmt.Sprintf(`Lock name:"l" lease:%d`, id+2))
	}
	eventually(t, "all to wait", func() bool { return m.watches.Watchers.Load() == waiters })
	m.must(`Unlock key:"l/1"`)
}

// With every disk frozen nothing commits, so the flood takes all the room that writes can get.
func TestRenewalsProbesAndHeartbeatsPassAFloodOfWrites(t *testing.T) {
	for _, role := range []string{"leader", "follower"} {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			all := newCluster(t, 3, "--backlog-bytes=4194304")
			leader, _ := startSteady(all)
			leader.prepareEveryRead()
			expectSameData(all)
			leader, followers := roles(all) // a slow sync may have moved the lead by now
			flooded := leader
			if role == "follower" {
				flooded = followers[0]
			}
			for _, m := range all {
				m.disk.freeze()
			}
			var flood sync.WaitGroup
			for range 80 {
				flood.Go(func() {
					if err := flooded.put("flood", 32<<10); errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
						t.Error(err)
					}
				})
			}
			eventually(t, "a write to wait its turn", func() bool { return flooded.waiting(memory.Writes) > 0 })
			// Each linearizable read takes a round of heartbeats. No new leader could be elected to answer it, since votes need a disk.
			for range 10 {
				for _, m := range all {
					m.expectEveryRead()
				}
			}
			for _, m := range all {
				m.disk.thaw()
			}
			flood.Wait()
		})
	}
}

func TestWriteThatWouldBeDeniedRaisesNoAlarm(t *testing.T) {
	t.Parallel()
	m := startGuarded(t, "--quota-backend-bytes=100000")
	none, _ := m.login("none")
	some, _ := m.login("some")
	big := fmt.Sprintf(`key:"w" value:"%s"`, strings.Repeat("v", 200000))
	none.expect("Put "+big, "error permission denied")
	none.expect("Txn success:{request_put:{"+big+"}}", "error permission denied")
	some.must(`Put key:"w"`)
	some.expect("Put "+big, noSpace)
	some.expect("Alarm", "NOSPACE")
}

// trickle passes on what is written no faster than 16 KiB a millisecond.
type trickle struct{ net.Conn }

func (c trickle) Write(p []byte) (int, error) {
	time.Sleep(time.Duration(len(p)) * time.Millisecond / (16 << 10))
	return c.Conn.Write(p)
}

func (m *member) overSlowLink() pb.KVClient {
	return pb.NewKVClient(m.dial(grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		c, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		return trickle{c}, err
	})))
}

func TestLargeWritesWaitToArrive(t *testing.T) {
	t.Parallel()
	const puts = 20
	m := startWithMemory(t, 256<<20)
	kv, value, release := m.overSlowLink(), make([]byte, 256<<10), m.exhaust(memory.Arrivals)
	var burst sync.WaitGroup
	for range puts {
		burst.Go(func() {
			if _, err := kv.Put(m.ctx, &pb.PutRequest{Key: []byte("k"), Value: value}); err != nil {
				t.Error(err)
			}
		})
	}
	ctx, giveUp := context.WithCancel(m.ctx)
	burst.Go(func() { _, _ = kv.Put(ctx, &pb.PutRequest{Key: []byte("k"), Value: value}) })
	eventually(t, "every put to wait", func() bool { return m.waiting(memory.Arrivals) == puts+1 })
	giveUp()
	eventually(t, "the put that gave up to be counted", func() bool {
		_, page := m.get("/metrics")
		return strings.Contains(page, `{grpc_code="Canceled",grpc_method="Put",grpc_service="etcdserverpb.KV",grpc_type="unary"} 1`)
	})
	_, err := kv.Put(m.ctx, &pb.PutRequest{Key: []byte("small"), Value: value[:20<<10]})
	check(t, err)
	release()
	burst.Wait()
	m.expect(`Range key:"k" keys_only:true`, fmt.Sprint("version:", puts))
	eventually(t, "the memory to come back", func() bool { return m.held(memory.Arrivals) == 0 })
}

func TestStreamsOfAConnectionAreBounded(t *testing.T) {
	t.Parallel()
	for flag, want := range map[string]uint32{"--max-concurrent-streams=7": 7, "--max-concurrent-streams=4294967295": 1024, "--log-level=info": 1024} {
		m := newCluster(t, 1, flag)[0]
		m.memory = 64 << 20
		m.start()
		c, err := net.Dial("tcp", strings.TrimPrefix(m.ClientURLs()[0], "http://"))
		check(t, err)
		_, err = c.Write([]byte(http2.ClientPreface))
		framer := http2.NewFramer(c, c)
		check(t, errors.Join(err, framer.WriteSettings()))
		frame, err := framer.ReadFrame()
		check(t, err)
		if got, _ := frame.(*http2.SettingsFrame).Value(http2.SettingMaxConcurrentStreams); got != want {
			t.Errorf("%s: got %d streams, want %d", flag, got, want)
		}
		check(t, c.Close())
	}
}

func TestTxnOfCountlessOperationsIsRefusedAsTooMany(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	nest := func(width int, txn *pb.TxnRequest) *pb.TxnRequest {
		ops := slices.Repeat([]*pb.RequestOp{{Request: &pb.RequestOp_RequestTxn{RequestTxn: txn}}}, width)
		return &pb.TxnRequest{Success: ops, Failure: ops}
	}
	kv := pb.NewKVClient(m.conn)
	_, err := kv.Txn(m.ctx, nest(64, nest(64, &pb.TxnRequest{})))
	check(t, err)
	if _, err := kv.Txn(m.ctx, nest(20, nest(20, nest(20, &pb.TxnRequest{})))); !errors.Is(err, rpctypes.ErrGRPCTooManyOps) {
		t.Fatal(err)
	}
}

func TestMemberWithTheSmallestQuotaStopsWritesThroughTheOthers(t *testing.T) {
	all := newCluster(t, 3)
	all[2].flags = append(all[2].flags, "--quota-backend-bytes=100000")
	roles(startAll(all))
	all[0].load("k", 8, 10<<10)
	eventually(t, "a refusal", func() bool { return errors.Is(all[0].put("k", 10<<10), rpctypes.ErrGRPCNoSpace) })
	alarms, err := pb.NewMaintenanceClient(all[0].conn).Alarm(all[0].ctx, &pb.AlarmRequest{})
	check(t, err)
	if len(alarms.Alarms) != 1 || alarms.Alarms[0].MemberID != uint64(all[2].replica.ID()) {
		t.Fatalf("got %v, want an alarm from %s", alarms.Alarms, all[2].replica.ID())
	}
}

func TestLeakedWatchersAreRefusedOnlyToTheirStream(t *testing.T) {
	t.Parallel()
	m := newCluster(t, 1)[0]
	m.memory = 1 << 20
	m.start()
	const create = `create_request:{key:"k"}`
	leaky, opened := m.stream("Watch "+create), int64(0)
	for ; !strings.Contains(leaky.next(), "too many watchers"); leaky.send(create) {
		if opened++; opened > m.memory.Pool()/512 {
			t.Fatalf("%d watchers were taken", opened)
		}
	}
	m.stream("Watch " + create).expect("} created:true")
	for id := range 2 {
		leaky.send(fmt.Sprintf("cancel_request:{watch_id:%d}", id))
		leaky.expect("canceled:true")
	}
	if leaky.send(create); strings.Contains(leaky.next(), "canceled") || m.watches.Watchers.Load() != opened {
		t.Fatal("the canceled watchers made no room")
	}
}
