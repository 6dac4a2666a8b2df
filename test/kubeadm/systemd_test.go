package kubeadm

const (
	mainPID = "systemctl show --value -p MainPID plinth"
	withTLS = "export ETCDCTL_ENDPOINTS=https://127.0.0.1:2379 ETCDCTL_CACERT=ca.crt ETCDCTL_CERT=root.crt ETCDCTL_KEY=root.key\n" + longTimeouts
)

func debianPackage(g *guest) string {
	command := func(words string) string { return g.manualLine("install.md", "Debian package", words) }
	g.removeCluster()
	g.run("rm /usr/local/bin/plinth", command("dpkg -i"))
	g.expect("0", mainPID)

	g.run(g.manual("setup.md", "1. Make the certificates", 1),
		`for file in {server,peer}.{crt,key}; do install -o plinth -m 600 a-$file /etc/plinth/$file; done`,
		`install -m 644 ca.crt peer-ca.crt /etc/plinth/`)
	g.run(editor("s/^#(.*-transport-security:|  )/\\1/\n/^[a-z]/s/http:/https:/"), command("sudoedit"), command("systemctl enable"))
	// No wait comes first, since systemctl must return only once the member serves.
	g.run(withTLS, "etcdctl put greeting hello")
	g.expect("plinth", "ps -o user= -p $("+mainPID+")")
	for _, port := range []struct{ call, certificate string }{
		{"https://127.0.0.1:2379/version --cacert ca.crt", "--cert root.crt --key root.key"},
		{"https://127.0.0.1:2380/version --cacert peer-ca.crt", "--cert b-peer.crt --key b-peer.key"},
	} {
		g.run("curl -fsS " + port.call + " " + port.certificate)
		g.expect("refused", "curl -fsS "+port.call+" || echo refused")
	}

	killed := g.run(mainPID)
	g.run("kill -9 " + killed)
	g.await("systemctl is-active plinth", `[ "$(`+mainPID+`)" != `+killed+" ]")
	g.expect("hello", withTLS, "etcdctl get --print-value-only greeting")

	// The unit's sandbox must let a backup through, once its directory is named.
	g.run("install -d -o plinth /mnt/plinth", "echo 'backup-url: file:///mnt/plinth' >>/etc/plinth/plinth.yaml",
		"mkdir /etc/systemd/system/plinth.service.d",
		writeFile("/etc/systemd/system/plinth.service.d/override.conf", "[Service]\nReadWritePaths=/mnt/plinth"),
		"systemctl daemon-reload", "systemctl restart plinth")
	g.await("plinth backup verify file:///mnt/plinth")

	g.expect(g.run(mainPID), command("dpkg -i")+" >&2", mainPID)
	g.run("dpkg --purge plinth", "test -d /var/lib/plinth/plinth")
	g.expect("0", mainPID)
	return "Debian package under systemd with TLS"
}

func etcdsUnit(g *guest) string {
	g.run(g.manualLine("install.md", "Debian package", "dpkg -i"),
		"useradd --system etcd", "install -d -o etcd -g etcd -m 700 /var/lib/etcd", "rm /root/back.db", longTimeouts,
		"cp testdata/etcd.service /etc/systemd/system/", "systemctl start etcd", "etcdctl put first etcd")
	g.expect(onEtcd, whichServer)

	g.run(g.manual("migrating.md", "systemd", 1), longTimeouts, "etcdctl put second Plinth")
	g.expect(onPlinth, whichServer)

	// The manual says to follow the steps for one node, without the manifests.
	g.run(writeFile("back.sh", g.manual("migrating.md", "Back to etcd on one node", 2)),
		"systemctl stop etcd", "source <(grep -v manifests back.sh)", g.manual("migrating.md", "Back to etcd under systemd", 1))
	g.expect(onEtcd, whichServer)
	g.expect("etcd\nPlinth", longTimeouts, "etcdctl get --print-value-only --from-key a")
	g.run("systemctl stop etcd")
	return "etcd's unit moved to Plinth and back"
}
