package repair

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/plinthdb/plinth/internal/format/membership"
)

func at(urls ...string) (members []membership.Member) {
	for _, url := range urls {
		members = append(members, membership.Member{PeerURLs: []string{url}})
	}
	return members
}

func newPatient(peers ...string) *Patient {
	return &Patient{Ledger: &Ledger{Case: &Case{Kind: State, Peers: peers, Files: Files{Member: 0xa}}}, Self: at("self")[0]}
}

func TestFetchThatKeepsFailingLeavesRoomForOtherRepairs(t *testing.T) {
	p, now := newPatient("leader"), time.Unix(0, 0)
	var attempts []time.Time
	for range time.Hour / time.Second {
		if _, waitsFor := p.Plea(now); waitsFor == "" {
			attempts = append(attempts, now)
			p.Failed(now, errors.New("the disk is full"))
		} else if !strings.Contains(waitsFor, "the disk is full") {
			t.Fatalf("it waits for %q", waitsFor)
		}
		now = now.Add(time.Second)
	}
	last := len(attempts) - 1
	if attempts[1].Sub(attempts[0]) != pauseMin || attempts[last].Sub(attempts[last-1]) != pauseMax {
		t.Errorf("it has tried at %v", attempts)
	}
}

func TestPeerThatCannotHelpMayNameOneThatCan(t *testing.T) {
	p := newPatient("etcd")
	reply, err := p.Decide([]Reply{{"etcd", Answer{Verdict: Unable, Members: at("self", "etcd", "plinth")}}})
	if err != nil || !slices.Equal(p.Ledger.Case.Peers, []string{"etcd", "plinth"}) {
		t.Fatalf("got %v, and the ledger %s", err, p.Ledger.Encode())
	}
	if !strings.Contains(reply.Reason, "etcdctl member remove a`") {
		t.Errorf("while that one is silent, it says %q", reply.Reason)
	}
	if _, err := newPatient("etcd").Decide([]Reply{{"etcd", Answer{Verdict: Unable, Members: at("etcd", "stranger")}}}); !errors.Is(err, ErrUnable) {
		t.Errorf("with a peer of another cluster: %v", err)
	}
}
