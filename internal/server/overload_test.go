package server

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/plinthdb/plinth/internal/memory"
)

// With every disk frozen nothing commits, so the flood takes all the room that writes can get.
func TestRenewalsProbesAndHeartbeatsPassAFloodOfWrites(t *testing.T) {
	for _, role := range []string{"leader", "follower"} {
		t.Run(role, func(t *testing.T) {
			all, leader, followers := startThree(t, "--backlog-bytes=4194304")
			flooded := leader
			if role == "follower" {
				flooded = followers[0]
			}
			leader.prepareEveryRead()
			expectSameData(all)
			term := leader.replica.Status().Term
			for _, m := range all {
				m.disk.freeze()
			}
			var flood sync.WaitGroup
			var refused, over atomic.Bool
			for range 80 {
				flood.Go(func() {
					for !over.Load() && errors.Is(flooded.put("flood", 32<<10), rpctypes.ErrGRPCRequestTooManyRequests) {
						refused.Store(true)
						time.Sleep(5 * time.Millisecond)
					}
				})
			}
			eventually(t, "a write to be refused", refused.Load)
			for began := time.Now(); time.Since(began) < 2*leader.config.Cluster.ElectionTimeout; {
				flooded.expectEveryRead()
			}
			over.Store(true)
			for _, m := range all {
				if s := m.replica.Status(); s.Term != term || s.Leader != uint64(leader.replica.ID()) {
					t.Errorf("%s is in term %d under %x: heartbeats did not get through", m.name, s.Term, s.Leader)
				}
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

func TestDeleteThatWouldOutgrowMemoryIsRefused(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	for i := range 101 {
		var puts strings.Builder
		for j := range 100 {
			fmt.Fprintf(&puts, `success:{request_put:{key:"k%03d.%d"}} `, i, j)
		}
		m.must("Txn " + puts.String())
	}
	m.stop()
	m.memory = memory.Limit(4 << 20)
	m.start()
	const all, refusal = `key:"k" range_end:"l"`, "error delete up to 10000 at a time"
	m.expect("DeleteRange "+all, refusal)
	m.expect("Txn failure:{request_txn:{success:{request_delete_range:{"+all+"}}}}", refusal)
	m.expect(`DeleteRange key:"k" range_end:"k100"`, "deleted:10000")
	m.expect("DeleteRange "+all, "deleted:100")
}
