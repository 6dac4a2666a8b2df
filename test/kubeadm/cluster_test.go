package kubeadm

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

// upgradeFlags spare kubeadm the question, the add-ons and the checks that need a registry.
const upgradeFlags = " --yes --skip-phases=addon --ignore-preflight-errors=all"

func initOnEtcd(g *guest) string {
	g.run("tar -xf /dev/vdb")
	return g.initCluster(onEtcd, "")
}

func fill(g *guest) string {
	g.run("kubectl create namespace bulk",
		create("Secret", "bulk", "object", 1000)+" >secrets &",
		create("ConfigMap", "bulk", "object", 2000)+" >configmaps", "wait $!",
		g.sumOfBulk()+" >bulk.sum")
	g.expect("3000", "cat secrets configmaps | wc -l")
	return "3000 objects"
}

func moveToPlinth(g *guest) string {
	g.run(g.manualLine("install.md", "Container image", "images import"),
		"install dist/plinth-*-linux-amd64 /usr/local/bin/plinth",
		g.manual("migrating.md", "kubeadm with one node", 1))
	g.checkCluster(onPlinth)
	return "moved to Plinth"
}

// imageSettings are the manual's lines for the ClusterConfiguration.
func (g *guest) imageSettings() string { return g.manual("kubernetes.md", "Start a new cluster", 1) }

func upgrade(g *guest) string {
	_, settings, _ := strings.Cut(g.imageSettings(), "local:\n")
	// Without setsid, kubectl would wait for the terminal that carries the agent's commands.
	g.run(writeFile("image.yaml", settings), `sed -i 's/^/    /' image.yaml`,
		editor(`/^ +local:$/r /root/image.yaml`), "setsid --wait "+g.manual("migrating.md", "kubeadm upgrade", 1))
	// Only kubeadm's rewriting of the manifest takes this comment out again.
	g.run(`echo '# stale' >>/etc/kubernetes/manifests/etcd.yaml`)
	g.t.Log(g.run(`kubeadm upgrade apply "$(kubeadm version -o short)" --patches /etc/kubernetes/patches` + upgradeFlags))
	g.expect("0", "grep -c stale /etc/kubernetes/manifests/etcd.yaml || true")
	g.checkCluster(onPlinth)
	return "kubeadm upgrade kept it"
}

const backupSection = "Turn on the backup"

func turnOnBackup(g *guest) string {
	g.run("mkdir /mnt/backup", g.manual("kubernetes.md", backupSection, 1), g.manual("kubernetes.md", backupSection, 2))
	g.awaitBackup()
	g.awaitServer(onPlinth)
	g.t.Log(g.run(`VERSION=$(kubeadm version -o short)`,
		g.manual("kubernetes.md", backupSection, 4)+upgradeFlags+" --certificate-renewal=false"))
	g.run("grep ETCD_BACKUP_URL /etc/kubernetes/manifests/etcd.yaml")
	g.awaitServer(onPlinth)
	return "backup on"
}

// awaitBackup waits until the backup is sound, and holds every write made so far.
func (g *guest) awaitBackup() {
	g.t.Helper()
	revision := g.await(g.storeVariables(), `etcdctl get / -w fields | sed -n 's/^"Revision" : //p'`)
	g.t.Log(g.await("report=$("+g.manual("kubernetes.md", backupSection, 3)+`); echo "$report"`,
		`[ "$(grep -oP 'revisions \d+ to \K\d+' <<<"$report" | sort -n | tail -n 1)" -ge `+revision+" ]"))
}

func undo(g *guest) string {
	g.deploy("test")
	g.awaitPage("test")
	objects := func(namespace string) string {
		return `kubectl get configmaps,secrets,services,deployments -o custom-columns=:.kind,:.metadata.name,:.metadata.uid,:.data,:.spec.clusterIP -n ` + namespace
	}
	test, shop := g.run(objects("test")), g.run(objects("shop"))
	g.run("kubectl delete namespace test shop")
	g.t.Log(g.run(g.manual("undo.md", "A namespace", 1)))

	// With the history compacted, only the backup can bring back the second namespace.
	g.awaitBackup()
	g.run(g.storeVariables(), `etcdctl compact "$(etcdctl get / -w fields | sed -n 's/^"Revision" : //p')"`)
	g.t.Log(g.run(g.storeVariables(), g.manual("kubernetes.md", "Bring back a namespace", 1)))

	g.awaitPage("test")
	g.awaitPage("shop")
	g.expect(test, objects("test"))
	g.expect(shop, objects("shop"))
	return "namespaces undone from history and from the backup"
}

func restore(g *guest) string {
	const section = "Restore a lost data directory"
	g.run("kubectl -n bulk create configmap latest")
	g.awaitBackup()
	// The member is paused, so that it writes no new file meanwhile. The kubelet then starts it again.
	g.run(`member=$(pidof etcd)`, `kill -STOP $member`, `rm -r /var/lib/etcd/*`, `kill -9 $member`)
	g.t.Log(g.await(`grep -h 'plinth backup restore' /var/log/pods/*etcd*/*/*.log`))

	g.run(g.manual("kubernetes.md", section, 1))
	g.await(podStopped)
	g.t.Log(g.run(g.manual("kubernetes.md", section, 2)))
	g.checkCluster(onPlinth)
	g.expect("/registry/configmaps/bulk/latest", g.storeVariables(), "etcdctl get --keys-only /registry/configmaps/bulk/latest")
	return "data directory restored"
}

var acknowledgement = regexp.MustCompile(`configmap/(cut-[ab]-\d{5})`)

func cutPower(g *guest) string {
	// The writers print to the console, so that the host knows of their acknowledgements after the cut.
	for _, prefix := range []string{"cut-a", "cut-b"} {
		g.run(create("ConfigMap", "bulk", prefix, 20000) + " >/dev/console 2>&1 &")
	}
	for began := time.Now(); len(acknowledgement.FindAllString(g.printed(), -1)) < 300; time.Sleep(100 * time.Millisecond) {
		if time.Since(began) > patience {
			g.t.Fatal("too few writes were acknowledged")
		}
	}
	g.cutPower()
	acknowledged := acknowledgement.FindAllStringSubmatch(g.printed(), -1)

	g.boot()
	g.checkCluster(onPlinth)
	kept := strings.Fields(g.run("kubectl -n bulk get configmaps -o name"))
	for _, write := range acknowledged {
		if !slices.Contains(kept, write[0]) {
			g.t.Fatalf("%s was acknowledged, and is lost", write[1])
		}
	}
	g.awaitBackup()
	return fmt.Sprintf("power cut, all %d acknowledged writes kept", len(acknowledged))
}

func backToEtcd(g *guest) string {
	const section = "Back to etcd on one node"
	latest := `etcdctl get --prefix /registry/configmaps/bulk/cut- -w json | grep -o '"kvs":.*' | sha256sum`
	before := g.run(g.storeVariables(), latest)
	g.run(g.manual("migrating.md", section, 1))
	g.await(podStopped)
	g.run(g.manual("migrating.md", section, 2))
	g.checkCluster(onEtcd)
	g.expect(before, g.storeVariables(), latest)
	g.t.Logf("the controller manager was restarted %d times in this cluster's life", g.controllerRestarts())
	return "back on etcd"
}

func initOnPlinth(g *guest) string {
	g.removeCluster()
	return g.initCluster(onPlinth, g.imageSettings())
}
