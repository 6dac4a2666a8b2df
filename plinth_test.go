package plinth_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/plinthdb/plinth"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, dir string) (*plinth.Member, *clientv3.Client) {
	t.Helper()
	member, err := plinth.Start(t.Context(), plinth.Config{Dir: dir})
	must(t, err)
	t.Cleanup(func() { must(t, member.Close()) })
	client, err := clientv3.New(clientv3.Config{Endpoints: member.Endpoints()})
	must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return member, client
}

func TestRestartKeepsDataAndAdvertisesTheNewPort(t *testing.T) {
	dir := t.TempDir()
	member, client := start(t, dir)
	_, err := client.Put(t.Context(), "k", "v")
	must(t, err)
	if second, err := plinth.Start(t.Context(), plinth.Config{Dir: dir}); err == nil {
		t.Fatal("two members share a directory", second.Close())
	}
	must(t, member.Close())
	<-member.Done()

	member, client = start(t, dir)
	got, err := client.Get(t.Context(), "k")
	must(t, err)
	list, err := client.MemberList(t.Context())
	must(t, err)
	if len(got.Kvs) != 1 || !slices.Equal(list.Members[0].ClientURLs, member.Endpoints()) {
		t.Errorf("got %v from %v at %v", got.Kvs, list.Members, member.Endpoints())
	}
}

func TestBadConfigNamesTheCause(t *testing.T) {
	for want, c := range map[string]plinth.Config{
		"Config.Dir":    {},
		"--config-file": {Dir: t.TempDir(), Flags: []string{"-config-file", "x"}},
		"no-such-flag":  {Dir: t.TempDir(), Flags: []string{"--no-such-flag"}},
	} {
		if _, err := plinth.Start(t.Context(), c); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s named", err, want)
		}
	}
}

func TestStartWithoutAQuorumEndsWithItsContext(t *testing.T) {
	t.Chdir(t.TempDir()) // where the peers' sockets are
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	_, err := plinth.Start(ctx, plinth.Config{Dir: "data", Flags: []string{
		"--name=a", "--listen-peer-urls=unix://a:1", "--initial-advertise-peer-urls=unix://a:1", "--initial-cluster=a=unix://a:1,b=unix://b:1",
	}})
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}
