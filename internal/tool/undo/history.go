package undo

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"time"

	"github.com/plinthdb/plinth/internal/format/keyspace"
)

// HistoryOptions say which changes to list, and how.
type HistoryOptions struct {
	Key      string
	Prefix   bool
	Values   bool
	Format   string
	Progress Progress
}

// Check refuses options that no cluster could satisfy.
func (o HistoryOptions) Check() error {
	if o.Key == "" && !o.Prefix {
		return errors.New("the key is empty; with --prefix, that stands for every key")
	}
	return checkFormat(o.Format)
}

// An entry is one change as it is listed.
type entry struct {
	Revision keyspace.Revision `json:"revision"`
	Time     time.Time         `json:"time,omitzero"`
	Change   string            `json:"change"`
	Key      string            `json:"key"`
	Size     int               `json:"size"`
	Lease    int64             `json:"lease,omitzero,string"` // too large for a reader that takes numbers as floats
	Value    []byte            `json:"value,omitzero"`
}

func entryOf(change Change, withValue bool) entry {
	e := entry{Revision: change.Mod, Time: change.Time, Change: "update", Key: printable(string(change.Key)), Size: len(change.Value), Lease: change.Lease}
	switch {
	case change.Deleted:
		e.Change = "delete"
	case change.Version == 1:
		e.Change = "create"
	case decode(change.Value).dying:
		e.Change = "deleting"
	}
	if withValue && !change.Deleted {
		e.Value = append([]byte{}, change.Value...)
	}
	return e
}

// History lists the changes to a key or a prefix, oldest first, as it reads them.
func History(ctx context.Context, past Past, options HistoryOptions, out io.Writer) error {
	if err := options.Check(); err != nil {
		return err
	}
	span := keySpan(options.Key)
	if options.Prefix {
		span = prefixSpan(options.Key)
	}
	show, done := options.Progress("Reading history")
	defer done()
	var oldest, newest keyspace.Revision
	var kept []survivor
	err := errBaseLeftOut
	for errors.Is(err, errBaseLeftOut) { // the history then begins at the next base
		if oldest, newest, err = past.Bounds(ctx, span); err == nil {
			kept, err = survivors(ctx, past, span, oldest)
		}
	}
	if err != nil {
		return err
	}
	list := listing{out: bufio.NewWriter(out), json: options.Format == "json"}
	list.begin(oldest, newest)
	for e, err := range entries(ctx, past, span, kept, oldest, newest, options.Values) {
		if err == nil {
			err = list.add(e)
		}
		if err != nil {
			_ = list.out.Flush() // the first error is the one to report
			return err
		}
		show(float64(max(e.Revision-oldest, 0)) / float64(newest-oldest+1))
	}
	return list.end()
}

// entries yields the last write to each key that outlived the compaction at oldest, and then every later change.
func entries(ctx context.Context, past Past, span keyspace.Span, kept []survivor, oldest, newest keyspace.Revision, values bool) iter.Seq2[entry, error] {
	return func(yield func(entry, error) bool) {
		for _, s := range kept {
			var err error
			if values { // read a second time, since all of them might not fit in memory
				var kv *keyspace.KeyValue
				if kv, err = get(ctx, past, s.key, oldest); kv != nil {
					s.entry = entryOf(Change{KeyValue: *kv}, true)
				}
			}
			if !yield(s.entry, err) || err != nil {
				return
			}
		}
		for change, err := range past.Changes(ctx, span, oldest, newest) {
			if listed := err == nil && change.Mod == oldest && !change.Deleted; !listed && !yield(entryOf(change, values), err) {
				return
			}
		}
	}
}

type survivor struct {
	entry
	key string
}

func survivors(ctx context.Context, past Past, span keyspace.Span, at keyspace.Revision) (kept []survivor, _ error) {
	for kv, err := range past.Keys(ctx, span, at, Whole) {
		if err != nil {
			return nil, err
		}
		if kept = append(kept, survivor{entryOf(Change{KeyValue: kv}, false), string(kv.Key)}); len(kept) > keysMax {
			return nil, errTooMany
		}
	}
	slices.SortStableFunc(kept, func(a, b survivor) int { return cmp.Compare(a.Revision, b.Revision) })
	return kept, nil
}

// A listing writes entries as rows of text, or as one JSON document. Its writer keeps the first error.
type listing struct {
	out  *bufio.Writer
	json bool
	rows int
}

func (l *listing) printf(format string, args ...any) error {
	_, err := fmt.Fprintf(l.out, format, args...)
	return err
}

func (l *listing) begin(oldest, newest keyspace.Revision) {
	if l.json {
		_ = l.printf(`{"oldest_revision":%d,"newest_revision":%d,"changes":[`, oldest, newest)
	} else if oldest > 1 {
		_ = l.printf("History is compacted up to revision %d. Until then, only the last write to each key that remained is known.\n", oldest)
	}
}

func (l *listing) add(e entry) error {
	l.rows++
	if l.json {
		b, err := json.Marshal(e)
		if l.rows > 1 {
			_ = l.out.WriteByte(',')
		}
		return errors.Join(err, l.printf("\n%s", b))
	}
	const columns = "%10v  %-8s  %7v  %s"
	if l.rows == 1 {
		_ = l.printf(columns+"\n", "REVISION", "CHANGE", "BYTES", "KEY")
	}
	_ = l.printf(columns, e.Revision, e.Change, e.Size, e.Key)
	if !e.Time.IsZero() {
		_ = l.printf("  at %s", e.Time.UTC().Format(time.RFC3339))
	}
	if e.Value != nil {
		_ = l.printf("  %q", e.Value)
	}
	return l.printf("\n")
}

func (l *listing) end() error {
	if l.json {
		_ = l.printf("\n]}\n")
	} else if l.rows == 0 {
		_ = l.printf("No changes.\n")
	}
	return l.out.Flush()
}
