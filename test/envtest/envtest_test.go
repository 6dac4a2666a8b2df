// Package envtest checks that the binary, linked as etcd, serves controller-runtime's envtest.
// It is a module of its own because it depends on most of Kubernetes's client libraries.
package envtest

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func peer(t *testing.T, name string) string {
	t.Helper()
	install := exec.Command("../scripts/peers", name)
	install.Stderr = os.Stderr
	dir, err := install.Output()
	must(t, err)
	return filepath.Join(strings.TrimSpace(string(dir)), name)
}

// assets returns a folder like the one that setup-envtest makes, with store as its etcd.
func assets(t *testing.T, store string) string {
	dir, kubernetes := t.TempDir(), peer(t, "kubernetes")
	must(t, os.Symlink(store, filepath.Join(dir, "etcd")))
	for _, name := range []string{"kube-apiserver", "kubectl"} {
		must(t, os.Symlink(filepath.Join(kubernetes, name), filepath.Join(dir, name)))
	}
	return dir
}

func TestEnvtest(t *testing.T) {
	plinth := os.Getenv("PLINTH_BIN")
	if plinth == "" {
		t.Fatal("PLINTH_BIN is not set: run make envtest")
	}
	for _, store := range []struct{ name, path string }{{"plinth", plinth}, {"etcd", peer(t, "etcd-3.7")}} {
		t.Run(store.name, func(t *testing.T) {
			dir := assets(t, store.path)
			t.Setenv("KUBEBUILDER_ASSETS", dir)
			alone := storeStartup(t, filepath.Join(dir, "etcd"))

			environment := &envtest.Environment{ControlPlaneStartTimeout: 2 * time.Minute, UseExistingCluster: new(false)}
			// Left to itself the API server looks for a default route, and fails on a machine without one.
			environment.ControlPlane.GetAPIServer().Configure().Set("advertise-address", "127.0.0.1").Set("endpoint-reconciler-type", "none")
			began := time.Now()
			config, err := environment.Start()
			must(t, err)
			t.Logf("start-up: the store %v, with the API server %v", alone.Round(time.Millisecond), time.Since(began).Round(time.Millisecond))
			defer func() { must(t, environment.Stop()) }()
			c, err := client.NewWithWatch(config, client.Options{})
			must(t, err)
			exercise(t, c)
		})
	}
}

// storeStartup returns the median time until envtest sees the store healthy.
func storeStartup(t *testing.T, path string) time.Duration {
	var times []time.Duration
	for range 9 {
		store := &envtest.Etcd{Path: path}
		began := time.Now()
		must(t, store.Start())
		times = append(times, time.Since(began))
		response, err := http.Get(store.URL.JoinPath("version").String())
		if err == nil {
			err = response.Body.Close()
		}
		must(t, store.Stop())
		must(t, err)
	}
	slices.Sort(times)
	return times[len(times)/2]
}

// exercise does what a controller's test does: it writes, meets a conflict, and follows a watch.
func exercise(t *testing.T, c client.WithWatch) {
	ctx := t.Context()
	must(t, c.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "test"}}))
	object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "test", Name: "a"}}
	must(t, c.Create(ctx, object))
	from := &client.ListOptions{Namespace: "test", Raw: &metav1.ListOptions{ResourceVersion: object.ResourceVersion}}
	events, err := c.Watch(ctx, &corev1.ConfigMapList{}, from)
	must(t, err)
	defer events.Stop()

	stale := object.DeepCopy()
	object.Data = map[string]string{"k": "v"}
	must(t, c.Update(ctx, object))
	if err := c.Update(ctx, stale); !errors.IsConflict(err) {
		t.Errorf("a stale update got %v, want a conflict", err)
	}
	must(t, c.Delete(ctx, object))
	for _, want := range []watch.EventType{watch.Modified, watch.Deleted} {
		select {
		case event := <-events.ResultChan():
			if got, ok := event.Object.(*corev1.ConfigMap); !ok || event.Type != want || got.Data["k"] != "v" {
				t.Fatalf("got %+v, want %s with the new data", event, want)
			}
		case <-time.After(time.Minute):
			t.Fatalf("no %s event", want)
		}
	}
}
