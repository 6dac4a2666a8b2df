package wal

import (
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/plinthdb/plinth/internal/storage/disk"
)

// headPrefix starts the name of an empty file, which ends in a directory's newest segment number.
// Without it, a log whose newest segment was deleted would look like a whole, shorter log.
const headPrefix = "head-"

// markHead removes the old marks only once the new one is durable. The highest counts.
func (p place) markHead(number uint64) error {
	names, err := p.fs.List(p.dir)
	if err != nil {
		return err
	}
	mark := headPrefix + strconv.FormatUint(number, 10)
	file, err := p.fs.Create(p.fs.PathJoin(p.dir, mark), vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	if err := errors.Join(file.Close(), disk.SyncDir(p.fs, p.dir)); err != nil {
		return err
	}
	for _, name := range names {
		if markedHead(name) != 0 && name != mark {
			err = errors.Join(err, p.fs.Remove(p.fs.PathJoin(p.dir, name)))
		}
	}
	return err
}

// markedHead returns the segment that a file's name marks as the newest, or zero.
func markedHead(name string) uint64 {
	digits, ok := strings.CutPrefix(name, headPrefix)
	if number, err := strconv.ParseUint(digits, 10, 64); ok && err == nil {
		return number
	}
	return 0
}

// segmentFiles returns the segments that are there, in order, and the one that is marked as the newest.
func (p place) segmentFiles() (numbers []uint64, marked uint64, _ error) {
	names, err := p.fs.List(p.dir)
	for _, name := range names {
		marked = max(marked, markedHead(name))
		if number, err := strconv.ParseUint(strings.TrimSuffix(name, ".log"), 10, 64); err == nil && name == segmentName(number) {
			numbers = append(numbers, number)
		}
	}
	slices.Sort(numbers)
	return numbers, marked, err
}

// missingAfter returns the first segment after begun, up to marked, that is not among numbers, or zero.
// Older segments go in any order, but none goes before a later one has been begun.
func missingAfter(begun, marked uint64, numbers []uint64) uint64 {
	for number := begun + 1; number <= marked; number++ {
		if _, found := slices.BinarySearch(numbers, number); !found {
			return number
		}
	}
	return 0
}
