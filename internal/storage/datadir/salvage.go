package datadir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

// A Wreck is the files of a member that may not start. It creates nothing, not even a lock file.
type Wreck struct {
	Log    wal.Options
	Damage []string // a sentence, if the identity is damaged

	dir    Dir
	newest wal.Generation // of the backends that are there; zero if there is none
	bare   bool           // the directory is one backend, with no log
	lock   io.Closer
}

// OpenWreck finds a member's files. paths.Data is its data directory, or one that was set aside:
// a former plinth/, or a backend by itself.
func OpenWreck(paths Paths) (*Wreck, error) {
	w := &Wreck{dir: Dir{Paths: paths, home: paths.FS.PathJoin(paths.Data, homeName)}}
	d := &w.dir
	if !d.exists(d.home) {
		d.home, d.Data = d.Data, d.FS.PathDir(absolute(d.Data))
	}
	names, err := d.FS.List(d.home)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		if n, err := strconv.ParseUint(strings.TrimPrefix(name, statePrefix), 10, 64); err == nil && strings.HasPrefix(name, statePrefix) {
			w.newest = max(w.newest, wal.Generation(n))
		}
	}
	if w.bare = slices.ContainsFunc(names, func(name string) bool { return strings.HasSuffix(name, ".sst") }); w.bare {
		w.Log, w.lock = wal.Options{FS: d.FS, Dir: d.FS.PathJoin(d.home, "log")}, io.NopCloser(nil)
		return w, nil
	} else if w.newest == 0 && !slices.Contains(names, identityName) && !slices.Contains(names, "log") {
		return nil, fmt.Errorf("%s holds no files of a Plinth member: name its data directory, or a directory in which its files were set aside", paths.Data)
	}
	id, err := w.logID()
	if err != nil {
		return nil, err
	}
	if slices.Contains(names, "log") { // also where the member had a --wal-dir, if the log was set aside with the rest
		d.WAL = ""
	}
	w.Log = d.logIn(d.home, id)
	if w.lock = io.NopCloser(nil); d.FS.PathBase(absolute(d.home)) == homeName { // no member uses any other
		w.lock, err = lockShared(d.top("plinth.lock"))
	}
	return w, err
}

// logID returns the ID of the member's log, which is all that is needed of its identity. It is zero if it is not known.
func (w *Wreck) logID() (membership.ID, error) {
	d := &w.dir
	id, err := d.readIdentity(d.FS, d.home)
	path := d.FS.PathJoin(d.home, identityName)
	switch {
	case err == nil:
		return id.Log, nil
	case errors.Is(err, fs.ErrPermission), errors.Is(err, errNewerFormat) && !d.onlyFormatDamaged(path):
		return 0, err
	}
	w.Damage = append(w.Damage, path+": it is missing or fails its checksum")
	if d.WAL == "" && d.Failover == "" {
		return 0, nil
	}
	marker, _ := disk.ReadFile(d.FS, d.top(markerName))
	_, named, _ := strings.Cut(string(marker), markerPrefix)
	if log, err := membership.ParseID(strings.TrimSpace(named)); err == nil && d.FS.PathBase(absolute(d.home)) == homeName {
		return log, nil
	}
	return 0, fmt.Errorf("%s is damaged, so it is not known which log is this member's: copy its directory %sID from --wal-dir to %s, and leave that flag out",
		path, logPrefix, d.FS.PathJoin(d.home, "log"))
}

// onlyFormatDamaged reports whether an identity would be sound with the number of a format that this release knows.
func (d *Dir) onlyFormatDamaged(path string) bool {
	var id Identity
	if data, err := disk.ReadFile(d.FS, path); err != nil || json.Unmarshal(data, &id) != nil {
		return false
	}
	for id.Format = 1; id.Format <= Format; id.Format++ {
		if id.sum() == id.Checksum {
			return true
		}
	}
	return false
}

// State returns the directory of the backend, given the generation that the log names, or zero.
// If that one is gone and a later one is there, the log has lost its end, and named is false.
func (w *Wreck) State(generation wal.Generation) (path string, named bool) {
	switch path = w.dir.StatePath(generation); {
	case w.bare:
		return w.dir.home, false
	case generation >= w.newest || w.dir.exists(path):
		return path, true
	}
	return w.dir.StatePath(w.newest), false
}

// Close lets a member run again.
func (w *Wreck) Close() error { return w.lock.Close() }
