package server

import (
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/storage/backend"
)

func startThree(t *testing.T, flags ...string) (all []*member, leader *member, followers []*member) {
	t.Parallel()
	all = startAll(newCluster(t, 3, flags...))
	leader, followers = roles(all)
	return all, leader, followers
}

func expectSameData(members []*member) {
	t := members[0].t
	t.Helper()
	eventually(t, "the members to hold the same data", func() bool {
		hash := members[0].call("HashKV")
		return matches(hash, "hash:") && !slices.ContainsFunc(members[1:], func(m *member) bool { return m.call("HashKV") != hash })
	})
}

func TestStalledMemberKeepsServing(t *testing.T) {
	t.Parallel()
	for _, role := range []string{"follower", "leader"} {
		t.Run(role, func(t *testing.T) {
			all, stalled, others := startThree(t)
			if role == "follower" {
				stalled = others[0]
			}
			stalled.prepareEveryRead()
			watch := stalled.stream(`Watch create_request:{key:"n"}`).expect("created")
			stalled.disk.freeze()
			for i := 0; i < 12 || !strings.Contains(stalled.logged.String(), "disk stall began"); i++ {
				value := fmt.Sprintf(`value:"%d"`, i)
				all[i%3].must(`Put key:"n" ` + value)
				stalled.expect(`Range key:"n"`, value)
				watch.expect(value)
				time.Sleep(20 * time.Millisecond)
			}
			stalled.expectEveryRead()
			stalled.stop()
			stalled.start()
			expectSameData(all)
		})
	}
}

func TestPastItsBacklogAMemberRefusesAndThenRecovers(t *testing.T) {
	all, leader, followers := startThree(t, "--backlog-bytes=1048576")
	stalled := followers[0]
	stalled.disk.freeze()
	leader.load("k", 60, 64<<10)
	eventually(t, "a refusal", func() bool { return status.Code(stalled.put("k0", 1)) == codes.Unavailable })
	stalled.await(countAll, "error too far behind")
	stalled.expectProbes(http.StatusServiceUnavailable, "/readyz")
	stalled.expectProbes(http.StatusOK, "/livez")
	if held := stalled.replica.Status().BacklogBytes; held > 3<<20 {
		t.Fatalf("the member holds %d bytes ahead of its disk", held)
	}
	stalled.disk.thaw()
	stalled.await(countAll, "count:60")
	stalled.await(`Put key:"again"`, "header")
	expectSameData(all)
}

func TestCatchUpBySnapshot(t *testing.T) {
	all, leader, followers := startThree(t, "--snapshot-count=10", "--snapshot-catchup-entries=5")
	away := followers[0]
	away.stop()
	leader.prepareEveryRead()
	leader.load("x", 60, 32<<10)
	leader.stop() // so that no member has the missed entries in memory
	followers[1].stop()
	startAll([]*member{leader, followers[1]})
	away.start()
	away.awaitLog("installed a snapshot")
	away.expectEveryRead()
	away.must("LeaseRevoke ID:1")
	away.stop()
	away.start()
	away.expect(countAll, "count:60")
	expectSameData(all)
}

// slowHeartbeats is for a test of a handover. A leader hands over only to a member that has answered within two heartbeats.
const slowHeartbeats = "--heartbeat-interval=500"

func TestLeasesAreRenewedThroughAFollowerAcrossAHandover(t *testing.T) {
	t.Parallel()
	leader, followers := startSteady(newCluster(t, 3, slowHeartbeats))
	m := followers[0]
	m.must(`LeaseGrant ID:1 TTL:600`, `LeaseGrant ID:2 TTL:500`)
	renewals := m.stream("LeaseKeepAlive ID:1").expect("ID:1 TTL:600")
	for range 2 {
		for range 200 {
			renewals.send("ID:2")
			renewals.send("ID:3")
		}
		answers := map[string]int{}
		for range 400 {
			_, answer, _ := strings.Cut(renewals.next(), "ID:")
			answers[answer]++
		}
		if !maps.Equal(answers, map[string]int{"2 TTL:500": 200, "3": 200}) {
			t.Fatal(answers)
		}
		leader.stop()
	}
}

func TestCloseHandsOverTheLeadership(t *testing.T) {
	t.Parallel()
	leader, followers := startSteady(newCluster(t, 3, slowHeartbeats))
	leader.must(`Put key:"k"`)
	closing := leader.replica
	leader.stop()
	if next := closing.Status().Leader; next == 0 || next == closing.ID() {
		t.Fatalf("the member stopped while its leader was %x", next)
	}
	roles(followers) // a member that has yet to hear of the handover would forward the put to nobody
	followers[0].must(`Put key:"k"`)
}

func TestWithoutAQuorum(t *testing.T) {
	_, m, others := startThree(t)
	m.must(`LeaseGrant ID:1 TTL:600`, `Put key:"k" value:"v"`)
	needy := m.with(metadata.AppendToOutgoingContext(m.ctx, "hasleader", "true"))
	ends, stays := needy.stream(`Watch create_request:{key:"k"}`).expect("created"), m.stream(`Watch create_request:{key:"k"}`).expect("created")
	others[0].stop()
	others[1].stop()
	ends.expect(noLeader)
	for _, line := range []string{`Put key:"k"`, `Range key:"k"`, `LeaseKeepAlive ID:1`, `LeaseTimeToLive ID:1`, `MemberList linearizable:true`} {
		m.expect(line, noLeader)
	}
	needy.expect(`Range key:"k" serializable:true`, noLeader)
	m.expect(`Range key:"k" serializable:true`, `value:"v"`)
	m.expect("Status", "no leader")
	m.must("MemberList", "Snapshot")
	m.expectProbes(http.StatusServiceUnavailable, "/health", "/readyz")
	m.expectProbes(http.StatusOK, "/livez", "/health?serializable=true")
	others[0].start()
	m.await(`Put key:"k" value:"back"`, "header")
	stays.expect("back")
}

func TestOneFullDiskStopsNobodyElse(t *testing.T) {
	all, full, others := startThree(t)
	full.disk.fill()
	full.await(`Put key:"k0"`, noSpace)
	others[0].load("k", 12, 1<<20) // more than the reserve holds
	full.expect(countAll, "count:12")
	if alarms := others[1].call("Alarm"); strings.Contains(alarms, "NOSPACE") {
		t.Fatal(alarms)
	}
	full.disk.forget(strangersFile)
	full.await(`Put key:"k0"`, "header")
	full.stop()
	full.start()
	expectSameData(all)
}

// diverge changes the value put at revision 2 in a stopped member, under a good checksum.
func (m *member) diverge() {
	applied := m.replica.Applied()
	eventually(m.t, "the log to catch up", func() bool { return m.replica.Status().Durable >= applied.Index })
	m.stop()
	state, err := backend.Open(backend.Options{FS: m.disk, Dir: filepath.Join(m.dir, "plinth", "state-1"), Logger: slog.New(slog.DiscardHandler)})
	check(m.t, err)
	batch, kv := state.NewBatch(), keyspace.KeyValue{Key: []byte("k"), Value: []byte("wrong"), Create: 2, Mod: 2, Version: 1}
	batch.Add(schema.Row{Bucket: schema.BucketKey, Key: keyspace.RevisionKey{Rev: 2}.Append(nil), Value: kv.Encode()})
	check(m.t, batch.Commit())
	check(m.t, state.Flush())
	check(m.t, state.Close())
}

// refusesToServe starts a member, and requires that it stops before it serves, for the given reason.
func (m *member) refusesToServe(reason string) {
	m.t.Helper()
	defer m.addFlags(unhurried)() // it would go on without the word of a peer that is late
	err := m.open()
	if err == nil {
		select {
		case <-m.Done():
		case <-m.Ready():
			m.t.Fatalf("%s began to serve", m.name)
		}
		err = m.Close()
	}
	if m.Server = nil; !strings.Contains(fmt.Sprint(err), reason) {
		m.t.Fatalf("%s: got %v, want %q", m.name, err, reason)
	}
}

func TestWrongValueIsCaughtAndRemembered(t *testing.T) {
	_, leader, followers := startThree(t, byHand)
	m := followers[0]
	m.must(`Put key:"k" value:"right"`)
	m.diverge()
	m.refusesToServe("differs from that of a majority")
	leader.must(`Put key:"other"`)
	followers[1].expect(`Range key:"k"`, `value:"right"`)

	leader.stop()
	followers[1].stop()
	m.refusesToServe("etcdctl member remove") // it needs no witness to remember
}

func TestDifferenceWithNoMajorityRaisesCorrupt(t *testing.T) {
	t.Parallel()
	both := startAll(newCluster(t, 2))
	both[0].must(`Put key:"k" value:"right"`)
	both[1].must(`Range key:"k"`)
	both[1].diverge()
	both[1].start()
	for _, m := range both {
		m.await("Alarm", "alarm:CORRUPT")
		m.await(`Range key:"k"`, "error corrupt cluster")
		m.expect(`Range key:"k" serializable:true`, "error corrupt cluster")
		m.stream(`Watch create_request:{key:"k" start_revision:2}`).expect("error corrupt cluster")
		m.expectProbes(http.StatusServiceUnavailable, "/health", "/readyz")
	}
}

func TestInitialCorruptCheckComparesHistory(t *testing.T) {
	all, _, followers := startThree(t)
	m := followers[0]
	m.must(`Put key:"k" value:"right"`, `Put key:"k" value:"later"`) // so the fingerprints agree
	expectSameData(all)
	m.diverge()
	m.flags = append(slices.Clone(m.flags), "--feature-gates=InitialCorruptCheck=true")
	m.refusesToServe("data inconsistency")
}
