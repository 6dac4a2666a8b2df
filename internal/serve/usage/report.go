package usage

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/pb/usagepb"
)

// Keys is a view of the store.
type Keys interface {
	Sizes(prefix string, visit func(key string, current, history int64))
}

// Watchers is the open watches.
type Watchers interface {
	Spans(visit func(keyspace.Span))
}

type table map[string]*usagepb.Prefix

func (t table) row(prefix string) *usagepb.Prefix {
	if t[prefix] == nil {
		t[prefix] = &usagepb.Prefix{Name: []byte(prefix)}
	}
	return t[prefix]
}

// Report returns the figures within a valid scope, and has its requests counted for the next Linger.
// A watcher belongs to the prefix of its first key.
func (m *Meter) Report(scope Scope, keys Keys, watchers Watchers) *usagepb.ReportResponse {
	m.reporting.Lock()
	defer m.reporting.Unlock()
	report, busy := m.requests(scope)
	limit := len(busy) + namesMax
	watchers.Spans(func(span keyspace.Span) {
		switch end, within := groupLen(scope, span.From); {
		case !within:
		case len(busy) < limit || busy[span.From[:end]] != nil:
			busy.row(span.From[:end]).Watchers++
		default:
			report.Other.Watchers++
		}
	})

	idle := table{}
	var row *usagepb.Prefix // of the last key
	keys.Sizes(scope.Prefix, func(key string, current, history int64) {
		if end, _ := groupLen(scope, key); row == nil || key[:end] != string(row.Name) {
			if len(idle) == 2*namesMax {
				idle.keepLargest(report.Other)
			}
			row = busy[key[:end]]
			if row == nil {
				row = idle.row(key[:end])
			}
		}
		if current > 0 {
			row.Keys++
		}
		row.Bytes += current
		row.HistoryBytes += history
	})
	idle.keepLargest(report.Other)
	report.Prefixes = slices.AppendSeq(slices.Collect(maps.Values(busy)), maps.Values(idle))
	return report
}

// keepLargest moves all but the namesMax largest rows into other.
func (t table) keepLargest(other *usagepb.Prefix) {
	rows := slices.SortedFunc(maps.Values(t), func(a, b *usagepb.Prefix) int {
		return cmp.Compare(b.Bytes+b.HistoryBytes, a.Bytes+a.HistoryBytes)
	})
	for _, row := range rows[min(len(rows), namesMax):] {
		other.Keys += row.Keys
		other.Bytes += row.Bytes
		other.HistoryBytes += row.HistoryBytes
		delete(t, string(row.Name))
	}
}

func (m *Meter) requests(scope Scope) (*usagepb.ReportResponse, table) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	t, rows := m.renewLocked(scope, now), table{}
	for prefix, load := range t.prefixes {
		row := rows.row(prefix)
		row.Reads, row.Writes = load.Reads, load.Writes
	}
	report := &usagepb.ReportResponse{
		Epoch: t.epoch.UnixNano(), CountedNanos: int64(now.Sub(t.epoch)), Depth: uint32(scope.Depth),
		Other:        &usagepb.Prefix{Reads: t.otherPrefixes.Reads, Writes: t.otherPrefixes.Writes},
		OtherClients: clientRow(Client{}, &t.otherClients),
	}
	for client, load := range t.clients {
		report.Clients = append(report.Clients, clientRow(client, load))
	}
	if len(t.prefixes) == namesMax || len(t.clients) == namesMax { // start afresh, so that a busy one that came too late gets a place
		*t = *newTally(scope, now)
	}
	return report, rows
}

func clientRow(c Client, load *Load) *usagepb.Client {
	row := &usagepb.Client{
		User: []byte(c.User), Certificate: []byte(c.Certificate),
		Reads: load.Reads, Writes: load.Writes, Others: load.Others, PutBytes: load.PutBytes, SentBytes: load.SentBytes,
	}
	if c.Address.IsValid() {
		row.Address = c.Address.String()
	}
	return row
}
