package robustness

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/plinthdb/plinth/test/harness"
)

// A fault is something that happens once to a cluster under load. It is over when inject returns.
type fault struct {
	name   string
	inject func(*cluster)
}

var (
	faultsOfOne = []fault{
		{"kill", kill},
		{"terminate", terminate},
		{"pause", pause},
		{"stall-kill", stallAndKill},
	}
	faultsOfThree = append(slices.Clone(faultsOfOne), []fault{
		{"stall", stall},
		{"kill-all", killAll},
		{"move-leader", moveLeader},
		{"cut", cut},
		{"cut-until-snapshot", cutUntilSnapshot},
		{"kill-until-snapshot", killUntilSnapshot},
		{"replace", replace},
	}...)
)

// outlastElection sleeps for long enough that the others elect a leader, and write.
func (c *cluster) outlastElection() { time.Sleep(2*c.election + time.Second) }

// restartSoon brings a member back at once, or at about the time of the election that follows its end.
func (c *cluster) restartSoon(m *harness.Member) {
	time.Sleep(pick(0, rand.N(2*c.election)))
	c.start(m)
}

func kill(c *cluster) {
	m := c.victim()
	c.kill(m)
	c.restartSoon(m)
}

func terminate(c *cluster) {
	m := c.victim()
	harness.Check(c.t, m.Exited())
	m.Stop()
	c.restartSoon(m)
}

func killAll(c *cluster) {
	c.kill(c.Members...)
	for _, m := range c.Members {
		c.start(m)
	}
}

func pause(c *cluster) {
	m := c.victim()
	m.Signal(syscall.SIGSTOP)
	c.outlastElection()
	m.Signal(syscall.SIGCONT)
}

func moveLeader(c *cluster) {
	for range 5 {
		_, others := c.Leader()
		c.makeLeader(pick(others...), c.Members)
		time.Sleep(rand.N(300 * time.Millisecond))
	}
}

func cut(c *cluster) {
	heal := c.Isolate(c.victim())
	c.outlastElection()
	heal()
}

// cutUntilSnapshot cuts off a leader. A follower could catch up on the entries that the proxies held back.
func cutUntilSnapshot(c *cluster) {
	m := pick(c.others(c.brief)...)
	c.makeLeader(m, c.Members)
	heal := c.Isolate(m)
	c.leaveBehind(m)
	heal()
}

func killUntilSnapshot(c *cluster) {
	m := pick(c.others(c.brief)...)
	c.kill(m)
	c.leaveBehind(m)
	c.start(m)
}

// leaveBehind returns once the leader no longer has the entries that the absent member needs.
func (c *cluster) leaveBehind(absent *harness.Member) {
	c.makeLeader(c.brief, c.others(absent))
	c.outlastElection() // a new leader keeps every entry for a member that it has yet to hear from
	c.awaitEntries(c.brief, 6*briefEntries)
	c.wantSnapshot = absent
}

// replace removes a member, and adds an empty one at its address, as a voter or a learner.
func replace(c *cluster) {
	m := c.victim()
	peers, learner := c.others(m), pick(true, false)
	remove := &pb.MemberRemoveRequest{ID: m.ID()}
	harness.Eventually(c.t, "the removal of "+m.Name, func() error {
		_, err := peers[0].MemberRemove(harness.Within(callTime), remove)
		return unless(err, rpctypes.ErrGRPCMemberNotFound)
	})
	m.Kill() // It may have stopped by itself, as a removed member should.

	// An add that timed out may have worked, so the list decides. The newcomer may ask either peer for it.
	var list []*pb.Member
	isNew := func(listed *pb.Member) bool { return listed.PeerURLs[0] == m.PeerURL && listed.ID != remove.ID }
	for _, peer := range peers {
		harness.Eventually(c.t, peer.Name+" to list the new member", func() error {
			response, err := peer.MemberList(harness.Within(callTime), &pb.MemberListRequest{Linearizable: true})
			if list = response.GetMembers(); err != nil || slices.ContainsFunc(list, isNew) {
				return err
			}
			_, err = peer.MemberAdd(harness.Within(callTime), &pb.MemberAddRequest{PeerURLs: []string{m.PeerURL}, IsLearner: learner})
			return cmp.Or(err, errors.New("it is not listed yet"))
		})
	}
	m.DataDir = filepath.Join(c.t.TempDir(), "data")
	c.setLogLength(m)
	m.Join(list)
	if learner {
		promote := &pb.MemberPromoteRequest{ID: list[slices.IndexFunc(list, isNew)].ID}
		harness.Eventually(c.t, "the promotion of "+m.Name, func() error {
			_, err := peers[0].MemberPromote(harness.Within(callTime), promote)
			return unless(err, rpctypes.ErrGRPCMemberNotLearner)
		})
	}
}

// unless drops the error that says that an earlier try has worked after all.
func unless(err, done error) error {
	if errors.Is(err, done) {
		return nil
	}
	return err
}

func stall(c *cluster) {
	tracer := c.holdSyncs(c.victim())
	tracer.Kill()
}

// stallAndKill makes a member lose all that waited behind a stalled sync.
func stallAndKill(c *cluster) {
	m := c.victim()
	tracer := c.holdSyncs(m)
	harness.Check(c.t, m.Exited())
	m.Signal(syscall.SIGKILL)
	tracer.Kill() // The member cannot be waited for while it is traced.
	m.Kill()
	c.start(m)
}

// holdSyncs has strace hold up a member's syncs, for an election and then until the tracer is killed.
func (c *cluster) holdSyncs(m *harness.Member) (tracer *harness.Process) {
	if _, err := exec.LookPath("strace"); err != nil {
		c.t.Skipf("a stalled disk needs strace: %v", err)
	}
	tracer = harness.Spawn(c.t, harness.NewLog(c.t, "strace"), "strace", "-f", "-qq", "-o", os.DevNull, "-p", fmt.Sprint(m.PID()),
		"-e", "trace=fsync,fdatasync", "-e", "inject=fsync,fdatasync:delay_enter=60s")
	c.outlastElection()
	harness.Check(c.t, tracer.Exited())
	return tracer
}
