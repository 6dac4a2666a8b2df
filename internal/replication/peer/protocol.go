package peer

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/coreos/go-semver/semver"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/plinthdb/plinth/internal/format/etcdversion"
	"github.com/plinthdb/plinth/internal/format/membership"
)

const (
	pathRaft       = "/raft"
	pathSnapshot   = "/raft/snapshot"
	pathProbe      = "/raft/probing"
	pathMembers    = "/members"
	pathPromote    = "/members/promote/" // and the ID, here in decimal
	pathHashKV     = "/members/hashkv"
	pathRenew      = "/leases"
	pathTimeToLive = "/leases/internal"
	pathDowngrade  = "/downgrade/enabled"
	pathVersion    = "/version"
	// Only members that greet have these.
	pathReport   = "/plinth/report"
	pathRenewAll = "/plinth/leases"

	headerCluster    = "X-Etcd-Cluster-Id"
	headerFrom       = "X-Server-From"
	headerTo         = "X-Raft-To"
	headerVersion    = "X-Server-Version"
	headerMinVersion = "X-Min-Cluster-Version"
	headerPeerURLs   = "X-Peerurls"
	headerGreeting   = "X-Plinth-Greeting"
	headerHistory    = "X-Plinth-History"

	logRefusedPeer = "refused a peer"
)

// errTooOld is the refusal of a peer that runs etcd 3.5 or earlier.
var errTooOld = errors.New("a Plinth member cannot share a cluster with etcd before 3.6: " +
	"stop the whole cluster and start Plinth on its data directories, or restore a snapshot")

// Peers recognise these by their texts.
var (
	errRemoved      = errors.New("removed member")
	errIncompatible = errors.New("incompatible version")
)

// checkVersion refuses a server version that Plinth cannot work beside.
func checkVersion(server string) error {
	v, err := semver.NewVersion(server)
	if err != nil {
		return fmt.Errorf("the peer gives %.40q as its etcd version", server)
	}
	if v.Major < 3 || v.Major == 3 && v.Minor < 6 {
		return fmt.Errorf("etcd %d.%d: %w", v.Major, v.Minor, errTooOld)
	}
	return nil
}

// raftHeader introduces this member in a request to a path under /raft.
func (t *Transport) raftHeader(to membership.ID) http.Header {
	return http.Header{
		headerCluster:    {t.cfg.ClusterID.String()},
		headerFrom:       {t.cfg.ID.String()},
		headerTo:         {to.String()},
		headerVersion:    {etcdversion.Server},
		headerMinVersion: {"3.0.0"},
		headerGreeting:   {t.cfg.Witness.Greet(to).String()},
		headerPeerURLs:   {strings.Join(t.cfg.PeerURLs, ",")},
	}
}

// checkRaftHeader is the receiving end of raftHeader.
func (t *Transport) checkRaftHeader(h http.Header) error {
	if h.Get(headerCluster) != t.cfg.ClusterID.String() {
		return rpctypes.ErrGRPCClusterIDMismatch
	}
	own := semver.New(etcdversion.Server)
	least, err := semver.NewVersion(h.Get(headerMinVersion))
	if err != nil || own.LessThan(semver.Version{Major: least.Major, Minor: least.Minor}) {
		return errIncompatible
	}
	return checkVersion(h.Get(headerVersion))
}

// explain adds to an error of checkRaftHeader what an operator needs to find the other cluster.
func (t *Transport) explain(err error, h http.Header) error {
	if !errors.Is(err, rpctypes.ErrGRPCClusterIDMismatch) {
		return err
	}
	return fmt.Errorf("cluster ID mismatch: this member is of cluster %s, and the peer at %.200q of cluster %.20q; "+
		"they were founded apart, or restored from different backups, or only one of them was restored", t.cfg.ClusterID, h.Get(headerPeerURLs), h.Get(headerCluster))
}

// A refusal is an HTTP answer that reports a failure.
type refusal struct {
	status   int
	text     string
	greeting string
	cluster  string
}

func (r *refusal) Error() string {
	return fmt.Sprintf("the peer answered %d %.300q", r.status, r.text)
}

// saysRemoved looks at the text too: etcd also answers 403 to a message meant for the member that
// last had its address, and that must not stop the sender.
func (r *refusal) saysRemoved() bool {
	return (r.status == http.StatusForbidden || r.status == http.StatusGone) && strings.Contains(r.text, errRemoved.Error())
}

// refusals lists how etcd words the errors that its peers tell apart.
var refusals = []struct {
	err error
	refusal
}{
	{rpctypes.ErrGRPCLeaseNotFound, refusal{status: http.StatusNotFound, text: "lease not found"}},
	{rpctypes.ErrGRPCNotLeader, refusal{status: http.StatusBadRequest, text: "not a primary lessor"}},
	{rpctypes.ErrGRPCTimeout, refusal{status: http.StatusRequestTimeout, text: "waiting for node to catch up its applied index has timed out"}},
	{rpctypes.ErrGRPCCompacted, refusal{status: http.StatusBadRequest, text: "mvcc: required revision has been compacted"}},
	{rpctypes.ErrGRPCFutureRev, refusal{status: http.StatusBadRequest, text: "mvcc: required revision is a future revision"}},
	{rpctypes.ErrGRPCClusterIDMismatch, refusal{status: http.StatusPreconditionFailed, text: "cluster ID mismatch"}},
	{rpctypes.ErrGRPCMemberNotFound, refusal{status: http.StatusNotFound, text: "membership: ID not found"}},
	{rpctypes.ErrGRPCMemberNotLearner, refusal{status: http.StatusPreconditionFailed, text: "membership: can only promote a learner member"}},
	{rpctypes.ErrGRPCLearnerNotReady, refusal{status: http.StatusPreconditionFailed, text: "etcdserver: can only promote a learner member which is in sync with leader"}},
	{errRemoved, refusal{status: http.StatusForbidden, text: errRemoved.Error()}},
	{errWrongAddressee, refusal{status: http.StatusPreconditionFailed, text: errWrongAddressee.Error()}},
}

// refuse answers with an error: as etcd would if it is among refusals, and otherwise with the given status.
func refuse(w http.ResponseWriter, err error, otherwise int) {
	if errors.Is(err, context.DeadlineExceeded) {
		err = rpctypes.ErrGRPCTimeout
	}
	for _, known := range refusals {
		if errors.Is(err, known.err) {
			http.Error(w, known.text, known.status)
			return
		}
	}
	http.Error(w, rpctypes.ErrorDesc(err), otherwise)
}

// cause is the inverse of refuse. It goes by the text, since a bare 404 from something that is not
// yet serving must not pass for the end of a lease.
func (r *refusal) cause() error {
	for _, known := range refusals {
		if r.text == known.text {
			return known.err
		}
	}
	if known, ok := errors.AsType[rpctypes.EtcdError](rpctypes.Error(status.Error(codes.Unknown, r.text))); ok && known.Code() != codes.Unknown {
		return status.Error(known.Code(), r.text)
	}
	return r
}
