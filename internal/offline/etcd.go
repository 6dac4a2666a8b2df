package offline

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/etcdfile"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/pb/walpb"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/storage/datadir"
)

// An etcdDir is the files of a stopped etcd member, which cannot start while they are open.
//
// It owns their locks, and only reads. etcd spreads its state over a database, a log and .snap
// files, which a crash leaves at different points, and each series trusts another of them for the
// membership. The history that is made of them must be the one that etcd itself would start from:
// anything less could lose an acknowledged write, or a vote.
type etcdDir struct {
	snapDir, walDir string
	dbs             []*etcdfile.DB // the last holds the state
	log             *etcdfile.WAL
}

func (d *etcdDir) close() (err error) {
	for _, db := range d.dbs {
		err = errors.Join(err, db.Close())
	}
	if d.log != nil {
		err = errors.Join(err, d.log.Close())
	}
	return err
}

// openEtcd checks every file that etcd would start from.
func openEtcd(paths datadir.Paths, rules Rules) (*history, error) {
	d := &etcdDir{snapDir: filepath.Join(paths.Data, "member", "snap")}
	h, err := d.open(paths, rules)
	if err != nil {
		return nil, errors.Join(datadir.Explain(err), d.close())
	}
	return h, nil
}

func (d *etcdDir) open(paths datadir.Paths, rules Rules) (_ *history, err error) {
	if d.walDir, err = findLog(paths); err != nil {
		return nil, err
	}
	db, err := d.openDB("db")
	if err != nil {
		return nil, err
	}
	marks, err := d.readMarks()
	if err != nil {
		return nil, err
	}
	var newest uint64
	var conf *raftpb.ConfState // Raft's, at newest
	for _, mark := range marks {
		if mark.GetIndex() >= newest {
			newest, conf = mark.GetIndex(), mark.GetConfState()
		}
	}
	index := db.Meta().Index
	if newest > index {
		// Either etcd stopped before it had put a leader's snapshot in place, or the index lags and the log has the rest.
		if received, err := d.openDB(fmt.Sprintf("%016x.snap.db", newest)); err == nil {
			db, index = received, max(received.Meta().Index, newest)
		} else if !errors.Is(err, os.ErrNotExist) {
			return nil, err
		}
	}
	if err := db.Check(); err != nil {
		return nil, err
	}

	// Up to 3.5, etcd takes its membership from the newest .snap file and the log after it. The database's copy can be wrong.
	var snap *raftpb.Snapshot
	from, legacy := min(index, newest), db.StorageVersion() == ""
	mayHaveV2Keys := legacy
	if legacy {
		if snap, err = etcdfile.ReadSnap(d.snapDir, marks); err != nil {
			return nil, err
		}
		legacy = snap != nil || newest == 0
		if legacy {
			newest, conf = snap.GetMetadata().GetIndex(), snap.GetMetadata().GetConfState()
			from = min(index, newest)
		}
	}
	if d.log, err = etcdfile.ReadWAL(d.walDir, from); err != nil {
		return nil, err
	}
	// The log knows the term even where the database does not, as in one that 3.4 wrote.
	at := raftlog.Position{Index: raftlog.Index(index), Term: raftlog.Term(d.log.Term(index))}
	if at.Index > 0 && at.Term == 0 {
		return nil, fmt.Errorf("the database in %s stands at entry %d, which the log in %s does not reach: a .wal file is missing or cut short, "+
			"or the two do not belong together", d.snapDir, index, d.walDir)
	}
	members, version := db.Meta().Membership, db.Meta().ClusterVersion
	if legacy {
		var logged string
		if members, logged, err = d.legacyMembership(snap, index, rules); err != nil {
			return nil, err
		}
		version = cmp.Or(logged, version)
	}
	if members, err = d.withRaftRoles(members, db, conf, newest, index); err != nil {
		return nil, err
	}
	hard := d.log.HardState
	h := &history{
		cluster: d.log.ClusterID, member: d.log.MemberID, term: raftlog.Term(hard.GetTerm()), vote: membership.ID(hard.GetVote()), commit: raftlog.Index(max(hard.GetCommit(), index)),
		rows: withCluster(db.Rows(), members, cmp.Or(version, db.StorageVersion())), at: at, bytes: db.Size(), entries: d.entriesAfter(index), last: raftlog.Index(d.log.LastIndex()), close: d.close,
	}
	h.ofEtcd = true
	// etcdutl marks a snapshot at the last of the founding entries. The first election ends both the term and that.
	h.restored = h.term == 1 && newest > 0 && newest == d.log.LastIndex()
	if mayHaveV2Keys {
		if h.v2Keys, err = d.v2Keys(snap); err != nil {
			return nil, err
		}
	}
	if last := raftlog.Term(d.log.Term(uint64(h.last))); last > h.term { // a crash came between the entries and the hard state
		h.term, h.vote = last, 0
	}
	return h, nil
}

// findLog returns the directory of etcd's log. A restore leaves one in the data directory even if the member has a --wal-dir.
func findLog(paths datadir.Paths) (string, error) {
	inside := filepath.Join(paths.Data, "member", "wal")
	var found []string
	for _, dir := range slices.Compact([]string{inside, filepath.Clean(cmp.Or(paths.WAL, inside))}) {
		listing, err := os.ReadDir(dir)
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			return "", err
		}
		if slices.ContainsFunc(listing, func(item os.DirEntry) bool { return strings.HasSuffix(item.Name(), ".wal") }) {
			found = append(found, dir)
		}
	}
	if len(found) == 0 {
		return "", fmt.Errorf("etcd's log is not in %s: pass the --wal-dir that etcd had or, if the member never ran, remove %s",
			cmp.Or(paths.WAL, inside), filepath.Dir(inside))
	}
	first, _ := os.Stat(found[0])
	if last, _ := os.Stat(found[len(found)-1]); !os.SameFile(first, last) {
		return "", fmt.Errorf("both %s and %s hold a log of etcd: move away the .wal files of the older one", found[0], found[1])
	}
	return found[0], nil
}

func (d *etcdDir) openDB(name string) (*etcdfile.DB, error) {
	db, err := etcdfile.OpenDB(filepath.Join(d.snapDir, name))
	if err == nil {
		d.dbs = append(d.dbs, db)
	}
	return db, err
}

func (d *etcdDir) readMarks() ([]*walpb.Snapshot, error) {
	log, err := etcdfile.ReadWAL(d.walDir, math.MaxUint64)
	if err != nil {
		return nil, err
	}
	return log.Snapshots, log.Close()
}

// entriesAfter yields the log with each v2 request turned into its later form, or into an empty entry.
func (d *etcdDir) entriesAfter(index uint64) entries {
	return func(yield func(*raftpb.Entry, error) bool) {
		for e, err := range d.log.Entries() {
			if err == nil && e.GetIndex() <= index {
				continue
			}
			if r, isV2 := etcdfile.ParseV2Request(e.GetData()); isV2 && e.GetType() == raftpb.EntryNormal {
				e.Data, err = proto.Marshal(r)
			}
			if !yield(e, err) || err != nil {
				return
			}
		}
	}
}

// legacyMembership replays, from snap (which may be nil) through index, only the entries about members and the version.
func (d *etcdDir) legacyMembership(snap *raftpb.Snapshot, index uint64, rules Rules) (members membership.Membership, version string, err error) {
	if snap != nil {
		if members, version, err = etcdfile.ParseMembershipJSON(snap.Data); err != nil {
			return members, "", fmt.Errorf("the newest .snap file in %s: %w", d.snapDir, err)
		}
	}
	m, from := rules.newMachine(), snap.GetMetadata().GetIndex()
	if _, err := m.Restore(schema.AtPosition(rowsOf(members.Rows()), from, 0), nil); err != nil {
		return members, "", err
	}
	for e, err := range d.entriesAfter(from) {
		if err != nil {
			return members, "", err
		} else if e.GetIndex() > index {
			break
		}
		if e.GetType() == raftpb.EntryNormal && !describesCluster(e.Data) {
			e.Data = nil
		}
		apply(m, e)
	}
	c := m.Cluster()
	return c.Membership, cmp.Or(c.Version, version), nil
}

func describesCluster(request []byte) bool {
	var r pb.InternalRaftRequest
	return proto.Unmarshal(request, &r) == nil && (r.ClusterMemberAttrSet != nil || r.ClusterVersionSet != nil)
}

// oldestVersion is that of a cluster whose files name none. Left without one, it would be given Plinth's.
const oldestVersion = "3.5.0"

// withCluster yields a state's rows with other members and a version, which come first, out of order.
// If version is empty the state keeps its own, or gets the oldest.
func withCluster(rows schema.Rows, members membership.Membership, version string) schema.Rows {
	return replaced(rows, func(row schema.Row) bool {
		isMember := row.Bucket == schema.BucketMembers || row.Bucket == schema.BucketMembersRemoved
		isVersion := row.Bucket == schema.BucketCluster && string(row.Key) == schema.ClusterVersion
		return isMember || isVersion && version != ""
	}, append(members.Rows(), schema.Row{Bucket: schema.BucketCluster, Key: []byte(schema.ClusterVersion), Value: []byte(cmp.Or(version, oldestVersion))}))
}

// replaced yields added, and then the rows that are not dropped.
func replaced(rows schema.Rows, dropped func(schema.Row) bool, added []schema.Row) schema.Rows {
	return func(yield func(schema.Row, error) bool) {
		for _, row := range added {
			if !yield(row, nil) {
				return
			}
		}
		for row, err := range rows {
			if (err != nil || !dropped(row)) && !yield(row, err) {
				return
			}
		}
	}
}

func rowsOf(rows []schema.Row) schema.Rows {
	return replaced(func(func(schema.Row, error) bool) {}, nil, rows)
}
