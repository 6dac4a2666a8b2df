package server

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// A member's disk is frozen, reads too, while most of its values are only there.
func TestOnlyAColdValueWaitsForTheDisk(t *testing.T) {
	t.Parallel()
	members := newCluster(t, 3)
	for _, m := range members {
		m.memory, m.disk = 64<<20, newTestDisk(1<<30)
	}
	leader, followers := startSteady(members)
	m := followers[0]
	leader.must(`Put key:"cold1" value:"first"`, `Put key:"cold2" value:"second"`, `Put key:"hot" value:"in use"`, `LeaseGrant ID:1 TTL:600`)
	for i := range 400 { // so little memory allows a backlog of a few puts, past which a member refuses calls
		eventually(t, "a put", func() bool { return leader.put(fmt.Sprint("k", i), 100<<10) == nil })
		m.await(`Range key:"hot"`, "in use")
	}
	eventually(t, "the backends to catch up", func() bool {
		return !slices.ContainsFunc(members, func(m *member) bool { return m.replica.Status().BacklogBytes > 0 })
	})
	m.expect(`Range key:"k" range_end:"l" limit:30`, "count:400")
	m.expect(`Range key:"hot"`, "in use")
	if m.replica.KV.Warm() {
		t.Fatal("the store fits in memory, so the test shows nothing")
	}
	watch := m.stream(`Watch create_request:{key:"cold1"}`).expect("created:true")

	m.disk.freeze()
	cold, answered := m.stream(`Range key:"cold2"`), make(chan string, 1)
	go func() { answered <- cold.next() }()
	m.stream(`Watch create_request:{key:"cold2" start_revision:1}`).expect("created:true")

	m.expect(`Range key:"hot"`, "in use")
	m.expect(`Range key:"k" range_end:"l" count_only:true`, "count:400")
	m.expect(`Txn compare:{key:"cold1" target:MOD mod_revision:2} success:{request_put:{key:"cold1" value:"swapped"}} failure:{request_range:{key:"cold1"}}`, "succeeded:true")
	watch.expect("swapped")
	m.expect(`Range key:"cold1"`, "swapped")
	m.stream("LeaseKeepAlive ID:1").expect("TTL:600")
	m.expectProbes(http.StatusOK, "/livez", "/readyz", "/health")
	if len(answered) > 0 {
		t.Fatalf("a cold value was read from a frozen disk: %s", <-answered)
	}
	m.disk.thaw()
	if answer := <-answered; !strings.Contains(answer, "second") {
		t.Fatal(answer)
	}
}
