package config

import (
	"cmp"
	"crypto/tls"
	"errors"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/types"

	"github.com/plinthdb/plinth/internal/host/certs"
	"github.com/plinthdb/plinth/internal/host/listen"
)

// parse reads a shell-like line, in which words that start with ETCD_ are variables.
func parse(line string) (*Config, error) {
	var args, environ []string
	for word := range strings.FieldsSeq(line) {
		if strings.HasPrefix(word, "ETCD_") {
			environ = append(environ, word)
		} else {
			args = append(args, word)
		}
	}
	return Parse(args, environ)
}

func mustParse(t *testing.T, line string) *Config {
	t.Helper()
	c, err := parse(line)
	if err != nil {
		t.Fatalf("%s: %v", line, err)
	}
	return c
}

func wantEqual[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func wantError(t *testing.T, input string, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("%s\ngot  %v\nwant an error with %q", input, err, text)
	}
}

func wantWarning(t *testing.T, c *Config, text string) {
	t.Helper()
	if !slices.ContainsFunc(c.Warnings, func(w string) bool { return strings.Contains(w, text) }) {
		t.Errorf("no warning with %q in %q", text, c.Warnings)
	}
}

func TestKubeadm(t *testing.T) {
	const common = `--advertise-client-urls=https://192.0.2.11:2379 --cert-file=/etc/kubernetes/pki/etcd/server.crt
		--client-cert-auth=true --data-dir=/var/lib/etcd --initial-advertise-peer-urls=https://192.0.2.11:2380
		--initial-cluster=instance=https://192.0.2.11:2380 --key-file=/etc/kubernetes/pki/etcd/server.key
		--listen-client-urls=https://127.0.0.1:2379,https://192.0.2.11:2379 --listen-metrics-urls=http://127.0.0.1:2381
		--listen-peer-urls=https://192.0.2.11:2380 --name=instance --peer-cert-file=/etc/kubernetes/pki/etcd/peer.crt
		--peer-client-cert-auth=true --peer-key-file=/etc/kubernetes/pki/etcd/peer.key
		--peer-trusted-ca-file=/etc/kubernetes/pki/etcd/ca.crt --snapshot-count=10000 --tls-min-version=TLS1.3
		--trusted-ca-file=/etc/kubernetes/pki/etcd/ca.crt `
	const pki = "/etc/kubernetes/pki/etcd/"
	client, peer := url.URL{Scheme: "https", Host: "192.0.2.11:2379"}, []url.URL{{Scheme: "https", Host: "192.0.2.11:2380"}}
	want := mustParse(t, "")
	want.Member = Local{Name: "instance", DataDir: "/var/lib/etcd"}
	want.Listen = Listen{
		Client:  []url.URL{{Scheme: "https", Host: "127.0.0.1:2379"}, client},
		Peer:    peer,
		Metrics: []url.URL{{Scheme: "http", Host: "127.0.0.1:2381"}},
	}
	want.Advertise = Advertise{Client: []url.URL{client}, Peer: peer}
	want.Cluster.Initial, want.Cluster.InitialGiven = types.URLsMap{"instance": peer}, true
	want.ClientTLS = certs.Settings{
		CertFile: pki + "server.crt", KeyFile: pki + "server.key", TrustedCAFile: pki + "ca.crt",
		ClientCertAuth: true, MinVersion: tls.VersionTLS13, ValidityYears: 1,
	}
	want.PeerTLS = want.ClientTLS
	want.PeerTLS.CertFile, want.PeerTLS.KeyFile = pki+"peer.crt", pki+"peer.key"
	want.Gates.InitialCorruptCheck = true
	want.History.WatchProgressInterval = 5 * time.Second

	wantEqual(t, mustParse(t, common+"--experimental-initial-corrupt-check=true --experimental-watch-progress-notify-interval=5s"), want)
	wantEqual(t, mustParse(t, common+"--feature-gates=InitialCorruptCheck=true --watch-progress-notify-interval=5s"), want)
	wantEqual(t, want.CheckBootstrap(t.Context()), nil)
}

func TestDefaults(t *testing.T) {
	c := mustParse(t, "")
	wantEqual(t, c.Member.DataDir, "default.etcd")
	wantEqual(t, c.Limits, Limits{MaxRequestBytes: 3 << 19, MaxTxnOps: 128, MaxConcurrentStreams: 1<<32 - 1, MaxConnections: 16384})
	wantEqual(t, c.Cluster, Cluster{
		Initial: types.URLsMap{"default": {{Scheme: "http", Host: "localhost:2380"}}}, Token: "etcd-cluster",
		Heartbeat: 100 * time.Millisecond, ElectionTimeout: time.Second, StrictReconfig: true, SelfRepair: true, MaxLearners: 1,
	})
	wantEqual(t, mustParse(t, `--name= --snapshot-count=0 --snapshot-catchup-entries=0 --auth-token-ttl=0 --bcrypt-cost=0
		--watch-progress-notify-interval=0 --warning-apply-duration=0 --warning-unary-request-duration=0 --cors=
		--host-whitelist= --discovery-dial-timeout=0 --discovery-request-timeout=0 --discovery-keepalive-time=0 --discovery-keepalive-timeout=0
		--max-concurrent-streams=0 --self-signed-cert-validity=0 --enable-v2=false --proxy=off ETCD_DATA_DIR=`), c)
}

func TestSpellings(t *testing.T) {
	want := mustParse(t, "--name=a --max-learners=3 --enable-pprof=true")
	wantEqual(t, want.Member.DataDir, "a.etcd")
	wantEqual(t, want.Cluster.Initial.String(), "a=http://localhost:2380")
	wantEqual(t, mustParse(t, "-name b -name a -experimental-max-learners 3 -enable-pprof --"), want)
	wantEqual(t, mustParse(t, "ETCD_NAME=a ETCD_EXPERIMENTAL_MAX_LEARNERS=3 ETCD_ENABLE_PPROF=1"), want)
	fromWindows, err := Parse([]string{"--enable-pprof\r"}, []string{"ETCD_NAME=a\r", "ETCD_MAX_LEARNERS= 3\r", "ETCD_WAL_DIR=\r", "PATH=/bin"})
	wantEqual(t, err, nil)
	wantEqual(t, fromWindows, want)
}

func TestDerivedValues(t *testing.T) {
	wantEqual(t, mustParse(t, "--auto-compaction-retention=2").History.RetainPeriod, 2*time.Hour)
	wantEqual(t, mustParse(t, "--auto-compaction-retention=5m").History.RetainPeriod, 5*time.Minute)
	h := mustParse(t, "--auto-compaction-retention=2 --auto-compaction-mode=revision").History
	wantEqual(t, [2]int64{h.RetainRevisions, int64(h.RetainPeriod)}, [2]int64{2, 0})
	wantEqual(t, mustParse(t, "--quota-backend-bytes -1").Limits.QuotaBytes, -1)
	wantEqual(t, mustParse(t, "--feature-gates=CompactHashCheck=false,AllAlpha=true").Gates, Gates{InitialCorruptCheck: true, SetMemberLocalAddr: true})

	c := mustParse(t, "--discovery-endpoints=a:1,b:1 --discovery-token=t --discovery-user=u:p:q --discovery-cacert=ca")
	d := c.Discovery
	wantEqual(t, []any{len(c.Cluster.Initial), d.Client.Username, d.Client.Password, d.InsecureTransport}, []any{0, "u", "p:q", false})

	c = mustParse(t, "--initial-cluster=b=http://b:2,a=http://a:1,b=http://b:1")
	wantEqual(t, c.Cluster.Initial, types.URLsMap{
		"a": {{Scheme: "http", Host: "a:1"}},
		"b": {{Scheme: "http", Host: "b:1"}, {Scheme: "http", Host: "b:2"}},
	})

	const advertise = "--initial-advertise-peer-urls=http://127.0.0.1:1,http://192.0.2.1:1 "
	wantEqual(t, mustParse(t, advertise).PeerLocalAddr().IsValid(), false)
	wantEqual(t, mustParse(t, advertise+"--feature-gates=SetMemberLocalAddr=true").PeerLocalAddr().String(), "192.0.2.1")

	for text, want := range map[string]string{
		"unix://a.sock:1": "unix a.sock:1", "unix:///run/a": "unix /run/a", "unix:a": "unix a", "http://[::1]:1": "tcp [::1]:1",
	} {
		network, address := listen.Address(mustParse(t, "--listen-peer-urls="+text).Listen.Peer[0])
		wantEqual(t, network+" "+address, want)
	}
}

func TestHelpAndVersion(t *testing.T) {
	for line, want := range map[string]error{"-h": ErrHelp, "--name a --help": ErrHelp, "--version": ErrVersion, "--version=false": nil} {
		_, err := parse(line)
		wantEqual(t, err, want)
	}
}

func TestUsageErrors(t *testing.T) {
	for line, want := range map[string]string{
		"--datadir=x":                         "not defined: -datadir; did you mean --data-dir?",
		"--listen_client_url=x":               "did you mean --listen-client-urls?",
		"--experimental-snapshot-count=1":     "did you mean --snapshot-count?",
		"--quota=1":                           "did you mean --quota-backend-bytes?",
		"--zzz":                               "see --help",
		"--name":                              "needs an argument",
		"--name --client-cert-auth":           "needs an argument",
		"--client-cert-auth true":             "write --client-cert-auth=true",
		"grpc-proxy start":                    `"grpc-proxy" is not a valid flag`,
		"--v2-deprecation=not-yet":            `invalid value "not-yet" for flag -v2-deprecation: invalid value "not-yet"`,
		"--heartbeat-interval=100ms":          "in units of 1ms",
		"--quota-backend-bytes=8GB":           "whole number",
		"--quota-backend-bytes=1.5":           "whole number",
		"--max-concurrent-streams=4294967296": "whole number",
		"--snapshot-count=-1":                 "whole number",
		"--corrupt-check-time=5":              "want a duration",
		"--listen-peer-urls=127.0.0.1:2380":   "want URLs such as",
		"--listen-peer-urls=http://[::]:1e3":  "invalid port",
		"--listen-peer-urls=http://a:65536":   "needs a port",
		"--listen-peer-urls=unix://":          "names no socket",
		"--cipher-suites=ROT13":               "ROT13",
		"--cors=example.com":                  "not an origin",
		"--feature-gates=CompactHashCheck":    "Gate=true",

		"--max-learners=1 --experimental-max-learners=2": "the same setting",
	} {
		_, err := parse(line)
		wantError(t, line, err, want)
		if _, ok := errors.AsType[*UsageError](err); !ok {
			t.Errorf("%s: not a usage error", line)
		}
	}
}

func TestContradictions(t *testing.T) {
	const clients = "--advertise-client-urls=http://a:1 --listen-client-urls="
	for _, tc := range [][2]string{
		{"--name=a ETCD_NAME=b", "conflicting environment variable ETCD_NAME"},
		{"ETCD_MAX_TXN_OPS=many", `invalid value "many" for ETCD_MAX_TXN_OPS`},
		{"--listen-client-urls=http://127.0.0.1:1", "--advertise-client-urls is required"},
		{"--listen-peer-urls=", "must not be empty"},
		{clients + "http://example.com:1", "expected IP in URL for binding"},
		{"--listen-client-http-urls=http://localhost:2379", "is in both"},
		{"--advertise-client-urls=http://:1", "host:port"},
		{"--heartbeat-interval=0", "must be >0"},
		{"--heartbeat-interval=201", "at least 5 times"},
		{"--election-timeout=50001", "too long"},
		{"--discovery-srv=a --initial-cluster=a=http://a:1", "multiple discovery or bootstrap flags"},
		{"--discovery-token=t", "both --discovery-token and --discovery-endpoints"},
		{clients + "https://127.0.0.1:1", "(--cert-file, --key-file) must be provided for client url https://127.0.0.1:1"},
		{"--listen-peer-urls=unixs://a", "(--peer-cert-file, --peer-key-file) must be provided for peer url"},
		{"--listen-metrics-urls=https://127.0.0.1:1", "must be provided for metrics secure url"},
		{clients + "http://0.0.0.0:1 --client-cert-auth", "would protect nothing"},
		{"--peer-cert-file=a", "peer TLS: cert-file and key-file"},
		{clients + "https://127.0.0.1:1 --auto-tls --client-crl-file=a", "nobody is asked for a certificate"},
		{"--listen-peer-urls=https://127.0.0.1:1 --peer-auto-tls --peer-client-cert-auth", "no CA vouches"},
		{"--tls-min-version=TLS1.3 --tls-max-version=TLS1.2", "greater than"},
		{"--tls-min-version=TLS1.3 --cipher-suites=TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", "only TLS1.3"},
		{"--auth-token=jtw", "--auth-token must be"},
		{"--auto-compaction-mode=revision --auto-compaction-retention=many", "number of revisions"},
		{"--auto-compaction-retention=99999999999", "number of hours"},
		{"--wal-failover-dir=default.etcd/", "a directory of its own"},
		{"--enable-log-rotation", "single file path"},
	} {
		_, err := parse(tc[0])
		wantError(t, tc[0], err, tc[1])
		if _, ok := errors.AsType[*UsageError](err); ok {
			t.Errorf("%s: is a usage error", tc[0])
		}
	}
}

func TestNoPortIsOpenBesideACA(t *testing.T) {
	for _, p := range []string{"", "peer-"} {
		listen := "--advertise-client-urls=http://a:1 --listen-" + cmp.Or(p, "client-") + "urls="
		served := " --" + p + "cert-file=c --" + p + "key-file=k "
		ca, auth := "--"+p+"trusted-ca-file=ca ", "--"+p+"client-cert-auth "
		for line, want := range map[string]string{
			"http://0.0.0.0:1" + served + ca:                                                            "can reach",
			"http://:1" + served + ca:                                                                   "can reach",
			"https://127.0.0.1:1,http://[::]:2" + served + ca + auth:                                    "can reach",
			"https://192.0.2.1:1,http://192.0.2.1:2" + served + ca:                                      "http://192.0.2.1:2",
			"https://127.0.0.1:1" + served + auth:                                                       "needs --" + p + "trusted-ca-file",
			"https://0.0.0.0:1,http://127.0.0.1:2,unix://s" + served + ca:                               "",
			"https://0.0.0.0:1,http://[::1]:2" + served + ca + "--listen-metrics-urls=http://0.0.0.0:3": "",
			"http://0.0.0.0:1" + served:                                                                 "",
		} {
			if _, err := parse(listen + line); err != nil || want != "" {
				wantError(t, p+line, err, cmp.Or(want, "no error"))
			}
		}
	}
	_, err := parse("--listen-client-http-urls=http://0.0.0.0:1 --trusted-ca-file=ca")
	wantError(t, "a plain HTTP port", err, "can reach")
}

func TestWarnings(t *testing.T) {
	for line, want := range map[string]string{
		"--unsafe-no-fsync":                                    "Plinth always syncs",
		"--max-snapshots=10":                                   "--max-snapshots is deprecated in 3.6 and will be decommissioned in 3.8",
		"--vv":                                                 "--vv has no effect",
		"--feature-gates=LeaseCheckpoint=true":                 "LeaseCheckpoint has no effect",
		"--watch-progress-notify-interval=1ms":                 "minimum of 100ms",
		"--client-cert-auth":                                   "http://localhost:2379 has no TLS",
		"--listen-peer-urls=http://0.0.0.0:1":                  "set --initial-advertise-peer-urls",
		"--peer-auto-tls --peer-cert-file=a --peer-key-file=b": "ignoring peer auto TLS",
	} {
		wantWarning(t, mustParse(t, line), want)
	}
}

func TestSecretsStayHidden(t *testing.T) {
	args := strings.Fields("plinth --discovery-password hunter2 -discovery-user=u:hunter2 --name a --cors=http://u:hunter2@a")
	wantEqual(t, strings.Join(Redact(args), " "), "plinth --discovery-password REDACTED -discovery-user=REDACTED --name a --cors=http://REDACTED@a")
	wantEqual(t, args[2], "hunter2")
	for _, line := range []string{
		"--discovery-pasword=hunter2", "--discovery-password=my hunter2", "--discovery=http://a/hunter2",
		"--listen-peer-urls=http://u:hunter2@a:1", "--listen-peer-urls=http://u:hunter2@a",
	} {
		if _, err := parse(line); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v", line, err)
		}
	}
	wantEqual(t, mustParse(t, "ETCD_ROOT_PASSWORD=hunter2").Warnings, []string{"unrecognized environment variable ETCD_ROOT_PASSWORD"})
}

func TestZeroKeepaliveSelectsBothDefaults(t *testing.T) {
	for _, line := range []string{
		"--grpc-keepalive-interval=0 --grpc-keepalive-timeout=1s",
		"--grpc-keepalive-interval=1s --grpc-keepalive-timeout=0",
	} {
		c := mustParse(t, line)
		wantEqual(t, c.Keepalive, Keepalive{MinTime: 5 * time.Second})
		wantWarning(t, c, "does not turn pings off")
	}
	c := mustParse(t, "--grpc-keepalive-interval=1s --grpc-keepalive-timeout=2s")
	wantEqual(t, c.Keepalive, Keepalive{5 * time.Second, time.Second, 2 * time.Second})
	wantEqual(t, c.Warnings, nil)
}

func TestFlagsWithoutEffectSaySo(t *testing.T) {
	file := writeFile(t, "socket-options: {reuse-address: true}\nclient-transport-security: {client-cert-file: a, client-key-file: b}\n")
	for _, line := range []string{"--socket-reuse-address --client-cert-file=a --client-key-file=b", "--config-file=" + file} {
		c := mustParse(t, line)
		for _, name := range []string{"socket-reuse-address", "client-cert-file", "client-key-file"} {
			wantWarning(t, c, "--"+name+" has no effect")
		}
	}
	c := mustParse(t, "--peer-client-cert-file=a --peer-client-key-file=b")
	wantEqual(t, []string{c.PeerTLS.ClientCertFile, c.PeerTLS.ClientKeyFile}, []string{"a", "b"})
	wantEqual(t, c.Warnings, nil)
}
