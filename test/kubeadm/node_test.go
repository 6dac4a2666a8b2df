package kubeadm

import (
	"fmt"
	"strings"
)

const (
	onEtcd   = "etcd"
	onPlinth = "Plinth"

	// Only Plinth has metrics of this name.
	whichServer = `metrics=$(curl -fsS -m 20 http://127.0.0.1:2381/metrics)
		if grep -q ^plinth_ <<<"$metrics"; then echo Plinth; else echo etcd; fi`
	// The guest can be too slow for the default of five seconds.
	longTimeouts = `etcdctl() { command etcdctl --dial-timeout=1m --command-timeout=2m "$@"; }`
	podStopped   = `running=$(crictl ps -q --name etcd); [ -z "$running" ]`
)

// storeVariables are those that point etcdctl and plinth at the node's member.
func (g *guest) storeVariables() string {
	return g.manual("kubernetes.md", "Reach the store from a node", 1) + "\n" + longTimeouts
}

// initCluster runs kubeadm init, with more settings for its ClusterConfiguration, and starts the workload.
// It returns how often the controller manager was restarted until then, and logs why.
func (g *guest) initCluster(server, settings string) string {
	g.run(writeFile("settings.yaml", settings), "mkdir -p /etc/kubernetes", "cp -r testdata/patches /etc/kubernetes/",
		`sed "s/KUBERNETES_VERSION/$(kubeadm version -o short)/" testdata/init.yaml >kubeadm.yaml`,
		`sed -E '/^(kind|apiVersion):/d' settings.yaml >>kubeadm.yaml`,
		g.manual("kubernetes.md", "Start a new cluster", 2))
	g.deploy("shop")
	g.awaitServer(server)
	g.awaitPage("shop")
	return fmt.Sprintf("kubeadm init on %s, with %d restarts of the controller manager", server, g.controllerRestarts())
}

// controllerRestarts counts the controller manager's lives that have ended, and logs the last line of each.
func (g *guest) controllerRestarts() int {
	lastLines := strings.Split(g.run(`cp -aln /var/log/pods/*controller-manager* /var/log/kept`,
		`tail -q -n 1 $(ls -tr /var/log/kept/*/*/*.log)`), "\n")
	ended := lastLines[:len(lastLines)-1]
	for _, line := range ended {
		g.t.Logf("a controller manager ended with: %s", line)
	}
	return len(ended)
}

// removeCluster leaves the guest as kubeadm found it, but for the images.
func (g *guest) removeCluster() {
	g.run(`systemctl stop kubelet`, `crictl rmp --all --force`, `kubeadm reset --force --skip-phases=preflight,remove-etcd-member`,
		`rm -rf /var/lib/etcd /var/lib/etcd.plinth /etc/kubernetes/patches /var/log/pods/* /var/log/kept/*`)
}

func (g *guest) deploy(namespace string) {
	g.run("kubectl create namespace "+namespace, "kubectl create -f testdata/workload.yaml -n "+namespace)
}

// awaitServer waits until the store is the given one, and the API server is ready on it.
func (g *guest) awaitServer(server string) {
	g.t.Helper()
	g.await(fmt.Sprintf(`[ "$(%s)" = %s ]`, whichServer, server),
		`curl -fsS -m 20 http://127.0.0.1:2381/readyz`, `curl -fsSk -m 20 https://10.0.0.1:6443/readyz`)
}

// awaitPage waits until the newest pod of a namespace's workload serves its page.
func (g *guest) awaitPage(namespace string) {
	g.t.Helper()
	g.await("kubectl rollout status deployment/web --timeout=2m -n "+namespace,
		`address=$(kubectl get pods --sort-by=.metadata.creationTimestamp -o 'jsonpath={.items[-1].status.podIP}' -n `+namespace+")",
		`[ "$(curl -fsS -m 10 "http://$address")" = "open for business" ]`)
}

// checkCluster requires that the given server holds the bulk objects unchanged, and that the cluster can replace a pod.
// That takes writes and watches by the controller manager, the scheduler and the kubelet.
func (g *guest) checkCluster(server string) {
	g.t.Helper()
	g.awaitServer(server)
	g.expect(g.run("cat bulk.sum"), g.sumOfBulk())
	// The runtime is asked too, since a stale cache in the API server would report the last rollout as this one.
	old := g.run("crictl ps -q --name web")
	g.run("kubectl -n shop rollout restart deployment/web")
	g.await("crictl ps -q --name web | grep -vxF '" + old + "'")
	g.awaitPage("shop")
}

// sumOfBulk returns the commands that hash the bulk objects with their revisions.
// They ask the store, since the API server's cache could hide a loss.
func (g *guest) sumOfBulk() string {
	return g.storeVariables() + `
		for kind in configmaps secrets; do etcdctl get --prefix /registry/$kind/bulk/object- -w json; done |
			grep -o '"kvs":.*' | sha256sum`
}

// create returns the command that makes numbered objects one by one, and prints the name of each that is acknowledged.
func create(kind, namespace, prefix string, count int) string {
	object := fmt.Sprintf(`{"apiVersion":"v1","kind":%q,"metadata":{"name":"%s-&"},"data":{"value":"%s000&"}}`, kind, prefix, strings.Repeat("A", 248))
	return fmt.Sprintf(`seq -f %%05g %d | sed 's/.*/%s/' | kubectl create --validate=false -o name -n %s -f -`, count, object, namespace)
}

// logState shows what a person would look at first after a failure.
func (g *guest) logState() {
	out, err := g.try(`set +e; exec 2>&1; crictl ps -a; tail -n 15 /var/log/pods/*etcd*/*/*.log | cut -c -400
		journalctl -n 20 --no-pager -u kubelet -u plinth -u etcd | cut -c -400`, patience/10)
	g.t.Logf("the guest's state:\n%s\n%v", out, err)
}
