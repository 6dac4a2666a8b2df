package backend

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/cockroachdb/pebble/v2"

	"github.com/plinthdb/plinth/internal/storage/disk"
)

// A listing names the files of a checkpoint. It travels as JSON, under listingName.
type listing struct {
	Format int `json:"format"` // of the sender's data directory
	// Source is random, and the same for all checkpoints of one store until that is closed.
	Source string `json:"source,omitempty"`
	Files  []file `json:"files"`
}

type file struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
}

const (
	listingName     = "listing"
	listingBytesMax = 8 << 20 // enough for terabytes of tables
)

type fileKind int

const (
	otherFile fileKind = iota // never sent: Pebble makes its own lock and options files
	tableFile
	manifestFile
	markerFile
)

var fileKinds = [...]struct {
	name     *regexp.Regexp
	bytesMax int64
}{
	tableFile:    {regexp.MustCompile(`^\d{6,19}\.sst$`), 1 << 40},
	manifestFile: {regexp.MustCompile(`^MANIFEST-\d{6,19}$`), 256 << 20}, // it is checked in memory
	markerFile:   {regexp.MustCompile(`^marker\.(format-version\.\d{6,19}\.\d{3}|manifest\.\d{6,19}\.MANIFEST-\d{6,19})$`), 0},
}

func kindOf(name string) fileKind {
	for kind := tableFile; kind <= markerFile; kind++ {
		if fileKinds[kind].name.MatchString(name) {
			return kind
		}
	}
	return otherFile
}

// check refuses a listing that no checkpoint of the given format has.
func (l listing) check(format int) error {
	if l.Format != format {
		return fmt.Errorf("the files are of format %d, not %d: %w", l.Format, format, errors.ErrUnsupported)
	}
	seen := map[string]bool{}
	var counts [len(fileKinds)]int
	for _, f := range l.Files {
		kind := kindOf(f.Name)
		if kind == otherFile || seen[f.Name] || f.Size < 0 || f.Size > fileKinds[kind].bytesMax {
			return fmt.Errorf("the listing has a file %.64q of %d bytes, which is repeated or no part of a store", f.Name, f.Size)
		}
		seen[f.Name] = true
		counts[kind]++
	}
	if counts[manifestFile] != 1 || counts[markerFile] != 2 {
		return fmt.Errorf("the listing has %d manifests and %d markers, not 1 and 2", counts[manifestFile], counts[markerFile])
	}
	return nil
}

// checkFile checks one file of a checkpoint against the checksums inside it. A manifest is found
// by its marker, which must be in place.
func checkFile(reader disk.FS, dir, name string) error {
	switch kindOf(strings.TrimSuffix(name, partSuffix)) {
	case tableFile:
		var options pebble.Options
		options.EnsureDefaults()
		return checkTable(reader, reader.PathJoin(dir, name), options.MakeReaderOptions())
	case manifestFile:
		return checkManifest(reader, dir, true)
	}
	return nil
}
