package kube

import (
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"strconv"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/test/harness"
)

const (
	core        = "/api/v1/namespaces/test/"
	configMaps  = core + "configmaps"
	deployments = "/apis/apps/v1/namespaces/test/deployments"
	widgets     = "/apis/test.example/v1/namespaces/test/widgets"

	widgetDefinition = `{"metadata": {"name": "widgets.test.example"}, "spec": {
		"group": "test.example", "scope": "Namespaced", "names": {"plural": "widgets", "kind": "Widget"},
		"versions": [{"name": "v1", "served": true, "storage": true,
			"schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}`
	deployment = `{"metadata": {"name": "web"}, "spec": {"replicas": 0, "selector": {"matchLabels": {"app": "web"}},
		"template": {"metadata": {"labels": {"app": "web"}},
			"spec": {"tolerations": [{"operator": "Exists"}], "containers": [{"name": "c", "image": "never-pulled"}]}}}}`
)

func named(name, value string) string {
	return fmt.Sprintf(`{"metadata": {"name": %q}, "data": {"v": %q}}`, name, value)
}

// electionError matches what the API server passes on from a write that met an election.
var electionError = regexp.MustCompile(`etcdserver: (request timed out|leader changed|no leader)`)

// create must succeed at the first attempt, unless a busy machine makes a store of several members hold an election.
func (k *ControlPlane) create(t *testing.T, collection, body string) object {
	t.Helper()
	o, err := k.call(http.MethodPost, collection, body, http.StatusCreated)
	if err == nil || len(k.store.Members) == 1 || !electionError.MatchString(err.Error()) {
		harness.Check(t, err)
		return o
	}
	var asked object
	harness.Check(t, json.Unmarshal([]byte(body), &asked))
	k.eventually(t, asked.Metadata.Name+" to be created", func() (err error) {
		if o, err = k.call(http.MethodGet, collection+"/"+asked.Metadata.Name, "", http.StatusOK); err != nil { // it may have taken effect
			o, err = k.call(http.MethodPost, collection, body, http.StatusCreated)
		}
		return err
	})
	return o
}

// Populate makes a namespace, a 1 MB Secret, a custom resource, a Node and a Deployment, and waits for its Pod.
func (k *ControlPlane) Populate(t *testing.T) {
	t.Helper()
	keep := func(collection, body string) {
		t.Helper()
		k.fixtures = append(k.fixtures, collection+"/"+k.create(t, collection, body).Metadata.Name)
	}
	k.create(t, "/api/v1/namespaces", `{"metadata": {"name": "test"}}`)
	keep(configMaps, named("kept", "1"))

	blob := make([]byte, 1_000_000)
	_, _ = rand.Read(blob) // never fails
	secret := base64.StdEncoding.EncodeToString(blob)
	keep(core+"secrets", named("big", secret))
	if k.await(t, core+"secrets/big", http.StatusOK).Data["v"] != secret {
		t.Fatal("the Secret came back changed")
	}

	k.create(t, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", widgetDefinition)
	k.await(t, widgets, http.StatusOK)
	keep(widgets, `{"apiVersion": "test.example/v1", "kind": "Widget", "metadata": {"name": "w"}, "data": {"v": "7"}}`)

	k.create(t, "/api/v1/nodes", `{"metadata": {"name": "node"}, "status": {"capacity": {"pods": "100"}}}`)
	k.create(t, deployments, deployment)
	k.scaleUp(t)
}

// scaleUp needs the whole control plane and its watches: two controllers make the Pod, and the scheduler binds it.
func (k *ControlPlane) scaleUp(t *testing.T) {
	t.Helper()
	k.replicas++
	k.eventually(t, "the Deployment to be scaled", func() error {
		_, err := k.call(http.MethodPatch, deployments+"/web", fmt.Sprintf(`{"spec": {"replicas": %d}}`, k.replicas), http.StatusOK)
		return err
	})
	k.eventually(t, "the Pods to be scheduled", func() error {
		pods, err := k.call(http.MethodGet, core+"pods", "", http.StatusOK)
		if err != nil {
			return err
		}
		scheduled := 0
		for _, pod := range pods.Items {
			if pod.Spec.NodeName == "node" {
				scheduled++
			}
		}
		if scheduled != k.replicas {
			return fmt.Errorf("%d of %d are", scheduled, k.replicas)
		}
		return nil
	})
}

// mark makes a new object, and returns its path and resource version.
func (k *ControlPlane) mark(t *testing.T) (path string, version int64) {
	t.Helper()
	var o object
	k.eventually(t, "a write", func() (err error) {
		o, err = k.call(http.MethodPost, configMaps, `{"metadata": {"generateName": "mark-"}}`, http.StatusCreated)
		return err
	})
	version, err := strconv.ParseInt(o.Metadata.ResourceVersion, 10, 64)
	harness.Check(t, err)
	return configMaps + "/" + o.Metadata.Name, version
}

// AwaitCompaction waits until the API server has compacted past the present, and returns a version that is gone.
func (k *ControlPlane) AwaitCompaction(t *testing.T) int64 {
	t.Helper()
	_, version := k.mark(t)
	k.await(t, fmt.Sprintf("%s?resourceVersionMatch=Exact&resourceVersion=%d", configMaps, version), http.StatusGone)
	return version
}

// Survive calls disrupt right after a write has been acknowledged. It then requires that every object is
// intact, resource version included, and that the control plane goes on working. Populate must have run.
func (k *ControlPlane) Survive(t *testing.T, disrupt func()) {
	t.Helper()
	objects := map[string]object{}
	for _, path := range k.fixtures {
		objects[path] = k.await(t, path, http.StatusOK)
	}
	before, revision := k.dump(t)
	lastPath, lastVersion := k.mark(t)

	disrupt()

	// The API server's cache could hide a loss, so the store is asked too.
	after, _ := k.dump(t)
	for key, was := range before {
		now := after[key]
		expired, updated := now == nil && was.Lease != 0, now.GetModRevision() > revision
		if !expired && !updated && !proto.Equal(was, now) {
			t.Errorf("%s, last written at revision %d, is lost or changed (now at %d)", key, was.ModRevision, now.GetModRevision())
		}
	}
	k.awaitReady(t)
	for path, was := range objects {
		if now := k.await(t, path, http.StatusOK); now.Metadata != was.Metadata || !maps.Equal(now.Data, was.Data) {
			t.Errorf("%s changed from %+v to %+v", path, was.Metadata, now.Metadata)
		}
	}
	if got := k.await(t, lastPath, http.StatusOK).Metadata.ResourceVersion; got != fmt.Sprint(lastVersion) {
		t.Errorf("the last write was acknowledged at %d and is now at %s", lastVersion, got)
	}
	if _, version := k.mark(t); version <= lastVersion {
		t.Errorf("the resource version went from %d to %d", lastVersion, version)
	}
	k.scaleUp(t)
}

// dump reads every key from the store.
func (k *ControlPlane) dump(t *testing.T) (kvs map[string]*mvccpb.KeyValue, revision int64) {
	t.Helper()
	var all *pb.RangeResponse
	k.eventually(t, "the store", func() (err error) {
		leader, _ := k.store.Leader()
		all, err = leader.Range(harness.Within(harness.Patience), &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}})
		return err
	})
	kvs = map[string]*mvccpb.KeyValue{}
	for _, kv := range all.Kvs {
		kvs[string(kv.Key)] = kv
	}
	return kvs, all.Header.Revision
}
