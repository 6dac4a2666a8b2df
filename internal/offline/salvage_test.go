package offline

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/etcdfile"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/pb/leasepb"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/state/auth"
	"github.com/plinthdb/plinth/internal/storage/datadir"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

var salvageSeeds = flag.Uint64("salvage-seeds", 3, "how many members TestSalvageNeverMisleads damages")

// An outcome is what a salvage said, and what its snapshot holds.
type outcome struct {
	Salvaged
	listed map[string]Fate
	keys   map[string]keyspace.KeyValue
	leases map[int64]bool
	policy *auth.Policy
}

func (d *drawnMember) salvage(o SalvageOptions) (got outcome, err error) {
	t := d.t
	got = outcome{listed: map[string]Fate{}, keys: map[string]keyspace.KeyValue{}, leases: map[int64]bool{}}
	o.Listed = func(fate Fate, key []byte) error {
		if got.listed[string(key)] != "" {
			t.Errorf("%s is listed twice", key)
		}
		got.listed[string(key)] = fate
		return nil
	}
	before, path := d.files(), filepath.Join(t.TempDir(), "out.db")
	got.Salvaged, err = Salvage(t.Context(), d.paths, path, o)
	if !maps.Equal(before, d.files()) {
		t.Error("the member's files have changed")
	}
	if _, errStat := os.Stat(path); err != nil {
		if errStat == nil {
			t.Errorf("%v, and there is a snapshot", err)
		}
		return got, err
	}
	db, err := etcdfile.OpenDB(path)
	check(t, err)
	defer func() { check(t, db.Close()) }()
	m := Rules{}.newMachine()
	_, err = m.Restore(db.Rows(), nil)
	check(t, err)
	got.policy = m.Auth.Policy()
	for _, id := range m.Leases.IDs() {
		got.leases[id] = true
	}
	for row := range db.Rows() {
		if kv, _ := keyspace.ParseKeyValue(bytes.Clone(row.Value)); row.Bucket == schema.BucketKey && kv.Version == 0 {
			delete(got.keys, string(kv.Key))
		} else if row.Bucket == schema.BucketKey {
			got.keys[string(kv.Key)] = kv
		}
	}
	return got, nil
}

// judge holds a salvage without options against the model, and returns what is wrong.
func (d *drawnMember) judge(got outcome) (wrong []string) {
	for key, kv := range got.keys {
		want, alive := d.keys[key]
		if !alive || !bytes.Equal(kv.Value, want.Value) || kv.Lease != want.Lease || got.Whole() && !bytes.Equal(kv.Encode(), want.Encode()) {
			wrong = append(wrong, fmt.Sprintf("%s is at revision %d, not %d", key, kv.Mod, want.Mod))
		}
		if kv.Lease != 0 && !got.leases[kv.Lease] || got.listed[key] != "" {
			wrong = append(wrong, key+" has no lease, or is both listed and kept")
		}
	}
	unnamed := slices.ContainsFunc(got.Losses, func(loss string) bool { return strings.Contains(loss, "not known") })
	for key := range d.keys {
		if _, kept := got.keys[key]; !kept && got.listed[key] == "" && !unnamed {
			wrong = append(wrong, key+" is gone, and not listed")
		}
	}
	if got.policy.Enabled() != d.m.Auth.Policy().Enabled() {
		wrong = append(wrong, "authentication has changed")
	}
	if got.Whole() && (got.Revision != d.m.KV.Rev() || len(got.leases) != d.m.Leases.Len()) || len(got.listed) != got.Lost+got.Doubtful {
		wrong = append(wrong, fmt.Sprintf("it reports %+v at revision %d", got.Salvaged, d.m.KV.Rev()))
	}
	return wrong
}

// mustSalvage also judges the outcome, unless an option lets it differ from the model.
func (d *drawnMember) mustSalvage(o SalvageOptions) outcome {
	d.t.Helper()
	got, err := d.salvage(o)
	if check(d.t, err); !o.KeepDoubtful && !o.DropAuth && d.judge(got) != nil {
		d.t.Fatal(d.judge(got))
	}
	return got
}

// Each file in turn is damaged in some way, and for every third seed a second file as well.
func TestSalvageNeverMisleads(t *testing.T) {
	whole, lossy := 0, 0
	for seed := range *salvageSeeds {
		d := newDrawnMember(t, seed, []string{"", "/wal"}[seed%2])
		if seed%4 == 1 {
			d.addRoot()
			d.enableAuth()
		}
		for round := range 4 {
			d.work(90)
			if d.flush(); round == int(seed%4) {
				d.forget()
			}
		}
		d.work(int(seed%5) * 15)
		d.kill()
		if got := d.mustSalvage(SalvageOptions{}); !got.Whole() || got.Damage != nil {
			t.Fatalf("seed %d: a sound member gives %+v", seed, got.Salvaged)
		}
		files := d.files()
		paths := slices.DeleteFunc(slices.Sorted(maps.Keys(files)), func(path string) bool { return strings.HasSuffix(strings.ToLower(path), "lock") })
		for _, path := range paths {
			damaged := []string{path}
			if other := paths[d.random.IntN(len(paths))]; seed%3 == 2 && strings.HasSuffix(other, ".sst") && strings.HasSuffix(path, ".sst") && other != path {
				damaged = append(damaged, other)
			}
			var how []string
			for _, path := range damaged {
				how = append(how, d.damage(path, []byte(files[path])))
			}
			got, err := d.salvage(SalvageOptions{})
			if err != nil && strings.Contains(err.Error(), "--drop-auth") {
				got, err = d.salvage(SalvageOptions{DropAuth: true})
				got.policy = d.m.Auth.Policy()
			}
			switch {
			case errors.Is(err, errNothingSure):
			case err != nil:
				t.Fatalf("seed %d, %s: %v", seed, how, err)
			case d.judge(got) != nil:
				t.Fatalf("seed %d, %s: %s; %+v", seed, how, d.judge(got), got.Salvaged)
			case got.Whole():
				whole++
			case !strings.HasSuffix(path, ".sst") && !strings.HasSuffix(path, ".log"):
				t.Fatalf("seed %d, %s: the file holds no data, but %+v", seed, how, got.Salvaged)
			default:
				lossy++
			}
			for _, path := range damaged {
				check(t, disk.WriteFile(d.paths.FS, path, []byte(files[path])))
			}
		}
	}
	if whole == 0 || lossy == 0 {
		t.Errorf("%d salvages were whole and %d were not, so one kind is untested", whole, lossy)
	}
}

func (d *drawnMember) damage(path string, data []byte) string {
	used := len(bytes.TrimRight(data, "\x00"))
	switch roll := d.random.IntN(10); {
	case used == 0 || roll == 0:
		check(d.t, d.paths.FS.Remove(path))
		return path + " removed"
	case roll == 1:
		data = data[:d.random.IntN(used)]
		check(d.t, disk.WriteFile(d.paths.FS, path, data))
		return fmt.Sprintf("%s cut to %d", path, len(data))
	}
	at := d.random.IntN(used)
	data[at] ^= 1 << d.random.IntN(8)
	check(d.t, disk.WriteFile(d.paths.FS, path, data))
	return fmt.Sprintf("%s flipped at %d of %d", path, at, used)
}

// large gives a value a block to itself.
func large(text string) string { return text + strings.Repeat(".", 5000) }

func TestSalvageLosesOnlyTheDamagedValue(t *testing.T) {
	for _, inLog := range []bool{false, true} {
		d := newDrawnMember(t, 1, "")
		d.put("a", large("older"))
		d.forget()
		d.put("a", large("newer"))
		d.put("b", large("other"))
		if d.flush(); !inLog {
			d.forget()
		}
		d.kill()
		d.flipNear(".sst", "newer")
		got := d.mustSalvage(SalvageOptions{KeepDoubtful: true})
		if inLog && (!got.Whole() || d.judge(got) != nil) || !inLog && (len(got.keys) != 1 || !maps.Equal(got.listed, map[string]Fate{"a": Lost})) {
			t.Errorf("with the value in the log: %v, listed %v of %+v", inLog, got.listed, got.Salvaged)
		}
	}
}

func TestSalvageOfATableWithoutItsFooter(t *testing.T) {
	d := newDrawnMember(t, 1, "")
	d.work(200)
	d.forget()
	d.kill()
	for path, data := range d.files() {
		if strings.HasSuffix(path, ".sst") {
			check(t, disk.WriteFile(d.paths.FS, path, []byte(data[:len(data)-20])))
		}
	}
	if got := d.mustSalvage(SalvageOptions{}); !got.Whole() || len(got.Damage) < 3 {
		t.Errorf("got %+v", got.Salvaged)
	}
}

func TestSalvageAfterAGapInTheLog(t *testing.T) {
	d := newDrawnMember(t, 1, "")
	d.put("old", "1")
	d.put("changed", "1")
	d.forget()
	d.put("changed", "in the gap")
	d.put("later", "1")
	d.kill()
	d.flipNear(".log", "in the gap")
	want := map[string]Fate{"old": Doubtful, "changed": Doubtful}
	if got := d.mustSalvage(SalvageOptions{}); !maps.Equal(got.listed, want) || len(got.keys) != 1 {
		t.Errorf("listed %v, and kept %d", got.listed, len(got.keys))
	}
	if got := d.mustSalvage(SalvageOptions{KeepDoubtful: true}); !maps.Equal(got.listed, want) || len(got.keys) != 3 || got.Whole() {
		t.Errorf("with the doubtful keys, listed %v, and kept %d", got.listed, len(got.keys))
	}
}

func TestSalvageOfALogWhoseHeadersAreDamaged(t *testing.T) {
	d := newDrawnMember(t, 1, "")
	d.work(200)
	d.kill()
	for path, data := range d.files() {
		if strings.Contains(path, "/log/") && strings.HasSuffix(path, ".log") {
			check(t, disk.WriteFile(d.paths.FS, path, append(make([]byte, 56), data[56:]...)))
		}
	}
	if got := d.mustSalvage(SalvageOptions{}); !got.Whole() || got.Damage == nil {
		t.Errorf("got %+v", got.Salvaged)
	}
}

func TestSalvageNeverOpensTheClusterUnasked(t *testing.T) {
	for _, file := range []string{".sst", ".log"} {
		d := newDrawnMember(t, 1, "")
		d.addRoot()
		d.put("a", "1")
		d.forget()
		d.header = &pb.RequestHeader{Username: "turned on here"}
		if d.enableAuth(); file == ".sst" {
			d.forget()
		}
		d.kill()
		d.flipNear(file, map[string]string{".sst": "Enabled", ".log": "turned on here"}[file])
		_, err := d.salvage(SalvageOptions{KeepDoubtful: true})
		requireError(t, err, "--drop-auth")
		got := d.mustSalvage(SalvageOptions{KeepDoubtful: true, DropAuth: true})
		if users, _ := got.policy.UserList(auth.Identity{}); got.Whole() || got.policy.Enabled() || len(users.Users) > 0 || len(got.keys) != 1 {
			t.Errorf("%s: got %+v with the users %v", file, got.Salvaged, users)
		}
	}
}

func TestSalvageGrantsALostLeaseAgain(t *testing.T) {
	d := newDrawnMember(t, 1, "")
	const leases = 1000
	for id := range int64(leases) {
		d.do(&pb.InternalRaftRequest{LeaseGrant: &pb.LeaseGrantRequest{ID: 1 + id, TTL: 60}})
	}
	d.do(&pb.InternalRaftRequest{Put: &pb.PutRequest{Key: []byte("a"), Lease: leases / 2}})
	d.forget()
	d.kill()
	stored, _ := proto.Marshal(&leasepb.Lease{ID: leases / 2, TTL: 60})
	d.flipNear(".sst", string(stored))
	if got := d.mustSalvage(SalvageOptions{}); got.Whole() || len(got.keys) != 1 || len(got.leases) == leases {
		t.Errorf("got %+v with %d leases", got.Salvaged, len(got.leases))
	}
}

func TestSalvageOfFilesSetAside(t *testing.T) {
	d := newDrawnMember(t, 1, "")
	d.work(50)
	d.flush()
	d.kill()
	check(t, d.paths.FS.Rename("/member/plinth", "/member/plinth.replaced"))
	_, err := d.salvage(SalvageOptions{})
	requireError(t, err, "holds no files of a Plinth member")
	d.paths.Data = "/member/plinth.replaced"
	if got := d.mustSalvage(SalvageOptions{}); !got.Whole() {
		t.Errorf("got %+v", got.Salvaged)
	}
	d.paths.Data += "/state-1" // without its log, nothing is known to be current
	_, err = d.salvage(SalvageOptions{})
	requireError(t, err, "--keep-doubtful")
	if got := d.mustSalvage(SalvageOptions{KeepDoubtful: true}); got.Doubtful != len(d.keys) || len(got.keys) != len(d.keys) {
		t.Errorf("got %+v", got.Salvaged)
	}
}

func TestSalvageOfFormat1(t *testing.T) {
	paths := datadir.Paths{FS: vfs.Default, Data: t.TempDir()}
	check(t, os.CopyFS(paths.Data, os.DirFS("../replication/replica/testdata/format1")))
	o := SalvageOptions{Listed: func(_ Fate, key []byte) error { return fmt.Errorf("%q is listed", key) }}
	_, err := Salvage(t.Context(), paths, filepath.Join(paths.Data, "out.db"), o)
	requireError(t, err, "must stay as it is")
	flip(t, filepath.Join(paths.Data, "plinth/identity"), "cluster")
	got, err := Salvage(t.Context(), paths, filepath.Join(t.TempDir(), "out.db"), o)
	if check(t, err); !got.Whole() || got.Revision != 23 || got.Keys != 5 || len(got.Damage) != 1 {
		t.Errorf("got %+v", got)
	}
}

// Format 1 has no outlines, which would say whose versions a damaged block held.
func TestSalvageWithoutOutlinesDoubtsWhatIsOlder(t *testing.T) {
	d := newDrawnMember(t, 1, "")
	for _, kv := range [][2]string{{"a", "older"}, {"b", "other"}, {"a", "newer"}, {"c", "next"}, {"d", "last"}} {
		d.put(kv[0], large(kv[1]))
	}
	d.forget()
	d.kill()
	d.flipNear(".sst", "newer")
	outline := schema.Outline{Key: []byte("d"), Digest: schema.Digest(new(d.keys["d"]).Encode())}
	d.flipNear(".sst", string(outline.Append(nil)[:8]))
	if got := d.mustSalvage(SalvageOptions{}); got.listed["a"] != Doubtful || got.listed["b"] != Doubtful || got.listed["d"] != "" {
		t.Errorf("listed %v", got.listed)
	}
}
