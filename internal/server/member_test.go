package server

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/replication/consensus"
	"github.com/plinthdb/plinth/internal/server/config"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

// patience bounds waits that end at once when all is well.
const patience = 40 * time.Second

// unhurried is for a member that must not take a busy machine for a failure. The election timeout
// also bounds how long it waits for a peer's answer, and for a write's outcome.
const unhurried = "--election-timeout=10000"

// A member is a server in this process, and a connection to it. It outlasts a restart.
type member struct {
	*Server // nil while stopped
	t       *testing.T
	ctx     context.Context
	conn    *grpc.ClientConn

	name, dir, peerURL string
	flags              []string
	memory             memory.Limit
	disk               *testDisk
	fs                 disk.FS // in place of disk, if set
	standalone         bool    // it starts as the command does, and not as quickly as an embedded member
	scrubPause         time.Duration
	logged             *logBuffer
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for began := time.Now(); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > patience {
			t.Fatal("gave up waiting for ", what)
		}
	}
}

var takenPorts sync.Map

// freeURL picks a port below the kernel's own range, so that a restarted member finds it still free.
func freeURL() string {
	for {
		address := fmt.Sprint("127.0.0.1:", 10000+rand.IntN(10000))
		if _, taken := takenPorts.LoadOrStore(address, true); !taken {
			if l, err := net.Listen("tcp", address); err == nil && l.Close() == nil {
				return "http://" + address
			}
		}
	}
}

// newCluster returns members that have not been started.
func newCluster(t *testing.T, size int, flags ...string) (members []*member) {
	ctx, cancel := context.WithTimeout(context.Background(), 3*patience)
	t.Cleanup(cancel)
	var initial []string
	for i := range size {
		m := &member{
			t: t, ctx: ctx, name: fmt.Sprint("m", i), dir: filepath.Join(t.TempDir(), "data"), peerURL: freeURL(),
			memory: 8 << 30, disk: newTestDisk(48 << 20), logged: &logBuffer{},
		}
		members, initial = append(members, m), append(initial, m.name+"="+m.peerURL)
	}
	t.Cleanup(func() {
		var stopping sync.WaitGroup
		for _, m := range members {
			if log := m.logged.String(); t.Failed() {
				t.Logf("the end of the log of %s:\n%s", m.name, log[max(0, len(log)-1500):])
			}
			stopping.Go(m.stop)
		}
		stopping.Wait()
	})
	for _, m := range members {
		m.flags = append([]string{"--initial-cluster=" + strings.Join(initial, ",")}, flags...)
	}
	return members
}

func startAll(members []*member) []*member {
	for _, m := range members {
		check(m.t, m.open())
	}
	return awaitAll(members)
}

// awaitAll waits until the members are ready, and each has applied and logged the others' arrival.
// One that is stopped sooner may not know that its peers have ever run.
func awaitAll(members []*member) []*member {
	var arrived raftlog.Index
	for _, m := range members {
		m.awaitReady()
		arrived = max(arrived, m.replica.Applied().Index)
	}
	eventually(members[0].t, "the members to know of each other", func() bool {
		return len(members) == 1 || !slices.ContainsFunc(members, func(m *member) bool {
			return min(m.replica.Applied().Index, m.replica.Status().Durable) < arrived
		})
	})
	return members
}

// startSteady starts new members whose leader stays until it is stopped. It winds their clocks
// forward at the start and at the end, so that the long election timeout costs no time.
func startSteady(members []*member) (leader *member, followers []*member) {
	first := members[0]
	for _, m := range members {
		m.addFlags(unhurried)
		check(m.t, m.open())
	}
	first.t.Cleanup(func() { // a leader would wait for a handover to a member that is stopping too
		stopAll(slices.DeleteFunc(slices.Clone(members), func(m *member) bool { return m.Server == nil || m.replica.Leading() != 0 })...)
		for _, m := range members {
			if m.Server != nil {
				m.replica.Call(func(d *consensus.Driver) { d.Tick(); d.Tick(); d.Tick() }) // it then has no successor
			}
		}
	})
	r := first.replica
	eventually(first.t, "an election", func() bool {
		r.Call(func(d *consensus.Driver) {
			for i := 0; i < d.ElectionTicks && r.Status().Leader == 0; i++ {
				d.Tick()
			}
		})
		return r.Status().Leader != 0
	})
	return roles(awaitAll(members))
}

func startOne(t *testing.T, flags ...string) *member { return startAll(newCluster(t, 1, flags...))[0] }

func (m *member) open() error {
	cfg, err := config.Parse(append([]string{
		"--name=" + m.name, "--data-dir=" + m.dir, "--listen-peer-urls=" + m.peerURL, "--initial-advertise-peer-urls=" + m.peerURL,
		"--listen-client-urls=http://127.0.0.1:0", "--advertise-client-urls=http://127.0.0.1:0",
		"--heartbeat-interval=30", "--election-timeout=600", "--bcrypt-cost=4",
	}, m.flags...), nil)
	if err != nil {
		return err
	}
	logger := slog.New(slog.NewTextHandler(m.logged, &slog.HandlerOptions{Level: slog.LevelDebug}))
	if m.Server, err = Start(m.ctx, cfg, Options{Logger: logger, Memory: m.memory, FS: cmp.Or[disk.FS](m.fs, m.disk), Embedded: !m.standalone, scrubPause: m.scrubPause}); err == nil {
		m.conn = m.dial()
	}
	return err
}

func (m *member) dial(options ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient("passthrough:///"+strings.TrimPrefix(m.ClientURLs()[0], "http://"), append(options, grpc.WithNoProxy(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))...)
	check(m.t, err)
	m.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (m *member) awaitReady() {
	m.t.Helper()
	select {
	case <-m.Ready():
	case <-m.Done():
		m.t.Fatalf("%s has failed: %v", m.name, m.Err())
	case <-m.ctx.Done():
		m.t.Fatalf("%s never became ready", m.name)
	}
}

func (m *member) start() { startAll([]*member{m}) }

func (m *member) stop() {
	if m.disk.thaw(); m.Server != nil {
		_ = m.conn.Close()
		if err := m.Close(); err != nil {
			m.t.Errorf("%s: %v", m.name, err)
		}
		m.Server = nil
	}
}

// roles waits for a leader whom all the members know.
func roles(members []*member) (leader *member, followers []*member) {
	eventually(members[0].t, "a leader", func() bool {
		i := slices.IndexFunc(members, func(m *member) bool { return m.replica.Leading() != 0 })
		if i < 0 {
			return false
		}
		leader, followers = members[i], slices.Concat(members[:i], members[i+1:])
		return !slices.ContainsFunc(followers, func(m *member) bool { return m.replica.Status().Leader != leader.replica.ID() })
	})
	return leader, followers
}

// with returns the member as called under another context.
func (m *member) with(ctx context.Context) *member {
	other := *m
	other.ctx = ctx
	return &other
}

// methods returns every call that the member serves, by its short name or, for the health service, its full one.
func (m *member) methods() map[string]protoreflect.MethodDescriptor {
	all := map[string]protoreflect.MethodDescriptor{}
	for service, info := range m.api.GetServiceInfo() {
		for _, method := range info.Methods {
			found, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(service + "." + method.Name))
			check(m.t, err)
			if strings.HasPrefix(service, "grpc.health") {
				method.Name = "Health" + method.Name
			}
			all[method.Name] = found.(protoreflect.MethodDescriptor)
		}
	}
	return all
}

// A stream is any call, with its messages in protobuf's text format.
type stream struct {
	t      *testing.T
	method protoreflect.MethodDescriptor
	grpc.ClientStream
}

// stream begins a call such as `Put key:"k"`.
func (m *member) stream(line string) *stream {
	m.t.Helper()
	name, request, _ := strings.Cut(line, " ")
	s := &stream{t: m.t, method: m.methods()[name]}
	var err error
	s.ClientStream, err = m.conn.NewStream(m.ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, fmt.Sprintf("/%s/%s", s.method.Parent().FullName(), s.method.Name()))
	check(m.t, err)
	if s.send(request); !s.method.IsStreamingClient() {
		_ = s.CloseSend()
	}
	return s
}

func (s *stream) send(text string) {
	s.t.Helper()
	request := dynamicpb.NewMessage(s.method.Input())
	check(s.t, prototext.Unmarshal([]byte(text), request))
	_ = s.SendMsg(request) // a failure shows in next
}

var varying = regexp.MustCompile(`(cluster_id|member_id):\d+ ?| ?raft_term:\d+`)

// next returns the next response, an error's code and text, or "end".
func (s *stream) next() string {
	response := dynamicpb.NewMessage(s.method.Output())
	if err := s.RecvMsg(response); errors.Is(err, io.EOF) {
		return "end"
	} else if err != nil {
		return fmt.Sprintf("error %s: %s", status.Code(err), status.Convert(err).Message())
	}
	text, _ := prototext.Marshal(proto.Message(response))
	return cmp.Or(varying.ReplaceAllString(strings.Join(strings.Fields(string(text)), " "), ""), "{}")
}

// matches reports whether an answer holds want. An error matches only if one is wanted.
func matches(got, want string) bool {
	return strings.HasPrefix(got, "error") == strings.HasPrefix(want, "error") && strings.Contains(got, strings.TrimPrefix(want, "error "))
}

func (s *stream) expect(want string) *stream {
	s.t.Helper()
	if got := s.next(); !matches(got, want) {
		s.t.Fatalf("%s: got %.300s, want %s", s.method.Name(), got, want)
	}
	return s
}

func (m *member) call(line string) string { m.t.Helper(); return m.stream(line).next() }

// despiteElections makes an attempt, and repeats it if the member was unavailable and an election
// accounts for that. A busy machine may cause one at any time.
func (m *member) despiteElections(attempt func() (unavailable bool)) {
	r := m.replica
	for began := time.Now(); ; {
		changes, leader := r.Counts.LeaderChanges.Load(), r.Status().Leader
		if !attempt() || leader != 0 && leader == r.Status().Leader && changes == r.Counts.LeaderChanges.Load() {
			return
		}
		ctx, cancel := context.WithDeadline(m.ctx, began.Add(patience))
		err := cmp.Or(r.Await(ctx, func() bool { return r.Status().Leader != 0 }), ctx.Err())
		if cancel(); err != nil {
			return
		}
	}
}

// answer is call, despite elections. A wrong answer is never asked for again.
func (m *member) answer(line, want string) (got string) {
	m.t.Helper()
	m.despiteElections(func() bool {
		got = m.call(line)
		return !matches(got, want) && (matches(got, "error Unavailable:") || strings.Contains(got, `errors:"etcdserver: no leader"`))
	})
	return got
}

func (m *member) expect(line, want string) {
	m.t.Helper()
	if got := m.answer(line, want); !matches(got, want) {
		m.t.Fatalf("%s: %.200s\ngot  %.300s\nwant %s", m.name, line, got, want)
	}
}

func (m *member) must(lines ...string) {
	m.t.Helper()
	for _, line := range lines {
		m.expect(line, "")
	}
}

func (m *member) await(line, want string) {
	m.t.Helper()
	eventually(m.t, fmt.Sprintf("%s to answer %s with %s", m.name, line, want), func() bool { return matches(m.call(line), want) })
}

func (m *member) awaitLog(text string) {
	m.t.Helper()
	eventually(m.t, m.name+" to log "+text, func() bool { return strings.Contains(m.logged.String(), text) })
}

func (m *member) put(key string, size int) error {
	_, err := pb.NewKVClient(m.conn).Put(m.ctx, &pb.PutRequest{Key: []byte(key), Value: bytes.Repeat([]byte("v"), size)})
	return err
}

// load puts count keys, whose names are prefix and a number, and tries again through an election.
func (m *member) load(prefix string, count, size int) {
	m.t.Helper()
	for i := range count {
		eventually(m.t, "a put", func() bool { return m.put(fmt.Sprint(prefix, i), size) == nil })
	}
}

func (m *member) get(path string) (code int, body string) {
	m.t.Helper()
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: patience}
	response, err := client.Get(m.ClientURLs()[0] + path)
	check(m.t, err)
	text, err := io.ReadAll(response.Body)
	check(m.t, errors.Join(err, response.Body.Close()))
	return response.StatusCode, string(text)
}

func (m *member) expectProbes(want int, paths ...string) {
	m.t.Helper()
	for _, path := range paths {
		var code int
		var body string
		m.despiteElections(func() bool {
			code, body = m.get(path)
			needsLeader := path == "/health" || path == "/readyz"
			return needsLeader && code != want && code == http.StatusServiceUnavailable
		})
		if code != want {
			m.t.Fatalf("%s%s: got %d, want %d: %s", m.name, path, code, want, body)
		}
	}
}

const (
	countAll = `Range key:"\0" range_end:"\0" count_only:true`
	noSpace  = "error etcdserver: mvcc: database space exceeded"
	noLeader = "error etcdserver: no leader"
)
