package offline

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/state/machine"
	"github.com/plinthdb/plinth/internal/storage/backend"
	"github.com/plinthdb/plinth/internal/storage/datadir"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// A drawnMember writes a directory as a member would, from requests that are drawn from a seed.
type drawnMember struct {
	t      *testing.T
	random *rand.Rand
	paths  datadir.Paths
	dir    *datadir.Dir
	log    *wal.Log
	state  *backend.DB
	m      *machine.Machine
	index  raftlog.Index
	header *pb.RequestHeader

	keys map[string]keyspace.KeyValue // the model: each key's current version
}

func newDrawnMember(t *testing.T, seed uint64, walDir string) *drawnMember {
	d := &drawnMember{
		t: t, random: rand.New(rand.NewPCG(seed, 0)), paths: datadir.Paths{FS: vfs.NewMem(), Data: "/member", WAL: walDir},
		m: Rules{}.newMachine(), keys: map[string]keyspace.KeyValue{},
	}
	var err error
	d.dir, err = datadir.Lock(d.paths)
	check(t, err)
	check(t, d.dir.Create(datadir.Seed{Cluster: 1, Member: 2, Term: 1}, quiet))
	options := d.dir.LogOptions()
	options.SegmentBytes = 32 << 10
	d.log, _, err = wal.Open(options)
	check(t, err)
	d.state, err = backend.Open(backend.Options{FS: d.paths.FS, Dir: d.dir.StatePath(1), Logger: quiet})
	check(t, err)
	_, err = d.m.Restore(d.state.Outline(), d.state)
	check(t, err)
	d.append(raftpb.EntryConfChange, encode(&raftpb.ConfChange{
		Type: raftpb.ConfChangeAddNode.Enum(), NodeId: new(uint64(2)), Context: []byte(`{"id":2,"peerURLs":["http://a:2380"]}`),
	}))
	return d
}

func (d *drawnMember) logState() wal.State { return wal.State{Term: 1, Commit: d.index, Generation: 1} }

func (d *drawnMember) append(kind raftpb.EntryType, data []byte) {
	entries := []*raftpb.Entry{{Index: new(uint64(d.index + 1)), Term: new(uint64(1)), Type: kind.Enum(), Data: data}}
	check(d.t, d.log.Append(d.logState(), entries))
	d.index++
	b := d.m.Apply(entries, machine.ApplyContext{Now: time.Now(), Awaited: func(uint64) bool { return false }})
	batch := d.state.NewBatch()
	for row := range b.Rows {
		batch.Add(row)
		if kv, _ := keyspace.ParseKeyValue(slices.Clone(row.Value)); row.Bucket == schema.BucketKey && kv.Version == 0 {
			delete(d.keys, string(kv.Key))
		} else if row.Bucket == schema.BucketKey {
			d.keys[string(kv.Key)] = kv
		}
	}
	for _, row := range b.Position.Rows() {
		batch.Add(row)
	}
	batch.Add(schema.RevisionRow(b.Rev))
	check(d.t, sweep(d.m, func(row schema.Row) error { batch.Add(row); return nil }))
	check(d.t, batch.Commit())
}

func (d *drawnMember) do(r *pb.InternalRaftRequest) {
	r.Header = d.header
	d.append(raftpb.EntryNormal, encode(r))
}

func (d *drawnMember) addRoot() {
	d.do(&pb.InternalRaftRequest{AuthUserAdd: &pb.AuthUserAddRequest{Name: "root", HashedPassword: "aGFzaA=="}})
	d.do(&pb.InternalRaftRequest{AuthUserGrantRole: &pb.AuthUserGrantRoleRequest{User: "root", Role: "root"}})
}

func (d *drawnMember) enableAuth() {
	d.do(&pb.InternalRaftRequest{AuthEnable: &pb.AuthEnableRequest{}})
	if d.header = (&pb.RequestHeader{Username: "root", AuthRevision: d.m.Auth.Policy().Revision()}); !d.m.Auth.Policy().Enabled() {
		d.t.Fatal("authentication is still off")
	}
}

func (d *drawnMember) put(key, value string) {
	d.do(&pb.InternalRaftRequest{Put: &pb.PutRequest{Key: []byte(key), Value: []byte(value)}})
}

// work makes n requests of every kind, of which some fail.
func (d *drawnMember) work(n int) {
	for range n {
		number := d.random.IntN(60)
		key, lease := fmt.Appendf(nil, "key%02d", number), int64(1+d.random.IntN(4))
		put := &pb.PutRequest{Key: key, Value: fmt.Append(nil, d.index, strings.Repeat("v", d.random.IntN(600)))}
		guarded := func(c *pb.Compare) *pb.TxnRequest {
			return &pb.TxnRequest{Compare: []*pb.Compare{c}, Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: put}}}}
		}
		r := &pb.InternalRaftRequest{}
		switch roll, other := d.random.IntN(100), fmt.Sprintf("key%02d", d.random.IntN(60)); {
		case roll < 35:
			r.Put = put
		case roll < 60:
			mod := int64(d.keys[string(key)].Mod) + int64(roll%5/4)
			r.Txn = guarded(&pb.Compare{Key: key, Target: pb.Compare_MOD, TargetUnion: &pb.Compare_ModRevision{ModRevision: mod}})
		case roll < 66:
			r.Txn = guarded(&pb.Compare{Key: []byte(other), Target: pb.Compare_VALUE, TargetUnion: &pb.Compare_Value{Value: d.keys[other].Value}})
		case roll < 69:
			r.Put = &pb.PutRequest{Key: key, IgnoreValue: true}
		case roll < 78:
			r.Put, put.Lease = put, lease
		case roll < 88:
			r.DeleteRange = &pb.DeleteRangeRequest{Key: key}
		case roll < 90:
			r.DeleteRange = &pb.DeleteRangeRequest{Key: key, RangeEnd: fmt.Appendf(nil, "key%02d", number+4)}
		case roll < 96:
			r.LeaseGrant = &pb.LeaseGrantRequest{ID: lease, TTL: 60}
		case roll < 98:
			r.LeaseRevoke = &pb.LeaseRevokeRequest{ID: lease}
		default:
			r.Compaction = &pb.CompactionRequest{Revision: int64(d.m.KV.Rev()) - 20}
		}
		d.do(r)
	}
}

func (d *drawnMember) flush() { check(d.t, d.state.Flush()) }

// forget leaves the log nothing that the backend has.
func (d *drawnMember) forget() {
	for range 400 { // empty records, until a new segment has begun
		check(d.t, d.log.Append(d.logState(), nil))
	}
	d.append(raftpb.EntryNormal, nil)
	d.flush()
	d.log.Cut(d.index + 1)
	d.append(raftpb.EntryNormal, nil)
}

// kill stops the member with whatever it has not flushed in the log alone.
func (d *drawnMember) kill() {
	check(d.t, errors.Join(d.log.Append(d.logState(), nil), d.log.Close(), d.state.Close(), d.dir.Close()))
}

// files returns the contents of every file, by path.
func (d *drawnMember) files() map[string]string {
	files, fsys := map[string]string{}, d.paths.FS
	for dirs := []string{"/"}; len(dirs) > 0; dirs = dirs[1:] {
		names, err := fsys.List(dirs[0])
		check(d.t, err)
		for _, name := range names {
			path := fsys.PathJoin(dirs[0], name)
			if info, _ := fsys.Stat(path); info.IsDir() {
				dirs = append(dirs, path)
			} else {
				data, err := disk.ReadFile(fsys, path)
				check(d.t, err)
				files[path] = string(data)
			}
		}
	}
	return files
}

// flipNear flips a bit in each file with the suffix that holds text, where it does so first.
func (d *drawnMember) flipNear(suffix, text string) {
	files, flipped := d.files(), false
	for _, path := range slices.Sorted(maps.Keys(files)) {
		if at := strings.Index(files[path], text); at >= 0 && strings.HasSuffix(path, suffix) {
			data := []byte(files[path])
			data[at] ^= 1
			check(d.t, disk.WriteFile(d.paths.FS, path, data))
			flipped = true
		}
	}
	if !flipped {
		d.t.Fatalf("no file *%s holds %q", suffix, text)
	}
}
