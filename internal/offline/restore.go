package offline

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/plinthdb/plinth/internal/format/etcdfile"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/storage/datadir"
)

// DefaultBump is more revisions than a cluster gains between a backup and its restore: eleven days'
// worth at a thousand writes a second. It is fixed, so that members who restore one file apart agree.
const DefaultBump = 1_000_000_000

// RestoreOptions say which member of which new cluster to make.
type RestoreOptions struct {
	Paths    datadir.Paths
	Self     membership.ID
	Founders []membership.Member
	// BumpRevision is added to the revision, and all history before the result is marked compacted.
	BumpRevision  uint64
	SkipHashCheck bool
	Progress      Progress
}

// Restore makes a data directory from a snapshot. The member's ID and the log position are those that
// etcdutl would give it. The cluster's ID also depends on the snapshot's contents, and is returned.
func Restore(ctx context.Context, path string, o RestoreOptions) (cluster membership.ID, err error) {
	open := etcdfile.OpenDB
	if o.SkipHashCheck {
		open = etcdfile.OpenDBUnverified
	}
	db, err := open(path)
	if err != nil {
		return 0, badSnapshot(err)
	}
	defer func() { _ = db.Close() }() // it was only read
	if err := db.Check(); err != nil {
		return 0, badSnapshot(err)
	} else if !db.HasChecksum() && !o.SkipHashCheck {
		return 0, fmt.Errorf("%s has no checksum: if it was copied from etcd's data directory, pass --skip-hash-check", path)
	}
	rows := watched(ctx, db.Rows(), db.Size(), o.Progress.stage(0, 1))
	return restore(rows, cmp.Or(db.Meta().ClusterVersion, db.StorageVersion()), db.Meta().Revision, o)
}

// RestoreRows is Restore from a state's rows, in any order. The revision is raised from highest.
func RestoreRows(rows schema.Rows, highest keyspace.Revision, o RestoreOptions) (cluster membership.ID, err error) {
	return restore(rows, "", highest, o)
}

func restore(rows schema.Rows, version string, highest keyspace.Revision, o RestoreOptions) (cluster membership.ID, err error) {
	rows = withCluster(rows, membership.Membership{Members: o.Founders}, version)
	if o.BumpRevision > uint64(math.MaxInt64/2-highest) {
		return 0, fmt.Errorf("--bump-revision %d leaves no room for later revisions", o.BumpRevision)
	} else if o.BumpRevision > 0 {
		// The empty row is etcdutl's, and is what an etcd that is later given this state takes its revision from.
		mark := keyspace.RevisionKey{Rev: highest + keyspace.Revision(o.BumpRevision)}.Append(nil)
		rows = replaced(rows, func(row schema.Row) bool {
			return row.Bucket == schema.BucketMeta && string(row.Key) == schema.MetaScheduledCompact
		},
			[]schema.Row{metaRow(schema.MetaScheduledCompact, mark), {Bucket: schema.BucketKey, Key: mark}})
	}

	dir, err := datadir.Lock(o.Paths)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, dir.Close()) }()
	if kind, err := dir.Kind(); err != nil || kind != datadir.Empty {
		return 0, errors.Join(fmt.Errorf("data-dir %q not empty: move it away, or choose another", dir.Data), err)
	}
	index := uint64(len(o.Founders))
	rows = schema.AtPosition(rows, index, 1)
	err = dir.Create(datadir.Seed{
		Cluster: membership.ClusterID(o.Founders), Member: o.Self, Rows: rows, Term: 1, Commit: raftlog.Index(index), Restored: true, OwnClusterID: true,
	}, quiet)
	return dir.Cluster, err
}
