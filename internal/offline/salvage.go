package offline

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/plinthdb/plinth/internal/format/etcdfile"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/storage/backend"
	"github.com/plinthdb/plinth/internal/storage/datadir"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// SalvageOptions say what to do about damage that leaves a choice.
type SalvageOptions struct {
	KeepDoubtful bool // the snapshot gets the last known value of each Doubtful key
	DropAuth     bool // the snapshot has no users or roles, and authentication is off
	// Listed is told of each key that is lost or doubtful, once. The key is valid only during the call.
	Listed   func(Fate, []byte) error
	Progress Progress
}

// A Fate is what damage has done to a key.
type Fate string

// The fates.
const (
	Lost     Fate = "lost"     // it exists, or may, and no value of it can be offered
	Doubtful Fate = "doubtful" // it has a sound value, but a write that is lost may have changed or deleted it
)

// Salvaged is the outcome of a salvage.
type Salvaged struct {
	Summary
	Damage         []string // a sentence for each thing that is wrong with the files
	Losses         []string // a sentence for each loss that is not a listed key
	Lost, Doubtful int
}

// Whole reports whether the snapshot has everything that the member had.
func (s Salvaged) Whole() bool { return s.Lost+s.Doubtful+len(s.Losses) == 0 }

// Salvage saves all that is sound of a stopped member's state, and changes nothing of the member's.
// After an error, the result still names the damage that was found.
func Salvage(ctx context.Context, paths datadir.Paths, file string, o SalvageOptions) (_ Salvaged, err error) {
	if err := checkOutside(file, paths); err != nil {
		return Salvaged{}, err
	}
	dir, err := datadir.OpenWreck(paths)
	if err != nil {
		return Salvaged{}, err
	}
	defer func() { err = errors.Join(err, dir.Close()) }()
	s := &salvage{options: o, lost: newLostValues(), doubts: newDoubts()}
	if s.log, err = wal.OpenWreck(ctx, dir.Log); err != nil {
		return Salvaged{}, err
	}
	state, named := dir.State(s.log.Generation)
	if !named {
		s.log.Disown()
	}
	if s.stored, err = backend.OpenWreck(ctx, paths.FS, state, o.Progress.stage(0, 3)); err != nil {
		return Salvaged{}, err
	}
	s.result.Damage = slices.Concat(dir.Damage, s.log.Damage, s.stored.Damage)
	s.result.Summary, err = Save(ctx, Target{Path: file}, func(w io.Writer, scratch string) (keyspace.Revision, error) {
		written, err := s.write(ctx, scratch)
		if err != nil {
			return 0, err
		}
		return 0, written.Save(ctx, w)
	})
	return s.result, err
}

// checkOutside refuses a file in one of the member's directories, where the work on it would be a change.
func checkOutside(file string, paths datadir.Paths) error {
	resolve := func(path string) string {
		path, _ = filepath.Abs(path)
		resolved, _ := filepath.EvalSymlinks(path)
		return cmp.Or(resolved, path) + string(filepath.Separator)
	}
	target, _ := followLinks(file) // Save says what is wrong with the path
	for _, dir := range []string{paths.Data, paths.WAL, paths.Failover} {
		if dir != "" && strings.HasPrefix(resolve(filepath.Dir(cmp.Or(target, file))), resolve(dir)) {
			return fmt.Errorf("%s is inside %s, which must stay as it is: name a file elsewhere, best on another disk", file, dir)
		}
	}
	return nil
}

// A salvage copies the sound rows to a backend of its own, applies the log to that, and writes out what it can vouch for.
//
// A version whose value is lost stays in that backend, with an empty value, so that the entries which
// compare its revisions do what they did. Keys are left out only at the end, and history goes with
// them, so that no older version takes their place.
type salvage struct {
	options SalvageOptions
	log     *wal.Wreck
	stored  *backend.Wreck
	result  Salvaged

	state  *backend.DB
	bytes  int64 // about as many as its rows have
	lost   *lostValues
	doubts *doubts
	trust  trust
}

// trust is how far the state is known to be the one to which the next entry was applied.
type trust int

const (
	exact trust = iota
	// approximate is for a state whose keys or leases may differ. An entry is applied only if they cannot matter to it.
	approximate
	// none is for a state that may already hold the entry, or may lack the reason for which it was refused.
	none
)

func (s *salvage) lose(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(s.result.Losses, text) {
		s.result.Losses = append(s.result.Losses, text)
	}
}

func (s *salvage) write(ctx context.Context, scratch string) (_ etcdfile.Written, err error) {
	if err := s.preferLog(); err != nil {
		return etcdfile.Written{}, err
	}
	if !s.stored.Whole(schema.BucketAuth, schema.BucketAuthRoles) {
		if err := s.doubtAuth("the damage is where the users and roles are kept, and whether authentication is on"); err != nil {
			return etcdfile.Written{}, err
		}
	}
	options := backend.Options{FS: vfs.Default, Dir: filepath.Join(scratch, "state"), Logger: quiet}
	rows := watched(ctx, s.lost.standIn(s.stored.Rows(), &s.bytes), s.stored.Bytes, s.options.Progress.stage(1, 3))
	if err := backend.Create(options, rows); err != nil {
		return etcdfile.Written{}, err
	}
	if s.state, err = backend.Open(options); err != nil {
		return etcdfile.Written{}, err
	}
	defer func() { err = errors.Join(err, s.state.Close(), os.RemoveAll(options.Dir)) }()
	if err := s.lost.recover(s.log.Entries(0), s.state); err != nil {
		return etcdfile.Written{}, err
	}
	m, err := s.replay(ctx)
	if err != nil {
		return etcdfile.Written{}, err
	}
	written, err := etcdfile.WriteDB(filepath.Join(scratch, "db"), watched(ctx, s.vouched(m), s.bytes, s.options.Progress.stage(2, 3)))
	if errors.Is(err, errNothingSure) {
		err = errors.Unwrap(err) // the name of the scratch file would only distract
	}
	return written, err
}

// preferLog does without a damaged backend if the log has every entry since the cluster was founded.
func (s *salvage) preferLog() error {
	if len(s.stored.Damage) == 0 {
		return nil
	}
	var last raftlog.Index
	for e, err := range s.log.Entries(0) {
		if err != nil || raftlog.PositionOf(e).Index != last+1 || last == 0 && e.GetType() != raftpb.EntryConfChange {
			return err
		}
		last++
	}
	if last > 0 && last >= s.stored.Position.Index && s.log.EndsAt(last) {
		s.stored = backend.EmptyWreck()
	}
	return nil
}

// doubtAuth never lets damage alone decide who may use the cluster.
func (s *salvage) doubtAuth(why string) error {
	if !s.options.DropAuth {
		return fmt.Errorf("%s: pass --drop-auth for a snapshot with no users and authentication off; "+
			"if the cluster had it on, restore that where no client can reach it, and add the users again", why)
	}
	s.lose("Any users and roles are lost, and authentication is off.")
	return nil
}
