package backend

import (
	"errors"
	"slices"

	"github.com/plinthdb/plinth/internal/storage/disk"
)

const (
	// sourceName is the file that says whose tables a directory holds, while they are being fetched.
	sourceName = "source"
	// partSuffix ends the name of a table until it is durable and has been checked.
	partSuffix = ".part"
)

// resume readies dir for a checkpoint, and returns the files that are still to be fetched.
//
// A table never changes, and an open store never uses a name twice. So the tables of an earlier
// checkpoint of the same open store are good for this one, as far as it still lists them.
func (l listing) resume(fs disk.FS, dir string) (missing []file, _ error) {
	if err := disk.MakeDir(fs, dir); err != nil {
		return nil, err
	}
	names, err := fs.List(dir)
	if err != nil {
		return nil, err
	}
	source, _ := disk.ReadFile(fs, fs.PathJoin(dir, sourceName)) // without it, nothing is kept
	sameSource := l.Source != "" && string(source) == l.Source
	sizes, kept := map[string]int64{}, map[string]bool{sourceName: sameSource}
	for _, f := range l.Files {
		sizes[f.Name] = f.Size
	}
	for _, name := range names {
		path := fs.PathJoin(dir, name)
		if size, listed := sizes[name]; sameSource && listed && kindOf(name) == tableFile {
			info, err := fs.Stat(path)
			kept[name] = err == nil && info.Size() == size
		}
		if !kept[name] {
			err = errors.Join(err, fs.RemoveAll(path))
		}
	}
	// The other source's tables must be gone for good before this one's name is there.
	if err = errors.Join(err, disk.SyncDir(fs, dir)); err == nil && !sameSource {
		err = disk.WriteFile(fs, fs.PathJoin(dir, sourceName), []byte(l.Source))
	}
	return slices.DeleteFunc(slices.Clone(l.Files), func(f file) bool { return kept[f.Name] }), err
}
