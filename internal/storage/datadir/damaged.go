package datadir

import (
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/wal"
)

const (
	ledgerName = "plinth.repairs"
	// damagedPrefix starts the name of what a repair has set aside. A number follows, which grows.
	damagedPrefix = "plinth.damaged."
)

// LedgerPath returns the file in which the member keeps track of its repairs.
func (d *Dir) LedgerPath() string { return d.top(ledgerName) }

// IncomingPath returns the directory in which a peer's state is gathered. It outlives the process.
func (d *Dir) IncomingPath() string { return d.FS.PathJoin(d.home, "incoming") }

// InState reports whether a path is that of a backend, or of a link to one of its files.
//
// A backend that is missing while a later one is there does not count: the log may have lost the record that names that one.
func (d *Dir) InState(path string) bool {
	inside, err := filepath.Rel(d.home, path)
	top, _, _ := strings.Cut(inside, string(filepath.Separator))
	generation, isState := numberAfter(statePrefix, top)
	if isState && !d.exists(d.StatePath(wal.Generation(generation))) {
		return !slices.ContainsFunc(d.Generations(), func(other wal.Generation) bool { return other > wal.Generation(generation) })
	}
	return err == nil && (isState || d.FS.PathJoin(d.home, top) == d.ScratchPath())
}

func numberAfter(prefix, name string) (_ uint64, ok bool) {
	digits, ok := strings.CutPrefix(name, prefix)
	number, err := strconv.ParseUint(digits, 10, 64)
	return number, ok && err == nil
}

// numbered returns the numbers that follow prefix in the names within dir, in order.
func (d *Dir) numbered(dir, prefix string) (numbers []uint64) {
	names, _ := d.FS.List(dir) // what cannot be listed cannot be read or removed either
	for _, name := range names {
		if number, ok := numberAfter(prefix, name); ok {
			numbers = append(numbers, number)
		}
	}
	slices.Sort(numbers)
	return numbers
}

// Generations returns the backends that are there, oldest first.
func (d *Dir) Generations() (all []wal.Generation) {
	for _, number := range d.numbered(d.home, statePrefix) {
		all = append(all, wal.Generation(number))
	}
	return all
}

func (d *Dir) damagedPath(number uint64) string {
	return d.top(damagedPrefix + strconv.FormatUint(number, 10))
}

func (d *Dir) nextDamagedPath() string {
	return d.damagedPath(slices.Max(append(d.numbered(d.Data, damagedPrefix), 0)) + 1)
}

// Replace is Create for a member that a repair has given a new ID. What is left of the old one is
// set aside. A log of its that is on another disk stays there.
func (d *Dir) Replace(seed Seed, logger *slog.Logger) error {
	if err := d.discardStaging(); err != nil {
		return Explain(err)
	}
	if err := d.CheckReplaceable(); err != nil {
		return err
	}
	return d.create(seed, repairedName, logger)
}

// CheckReplaceable refuses a directory that only looks empty because it has been swapped with one for the log.
func (d *Dir) CheckReplaceable() error {
	if names, _ := d.FS.List(d.Data); slices.ContainsFunc(names, isLog) {
		return d.checkNoLog()
	}
	return nil
}

// SetStateAside moves a backend that a repair has replaced out of Tidy's way, if it is still there.
func (d *Dir) SetStateAside(generation wal.Generation) error {
	if !d.exists(d.StatePath(generation)) {
		return nil
	}
	return errors.Join(disk.Rename(d.FS, d.StatePath(generation), d.nextDamagedPath()), disk.SyncDir(d.FS, d.home))
}

// DropDamaged removes what repairs have set aside, but for the latest keep. It is for a member that is whole.
func (d *Dir) DropDamaged(keep int) (dropped []string, err error) {
	numbers := d.numbered(d.Data, damagedPrefix)
	for _, number := range numbers[:max(0, len(numbers)-keep)] {
		path := d.damagedPath(number)
		// Other members may keep their logs on the same disks, so only one that these files name is removed.
		if old, errID := d.readIdentity(d.FS, path); errID == nil && old.Log != d.Log {
			for _, dir := range d.otherDisks() {
				err = errors.Join(err, d.removeLog(d.FS.PathJoin(dir, logPrefix+old.Log.String())))
			}
		}
		dropped, err = append(dropped, path), errors.Join(err, d.FS.RemoveAll(path))
	}
	return dropped, err
}
