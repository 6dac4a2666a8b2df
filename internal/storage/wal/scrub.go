package wal

import (
	"errors"
	"io/fs"
	"slices"

	"github.com/plinthdb/plinth/internal/storage/disk"
)

// Scrub reads every segment through reader, and checks each record that was durable when it began,
// the last one too. Unlike the other methods, it may be called from any goroutine at any time.
func (l *Log) Scrub(reader disk.FS) error {
	for _, d := range l.dirs {
		for _, seg := range append(d.listed(), d.stock.listed()...) {
			if err := d.scrub(reader, seg); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l *logDir) listed() []segment {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.segments)
}

// listed returns the spare, if there is one. Damage to its header would stop the next start.
func (s *stock) listed() []segment {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ready == nil {
		return nil
	}
	return []segment{{segmentHeader: s.ready.header, end: segmentHeaderBytes}}
}

func (l *logDir) scrub(reader disk.FS, seg segment) error {
	path := l.path(seg.number)
	data, err := disk.ReadFile(reader, path)
	switch begun := l.listed(); {
	case len(begun) > 0 && begun[0].number > seg.number:
		return nil // retired meanwhile, and perhaps in use again
	case errors.Is(err, fs.ErrNotExist):
		return disk.Damaged(path, "the segment is missing")
	case err != nil:
		return err
	}
	header, err := l.checkHeader(seg.number, data)
	if err != nil {
		return err
	}
	end := eachPayload(data[:min(seg.end, len(data))], header.salt, func(uint64, []byte) {})
	if end < seg.end {
		return disk.Damaged(path, "the record at offset %d fails its checksum", end)
	}
	return nil
}
