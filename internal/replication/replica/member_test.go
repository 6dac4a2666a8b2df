package replica

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/node"

	"github.com/plinthdb/plinth/internal/format/raftlog"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/storage/datadir"
	"github.com/plinthdb/plinth/internal/storage/disk/disktest"
)

var (
	must, refused = disktest.Must, disktest.Refused
	quiet         = slog.New(slog.DiscardHandler)
)

// A member is a replica whose files are in memory, and whose peers never answer.
type member struct {
	*Replica
	t      *testing.T
	fs     *disktest.FS
	data   string
	acked  atomic.Int64 // the revision of the last acknowledged put
	closed bool
}

type nowhere struct{}

func (nowhere) Send(*raftpb.Message)                                           {}
func (nowhere) SendSnapshot(context.Context, *raftpb.Message, io.Reader) error { return nil }

func founders(ids ...membership.ID) datadir.Seed {
	var members []membership.Member
	for _, id := range ids {
		members = append(members, membership.Member{ID: id, PeerURLs: []string{fmt.Sprintf("http://127.0.0.1:%d", id)}})
	}
	return datadir.Seed{Cluster: 9, Member: ids[0], Term: 1, Commit: raftlog.Index(len(ids)), Entries: membership.FoundingEntries(members)}
}

type settings struct {
	Config
	force bool
}

func (nowhere) Report(membership.ID, history.Report) {}
func (nowhere) ClusterChanged(*machine.Cluster)      {}

func newMember(t *testing.T, seed datadir.Seed, options ...func(*settings)) *member {
	m := &member{t: t, fs: disktest.New(), data: t.TempDir()}
	dir, err := datadir.Lock(datadir.Paths{FS: m.fs, Data: m.data})
	must(t, err)
	must(t, dir.Create(seed, quiet))
	must(t, dir.Close())
	must(t, os.MkdirAll(dir.ScratchPath(), 0o700)) // scratch files are the operating system's
	m, err = m.on(m.fs, options...)
	must(t, err)
	return m
}

// on starts the same member from the files in fs.
func (m *member) on(fs *disktest.FS, options ...func(*settings)) (*member, error) {
	dir, err := datadir.Lock(datadir.Paths{FS: fs, Data: m.data})
	must(m.t, err)
	must(m.t, dir.Open())
	tokens, err := auth.NewTokens("simple", 0, time.Now)
	must(m.t, err)
	config := settings{Config: Config{Dir: dir, SegmentBytes: 8 << 10, Registerer: prometheus.NewRegistry(), Config: node.Config{
		Machine: machine.Config{Tokens: tokens, LearnersMax: 1}, Heartbeat: 5 * time.Millisecond, ElectionTimeout: 10 * time.Second,
		BacklogBytes: 64 << 20, RequestBytesMax: 1 << 20, FlushEntries: 4, StoreMemory: 64 << 20, Logger: quiet,
	}}}
	for _, option := range options {
		option(&config)
	}
	r, err := Open(config.Config)
	if err == nil {
		if err = r.Begin(config.force); err != nil {
			_ = r.Close()
		}
	}
	if err != nil {
		must(m.t, dir.Close())
		return nil, err
	}
	r.Start(nowhere{})
	return m.adopt(r, fs), nil
}

func (m *member) adopt(r *Replica, fs *disktest.FS) *member {
	started := &member{Replica: r, t: m.t, fs: fs, data: m.data}
	m.t.Cleanup(func() { _ = started.close() })
	return started
}

func (m *member) close() error {
	if m.closed {
		return nil
	}
	m.closed = true
	err := errors.Join(m.Close(), m.config.Dir.Close())
	m.Replica = nil // a test may start hundreds
	return err
}

func (m *member) eventually(what string, done func() bool) {
	m.t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(time.Millisecond) {
		if m.Err() != nil || time.Now().After(deadline) {
			m.t.Fatalf("waited in vain until %s: %v", what, m.Err())
		}
	}
}

func (m *member) lead() *member {
	m.t.Helper()
	m.eventually("it leads", func() bool { return m.Status().SoleVoter })
	must(m.t, m.Barrier(m.t.Context()))
	return m
}

// The put at each revision is known, so the revision alone says what a member must hold.
const keys = 5

func putAt(rev keyspace.Revision, size int) *pb.PutRequest {
	return &pb.PutRequest{Key: fmt.Append(nil, "k", rev%keys), Value: fmt.Append(nil, rev, " ", strings.Repeat("v", size))}
}

func (m *member) tryPut(size int) error {
	out, err := m.Propose(m.t.Context(), &pb.InternalRaftRequest{Put: putAt(m.KV.View().Rev+1, size)})
	if err == nil {
		m.acked.Store(int64(out.Rev))
	}
	return err
}

func (m *member) put(count, size int) {
	m.t.Helper()
	for range count {
		must(m.t, m.tryPut(size))
	}
}

func (m *member) compact() {
	m.t.Helper()
	rev := m.KV.View().Rev
	_, err := m.Propose(m.t.Context(), &pb.InternalRaftRequest{Compaction: &pb.CompactionRequest{Revision: int64(rev)}})
	must(m.t, err)
	must(m.t, m.AwaitPurged(m.t.Context(), rev))
}

// settle waits until the backend is as flushed as it will get.
func (m *member) settle() {
	m.t.Helper()
	m.eventually("it has flushed", func() bool { return m.Flushed()+raftlog.Index(m.config.FlushEntries) > m.Applied().Index })
}

// holds checks every revision that has not been compacted, of which the newest must be at least acked.
func (m *member) holds(acked int64) {
	m.t.Helper()
	view := m.KV.View()
	if int64(view.Rev) < acked {
		m.t.Fatalf("at revision %d, but %d was acknowledged", view.Rev, acked)
	}
	for rev := max(2, view.Compacted); rev <= view.Rev; rev++ {
		result, err := m.KV.Range(&pb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l"), Revision: int64(rev)})
		must(m.t, err)
		if len(result.KVs) != min(keys, int(rev-1)) {
			m.t.Fatalf("revision %d has %d keys", rev, len(result.KVs))
		}
		for _, data := range result.KVs {
			kv, err := keyspace.ParseKeyValue(data)
			must(m.t, err)
			at := kv.Mod
			if want := putAt(at, 0); at <= rev-keys || !bytes.Equal(kv.Key, want.Key) || !bytes.HasPrefix(kv.Value, want.Value) {
				m.t.Fatalf("at revision %d, %s is %.10s of revision %d", rev, kv.Key, kv.Value, at)
			}
		}
	}
}

func (m *member) files(part string) []string {
	return append(m.fs.Files(m.t, m.data+"/plinth/log", part), m.fs.Files(m.t, m.data+"/plinth/state-1", part)...)
}

// segmentWith returns the newest file of the log that holds value.
func (m *member) segmentWith(value []byte) string {
	still := m.fs.Cut(0, 0)
	for _, path := range slices.Backward(still.Files(m.t, m.data+"/plinth/log", ".log")) {
		if bytes.Contains(still.Read(m.t, path), value) {
			return path
		}
	}
	m.t.Fatal("no segment holds the value")
	return ""
}
