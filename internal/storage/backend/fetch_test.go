package backend

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/storage/disk"
	"github.com/plinthdb/plinth/internal/storage/disk/disktest"
)

func TestFetchRefusesAWrongListing(t *testing.T) {
	o := Options{FS: disktest.New(), Dir: "/state", Logger: slog.New(slog.DiscardHandler)}
	disktest.Must(t, Create(o, schema.AtPosition(func(func(schema.Row, error) bool) {}, 7, 3)))
	s, err := Open(o)
	disktest.Must(t, err)
	defer func() { disktest.Must(t, s.Close()) }()
	c, err := s.Checkpoint("/checkpoint", 2)
	disktest.Must(t, err)
	fetch := func(change func(*listing)) (Summary, error) {
		var l listing
		disktest.Must(t, json.Unmarshal(c.listing, &l))
		change(&l)
		to := Options{FS: disktest.New(), Dir: "/copy", Logger: o.Logger}
		return Fetch(t.Context(), to, to.Dir+".incoming", 2, func(_ context.Context, name string) (io.ReadCloser, error) {
			if name != listingName {
				return c.Open(name)
			}
			data, err := json.Marshal(l)
			return withChecksum(io.NopCloser(bytes.NewReader(data))), err
		})
	}
	if got, err := fetch(func(*listing) {}); err != nil || got.Position != (raftlog.Position{Index: 7, Term: 3}) {
		t.Fatalf("got %+v, %v", got, err)
	}
	if _, err := fetch(func(l *listing) { l.Format++ }); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("another format: %v", err)
	}
	if _, err := fetch(func(l *listing) { l.Files = append(l.Files, file{"999999.sst", 1}) }); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a file that the sender lacks: %v", err)
	}
	for _, f := range []file{
		{"../000001.sst", 1}, {"/000001.sst", 1}, {"000001.sst\n", 1}, {"", 0}, {"LOCK", 0}, {"000009.log", 1},
		{"999999.sst", -1}, {"999999.sst", 1 << 62}, {"MANIFEST-999999", 1 << 30}, {"marker.manifest.000009.../x", 0},
	} {
		_, err := fetch(func(l *listing) { l.Files = append(l.Files, f) })
		disktest.Refused(t, err, "no part of a store")
	}
	_, err = fetch(func(l *listing) { l.Files = append(l.Files, l.Files[0]) })
	disktest.Refused(t, err, "repeated")
	for kind, want := range map[fileKind]string{tableFile: "do not make a store", manifestFile: "0 manifests", markerFile: "0 markers"} {
		_, err := fetch(func(l *listing) {
			l.Files = slices.DeleteFunc(l.Files, func(f file) bool { return kindOf(f.Name) == kind })
		})
		if disktest.Refused(t, err, want); errors.Is(err, disk.ErrDamaged) {
			t.Errorf("a peer's fault passes for damage here: %v", err)
		}
	}
	if _, err := c.Open("../state/LOCK"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a name outside the checkpoint: %v", err)
	}
}

func TestFetchGoesOnFromTheTablesOfTheSameStore(t *testing.T) {
	const missing = "99999" // starts the names of the tables at which the first transfer fails
	o := Options{FS: disktest.New(), Dir: "/state", Logger: slog.New(slog.DiscardHandler)}
	disktest.Must(t, Create(o, schema.AtPosition(func(func(schema.Row, error) bool) {}, 7, 3)))
	for name, reopen := range map[string]bool{"still open": false, "opened again": true} {
		t.Run(name, func(t *testing.T) {
			to := Options{FS: disktest.New(), Dir: "/copy", Logger: o.Logger}
			s, err := Open(o)
			disktest.Must(t, err)
			defer func() { disktest.Must(t, s.Close()) }()
			fetch := func(change func(*listing)) (tables int32, _ error) {
				c, err := s.Checkpoint("/checkpoint", 2)
				disktest.Must(t, err)
				defer func() { disktest.Must(t, c.Remove()) }()
				var l listing
				disktest.Must(t, json.Unmarshal(c.listing, &l))
				change(&l)
				c.listing, err = json.Marshal(l)
				disktest.Must(t, err)
				var asked atomic.Int32
				var idle sync.WaitGroup
				idle.Add(fetchers)
				_, err = Fetch(t.Context(), to, "/incoming", 2, func(_ context.Context, name string) (io.ReadCloser, error) {
					if strings.HasPrefix(name, missing) {
						idle.Done()
						idle.Wait() // with every fetcher here, all the real tables have arrived
					} else if kindOf(name) == tableFile {
						asked.Add(1)
					}
					return c.Open(name)
				})
				return asked.Load(), err
			}
			first, err := fetch(func(l *listing) {
				for i := range fetchers {
					l.Files = append(l.Files, file{fmt.Sprint(missing, i, ".sst"), 1})
				}
			})
			if !errors.Is(err, fs.ErrNotExist) || first == 0 {
				t.Fatalf("got %v, after %d tables", err, first)
			}
			if reopen {
				disktest.Must(t, s.Close())
				s, err = Open(o)
				disktest.Must(t, err)
			}
			second, err := fetch(func(*listing) {})
			if disktest.Must(t, err); reopen && second != first || !reopen && second != 0 {
				t.Errorf("%d tables were asked for, and then %d", first, second)
			}
		})
	}
}
