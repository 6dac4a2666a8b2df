package kube

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/plinthdb/plinth/test/harness"
)

// TestKubeadmJoinAndReset grows a cluster to three members and shrinks it to one, the last to have joined.
func TestKubeadmJoinAndReset(t *testing.T) {
	server := harness.Server(t)
	store := harness.Start(t, Kubeadm36, server)
	first := store.Members[0]
	put, err := first.Put(harness.Within(harness.Patience), &pb.PutRequest{Key: []byte("k"), Value: []byte("v")})
	harness.Check(t, err)
	k := &kubeadm{t: t, store: store, endpoints: []string{first.ClientURL}}

	second, third := store.Add(server), store.Add(server)
	k.join(second)
	k.join(third)
	k.sync(first, second, third)

	k.reset(first) // the leader, unless a slow machine has caused an election
	k.sync(second, third)
	k.checkHealth()
	k.reset(second)
	k.sync(third)
	k.checkHealth()

	third.AwaitReady()
	got, err := third.Range(harness.Within(harness.Patience), &pb.RangeRequest{Key: []byte("k")})
	harness.Check(t, err)
	if len(got.Kvs) != 1 || got.Kvs[0].ModRevision != put.Header.Revision || string(got.Kvs[0].Value) != "v" {
		t.Errorf("the last member holds %v", got.Kvs)
	}
}

// A kubeadm makes the calls of the program of that name, with its client library, and checks the
// refusals that the program would meet if it ran twice or too early.
type kubeadm struct {
	t         *testing.T
	store     *harness.Cluster
	endpoints []string
}

// call repeats a request until it ends with want. As in kubeadm, each attempt has a new client and two seconds.
func (k *kubeadm) call(what string, want error, request func(context.Context, *clientv3.Client) error) {
	k.t.Helper()
	harness.Eventually(k.t, what, func() error {
		client, err := clientv3.New(clientv3.Config{
			Endpoints: k.endpoints, TLS: k.store.ClientTLS(), DialTimeout: 2 * time.Second, Logger: zap.NewNop(),
		})
		if err != nil {
			return err
		}
		defer func() { _ = client.Close() }()
		switch err := request(harness.Within(2*time.Second), client); {
		case errors.Is(err, want):
			return nil
		case err == nil:
			k.t.Fatalf("%s succeeded, want %v", what, want)
			return nil
		default:
			time.Sleep(500 * time.Millisecond)
			return err
		}
	})
}

func (k *kubeadm) list() (members []*pb.Member) {
	k.t.Helper()
	k.call("MemberList", nil, func(ctx context.Context, c *clientv3.Client) error {
		answer, err := c.MemberList(ctx)
		if err == nil {
			members = answer.Members
		}
		return err
	})
	return members
}

func find(list []*pb.Member, m *harness.Member) *pb.Member {
	for _, listed := range list {
		if listed.PeerURLs[0] == m.PeerURL {
			return listed
		}
	}
	return nil
}

// sync replaces the endpoints with those of the named voters, which must be want, if that is given.
func (k *kubeadm) sync(want ...*harness.Member) {
	k.t.Helper()
	k.call("the endpoints", nil, func(ctx context.Context, c *clientv3.Client) error {
		err := c.Sync(ctx)
		k.endpoints = c.Endpoints()
		return err
	})
	for _, m := range want {
		if len(k.endpoints) != len(want) || !slices.Contains(k.endpoints, m.ClientURL) {
			k.t.Fatalf("the endpoints are %v, want %d with %s", k.endpoints, len(want), m.ClientURL)
		}
	}
}

func (k *kubeadm) checkHealth() {
	k.t.Helper()
	for _, endpoint := range k.endpoints {
		k.call("the health of "+endpoint, nil, func(ctx context.Context, c *clientv3.Client) error {
			status, err := c.Status(ctx, endpoint)
			if err == nil && len(status.Errors) > 0 {
				return fmt.Errorf("status reports %q", status.Errors)
			}
			return err
		})
	}
}

func (k *kubeadm) join(m *harness.Member) {
	t := k.t
	add := func(peerURL string) func(context.Context, *clientv3.Client) error {
		return func(ctx context.Context, c *clientv3.Client) error {
			_, err := c.MemberAddAsLearner(ctx, []string{peerURL})
			return err
		}
	}
	k.sync()
	k.checkHealth()
	var list []*pb.Member
	k.call("MemberAdd", nil, func(ctx context.Context, c *clientv3.Client) error {
		if list = k.list(); find(list, m) != nil { // an attempt that timed out took effect
			return nil
		}
		answer, err := c.MemberAddAsLearner(ctx, []string{m.PeerURL})
		if err == nil {
			list = answer.Members
		}
		return err
	})
	added := find(list, m)
	if !added.GetIsLearner() || added.Name != "" || len(list) != len(k.endpoints)+1 {
		t.Fatalf("want the voters and a learner with no name yet, got %v", list)
	}
	promote := func(ctx context.Context, c *clientv3.Client) error {
		_, err := c.MemberPromote(ctx, added.ID)
		return err
	}
	k.call("a repeated MemberAdd", rpctypes.ErrPeerURLExist, add(m.PeerURL))
	k.call("adding a second learner", rpctypes.ErrTooManyLearners, add("https://"+harness.FreeAddr(t)))
	k.call("an early MemberPromote", rpctypes.ErrMemberLearnerNotReady, promote)

	m.Join(list)
	harness.Eventually(t, m.Name+" to publish its name", func() error {
		harness.Check(t, m.Exited())
		if listed := find(k.list(), m); listed.GetName() != m.Name {
			return fmt.Errorf("listed as %v", listed)
		}
		return nil
	})
	k.checkLearner(m)

	// kubeadm asks any endpoint. Only a follower, where there is one, shows that the call is forwarded.
	leader, _ := k.store.Leader()
	if len(k.endpoints) > 1 {
		k.endpoints = slices.DeleteFunc(k.endpoints, func(e string) bool { return e == leader.ClientURL })
	}
	k.call("MemberPromote", nil, func(ctx context.Context, c *clientv3.Client) error {
		if !find(k.list(), m).IsLearner {
			return nil
		}
		return promote(ctx, c)
	})
	k.endpoints = append(k.endpoints, m.ClientURL)
	k.checkHealth()
	k.probe(m, "/readyz", http.StatusOK)
}

func (k *kubeadm) checkLearner(m *harness.Member) {
	k.probe(m, "/livez", http.StatusOK)
	k.probe(m, "/readyz", http.StatusServiceUnavailable)
	harness.Eventually(k.t, "a serializable read on the learner", func() error {
		_, err := m.Range(harness.Within(2*time.Second), &pb.RangeRequest{Key: []byte("k"), Serializable: true})
		return err
	})
	ctx := harness.Within(harness.Patience)
	if status, err := m.Status(ctx, &pb.StatusRequest{}); !status.GetIsLearner() {
		k.t.Fatalf("the learner's status is %v, error %v", status, err)
	}
	if _, err := m.Put(ctx, &pb.PutRequest{Key: []byte("k")}); !errors.Is(err, rpctypes.ErrGRPCNotSupportedForLearner) {
		k.t.Fatalf("a put on the learner ended with %v", err)
	}
}

func (k *kubeadm) probe(m *harness.Member, path string, want int) {
	k.t.Helper()
	client := harness.HTTPClient(nil)
	harness.Eventually(k.t, m.Name+path, func() error {
		_, err := harness.Get(client, m.MetricsURL+path, want)
		return err
	})
}

func (k *kubeadm) reset(m *harness.Member) {
	k.sync()
	id := find(k.list(), m).GetID()
	remove := func(ctx context.Context, c *clientv3.Client) error {
		_, err := c.MemberRemove(ctx, id)
		return err
	}
	k.call("MemberRemove", nil, func(ctx context.Context, c *clientv3.Client) error {
		if err := remove(ctx, c); !errors.Is(err, rpctypes.ErrMemberNotFound) {
			return err
		}
		return nil
	})
	m.Stop()
	k.call("a repeated MemberRemove", rpctypes.ErrMemberNotFound, remove)
}
