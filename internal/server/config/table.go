package config

import (
	"math"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/types"

	"github.com/plinthdb/plinth/internal/host/certs"
	"github.com/plinthdb/plinth/internal/host/logging"
	"github.com/plinthdb/plinth/internal/host/tracing"
)

// An option is one setting, under all its names.
type option struct {
	name   string // of the flag, without dashes
	value  value
	def    string // as it would be typed
	help   string // for an ignored option, completes the sentence "--name ..."
	traits trait
	key    string // in the file, with a dot for each level of nesting
	notice string // etcd's words for the log, in place of help

	harm   harm      // of not obeying it; empty if that is always safe
	spared exemption // may be nil
}

type trait uint8

const (
	experimental  trait = 1 << iota // 3.5 and 3.6 spell it with "experimental-" in front
	secret                          // its value is never shown
	zeroIsDefault                   // as in etcd, a zero or empty value selects the default
	ignored                         // accepted, with a warning unless at its default
	hidden                          // left out of the help and the manual
	lenient                         // as in etcd, an invalid value is no error by itself
	preset                          // units and images export its variable unasked, so that yields to the file's own value
)

const experimentalPrefix = "experimental-"

func opt(name string, v value, def, help string) option {
	return option{name: name, value: v, def: def, help: help, key: name}
}

func (o option) is(t trait) option    { o.traits |= t; return o }
func (o option) at(key string) option { o.key = key; return o }
func (o option) has(t trait) bool     { return o.traits&t != 0 }

func (o option) risks(h harm) option       { o.harm = h; return o }
func (o option) unless(e exemption) option { o.spared = e; return o }
func (o option) logged(text string) option { o.notice = text; return o }

func (o option) set(text string) error {
	err := o.value.set(text)
	if err == nil && o.has(zeroIsDefault) && o.value.isZero() {
		return o.value.set(o.def)
	}
	return err
}

// spellings returns the names of o's flag, the current one first.
func (o option) spellings() []string {
	if o.has(experimental) {
		return []string{o.name, experimentalPrefix + o.name}
	}
	return []string{o.name}
}

func variable(flag string) string {
	return "ETCD_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// A group is one section of the help. Its options share its traits.
type group struct {
	title   string
	options []option
}

func section(title string, shared trait, options ...option) group {
	for i := range options {
		options[i].traits |= shared
	}
	return group{title, options}
}

const defaultName = "default"

// table returns every option, each bound to its field of d.
func table(d *draft) []group {
	client, peer := sideOf((*Config).clientSide), sideOf((*Config).peerSide)
	return []group{
		section("Member", 0,
			opt("name", text(&d.Member.Name), defaultName, "Name of this member, unique in its cluster.").is(zeroIsDefault|preset).
				risks(otherIdentity).unless(nameIsOnlyALabel),
			opt("data-dir", path(&d.Member.DataDir), "", "Directory for the data. If empty, `NAME.etcd`.").is(preset).
				risks(otherDirectory).unless(sameFile(func(c *Config) string { return c.Member.DataDir })),
			opt("wal-dir", path(&d.Member.WALDir), "", "Directory for the write-ahead log, if it is to be outside the data directory.").
				risks(otherDirectory).unless(sameWALDir),
			opt("wal-failover-dir", path(&d.Member.WALFailoverDir), "", "Directory on a second disk that takes the log while the first disk stalls. Plinth only.").
				risks(lessDurable).unless(sameFile(func(c *Config) string { return c.Member.WALFailoverDir })),
			opt("memory-mlock", boolean(&d.Member.LockMemory), "false", "Lock the program's code in memory, so that no request waits for a page of it. The heap is not locked: run without swap.").is(experimental),
			opt("config-file", path(&d.File), "", "YAML file to read instead of all other flags and variables.").at("").
				risks(otherSettings).unless(sameFile(func(c *Config) string { return c.File })),
		),
		section("Listeners", 0,
			opt("listen-client-urls", urls(&d.Listen.Client), "http://localhost:2379", "Where to serve clients. Schemes: http, https, unix, unixs.").
				risks(openPort).unless(noWider(func(c *Config) types.URLs { return c.Listen.Client })),
			opt("listen-client-http-urls", urls(&d.Listen.ClientHTTP), "", "Where to serve clients' HTTP requests. If set, the client URLs serve only gRPC.").
				risks(openPort).unless(noWider(func(c *Config) types.URLs { return c.Listen.ClientHTTP })),
			opt("listen-peer-urls", urls(&d.Listen.Peer), "http://localhost:2380", "Where to serve other members.").
				risks(openPort).unless(noWider(func(c *Config) types.URLs { return c.Listen.Peer })),
			opt("listen-metrics-urls", urls(&d.Listen.Metrics), "", "Where else to serve metrics and health checks.").
				risks(openPort).unless(noWider(func(c *Config) types.URLs { return c.Listen.Metrics })),
			opt("advertise-client-urls", urls(&d.Advertise.Client), "http://localhost:2379", "URLs by which clients reach this member. Required with `--listen-client-urls`."),
			opt("initial-advertise-peer-urls", urls(&d.Advertise.Peer), "http://localhost:2380", "URLs by which other members reach this one.").
				risks(otherFounding).unless(samePeerURLs),
			opt("socket-reuse-port", boolean(&d.Listen.ReusePort), "false", "Set SO_REUSEPORT on listeners.").at("socket-options.reuse-port"),
		),
		section("Cluster", 0,
			opt("initial-cluster", bind(kindList, &d.Cluster.Initial, parsePeers), "", "The members at first start, as `name=URL,...`. If empty, this member alone.").is(lenient).
				risks(otherFounding).unless(sameFounders),
			opt("initial-cluster-state", choice(&d.Cluster.Existing, map[string]bool{"new": false, "existing": true}), "new", "`new` founds a cluster; `existing` joins one to which this member was added.").risks(otherFounding),
			opt("initial-cluster-token", text(&d.Cluster.Token), "etcd-cluster", "Keeps the IDs of otherwise equal clusters apart.").is(secret).risks(otherFounding),
			opt("force-new-cluster", boolean(&d.Cluster.ForceNew), "false", "Keep the data but forget all other members. For recovery from a lost quorum.").risks(otherMembers),
			opt("heartbeat-interval", count(&d.Cluster.Heartbeat, time.Millisecond), "100", "Milliseconds between the leader's heartbeats."),
			opt("election-timeout", count(&d.Cluster.ElectionTimeout, time.Millisecond), "1000", "Milliseconds without a leader before an election: from five heartbeats to 50000."),
			opt("strict-reconfig-check", boolean(&d.Cluster.StrictReconfig), "true", "Refuse a change of members that would lose the quorum."),
			opt("max-learners", number(&d.Cluster.MaxLearners, 0, math.MaxInt32), "1", "Most learners in the cluster at once.").is(experimental),
			opt("self-repair", boolean(&d.Cluster.SelfRepair), "true", "Let a member whose files are damaged or lost get them back from its peers, and help them to do the same. Plinth only."),
			opt("raise-cluster-version", boolean(&d.Cluster.RaiseVersion), "false", "Let the version of an imported or joined cluster rise to its lowest member's. Otherwise it is held. Plinth only."),
		),
		section("Client TLS", 0, append(tlsOptions(&d.ClientTLS, client, "", "client-transport-security.", "clients"),
			opt("client-crl-file", path(&d.ClientTLS.CRLFile), "", "Revocation list for clients' certificates, DER or PEM.").at("client-transport-security.crl-file").
				risks(openPort).unless(client.sameFile(func(s *certs.Settings) string { return s.CRLFile })),
			opt("client-cert-allowed-cn", list(&d.ClientTLS.AllowedCNs), "", "Admit only certificates with one of these common names. etcd has this only in the file.").at("client-transport-security.allowed-cn").
				risks(openPort).unless(client.admitsNoMore(func(s *certs.Settings) []string { return s.AllowedCNs })),
			opt("client-cert-allowed-hostname", list(&d.ClientTLS.AllowedHostnames), "", "Admit only certificates valid for one of these hosts.").at("client-transport-security.allowed-hostname").
				risks(openPort).unless(client.admitsNoMore(func(s *certs.Settings) []string { return s.AllowedHostnames })),
		)...),
		section("Peer TLS", 0, append(tlsOptions(&d.PeerTLS, peer, "peer-", "peer-transport-security.", "peers"),
			opt("peer-client-cert-file", path(&d.PeerTLS.ClientCertFile), "", "Certificate shown instead of `--peer-cert-file` when this member dials.").at("peer-transport-security.client-cert-file"),
			opt("peer-client-key-file", path(&d.PeerTLS.ClientKeyFile), "", "Its private key.").at("peer-transport-security.client-key-file"),
			opt("peer-crl-file", path(&d.PeerTLS.CRLFile), "", "Revocation list for peers' certificates, DER or PEM.").at("peer-transport-security.crl-file").
				risks(openPort).unless(peer.sameFile(func(s *certs.Settings) string { return s.CRLFile })),
			opt("peer-cert-allowed-cn", list(&d.PeerTLS.AllowedCNs), "", "Admit only certificates with one of these common names.").at("peer-transport-security.allowed-cn").
				risks(openPort).unless(peer.admitsNoMore(func(s *certs.Settings) []string { return s.AllowedCNs })),
			opt("peer-cert-allowed-hostname", list(&d.PeerTLS.AllowedHostnames), "", "Admit only certificates valid for one of these hosts.").at("peer-transport-security.allowed-hostname").
				risks(openPort).unless(peer.admitsNoMore(func(s *certs.Settings) []string { return s.AllowedHostnames })),
			opt("peer-skip-client-san-verification", boolean(&d.PeerTLS.SkipClientSAN), "false", "Let a peer connect from an address that its certificate does not name.").is(experimental).at("peer-transport-security.skip-client-san-verification"),
		)...),
		section("TLS for both", 0,
			opt("cipher-suites", bind(kindList, &d.bothTLS.CipherSuites, parseCipherSuites), "", "Cipher suites for TLS 1.2, by their IANA names. If empty, Go's defaults.").
				risks(openPort).unless(noOtherCiphers),
			opt("tls-min-version", tlsVersion(&d.bothTLS.MinVersion), "TLS1.2", "`TLS1.2` or `TLS1.3`.").is(zeroIsDefault).risks(openPort),
			opt("tls-max-version", tlsVersion(&d.bothTLS.MaxVersion), "", "`TLS1.2` or `TLS1.3`. If empty, the newest."),
			opt("self-signed-cert-validity", number(&d.bothTLS.ValidityYears, 0, 1000), "1", "Years for which a self-signed certificate is valid.").is(zeroIsDefault),
		),
		section("Access", 0,
			opt("auth-token", text(&d.Auth.Token), "simple", "`simple`, or `jwt,pub-key=PATH,priv-key=PATH,sign-method=METHOD,ttl=DURATION`.").risks(openPort),
			opt("auth-token-ttl", count(&d.Auth.TokenTTL, time.Second), "300", "Seconds for which an unused simple token stays valid.").is(zeroIsDefault).
				risks(openPort).unless(func(asked, got *Config) bool { return got.Auth.TokenTTL <= asked.Auth.TokenTTL }),
			opt("bcrypt-cost", bind(kindNumber, &d.Auth.BcryptCost, parseBcryptCost), "10", "Cost of password hashes, from 4 to 31.").is(zeroIsDefault|lenient),
			opt("cors", bind(kindList, &d.HTTP.CORS, parseOrigins), "", "Other sites whose pages may call from a browser, as origins. `*` allows all.").
				risks(openPort).unless(allowsNoMore(func(c *Config) []string { return c.HTTP.CORS })),
			opt("host-whitelist", list(&d.HTTP.Hosts), "", "Host names accepted in HTTP requests without TLS, beside the member's own. `*` allows all.").
				risks(openPort).unless(allowsNoMore(func(c *Config) []string { return c.HTTP.Hosts })),
			opt("enable-grpc-gateway", boolean(&d.HTTP.Gateway), "true", "Serve the API as JSON under `/v3/`.").risks(openPort),
		),
		section("Limits", 0,
			opt("quota-backend-bytes", number(&d.Limits.QuotaBytes, math.MinInt64, math.MaxInt64), "0", "Stored bytes past which writes are refused. With 0 or a negative number, only the disk and the memory for the index limit the store."),
			opt("backlog-bytes", number(&d.Limits.BacklogBytes, 0, math.MaxInt64), "0", "Bytes that a member may hold in memory ahead of a stalled disk. 0 derives it from memory. Plinth only."),
			opt("max-request-bytes", number(&d.Limits.MaxRequestBytes, 0, math.MaxInt32), "1572864", "Size of the largest request.").is(zeroIsDefault),
			opt("max-txn-ops", number(&d.Limits.MaxTxnOps, 0, math.MaxInt), "128", "Most operations in a transaction.").is(zeroIsDefault),
			opt("max-concurrent-streams", number(&d.Limits.MaxConcurrentStreams, 0, math.MaxUint32), "4294967295", "Most open streams on one client connection. The default stands for one to each 64 KiB of memory, from 1024 to 32768.").is(zeroIsDefault),
			opt("max-connections", number(&d.Limits.MaxConnections, 1, math.MaxInt32), "16384", "Most client connections at once. Plinth only."),
			opt("grpc-keepalive-min-time", duration(&d.Keepalive.MinTime), "5s", "Shortest time allowed between a client's pings. As in etcd, 0 means 5m."),
			opt("grpc-keepalive-interval", duration(&d.Keepalive.Interval), "2h", "Idle time after which the server pings a client. As in etcd, 0 here or in the timeout selects the defaults of both."),
			opt("grpc-keepalive-timeout", duration(&d.Keepalive.Timeout), "20s", "How long a ping may go unanswered."),
		),
		section("History", 0,
			opt("auto-compaction-mode", choice(&d.byRevision, map[string]bool{"": false, "periodic": false, "revision": true}), "periodic", "`periodic` keeps a span of time; `revision` keeps a number of revisions."),
			opt("auto-compaction-retention", text(&d.retention), "0", "How much to keep: a duration or a number of hours, or a number of revisions. 0 keeps everything."),
			opt("watch-progress-notify-interval", duration(&d.History.WatchProgressInterval), "10m", "Time between progress notices to idle watches that ask for them; at least 100ms.").is(experimental|zeroIsDefault),
			opt("snapshot-count", number(&d.History.SnapshotCount, 0, math.MaxUint64), "10000", "Log entries after which, at the latest, state is flushed and the log is cut.").is(zeroIsDefault),
			opt("snapshot-catchup-entries", number(&d.History.CatchupEntries, 0, math.MaxUint64), "5000", "Log entries kept for slow followers.").is(experimental|zeroIsDefault),
		),
		section("Backup", 0, backupOptions(&d.Backup)...),
		section("Checks and gates", 0,
			opt("feature-gates", gates(d), "", "`Gate=true,...`. `InitialCorruptCheck` compares data with the peers' at start; `CompactHashCheck` does so after compactions; `SetMemberLocalAddr` dials peers from the advertised address. etcd's other gates are accepted and have no effect."),
			opt("experimental-initial-corrupt-check", boolean(&d.Gates.InitialCorruptCheck), "false", "Older spelling of the gate `InitialCorruptCheck`."),
			opt("experimental-compact-hash-check-enabled", boolean(&d.Gates.CompactHashCheck), "false", "Older spelling of the gate `CompactHashCheck`."),
			opt("corrupt-check-time", duration(&d.Checks.CorruptInterval), "0s", "Time between the leader's comparisons of all members' data. 0 turns them off.").is(experimental),
			opt("compact-hash-check-time", duration(&d.Checks.CompactHashInterval), "1m", "Time between the comparisons of `CompactHashCheck`.").is(experimental),
		),
		section("Logs and metrics", 0,
			opt("log-level", bind(kindText, &d.Logging.Level, logging.ParseLevel), "info", "`debug`, `info`, `warn`, `error`, `panic` or `fatal`."),
			opt("log-format", choice(&d.Logging.Console, map[string]bool{"": false, "json": false, "console": true}), "json", "`json` or `console`."),
			opt("log-outputs", list(&d.Logging.Outputs), "default", "Any of `stderr` (also called `default`), `stdout`, `systemd/journal` and file paths."),
			opt("enable-log-rotation", boolean(&d.Logging.Rotate), "false", "Rotate the one file among the log outputs."),
			opt("log-rotation-config-json", bind(kindText, &d.Logging.Rotation, parseRotation), `{"maxsize":100}`, "Keys: `maxsize` (megabytes), `maxage` (days), `maxbackups`, `localtime`, `compress`."),
			opt("warning-apply-duration", duration(&d.Slow.Apply), "100ms", "Log a request that takes longer to apply.").is(experimental|zeroIsDefault),
			opt("warning-unary-request-duration", duration(&d.Slow.Unary), "300ms", "Log a call that takes longer to answer.").is(experimental|zeroIsDefault),
			opt("metrics", choice(&d.HTTP.ExtensiveMetrics, map[string]bool{"": false, "basic": false, "extensive": true}), "basic", "`basic`, or `extensive` to add histograms of gRPC calls.").is(lenient),
			opt("enable-pprof", boolean(&d.HTTP.Pprof), "false", "Serve profiles under `/debug/pprof/` on the client URLs."),
		),
		section("Tracing", experimental,
			opt("enable-distributed-tracing", boolean(&d.Tracing.Enabled), "false", "Send OpenTelemetry spans of gRPC calls to a collector."),
			opt("distributed-tracing-address", text(&d.Tracing.Address), "localhost:4317", "Where the collector takes OTLP over gRPC, without TLS.").is(zeroIsDefault),
			opt("distributed-tracing-service-name", text(&d.Tracing.ServiceName), "etcd", "The spans' `service.name`.").is(zeroIsDefault),
			opt("distributed-tracing-instance-id", text(&d.Tracing.InstanceID), "", "The spans' `service.instance.id`. Give each member its own."),
			opt("distributed-tracing-sampling-rate", number(&d.Tracing.PerMillion, 0, tracing.Million), "0", "Calls per million to trace, of those that come without a trace. For the others, the caller decides.").is(lenient),
		),
		section("Discovery", 0, discoveryOptions(&d.Discovery)...),
		section("Accepted without effect", ignored, ignoredOptions()...),
	}
}

// tlsOptions returns the options that clients and peers spell alike.
func tlsOptions(s *certs.Settings, side sideOf, flagPrefix, keyPrefix, who string) []option {
	options := []option{
		opt("cert-file", path(&s.CertFile), "", "Certificate shown to "+who+".").unless(side.hasCertificate),
		opt("key-file", path(&s.KeyFile), "", "Its private key.").unless(side.hasCertificate),
		opt("trusted-ca-file", path(&s.TrustedCAFile), "", "CA bundle. If set, "+who+" must show a certificate that it vouches for.").
			unless(side.sameFile(func(s *certs.Settings) string { return s.TrustedCAFile })),
		opt("client-cert-auth", boolean(&s.ClientCertAuth), "false", "Authenticate "+who+" by their certificates. Needs the CA bundle.").unless(side.checksCallers),
		opt("auto-tls", boolean(&s.AutoTLS), "false", "If no certificate is given, make a self-signed one.").unless(side.hasCertificate),
	}
	for i, o := range options {
		options[i].name, options[i].key, options[i].harm = flagPrefix+o.name, keyPrefix+o.name, openPort
	}
	return options
}

func discoveryOptions(d *Discovery) []option {
	const client = "discovery-config.client."
	return []option{
		opt("discovery-srv", text(&d.SRVDomain), "", "Domain whose SRV records list the initial cluster.").risks(otherFounding),
		opt("discovery-srv-name", text(&d.SRVName), "", "Suffix of the SRV service name.").risks(otherFounding),
		opt("discovery-endpoints", list(&d.Client.Endpoints), "", "Endpoints of the cluster at which new members meet.").at(client + "endpoints").risks(otherFounding),
		opt("discovery-token", text(&d.Token), "", "Name under which they meet.").is(secret).at("discovery-config.token").risks(otherFounding),
		opt("discovery-dial-timeout", duration(&d.Client.DialTimeout), "2s", "Time allowed to connect to it.").is(zeroIsDefault).at(client + "dial-timeout"),
		opt("discovery-request-timeout", duration(&d.RequestTimeout), "5s", "Time allowed for a request.").is(zeroIsDefault).at(client + "request-timeout"),
		opt("discovery-keepalive-time", duration(&d.Client.DialKeepAliveTime), "2s", "Time between pings.").is(zeroIsDefault).at(client + "keepalive-time"),
		opt("discovery-keepalive-timeout", duration(&d.Client.DialKeepAliveTimeout), "6s", "How long a ping may go unanswered.").is(zeroIsDefault).at(client + "keepalive-timeout"),
		opt("discovery-insecure-transport", boolean(&d.InsecureTransport), "true", "Connect without TLS, unless one of the next four is set.").at(client + "secure.insecure-transport").
			risks(otherFounding).unless(noDiscoveryService),
		opt("discovery-insecure-skip-tls-verify", boolean(&d.TLS.InsecureSkipVerify), "false", "Do not verify its certificate.").at(client + "secure.insecure-skip-tls-verify"),
		opt("discovery-cert", path(&d.TLS.CertFile), "", "Certificate shown to it.").at(client + "secure.cert").
			risks(otherFounding).unless(noDiscoveryService),
		opt("discovery-key", path(&d.TLS.KeyFile), "", "That certificate's private key.").at(client + "secure.key"),
		opt("discovery-cacert", path(&d.TLS.TrustedCAFile), "", "CA bundle by which it is verified.").at(client + "secure.cacert").
			risks(otherFounding).unless(noDiscoveryService),
		opt("discovery-user", text(&d.Client.Username), "", "`user` or `user:password` with which to log in.").is(secret).at(client + "auth.username"),
		opt("discovery-password", text(&d.Client.Password), "", "That user's password.").is(secret).at(client + "auth.password"),
	}
}

// ignoredOptions returns etcd's options for machinery that Plinth does not
// have.
func ignoredOptions() []option {
	const (
		storage = "tunes etcd's storage engine and has no effect."
		leases  = "has no effect: Plinth always keeps leases' remaining time."
		gateway = "has no effect: the JSON gateway calls the server inside the process, and needs no certificate."
		noV2    = "has no effect: Plinth has no v2 API, so clients must use v3."
		unused  = "has no effect."
	)
	anyBool, anyDuration, anyText := boolean(new(bool)), duration(new(time.Duration)), text(new(string))
	anyNumber := number(new(int64), math.MinInt64, math.MaxInt64)
	options := []option{
		opt("unsafe-no-fsync", anyBool, "false", "has no effect: Plinth always syncs."),
		opt("socket-reuse-address", anyBool, "false", "has no effect: SO_REUSEADDR is always set.").at("socket-options.reuse-address"),
		opt("client-cert-file", path(new(string)), "", gateway).at("client-transport-security.client-cert-file"),
		opt("client-key-file", path(new(string)), "", gateway).at("client-transport-security.client-key-file"),
		// etcd's black-box tests wait for the words of this warning, and of those about defragmentation and v2.
		opt("max-snapshots", anyNumber, "5", storage).logged("is deprecated in 3.6 and will be decommissioned in 3.8. It has no effect."),
		opt("max-wals", anyNumber, "5", storage),
		opt("backend-batch-interval", anyDuration, "0s", storage),
		opt("backend-batch-limit", anyNumber, "0", storage),
		opt("backend-bbolt-freelist-type", anyText, "map", storage),
		opt("compaction-batch-limit", anyNumber, "0", storage).is(experimental),
		opt("compaction-sleep-interval", anyDuration, "0s", storage).is(experimental),
		opt("bootstrap-defrag-threshold-megabytes", anyNumber, "0", storage).is(experimental).
			logged("has no effect. Skipping defragmentation: space comes back by itself."),
		opt("experimental-stop-grpc-service-on-defrag", anyBool, "false", storage),
		opt("experimental-txn-mode-write-with-shared-buffer", anyBool, "true", storage),
		opt("experimental-enable-lease-checkpoint", anyBool, "false", leases),
		opt("experimental-enable-lease-checkpoint-persist", anyBool, "false", leases),
		opt("pre-vote", anyBool, "true", "has no effect: pre-vote is always on."),
		opt("initial-election-tick-advance", anyBool, "true", unused),
		opt("raft-read-timeout", anyDuration, "5s", unused),
		opt("raft-write-timeout", anyDuration, "5s", unused),
		opt("downgrade-check-time", anyDuration, "5s", unused).is(experimental),
		opt("logger", oneOf("zap"), "zap", unused),
		opt("v2-deprecation", oneOf("write-only", "write-only-skip-check", "write-only-drop-data", "gone"), "write-only", noV2).
			logged("is deprecated and scheduled for removal in v3.8. The default value is enforced, ignoring user input."),
		opt("enable-v2", anyBool, "false", noV2),
		opt("experimental-enable-v2v3", anyText, "", noV2),
		opt("proxy", anyText, "off", "has no effect: Plinth has no v2 proxy.").risks(otherFounding),
		opt("discovery", anyText, "", "has no effect: Plinth has no v2 discovery. Use --discovery-endpoints.").is(secret).risks(otherFounding),
		opt("discovery-proxy", anyText, "", unused).is(secret),
		opt("discovery-fallback", oneOf("exit", "proxy"), "exit", unused),
	}
	for _, name := range []string{"dial-timeout", "failure-wait", "read-timeout", "refresh-interval", "write-timeout"} {
		options = append(options, opt("proxy-"+name, anyNumber, "0", unused))
	}
	// etcd ignores these too. They take a value only after "=".
	for name := range strings.FieldsSeq(`cluster-active-size cluster-remove-delay cluster-sync-interval config force
		max-result-buffer max-retry-attempts peer-election-timeout peer-heartbeat-interval retry-interval snapshot
		test.coverprofile test.outputdir v vv`) {
		options = append(options, opt(name, value{kind: kindBool, set: anyText.set}, "", unused).at("").is(hidden))
	}
	return options
}
