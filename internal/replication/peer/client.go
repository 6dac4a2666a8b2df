package peer

import (
	"bytes"
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/etcdversion"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/pb/leasepb"
	"github.com/plinthdb/plinth/internal/host/listen"
)

const (
	dialTimeout = 3 * time.Second // with the TLS handshake
	idleTimeout = 4 * time.Second // etcd closes an idle connection after 5 s

	maxSmallBody   = 64 << 10
	maxMembersBody = 4 << 20
	maxKeysBody    = 100 << 20 // the keys of one lease, as in etcd
)

// A DialFunc opens a connection. The network is "tcp" or "unix".
type DialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// A Client calls other members at their peer URLs. It needs no ID of its own, uses no proxy and
// follows no redirect. Only its context limits how long a call takes. A failure that the peer names
// matches the rpctypes.ErrGRPC value under errors.Is.
type Client struct {
	tcp, unix *http.Transport
}

// NewClient returns a Client that reaches http and unix URLs by dial, and https and unixs URLs by
// dialTLS, which must finish the handshake and not offer HTTP/2.
func NewClient(dial, dialTLS DialFunc) *Client {
	transport := func(network string) *http.Transport {
		return &http.Transport{
			DialContext:            dial.over(network),
			DialTLSContext:         dialTLS.over(network),
			DisableCompression:     true,
			IdleConnTimeout:        idleTimeout,
			MaxIdleConnsPerHost:    64, // forwarded lease renewals come many at once
			MaxResponseHeaderBytes: maxSmallBody,
		}
	}
	return &Client{tcp: transport("tcp"), unix: transport("unix")}
}

func (dial DialFunc) over(network string) DialFunc {
	return func(ctx context.Context, _, address string) (net.Conn, error) {
		if network == "unix" {
			host, _, _ := strings.Cut(address, ":")
			path, err := hex.DecodeString(host)
			if err != nil {
				return nil, err
			}
			address = string(path)
		}
		ctx, cancel := context.WithTimeout(ctx, dialTimeout)
		defer cancel()
		return dial(ctx, network, address)
	}
}

// CloseIdleConnections closes the connections that no call is using.
func (c *Client) CloseIdleConnections() {
	c.tcp.CloseIdleConnections()
	c.unix.CloseIdleConnections()
}

// do makes one request. An answer other than success is a *refusal.
func (c *Client) do(ctx context.Context, method, peerURL, path string, header http.Header, body io.Reader) (*http.Response, error) {
	peer, err := url.Parse(peerURL)
	if err != nil {
		return nil, err
	}
	transport, target := c.tcp, url.URL{Scheme: peer.Scheme, Host: peer.Host, Path: path}
	if network, socket := listen.Address(*peer); network == "unix" {
		// Connections are pooled by host, so the socket's path must pass for one.
		transport, target.Host = c.unix, hex.EncodeToString([]byte(socket))
		target.Scheme = strings.Replace(peer.Scheme, "unix", "http", 1)
	}
	req, err := http.NewRequestWithContext(ctx, method, target.String(), body)
	if err != nil {
		return nil, err
	}
	if header != nil {
		req.Header = header
	}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", peer.Redacted(), err)
	}
	if resp.StatusCode != http.StatusOK && resp.StatusCode != http.StatusNoContent {
		text, _ := readBody(resp.Body, maxSmallBody) // the status stands without it
		_ = resp.Body.Close()
		return nil, fmt.Errorf("%s: %w", peer.Redacted(), &refusal{resp.StatusCode, strings.TrimSpace(string(text)), resp.Header.Get(headerGreeting), resp.Header.Get(headerCluster)})
	}
	return resp, nil
}

func readBody(body io.Reader, limit int64) ([]byte, error) {
	b, err := io.ReadAll(io.LimitReader(body, limit+1))
	if int64(len(b)) > limit {
		return nil, fmt.Errorf("the peer's answer is over the limit of %d bytes", limit)
	}
	return b, err
}

// A call is a request with a short answer.
type call struct {
	method, path string
	header       http.Header
	body         []byte
	limit        int64
	decode       func(answer []byte) error
}

func (c *Client) call(ctx context.Context, peerURL string, r call) (http.Header, error) {
	resp, err := c.do(ctx, r.method, peerURL, r.path, r.header, bytes.NewReader(r.body))
	if refused, ok := errors.AsType[*refusal](err); ok {
		return nil, refused.cause()
	}
	if err != nil {
		return nil, err
	}
	defer func() { _ = resp.Body.Close() }()
	answer, err := readBody(resp.Body, r.limit)
	if err == nil {
		err = r.decode(answer)
	}
	if err != nil {
		return nil, fmt.Errorf("read the answer to %s: %w", r.path, err)
	}
	return resp.Header, nil
}

func intoJSON[T any](v *T) func([]byte) error {
	return func(b []byte) error { return json.Unmarshal(b, v) }
}

func intoProto(m proto.Message) func([]byte) error {
	return func(b []byte) error { return proto.Unmarshal(b, m) }
}

// A View is a cluster as one of its members sees it.
type View struct {
	Cluster, History membership.ID // the history is zero unless the peer knows it
	Members          []membership.Member
}

// Members asks a peer for its view.
func (c *Client) Members(ctx context.Context, peerURL string) (view View, _ error) {
	header, err := c.call(ctx, peerURL, call{method: http.MethodGet, path: pathMembers, limit: maxMembersBody, decode: intoJSON(&view.Members)})
	if err != nil {
		return View{}, err
	}
	if view.Cluster, err = membership.ParseID(header.Get(headerCluster)); err != nil {
		return View{}, fmt.Errorf("read the peer's cluster ID: %w", err)
	}
	view.History, _ = membership.ParseID(header.Get(headerHistory)) // etcd sends none
	return view, nil
}

// A Version is what a peer runs.
type Version struct {
	Server  string // an etcd release, such as 3.6.17
	Cluster string // such as 3.6.0; empty until the cluster has decided
}

// Check returns an error if Plinth cannot be in one cluster with the peer.
func (v Version) Check() error { return checkVersion(v.Server) }

// Version asks a peer what it runs.
func (c *Client) Version(ctx context.Context, peerURL string) (Version, error) {
	var v version.Versions
	_, err := c.call(ctx, peerURL, call{method: http.MethodGet, path: pathVersion, limit: maxSmallBody, decode: intoJSON(&v)})
	if err != nil {
		return Version{}, err
	}
	if v.Cluster == etcdversion.Undecided {
		v.Cluster = ""
	}
	return Version{Server: v.Server, Cluster: v.Cluster}, nil
}

func (c *Client) callProto(ctx context.Context, peerURL, path string, req, resp proto.Message, limit int64) error {
	body, err := proto.Marshal(req)
	if err != nil {
		return err
	}
	header := http.Header{"Content-Type": {"application/protobuf"}}
	_, err = c.call(ctx, peerURL, call{http.MethodPost, path, header, body, limit, intoProto(resp)})
	return err
}

var errOtherLease = errors.New("the peer's answer is not about the lease that was named")

// RenewLease asks the leader to renew a lease. Any other member answers ErrGRPCNotLeader.
func (c *Client) RenewLease(ctx context.Context, peerURL string, id int64) (ttl int64, err error) {
	var resp pb.LeaseKeepAliveResponse
	if err := c.callProto(ctx, peerURL, pathRenew, &pb.LeaseKeepAliveRequest{ID: id}, &resp, maxSmallBody); err != nil {
		return 0, err
	}
	if resp.ID != id {
		return 0, errOtherLease
	}
	return resp.TTL, nil
}

// LeaseTimeToLive asks the leader about a lease. The answer's header is for the caller to fill.
func (c *Client) LeaseTimeToLive(ctx context.Context, peerURL string, r *pb.LeaseTimeToLiveRequest) (*pb.LeaseTimeToLiveResponse, error) {
	var resp leasepb.LeaseInternalResponse
	if err := c.callProto(ctx, peerURL, pathTimeToLive, &leasepb.LeaseInternalRequest{LeaseTimeToLiveRequest: r}, &resp, maxKeysBody); err != nil {
		return nil, err
	}
	if resp.LeaseTimeToLiveResponse == nil || resp.LeaseTimeToLiveResponse.ID != r.ID {
		return nil, errOtherLease
	}
	return resp.LeaseTimeToLiveResponse, nil
}

// HashKV asks a member of the given cluster for the hash of its keys up to a revision.
func (c *Client) HashKV(ctx context.Context, peerURL string, cluster membership.ID, rev int64) (*pb.HashKVResponse, error) {
	body, err := json.Marshal(&pb.HashKVRequest{Revision: rev})
	if err != nil {
		return nil, err
	}
	resp := new(pb.HashKVResponse)
	header := http.Header{"Content-Type": {"application/json"}, headerCluster: {cluster.String()}}
	if _, err := c.call(ctx, peerURL, call{http.MethodGet, pathHashKV, header, body, maxSmallBody, intoJSON(resp)}); err != nil {
		return nil, err
	}
	return resp, nil
}

// Promote asks the leader to make a learner a voter, for the client whose auth token is given.
func (c *Client) Promote(ctx context.Context, peerURL string, id membership.ID, token string) ([]membership.Member, error) {
	header := http.Header{}
	if token != "" {
		header.Set("Authorization", token)
	}
	var members []membership.Member
	path := pathPromote + strconv.FormatUint(uint64(id), 10)
	_, err := c.call(ctx, peerURL, call{http.MethodPost, path, header, nil, maxMembersBody, intoJSON(&members)})
	return members, err
}
