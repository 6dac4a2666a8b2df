package etcdfile

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/fuzztest"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/schema"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Fatalf("got error %v, want one with %q", err, word)
		}
	}
}

func encode(t testing.TB, m proto.Message) []byte {
	b, err := proto.Marshal(m)
	must(t, err)
	return b
}

func row(bucket schema.Bucket, key, value string) schema.Row {
	return schema.Row{Bucket: bucket, Key: []byte(key), Value: []byte(value)}
}

// state has keys at revisions from 2 on, and then a delete of the first.
func state(t testing.TB, version string, keys, valueSize int) []schema.Row {
	rows := []schema.Row{
		row(schema.BucketMeta, schema.MetaIndex, string(schema.Uint64(9))),
		row(schema.BucketMeta, schema.MetaTerm, string(schema.Uint64(2))),
		row(schema.BucketCluster, schema.ClusterVersion, version),
		row(schema.BucketMembers, "a", `{"id":10,"peerURLs":["http://a"]}`),
		row(schema.BucketMembers, "b", `{"id":11,"peerURLs":["http://b"],"isLearner":true}`),
		row(schema.BucketMembersRemoved, "c", "removed"),
		row(schema.BucketAlarm, "\x08\x0a\x10\x01", ""),
		row(schema.BucketAuth, "authRevision", string(schema.Uint64(5))),
	}
	for i := range keys + 1 {
		at := keyspace.RevisionKey{Rev: keyspace.Revision(i + 2), Tombstone: i == keys}
		kv := &mvccpb.KeyValue{Key: fmt.Append(nil, i%keys), Value: bytes.Repeat([]byte{byte(i)}, i*7919%valueSize)}
		rows = append(rows, schema.Row{Bucket: schema.BucketKey, Key: at.Append(nil), Value: encode(t, kv)})
	}
	return rows
}

// seq reuses its buffer, as a source of rows may.
func seq(rows []schema.Row) schema.Rows {
	return func(yield func(schema.Row, error) bool) {
		var b []byte
		for _, r := range rows {
			b = append(append(b[:0], r.Key...), r.Value...)
			if !yield(schema.Row{Bucket: r.Bucket, Key: b[:len(r.Key)], Value: b[len(r.Key):]}, nil) {
				return
			}
		}
	}
}

func writeDB(t testing.TB, rows []schema.Row) string {
	path := filepath.Join(t.TempDir(), "db")
	_, err := WriteDB(path, seq(rows))
	must(t, err)
	return path
}

func openDB(t *testing.T, path string) *DB {
	db, err := OpenDB(path)
	must(t, err)
	t.Cleanup(func() { must(t, db.Close()) })
	return db
}

func withBolt(t *testing.T, path string, use func(*bbolt.Tx) error) {
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{NoSync: true, NoFreelistSync: true})
	must(t, err)
	must(t, errors.Join(db.Update(use), db.Close()))
}

func readFile(t testing.TB, path string) []byte {
	b, err := os.ReadFile(path)
	must(t, err)
	return b
}

func TestRowsSurviveARoundTrip(t *testing.T) {
	rows := state(t, "3.7.0", 1500, 9000) // more than one chunk
	path := filepath.Join(t.TempDir(), "db")
	meta, err := WriteDB(path, seq(append([]schema.Row{row(schema.BucketMeta, schema.MetaConfState, "stale")}, rows...)))
	must(t, err)
	db := openDB(t, path)
	members := []membership.Member{{ID: 10, PeerURLs: []string{"http://a"}}, {ID: 11, PeerURLs: []string{"http://b"}, IsLearner: true}}
	want := Meta{Index: 9, Term: 2, Revision: 1502, ClusterVersion: "3.7.0", Membership: membership.Membership{Members: members, Removed: []membership.ID{12}}}
	if !reflect.DeepEqual(meta.Meta, want) || !reflect.DeepEqual(db.Meta(), want) {
		t.Errorf("wrote %+v, read %+v", meta, db.Meta())
	}
	for got, err := range db.Rows() {
		must(t, err)
		if got.Bucket != rows[0].Bucket || !bytes.Equal(got.Key, rows[0].Key) || !bytes.Equal(got.Value, rows[0].Value) {
			t.Fatalf("got row %q, want %q", got.Key, rows[0].Key)
		}
		rows = rows[1:]
	}
	if len(rows) > 0 {
		t.Errorf("%d rows are missing", len(rows))
	}
	must(t, db.Check())
}

func TestDerivedRows(t *testing.T) {
	for version, storage := range map[string]string{"3.5.0": "", "3.6.0": "3.6.0", "3.7.4": "3.7.0"} {
		rows := slices.DeleteFunc(state(t, version, 1, 1), func(r schema.Row) bool { return r.Bucket == schema.BucketAuth })
		withBolt(t, writeDB(t, append(rows, row(schema.BucketMeta, schema.MetaStorageVersion, "3.9.0"))), func(tx *bbolt.Tx) error {
			get := func(bucket, key string) string { return string(tx.Bucket([]byte(bucket)).Get([]byte(key))) }
			got := []string{get("meta", "storageVersion"), get("meta", "confState"), get("auth", "authRevision"), get("lease", "none")}
			if !slices.Equal(got, []string{storage, `{"voters":[10],"learners":[11],"auto_leave":false}`, string(schema.Uint64(1)), ""}) {
				t.Errorf("%s: got %q", version, got)
			}
			return <-tx.Check()
		})
	}
}

func TestStatusAgreesWithBoltAfterDeletes(t *testing.T) {
	rows := state(t, "3.6.0", 900, 500)
	path := writeDB(t, rows)
	withBolt(t, path, func(tx *bbolt.Tx) error {
		for _, r := range rows[100:400] {
			must(t, tx.Bucket([]byte("key")).Delete(r.Key))
		}
		return nil
	})
	want := Status{Revision: 902, TotalKey: 599, Keys: 599, Version: "3.6.0"}
	withBolt(t, path, func(tx *bbolt.Tx) error {
		want.TotalSize = tx.Size()
		return tx.ForEach(func(name []byte, b *bbolt.Bucket) error {
			want.Hash = crc32.Update(want.Hash, castagnoli, name)
			return b.ForEach(func(k, v []byte) error {
				want.Hash = crc32.Update(want.Hash, castagnoli, slices.Concat(k, v))
				return nil
			})
		})
	})
	if got, err := openDB(t, path).Status(); err != nil || got != want {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
}

func TestOpenRefuses(t *testing.T) {
	source := written(t, state(t, "3.7.0", 50, 500))
	path := source.path
	var saved bytes.Buffer
	must(t, source.Save(t.Context(), &saved))
	snapshot := filepath.Join(t.TempDir(), "snapshot")
	must(t, os.WriteFile(snapshot, saved.Bytes(), 0o600))
	if !openDB(t, snapshot).HasChecksum() || openDB(t, path).HasChecksum() {
		t.Error("only the streamed file has a checksum")
	}
	saved.Bytes()[9000] ^= 1
	for words, content := range map[string][]byte{"checksum": saved.Bytes(), "truncated": saved.Bytes()[:9000], "not an etcd database": nil} {
		must(t, os.WriteFile(snapshot, content, 0o600))
		_, err := OpenDB(snapshot)
		wantError(t, err, words, snapshot)
	}
	_, err := OpenDB(writeDB(t, state(t, "3.8.0", 1, 1)))
	wantError(t, err, "storage version 3.8.0")
	held := writeDB(t, state(t, "3.7.0", 1, 1))
	withBolt(t, held, func(*bbolt.Tx) error {
		_, err := OpenDB(held)
		wantError(t, err, ErrInUse.Error())
		return nil
	})
}

func TestFailedWriteLeavesNothingAndReplacesNothing(t *testing.T) {
	path := writeDB(t, state(t, "3.7.0", 1, 1))
	_, err := WriteDB(path, seq(nil))
	wantError(t, err, os.ErrExist.Error())
	must(t, openDB(t, path).Check())
	_, err = WriteDB(path+"2", func(yield func(schema.Row, error) bool) { yield(schema.Row{}, errors.New("source failed")) })
	wantError(t, err, "source failed")
	if _, err := os.Stat(path + "2"); err == nil {
		t.Error("a partial file remains")
	}
}

// readDamagedDB fails the test if Check passes a file that Rows cannot read.
func readDamagedDB(t *testing.T, path string, content []byte) (refused bool) {
	must(t, os.WriteFile(path, content, 0o600))
	db, err := OpenDB(path)
	if err != nil {
		return true
	}
	defer func() { must(t, db.Close()) }()
	refused = db.Check() != nil
	for _, err := range db.Rows() {
		if !refused {
			must(t, err)
		}
	}
	return refused
}

func TestDamagedPagesGiveErrors(t *testing.T) {
	path := writeDB(t, state(t, "3.7.0", 40, 500))
	good, random := readFile(t, path), rand.New(rand.NewPCG(1, 2))
	refusals := 0
	for range 400 {
		bad := bytes.Clone(good)
		bad[random.IntN(len(bad)/4096)*4096+random.IntN(64)] ^= 1 << random.IntN(8)
		if readDamagedDB(t, path, bad) {
			refusals++
		}
	}
	if refusals < 100 {
		t.Errorf("only %d files were refused", refusals)
	}
	for id := 2; id < len(good)/4096; id++ {
		if page := good[id*4096:]; native.Uint16(page[8:]) == branchPage {
			native.PutUint64(page[pageHeaderSize+8:], uint64(id))
		}
	}
	if !readDamagedDB(t, path, good) {
		t.Error("a page that is its own child was accepted")
	}
}

func FuzzDB(f *testing.F) {
	f.Add(readFile(f, writeDB(f, state(f, "3.5.0", 1, 1))))
	f.Add(readFile(f, writeDB(f, state(f, "3.7.0", 30, 500))))
	f.Fuzz(func(t *testing.T, content []byte) {
		fuzztest.Bounded(t, len(content), func() { readDamagedDB(t, filepath.Join(t.TempDir(), "db"), content) })
	})
}

func BenchmarkWriteDB(b *testing.B) {
	rows := state(b, "3.7.0", 20_000, 4000)
	for b.Loop() {
		must(b, os.Remove(writeDB(b, rows)))
	}
}

func TestMembershipJSON(t *testing.T) {
	want := membership.Membership{Members: []membership.Member{
		{ID: 10, PeerURLs: []string{"http://a"}, Name: `"a"`, ClientURLs: []string{"http://c"}},
		{ID: 11, PeerURLs: []string{"http://b"}, IsLearner: true},
	}, Removed: []membership.ID{12}}
	data := MembershipJSON(want.Members, want.Removed, "3.6.0")
	if got, version, err := ParseMembershipJSON(data); err != nil || version != "3.6.0" || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %q, %v", got, version, err)
	}
	if file := `{"Path":"/0/members/a/raftAttributes","Value":"{\"peerURLs\":[\"http://a\"]}","Children":null}`; !bytes.Contains(data, []byte(file)) {
		t.Errorf("%s lacks %s", data, file)
	}
	_, _, err := ParseMembershipJSON([]byte(`{"Root":{"Children":{"0":{"Children":{"members":{"Children":{"a":null}}}}}}}`))
	wantError(t, err, `member "a"`)
}

func TestSetRolesMendsTheLearnerMarks(t *testing.T) {
	rows := []schema.Row{membership.Member{ID: 1, IsLearner: true}.Row(), membership.Member{ID: 2}.Row()}
	path := filepath.Join(t.TempDir(), "db")
	_, err := WriteDB(path, schema.AtPosition(seq(rows), 1, 1))
	must(t, err)
	db, want := openDB(t, path), &raftpb.ConfState{Voters: []uint64{1}, Learners: []uint64{2}, AutoLeave: new(false)}
	db.SetRoles(want)
	var loaded membership.Membership
	for row, err := range db.Rows() {
		must(t, err)
		must(t, loaded.Load(row))
	}
	must(t, loaded.ConfState().Equivalent(want))
	must(t, db.Meta().ConfState().Equivalent(want))
}
