package backend

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/plinthdb/plinth/internal/storage/disk"
)

// A Source opens one file of another member's checkpoint, as Checkpoint.Open does there.
// fs.ErrNotExist means that the checkpoint is gone. After any other error it is worth asking again.
type Source func(ctx context.Context, name string) (io.ReadCloser, error)

const (
	// fetchers work side by side, so that the network is busy while a file is synced and checked.
	fetchers        = 4
	fetchChunkBytes = 256 << 10
	// unsyncedBytesMax bounds each fetcher's dirty pages, which count against a memory limit.
	unsyncedBytesMax = 8 << 20

	// With these a file is tried for about a minute.
	triesMax           = 40
	pauseMin, pauseMax = 10 * time.Millisecond, 2 * time.Second
	// badCopiesMax is above one so that the sender gets to check its own file.
	badCopiesMax = 3
)

var (
	errBrokenOff = errors.New("the transfer broke off")
	errBadCopy   = errors.New("the copy fails its checksum")
)

// Fetch copies another member's checkpoint into a directory that does not exist, durably, and checks
// every block of it. A checkpoint of another format is errors.ErrUnsupported.
//
// The files gather in incoming. One that breaks off is fetched again. Those that have arrived stay
// there after an error or a crash, and a later call goes on from them.
func Fetch(ctx context.Context, o Options, incoming string, format int, source Source) (Summary, error) {
	var l listing
	if err := persevere(ctx, func() error { return l.fetch(ctx, source) }); err != nil {
		return Summary{}, fmt.Errorf("fetch the listing: %w", err)
	}
	if err := l.check(format); err != nil {
		return Summary{}, err
	}
	missing, err := l.resume(o.FS, incoming)
	if err != nil {
		return Summary{}, err
	}
	var size uint64
	for _, f := range missing {
		size += uint64(f.Size)
	}
	if usage, err := o.FS.GetDiskUsage(incoming); err == nil && usage.AvailBytes < size {
		return Summary{}, fmt.Errorf("the snapshot needs %d bytes in %s, and the disk has %d free", size, incoming, usage.AvailBytes)
	}
	gathering := o
	gathering.Dir = incoming
	// The small files go first: the manifest is checked through its marker, and is the likeliest to be refused.
	for _, kind := range []fileKind{markerFile, manifestFile, tableFile} {
		if err := fetchAll(ctx, gathering, source, missing, kind); err != nil {
			return Summary{}, err
		}
	}
	if err := errors.Join(o.FS.Remove(o.FS.PathJoin(incoming, sourceName)), disk.SyncDir(o.FS, incoming)); err != nil {
		return Summary{}, err
	}
	summary, err := Summarize(gathering)
	if err != nil { // it says nothing of this member's own state, so it must not pass for damage
		return Summary{}, fmt.Errorf("the files of the snapshot do not make a store: %v", err)
	}
	return summary, disk.Rename(o.FS, incoming, o.Dir)
}

func (l *listing) fetch(ctx context.Context, source Source) error {
	body, err := source(ctx, listingName)
	if err != nil {
		return fmt.Errorf("%w: %w", errBrokenOff, err)
	}
	defer func() { _ = body.Close() }()
	data, err := io.ReadAll(io.LimitReader(body, listingBytesMax))
	end := len(data) - crc32.Size
	switch {
	case err != nil:
		return fmt.Errorf("%w: %w", errBrokenOff, err)
	case end < 0 || binary.BigEndian.Uint32(data[end:]) != crc32.Checksum(data[:end], castagnoli):
		return errBadCopy
	}
	return json.Unmarshal(data[:end], l)
}

func fetchAll(ctx context.Context, o Options, source Source, files []file, kind fileKind) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	queue := make(chan file)
	var running sync.WaitGroup
	for range fetchers {
		running.Go(func() {
			buffer := make([]byte, fetchChunkBytes)
			for f := range queue {
				if err := persevere(ctx, func() error { return f.fetch(ctx, o, source, buffer) }); err != nil {
					fail(fmt.Errorf("fetch %s: %w", f.Name, err))
				}
			}
		})
	}
	for _, f := range files {
		if kindOf(f.Name) == kind && ctx.Err() == nil {
			queue <- f
		}
	}
	close(queue)
	running.Wait()
	return context.Cause(ctx)
}

// persevere repeats try while the fault may be the network's. An error of the local disk is final.
func persevere(ctx context.Context, try func() error) error {
	badCopies, pause := 0, pauseMin
	for tries := 1; ; tries++ {
		err := try()
		if errors.Is(err, errBadCopy) {
			badCopies++
		} else if !errors.Is(err, errBrokenOff) || errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if tries == triesMax || badCopies == badCopiesMax {
			return err
		}
		select {
		case <-time.After(pause):
			pause = min(2*pause, pauseMax)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (f file) fetch(ctx context.Context, o Options, source Source, buffer []byte) error {
	body, err := source(ctx, f.Name)
	if err != nil {
		return fmt.Errorf("%w: %w", errBrokenOff, err)
	}
	defer func() { _ = body.Close() }()
	name := f.Name
	if kindOf(name) == tableFile {
		name += partSuffix
	}
	to, err := o.FS.Create(o.FS.PathJoin(o.Dir, name), vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	if err := errors.Join(copyChecked(to, body, f.Size, buffer), to.Close()); err != nil {
		return err
	}
	if err = checkFile(o.FS, o.Dir, name); err != nil && !outside(err) {
		return fmt.Errorf("%w: %v", errBadCopy, err)
	} else if err != nil || name == f.Name {
		return err
	}
	return o.FS.Rename(o.FS.PathJoin(o.Dir, name), o.FS.PathJoin(o.Dir, f.Name))
}

// copyChecked writes size bytes durably, if they are followed by their checksum and nothing more.
func copyChecked(to vfs.File, from io.Reader, size int64, buffer []byte) error {
	sum, unsynced := crc32.New(castagnoli), 0
	for size > 0 {
		chunk := buffer[:min(size, int64(len(buffer)))]
		if _, err := io.ReadFull(from, chunk); err != nil {
			return fmt.Errorf("%w: %w", errBrokenOff, err)
		}
		_, _ = sum.Write(chunk)
		if _, err := to.Write(chunk); err != nil {
			return err
		}
		size, unsynced = size-int64(len(chunk)), unsynced+len(chunk)
		if unsynced >= unsyncedBytesMax && size > 0 {
			if err := to.SyncData(); err != nil {
				return err
			}
			unsynced = 0
		}
	}
	rest, err := io.ReadAll(io.LimitReader(from, crc32.Size+1))
	if err != nil {
		return fmt.Errorf("%w: %w", errBrokenOff, err)
	} else if !bytes.Equal(rest, sum.Sum(nil)) {
		return errBadCopy
	}
	return to.Sync()
}
