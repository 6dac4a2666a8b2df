// Package config owns a member's settings: their names, defaults and checks.
// One table drives the flags, the ETCD_* variables, the YAML file, --help and
// docs/configuration.md. The package neither logs nor exits.
package config

import (
	"errors"
	"net/netip"
	"net/url"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/types"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/plinthdb/plinth/internal/host/certs"
	"github.com/plinthdb/plinth/internal/host/listen"
	"github.com/plinthdb/plinth/internal/host/logging"
	"github.com/plinthdb/plinth/internal/host/tracing"
)

// Parse returns these in place of a Config. Neither is a failure.
var (
	ErrHelp    = errors.New("help requested")    // print Help
	ErrVersion = errors.New("version requested") // print the version
)

// A UsageError reports a command line that cannot be read. By convention the
// process exits with status 2, and with 1 for any other error from Parse.
type UsageError struct{ Err error }

func (e *UsageError) Error() string { return e.Err.Error() }
func (e *UsageError) Unwrap() error { return e.Err }

// Config holds every setting of one member, with defaults filled in.
type Config struct {
	Member    Local
	Listen    Listen
	Advertise Advertise
	Cluster   Cluster
	Discovery Discovery
	ClientTLS certs.Settings
	PeerTLS   certs.Settings
	Auth      Auth
	HTTP      HTTP
	Limits    Limits
	Keepalive Keepalive
	History   History
	Backup    Backup
	Checks    Checks
	Logging   logging.Settings
	Tracing   tracing.Settings
	Slow      Slow
	Gates     Gates

	File     string   // the configuration file that was read, if any
	Warnings []string // for the caller to log, each as a message of its own
}

// Local names this member and its directories.
type Local struct {
	Name           string
	DataDir        string // never empty
	WALDir         string // empty: inside DataDir
	WALFailoverDir string // empty: no second disk
	LockMemory     bool
}

// Listen says where connections are accepted. See listen.Address.
type Listen struct {
	Client     types.URLs
	ClientHTTP types.URLs // if any, Client serves only gRPC
	Peer       types.URLs
	Metrics    types.URLs
	ReusePort  bool
}

// Advertise holds the URLs, sorted, by which others reach this member.
type Advertise struct {
	Client types.URLs
	Peer   types.URLs
}

// Cluster says how the cluster is formed and how Raft keeps time.
type Cluster struct {
	Initial         types.URLsMap // peer URLs by name; empty exactly when Discovery is enabled
	InitialGiven    bool          // Initial was set, and is not the default of this member alone
	Existing        bool          // join a running cluster instead of founding one
	Token           string
	ForceNew        bool
	Heartbeat       time.Duration
	ElectionTimeout time.Duration // at least five heartbeats
	StrictReconfig  bool
	MaxLearners     int
	RaiseVersion    bool
	SelfRepair      bool
}

// Discovery finds the initial cluster through DNS or through another cluster.
type Discovery struct {
	SRVDomain string
	SRVName   string

	Token             string          // set together with Client.Endpoints
	Client            clientv3.Config // its Username is without the ":password" that the flag may carry
	RequestTimeout    time.Duration
	InsecureTransport bool // false whenever TLS names a file or skips verification
	TLS               certs.Settings
}

// Enabled reports whether the initial cluster has to be discovered.
func (d Discovery) Enabled() bool { return d.SRVDomain != "" || len(d.Client.Endpoints) > 0 }

// Auth holds the settings of tokens and password hashes.
type Auth struct {
	Token      string // "simple" or "jwt,option=value,..."
	TokenTTL   time.Duration
	BcryptCost int
}

// HTTP holds the settings of the endpoints that are not gRPC.
type HTTP struct {
	Gateway          bool
	CORS             []string // other sites that may call; empty allows none, and "*" all
	Hosts            []string // Host headers allowed without TLS, beside the built-in names; "*" allows all
	Pprof            bool
	ExtensiveMetrics bool
}

// Limits bounds what clients and a stalled disk can make a member hold.
type Limits struct {
	QuotaBytes           int64 // 0: derive from memory; negative: none
	BacklogBytes         int64 // 0: derive from memory
	MaxRequestBytes      int
	MaxTxnOps            int
	MaxConcurrentStreams uint32
	MaxConnections       int
}

// Keepalive holds gRPC's ping settings. gRPC takes a zero for its own default.
type Keepalive struct {
	MinTime  time.Duration
	Interval time.Duration
	Timeout  time.Duration
}

// History says how much of the Raft log and of past revisions is kept.
type History struct {
	SnapshotCount  uint64
	CatchupEntries uint64

	// At most one of these is positive. If neither is, nothing is compacted
	// automatically.
	RetainPeriod    time.Duration
	RetainRevisions int64

	WatchProgressInterval time.Duration
}

// Checks sets how often members compare their data.
type Checks struct {
	CorruptInterval     time.Duration // 0: never
	CompactHashInterval time.Duration // used if Gates.CompactHashCheck
}

// Slow holds the durations past which a request is logged.
type Slow struct {
	Apply time.Duration
	Unary time.Duration
}

// Gates holds the feature gates that change what Plinth does.
type Gates struct {
	InitialCorruptCheck bool
	CompactHashCheck    bool
	SetMemberLocalAddr  bool // see PeerLocalAddr
}

// PeerLocalAddr returns the source address for connections to peers. It is
// invalid if the kernel is to choose.
func (c *Config) PeerLocalAddr() netip.Addr {
	if !c.Gates.SetMemberLocalAddr {
		return netip.Addr{}
	}
	for _, u := range c.Advertise.Peer {
		if ip, err := netip.ParseAddr(u.Hostname()); err == nil && !ip.IsLoopback() && !ip.IsUnspecified() {
			return ip
		}
	}
	return netip.Addr{}
}

func isUnix(u url.URL) bool {
	network, _ := listen.Address(u)
	return network == "unix"
}
