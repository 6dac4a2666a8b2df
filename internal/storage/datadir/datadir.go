// Package datadir owns the layout of a data directory: its lock, its format version, whose it is,
// and how a new state takes the place of an old one in a single step.
//
//	member             a regular file, on which etcd refuses to start
//	proxy              another, only while member is being replaced
//	plinth.lock
//	plinth/identity    the format version and the IDs
//	plinth/log/        or, with --wal-dir, plinth-LOGID/ in that directory
//	plinth/state-N/    the backend; the log says which N
//	plinth/scratch/    snapshots on their way in or out
//	plinth/incoming/   a peer's files, until all have come
//	plinth.repairs     the ledger of repairs, if there has been one
//	plinth.damaged.N/  what a repair has replaced
package datadir

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// Format is the version of everything under plinth/. A release opens every earlier one.
//
// Format 2 adds the history to the identity, and notes to the log. Format 1 is format 2 without
// them, so Upgrade has only to write the number.
const Format = 2

const (
	markerName   = "member"
	homeName     = "plinth"
	identityName = "identity"
	statePrefix  = "state-"
)

// Paths say where a member's files are.
type Paths struct {
	FS       disk.FS
	Data     string
	WAL      string // empty: inside Data
	Failover string // empty: none
}

// An Identity says whose a data directory is.
type Identity struct {
	Format  int           `json:"format"`
	Cluster membership.ID `json:"cluster"`
	Member  membership.ID `json:"member"`
	Log     membership.ID `json:"log"` // random; ties the log's directories to this one
	// History tells apart clusters that have the same ID and different pasts. It is zero if that is
	// not known, as in a directory that came from etcd. A member's log may name a later one.
	History  membership.ID `json:"history,omitempty"`
	Restored bool          `json:"restored,omitempty"` // the directory was made from a backup
	Checksum uint32        `json:"checksum"`
}

func (id Identity) sum() uint32 {
	text := fmt.Append(nil, id.Format, id.Cluster, id.Member, id.Log)
	if id.Format > 1 {
		text = fmt.Append(append(text, ' '), id.History, id.Restored)
	}
	return crc32.ChecksumIEEE(text)
}

func (d *Dir) writeIdentity(home string, id *Identity) error {
	id.Checksum = id.sum()
	text, _ := json.Marshal(id) // numbers always encode
	return disk.WriteFile(d.FS, d.FS.PathJoin(home, identityName), append(text, '\n'))
}

// Upgrade marks an open directory as being of this release's format, so that an earlier release
// refuses it. It must come before anything is written that such a release would misread.
func (d *Dir) Upgrade() error {
	if d.Format == Format {
		return nil
	}
	d.Format = Format
	return Explain(d.writeIdentity(d.home, &d.Identity))
}

// A Dir is a data directory that this process holds.
type Dir struct {
	Paths
	Identity // set by Open or Create
	lock     io.Closer
	logLocks []io.Closer
	home     string
}

// Lock takes a data directory, and makes it if there is none.
func Lock(paths Paths) (*Dir, error) {
	d := &Dir{Paths: paths, home: paths.FS.PathJoin(paths.Data, homeName)}
	etcdDir := absolute(d.top(markerName))
	if absolute(d.WAL) == filepath.Join(etcdDir, "wal") { // etcd's default, spelled out
		d.WAL = ""
	}
	for _, dir := range []string{d.WAL, d.Failover} {
		if dir != "" && strings.HasPrefix(absolute(dir)+string(filepath.Separator), etcdDir+string(filepath.Separator)) {
			return nil, fmt.Errorf("the log cannot be in %s: Plinth keeps a file at %s, so move that directory elsewhere", dir, d.top(markerName))
		}
	}
	if _, err := d.FS.Stat(d.Data); errors.Is(err, fs.ErrNotExist) {
		if err := disk.MakeDir(d.FS, d.Data); err != nil {
			return nil, Explain(err)
		}
	}
	var err error
	if d.lock, err = d.FS.Lock(d.top("plinth.lock")); errors.As(err, new(*fs.PathError)) {
		return nil, Explain(err)
	} else if err != nil {
		return nil, fmt.Errorf("another process is using the data directory %s: stop it, or give this member a directory of its own (%w)", d.Data, err)
	}
	return d, nil
}

// absolute is for comparing paths. It leaves one as it is if there is no working directory.
func absolute(path string) string {
	abs, _ := filepath.Abs(path)
	return cmp.Or(abs, path)
}

// Explain adds what to do about it to an error that a directory's owner, mode, mount or full disk has caused.
func Explain(err error) error {
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w; the member's directories and all in them must be writable by the user that runs it: check their owner and mode", err)
	case errors.Is(err, syscall.EROFS):
		return fmt.Errorf("%w; mount the member's directories read-write", err)
	case disk.IsFull(err):
		return fmt.Errorf("%w; free some space on that disk and start again, but delete nothing in the member's directories", err)
	}
	return err
}

// Close gives the directory up.
func (d *Dir) Close() error { return errors.Join(d.unlockLog(), d.lock.Close()) }

// lockLog takes the log's directories that are outside the data directory, which a copy of it would share.
func (d *Dir) lockLog() error {
	if err := d.unlockLog(); err != nil {
		return err
	}
	for _, dir := range slices.Compact([]string{d.WAL, d.Failover}) {
		if dir == "" {
			continue
		}
		_ = disk.MakeDir(d.FS, dir) // the log says best what is wrong with its directories
		path := d.FS.PathJoin(dir, logPrefix+d.Log.String())
		if lock, err := d.FS.Lock(path + ".lock"); err == nil {
			d.logLocks = append(d.logLocks, lock)
		} else if !errors.As(err, new(*fs.PathError)) {
			return fmt.Errorf("another process is using the log in %s: %s may be a copy of its data directory (%w)", path, d.Data, err)
		}
	}
	return nil
}

func (d *Dir) unlockLog() (err error) {
	for _, lock := range d.logLocks {
		err = errors.Join(err, lock.Close())
	}
	d.logLocks = nil
	return err
}

func (d *Dir) top(name string) string { return d.FS.PathJoin(d.Data, name) }

// A Kind is what a data directory holds.
type Kind int

// The kinds.
const (
	Empty Kind = iota
	Plinth
	// Etcd is etcd's files. They outrank any of Plinth's beside them, which an operator has restored over.
	Etcd
)

// Kind looks at the directory, after finishing a Create that a crash cut short in its last steps.
func (d *Dir) Kind() (Kind, error) {
	marker, err := d.FS.Stat(d.top(markerName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return 0, Explain(err)
	}
	switch marked := err == nil; {
	case marked && marker.IsDir():
		return Etcd, d.checkStopper()
	case d.exists(d.top(readyName)):
		return Plinth, d.commit(readyName)
	case d.exists(d.top(repairedName)):
		return Plinth, d.commit(repairedName)
	case !d.exists(d.home) && marked:
		return 0, disk.Damaged(d.Data, "it has held a member, but %s is gone; to start empty, remove %s too", d.home, d.top(markerName))
	case !d.exists(d.home):
		return Empty, nil
	case !marked:
		return 0, fmt.Errorf("%s has been removed, but Plinth's state is in %s: to start empty remove that too; "+
			"to keep the state, put back an empty file in its place", d.top(markerName), d.home)
	}
	return Plinth, nil
}

func (d *Dir) exists(path string) bool {
	_, err := d.FS.Stat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// Open reads the identity of a directory of kind Plinth.
func (d *Dir) Open() (err error) {
	if d.Identity, err = d.readIdentity(d.FS, d.home); errors.Is(err, fs.ErrNotExist) {
		return disk.Damaged(d.FS.PathJoin(d.home, identityName), "the file is missing")
	} else if err != nil {
		return Explain(err)
	}
	marker, err := disk.ReadFile(d.FS, d.top(markerName))
	if err != nil {
		return Explain(err)
	}
	if _, named, marked := strings.Cut(string(marker), markerPrefix); marked && !nearly(strings.TrimSpace(named), d.Log.String()) {
		return fmt.Errorf("%s is from another data directory than %s, or fails its checksum: to restore a snapshot, "+
			"move the whole restored directory into place; to keep this state, empty the file", d.top(markerName), d.home)
	}
	if dir := d.LogOptions().Dir; !d.exists(dir) {
		return disk.Damaged(dir, "the log is not there: --wal-dir must be what it was when the member was made, and its disk mounted")
	}
	return d.lockLog()
}

// nearly reports whether text is id, but for one byte. Another directory's random ID is never that
// close, so a marker that is has only been damaged, and still does its job.
func nearly(text, id string) bool {
	differing := max(len(text), len(id))
	for i := range min(len(text), len(id)) {
		if text[i] == id[i] {
			differing--
		}
	}
	return differing <= 1 || strings.HasSuffix(id, text) && len(text) == len(id)-1
}

// CheckIdentity reads the identity file again, through reader.
func (d *Dir) CheckIdentity(reader disk.FS) error {
	id, err := d.readIdentity(reader, d.home)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errNewerFormat) || err == nil && id != d.Identity {
		return disk.Damaged(d.FS.PathJoin(d.home, identityName), "it is missing, or its checksum is not what it was at start-up")
	}
	return err
}

var errNewerFormat = errors.New("run a newer Plinth, or restore a snapshot")

func (d *Dir) readIdentity(reader disk.FS, home string) (id Identity, err error) {
	path := d.FS.PathJoin(home, identityName)
	data, err := disk.ReadFile(reader, path)
	if err != nil {
		return id, err
	}
	// The version is read by itself first: a later format may hold anything beside it.
	var stamp struct{ Format int }
	if json.Unmarshal(data, &stamp) == nil && stamp.Format > Format && !isOfKnownFormat(data) {
		return id, fmt.Errorf("%s has format version %d, and this release reads up to %d: %w; if no newer one has run here, %s fails its checksum",
			d.Data, stamp.Format, Format, errNewerFormat, path)
	}
	if json.Unmarshal(data, &id) != nil || id.Checksum != id.sum() {
		return Identity{}, disk.Damaged(path, "its checksum does not match")
	}
	return id, nil
}

// isOfKnownFormat reports whether an identity passes its checksum once its version is put back to a known one.
func isOfKnownFormat(data []byte) bool {
	var id Identity
	if json.Unmarshal(data, &id) != nil {
		return false
	}
	for id.Format = Format; id.Format > 0 && id.Checksum != id.sum(); {
		id.Format--
	}
	return id.Format > 0
}

// LogOptions says where the log is.
func (d *Dir) LogOptions() wal.Options { return d.logIn(d.home, d.Log) }

func (d *Dir) logIn(home string, id membership.ID) wal.Options {
	o := wal.Options{FS: d.FS, ID: uint64(id), Dir: d.FS.PathJoin(home, "log")}
	if d.WAL != "" {
		o.Dir = d.FS.PathJoin(d.WAL, logPrefix+id.String())
	}
	if d.Failover != "" {
		o.FailoverDir = d.FS.PathJoin(d.Failover, logPrefix+id.String())
	}
	return o
}

const logPrefix = "plinth-"

// Home returns the directory that holds Plinth's own files.
func (d *Dir) Home() string { return d.home }

// StatePath returns the directory of one generation of the backend.
func (d *Dir) StatePath(generation wal.Generation) string { return d.stateIn(d.home, generation) }

func (d *Dir) stateIn(home string, generation wal.Generation) string {
	return d.FS.PathJoin(home, statePrefix+strconv.FormatUint(uint64(generation), 10))
}

// ScratchPath returns the directory for files that need not outlive the process.
func (d *Dir) ScratchPath() string { return d.FS.PathJoin(d.home, "scratch") }

// Tidy removes what a crash may have left: scratch files, and every backend but the given one.
func (d *Dir) Tidy(generation wal.Generation) error {
	names, err := d.FS.List(d.home)
	for _, name := range names {
		if path := d.FS.PathJoin(d.home, name); strings.HasPrefix(name, statePrefix) && path != d.StatePath(generation) {
			err = errors.Join(err, d.FS.RemoveAll(path))
		}
	}
	return errors.Join(err, d.FS.RemoveAll(d.ScratchPath()), d.FS.MkdirAll(d.ScratchPath(), 0o700))
}
