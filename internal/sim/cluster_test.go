package sim

import (
	"container/heap"
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"testing"
	"testing/cryptotest"
	"testing/synctest"
	"time"

	"github.com/plinthdb/plinth/internal/format/schema"

	"github.com/plinthdb/plinth/internal/replication/node"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/membership"
)

var printEvents = flag.Bool("events", false, "print what happens in the simulation")

// millis is simulated time.
type millis int

const tick, second millis = 100, 1000

func (m millis) duration() time.Duration { return time.Duration(m) * time.Millisecond }

// ID is membership.ID.
type ID = membership.ID

// settings are what stays the same throughout a run.
type settings struct {
	founders                     int
	learnersMax                  int
	electionTicks                int
	backlogBytes                 int64
	pendingBytes                 int64
	catchUpEntries, flushEntries uint64
	steps                        node.StepSizes
	retainPeriod                 millis // of automatic compaction; zero for none
	retainRevisions              int64
	auth                         bool
	crowded                      bool // clients also write the crowd of keys
	segmentBytes                 int
	storeMemory                  int64 // zero for plenty
	recentBytes                  int
	backup                       bool // members save to one destination
	failover                     bool // the log has a second directory
	readsByID                    bool // leaders confirm reads as etcd 3.6 does

	// Each is the most that one step takes when nothing is wrong.
	networkTakes, syncTakes, applyTakes, backendTakes, snapshotTakes, flushEvery millis
}

// weather is the chance of each fault that strikes without being scheduled.
type weather struct {
	loss, duplication, delay float64 // for each message
	ambush                   float64 // at each delicate moment
}

// A cluster is members, their clients, and the world between them.
type cluster struct {
	settings
	weather
	rng      *rand.Rand
	now      millis
	events   events
	serial   int
	members  []*member // member i has ID i+1
	history  timeline
	founding []*raftpb.Entry
	leases   []int64 // that clients have asked for
	oldCopy  *oldCopy
	loans    [][]schema.Row // the states that sponsors have lent

	destination *destination

	cutUntil map[[2]ID]millis           // by sender and receiver
	tap      func(*raftpb.Message) bool // sees each message, and returns false to drop it
	// largestAppend is in the driver's measure. A member may pass its budget by that much.
	largestAppend int64

	digest uint64 // of all that has happened
	seen   map[string]int
}

// simulate runs script on a new cluster. A broken promise, like any panic, is its error.
func simulate(t *testing.T, seed uint64, choose func(*rand.Rand) settings, script func(*cluster)) (c *cluster, err error) {
	synctest.Test(t, func(t *testing.T) {
		cryptotest.SetGlobalRandom(t, seed) // the Raft library draws its election timeouts from there
		c = &cluster{rng: rand.New(rand.NewPCG(seed, 0)), cutUntil: map[[2]ID]millis{}, seen: map[string]int{}}
		c.settings, c.history = choose(c.rng), newTimeline()
		defer func() {
			switch cause := recover().(type) {
			case nil:
			case violation:
				err = fmt.Errorf("at %d ms: %s", c.now, cause)
			default:
				err = fmt.Errorf("at %d ms: panic: %v\n%s", c.now, cause, debug.Stack())
			}
			for _, m := range c.members {
				m.kill()
			}
		}()
		c.logf("%+v", c.settings)
		c.found()
		script(c)
	})
	return c, err
}

type violation string

func failf(format string, args ...any) { panic(violation(fmt.Sprintf(format, args...))) }

func must(err error) {
	if err != nil {
		failf("%v", err)
	}
}

func peerRecord(id ID) membership.Member {
	return membership.Member{ID: id, PeerURLs: []string{fmt.Sprint("sim://", id)}}
}

func (c *cluster) found() {
	var founders []membership.Member
	for i := range c.founders {
		founders = append(founders, peerRecord(ID(i+1)))
	}
	if c.founding = membership.FoundingEntries(founders); c.auth {
		c.founding, c.history.auth = enableAuth(c.founding)
	}
	for range founders {
		c.newMember().create(c.founding, nil)
	}
	for _, m := range c.members {
		m.start()
	}
}

func (c *cluster) logf(format string, args ...any) {
	if *printEvents {
		fmt.Printf("%7d %s\n", c.now, fmt.Sprintf(format, args...))
	}
}

// note counts an occurrence, so that a test can show that the seeds reach it.
func (c *cluster) note(what string, member ID) {
	c.seen[what]++
	c.mix(uint64(member), uint64(len(what)))
	c.logf("%d: %s", member, what)
}

func (c *cluster) mix(words ...uint64) {
	for _, word := range words {
		c.digest = (c.digest ^ word ^ uint64(c.now)<<32) * 0x100000001b3
	}
}

func (c *cluster) clock() time.Time { return time.Unix(1e9, 0).Add(c.now.duration()) }

func (c *cluster) chance(p float64) bool   { return p > 0 && c.rng.Float64() < p }
func (c *cluster) upTo(most millis) millis { return millis(c.rng.IntN(int(most) + 1)) }
func (c *cluster) election() millis        { return millis(c.electionTicks) * tick }

func oneOf[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

type event struct {
	at     millis
	serial int
	do     func()
}

type events []*event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e *events) Push(x any)   { *e = append(*e, x.(*event)) }

func (e events) Less(i, j int) bool {
	return e[i].at < e[j].at || e[i].at == e[j].at && e[i].serial < e[j].serial
}

func (e *events) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}

func (c *cluster) after(wait millis, do func()) {
	c.serial++
	heap.Push(&c.events, &event{c.now + wait, c.serial, do})
}

// within runs the cluster until done is true, and reports false if the time runs out first.
func (c *cluster) within(limit millis, done func() bool) bool {
	end := c.now + limit
	for !done() {
		if len(c.events) == 0 || c.events[0].at > end {
			c.now = end
			return false
		}
		e := heap.Pop(&c.events).(*event)
		c.now = e.at
		e.do()
	}
	return true
}

func (c *cluster) pass(d millis) { c.within(d, func() bool { return false }) }

// leader returns the running member that leads the highest term, or nil.
func (c *cluster) leader() (leader *member) {
	for _, m := range c.members {
		if p := m.process; p != nil && p.leads() && (leader == nil || p.Status().Term > leader.process.Status().Term) {
			leader = m
		}
	}
	return leader
}
