package datadir

import (
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/cespare/xxhash/v2"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/storage/backend"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// A new state is built in stagingName, and renamed to readyName once it is whole and durable.
const (
	stagingName = "plinth.new"
	readyName   = "plinth.ready"
	// repairedName stands in for readyName in a repair, so that whoever finishes it knows where the old files go.
	repairedName = "plinth.repaired"
)

const markerText = `This data directory belongs to Plinth, whose state is in the directory plinth beside this file.
etcd would take the directory for an empty one, or for what it held before. This file stands where
etcd's own directory would, so that etcd fails instead. Do not remove it.
To go back to etcd, run "plinth snapshot save" and restore that snapshot.
`

// markerPrefix precedes the log's ID in the marker file. etcd's runbooks restore a snapshot by moving
// member into place, which here would bring only the marker, and leave the older state to be served.
const markerPrefix = "State: "

// A Seed is what a member starts from.
type Seed struct {
	Cluster, Member membership.ID
	Rows            schema.Rows // nil for none
	Term            raftlog.Term
	Vote            membership.ID
	Commit          raftlog.Index
	Entries         []*raftpb.Entry // those after the index at which the rows stand

	History membership.ID // zero if it is not known
	// Restored says that the rows are a backup's. They begin a history of their own, whose ID
	// follows from their contents, so that members who restore the same backup agree on it.
	Restored bool
	// OwnClusterID mixes that history into the cluster's ID. Then even members that know nothing
	// of histories, such as etcd's, keep away.
	OwnClusterID bool
}

// Create gives a directory of kind Empty or Etcd its first state. A crash leaves it as it was, or
// done. etcd's files, and any earlier state of Plinth's, are set aside unchanged.
func (d *Dir) Create(seed Seed, logger *slog.Logger) error {
	if err := d.discardStaging(); err != nil {
		return Explain(err)
	}
	if err := d.checkNoLog(); err != nil {
		return err
	}
	return d.create(seed, readyName, logger)
}

func (d *Dir) create(seed Seed, ready string, logger *slog.Logger) error {
	_ = disk.SyncDir(d.FS, d.FS.PathDir(d.Data)) // whoever made the directory may not have; the parent may be unreadable
	id := Identity{Format: Format, Cluster: seed.Cluster, Member: seed.Member, Log: membership.ID(rand.Uint64()), History: seed.History, Restored: seed.Restored}
	if err := d.stage(&id, seed, logger); err != nil {
		return errors.Join(Explain(err), d.discardStaging())
	}
	if err := disk.Rename(d.FS, d.top(stagingName), d.top(ready)); err != nil {
		return err
	}
	d.Identity = id
	return errors.Join(d.commit(ready), d.lockLog())
}

// checkNoLog keeps a member from starting empty because its data directory is not mounted, or is swapped with another.
func (d *Dir) checkNoLog() error {
	if d.exists(d.top(markerName)) {
		return nil
	}
	for _, dir := range []string{d.Data, d.WAL, d.Failover} {
		if names, _ := d.FS.List(dir); dir != "" && slices.ContainsFunc(names, isLog) {
			return fmt.Errorf("%s holds no member, but %s holds a log: mount the member's data directory, and check that --data-dir, --wal-dir "+
				"and --wal-failover-dir are not swapped; or, to start empty, remove the log too", d.Data, dir)
		}
	}
	return nil
}

func isLog(name string) bool {
	id, ours := strings.CutPrefix(name, logPrefix)
	_, err := membership.ParseID(id)
	return ours && err == nil || strings.HasSuffix(name, ".wal")
}

func (d *Dir) stage(id *Identity, seed Seed, logger *slog.Logger) error {
	const generation = 1
	staging := d.top(stagingName)
	if err := disk.MakeDir(d.FS, staging); err != nil {
		return err
	}
	if seed.Rows == nil {
		seed.Rows = func(func(schema.Row, error) bool) {}
	}
	var contents uint64
	if seed.Restored {
		seed.Rows = digested(seed.Rows, &contents)
	}
	if err := backend.Create(backend.Options{FS: d.FS, Dir: d.stateIn(staging, generation), Logger: logger}, seed.Rows); err != nil {
		return err
	}
	if seed.Restored {
		id.History = membership.ID(max(contents, 1))
	}
	if seed.OwnClusterID {
		id.Cluster = membership.RestoredClusterID(id.Cluster, id.History)
	}
	// The identity comes before the log, which may be outside the directory and is found through it.
	if err := d.writeIdentity(staging, id); err != nil {
		return err
	}
	return wal.Create(d.logIn(staging, id.Log), wal.State{Term: seed.Term, Vote: seed.Vote, Commit: seed.Commit, Generation: generation}, seed.Entries)
}

// digested yields rows, and adds a hash of each of the users' own to sum. It leaves out those that
// say where in its log a backup was taken, so that backups of one state by two members agree.
func digested(rows schema.Rows, sum *uint64) schema.Rows {
	return func(yield func(schema.Row, error) bool) {
		hash := xxhash.New()
		for row, err := range rows {
			if row.Bucket >= schema.BucketAuth {
				hash.ResetWithSeed(uint64(row.Bucket))
				_, _ = hash.Write(row.Key)
				_, _ = hash.Write(row.Value)
				*sum += hash.Sum64()
			}
			if !yield(row, err) {
				return
			}
		}
	}
}

func (d *Dir) discardStaging() (err error) {
	for _, name := range []string{stagingName, readyName, repairedName} {
		if id, errID := d.readIdentity(d.FS, d.top(name)); errID == nil && d.WAL != "" && d.exists(d.WAL) {
			// The identity is all that tells this log from a member's, so the log goes first.
			if err := errors.Join(d.FS.RemoveAll(d.logIn(d.top(name), id.Log).Dir), disk.SyncDir(d.FS, d.WAL)); err != nil {
				return err
			}
		}
		err = errors.Join(err, d.FS.RemoveAll(d.top(name)))
	}
	return errors.Join(err, disk.SyncDir(d.FS, d.Data))
}

// commit puts the ready state in place. Each step may be repeated.
func (d *Dir) commit(ready string) error {
	id, err := d.readIdentity(d.FS, d.top(ready))
	if err != nil {
		return err
	}
	aside := d.top(d.freeName("plinth.replaced"))
	if ready == repairedName {
		aside = d.nextDamagedPath()
	}
	if d.exists(d.home) {
		if err := disk.Rename(d.FS, d.home, aside); err != nil {
			return err
		}
	}
	if err := d.setEtcdAside(); err != nil {
		return err
	}
	if err := disk.WriteFile(d.FS, d.top(markerName), []byte(markerText+markerPrefix+id.Log.String()+"\n")); err != nil {
		return err
	}
	if err := d.removeStopper(); err != nil {
		return err
	}
	return disk.Rename(d.FS, d.top(ready), d.home)
}

// freeName returns name, with a number after it if it is taken.
func (d *Dir) freeName(name string) string {
	free := name
	for n := 2; d.exists(d.top(free)); n++ {
		free = fmt.Sprintf("%s.%d", name, n)
	}
	return free
}
