package kube

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/plinthdb/plinth/test/harness"
)

func TestOneMember(t *testing.T) {
	server, options := harness.Server(t), Kubeadm35
	if filepath.Base(server) == "etcd-3.7" { // standing in for the server, it refuses the older flags
		options = Kubeadm36
	}
	store := harness.Start(t, options, server)
	t.Run("probes", func(t *testing.T) { testProbes(t, store.Members[0]) })
	t.Run("mutual TLS", func(t *testing.T) { testMutualTLS(t, store) })

	k := Start(t, store)
	k.Populate(t)
	t.Run("create and delete", k.testCreateAndDelete)
	t.Run("stale update", k.testStaleUpdate)
	t.Run("paged list", k.testPagedList)
	t.Run("watch", k.testWatch)
	t.Run("leader election", k.testLeaderElection)
	t.Run("event expiry", k.testEventExpiry)
	t.Run("compaction", k.testCompaction)
	k.Survive(t, func() {
		store.Kill()
		store.Start()
	})
	k.await(t, configMaps+"/doomed", http.StatusNotFound)
}

func TestThreeMembersLoseTheirLeader(t *testing.T) {
	server := harness.Server(t)
	store := harness.Start(t, Kubeadm36, server, server, server)
	k := Start(t, store)
	k.Populate(t)
	for range 2 { // the second time, the quorum needs the member that came back
		leader, _ := store.Leader()
		k.Survive(t, leader.Kill)
		k.testLeaderElection(t)
		leader.Start()
		store.AwaitReady()
	}
}

func TestEmptiedMemberRepairsItself(t *testing.T) {
	server := harness.Server(t)
	store := harness.Start(t, Kubeadm36, server, server, server)
	k := Start(t, store)
	k.Populate(t)
	emptied, _ := store.Leader()
	emptied.Forget()
	k.Survive(t, emptied.Empty)
	emptied.AwaitVote()
	other := store.Members[slices.IndexFunc(store.Members, func(m *harness.Member) bool { return m != emptied })]
	k.Survive(t, other.Kill) // the quorum now needs the member that was emptied
}

func testProbes(t *testing.T, m *harness.Member) {
	for _, path := range []string{"/health?exclude=NOSPACE&serializable=true", "/health?serializable=false", "/livez", "/readyz"} {
		if _, err := harness.Get(harness.HTTPClient(nil), m.MetricsURL+path, http.StatusOK); err != nil {
			t.Error(err)
		}
	}
}

func testMutualTLS(t *testing.T, store *harness.Cluster) {
	page := store.Members[0].ClientURL + "/version"
	body, err := harness.Get(harness.HTTPClient(store.ClientTLS()), page, http.StatusOK)
	harness.Check(t, err)
	var version struct{ Etcdserver string }
	harness.Check(t, json.Unmarshal(body, &version))
	if !regexp.MustCompile(`^3\.\d+\.\d+$`).MatchString(version.Etcdserver) {
		t.Errorf("kubeadm's preflight check needs a plain version, got %s", body)
	}

	old := store.ClientTLS()
	old.MaxVersion = tls.VersionTLS12
	for client, config := range map[string]*tls.Config{
		"no certificate":           store.CA.ClientTLS(nil),
		"another CA's certificate": store.CA.ClientTLS(harness.NewCA(t).Issue(t, "stranger")),
		"TLS 1.2":                  old,
	} {
		if _, err := harness.Get(harness.HTTPClient(config), page, http.StatusOK); err == nil {
			t.Errorf("served a client with %s", client)
		}
	}
}

func (k *ControlPlane) testCreateAndDelete(t *testing.T) {
	k.create(t, configMaps, named("doomed", "1"))
	k.must(t, http.MethodPost, configMaps, named("doomed", "2"), http.StatusConflict)
	k.must(t, http.MethodDelete, configMaps+"/doomed", "", http.StatusOK)
	k.must(t, http.MethodGet, configMaps+"/doomed", "", http.StatusNotFound)
}

func (k *ControlPlane) testStaleUpdate(t *testing.T) {
	const path = configMaps + "/contested"
	first := k.create(t, configMaps, named("contested", "1")).Metadata.ResourceVersion
	k.must(t, http.MethodPatch, path, named("contested", "2"), http.StatusOK)
	k.must(t, http.MethodPut, path, fmt.Sprintf(`{"metadata": {"name": "contested", "resourceVersion": %q}}`, first), http.StatusConflict)
	if got := k.must(t, http.MethodGet, path, "", http.StatusOK).Data["v"]; got != "2" {
		t.Errorf("got %q after a refused update, want 2", got)
	}
}

func (k *ControlPlane) testPagedList(t *testing.T) {
	const collection = "/api/v1/namespaces/default/configmaps"
	want := []string{"kube-root-ca.crt"} // the controller manager's
	k.await(t, collection+"/"+want[0], http.StatusOK)
	for i := range 25 {
		want = append(want, k.create(t, collection, named(fmt.Sprintf("page-%02d", i), "")).Metadata.Name)
	}
	var got []string
	for next := ""; got == nil || next != ""; {
		page := k.must(t, http.MethodGet, collection+"?limit=4&continue="+url.QueryEscape(next), "", http.StatusOK)
		for _, item := range page.Items {
			got = append(got, item.Metadata.Name)
		}
		if left := page.Metadata.RemainingItemCount; len(got)+left != len(want) {
			t.Fatalf("%d listed and %d remaining, want %d in all", len(got), left, len(want))
		}
		next = page.Metadata.Continue
		k.create(t, collection, named(fmt.Sprint("too-late-", len(got)), "")) // later pages must not show it
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

type event struct {
	Type   string
	Object object
}

// watch opens a watch on ConfigMaps and returns a function that waits for its next event.
func (k *ControlPlane) watch(t *testing.T, query string) (next func() event) {
	response, err := k.client.Get(k.url + configMaps + "?watch=1&" + query)
	harness.Check(t, err)
	t.Cleanup(func() { _ = response.Body.Close() })
	events := json.NewDecoder(response.Body)
	return func() (e event) {
		harness.Check(t, events.Decode(&e))
		return e
	}
}

func (k *ControlPlane) testWatch(t *testing.T) {
	k.create(t, configMaps, named("watched", "before"))
	next := k.watch(t, "fieldSelector=metadata.name=watched")
	expect := func(kind, value string) {
		if e := next(); e.Type != kind || e.Object.Data["v"] != value {
			t.Fatalf("got %+v, want %s with %q", e, kind, value)
		}
	}
	expect("ADDED", "before")
	k.must(t, http.MethodPatch, configMaps+"/watched", named("watched", "after"), http.StatusOK)
	expect("MODIFIED", "after")
	k.must(t, http.MethodDelete, configMaps+"/watched", "", http.StatusOK)
	expect("DELETED", "after")
}

func (k *ControlPlane) testLeaderElection(t *testing.T) {
	for _, holder := range []string{"kube-controller-manager", "kube-scheduler"} {
		path := "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/" + holder
		was := k.await(t, path, http.StatusOK).Spec.RenewTime
		k.eventually(t, holder+" to renew its Lease", func() error {
			if k.await(t, path, http.StatusOK).Spec.RenewTime <= was {
				return errors.New("last renewed at " + was)
			}
			return nil
		})
	}
}

func (k *ControlPlane) testEventExpiry(t *testing.T) {
	k.create(t, core+"events", `{"metadata": {"name": "brief"}, "involvedObject": {"namespace": "test"}}`)
	k.await(t, core+"events/brief", http.StatusNotFound)
}

func (k *ControlPlane) testCompaction(t *testing.T) {
	// A watch from version v starts at revision v+1, which may be the very one that was kept.
	gone := k.AwaitCompaction(t) - 1
	if e := k.watch(t, fmt.Sprint("resourceVersion=", gone))(); e.Type != "ERROR" || e.Object.Reason != "Expired" {
		t.Errorf("a watch from a compacted version got %+v", e)
	}
}
