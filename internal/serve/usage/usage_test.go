package usage

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/pb/usagepb"
)

type sizes map[string]int64

// Sizes takes a negative size for the history of a deleted key.
func (s sizes) Sizes(prefix string, visit func(key string, current, history int64)) {
	for _, key := range slices.Sorted(maps.Keys(s)) {
		if strings.HasPrefix(key, prefix) {
			visit(key, max(s[key], 0), max(-s[key], 0))
		}
	}
}

func (m *Meter) serve(client Client, request any) {
	if m.Counting() {
		key, load := Weigh(request)
		m.Count(client, key, load)
	}
}

func (m *Meter) read(key string)  { m.serve(Client{}, &pb.RangeRequest{Key: []byte(key)}) }
func (m *Meter) write(key string) { m.serve(Client{}, &pb.PutRequest{Key: []byte(key)}) }

type watched []string

func (w watched) Spans(visit func(keyspace.Span)) {
	for _, key := range w {
		visit(keyspace.Span{From: key})
	}
}

func expect(t *testing.T, report *usagepb.ReportResponse, prefix string, keys, bytes, watchers, reads, writes int64) {
	t.Helper()
	var got [5]int64
	for _, p := range report.Prefixes {
		if string(p.Name) == prefix {
			got = [...]int64{p.Keys, p.Bytes, p.Watchers, p.Reads, p.Writes}
		}
	}
	if want := [...]int64{keys, bytes, watchers, reads, writes}; got != want {
		t.Errorf("%q has keys, bytes, watchers, reads, writes %v, want %v", prefix, got, want)
	}
}

func TestPrefixes(t *testing.T) {
	for _, c := range [][3]string{
		{"", "", ""}, {"flat", "", ""}, {"/flat", "/", ""}, {"a/b/c", "a/", ""}, {"/a/b/c", "/a/", ""}, {"//a", "//", ""},
		{strings.Repeat("x", 300) + "/a", "", ""},
		{"/registry/health", "/registry/", ""},
		{"/registry/pods/", "/registry/pods/", "pods"},
		{"/registry/pods/a.b/c", "/registry/pods/", "pods"},
		{"/registry/minions/a", "/registry/minions/", "nodes"},
		{"/registry/services/specs/a/b", "/registry/services/specs/", "services"},
		{"/registry/services/endpoints/a/b", "/registry/services/endpoints/", "endpoints"},
		{"/registry/example.com/widgets/a/b", "/registry/example.com/widgets/", "widgets.example.com"},
	} {
		end, _ := groupLen(Whole, c[0])
		if prefix := c[0][:end]; prefix != c[1] || Resource(prefix) != c[2] {
			t.Errorf("%q is under %q, resource %q; want %q", c[0], prefix, Resource(prefix), c[1:])
		}
	}
}

func TestDeeperScopes(t *testing.T) {
	for _, c := range []struct {
		scope     Scope
		key, want string
	}{
		{Scope{"", 2}, "/a/b/c/d", "/a/b/"},
		{Scope{"", 9}, "/a/b/c/d", "/a/b/c/"},
		{Scope{"/", 1}, "/a/b/c", "/a/"},
		{Scope{"/a", 1}, "/ab/c/d", "/ab/"},
		{Scope{"/a/", 1}, "/a/b/c/d", "/a/b/"},
		{Scope{"/a/", 1}, "/a/b", "/a/"},
		{Scope{"/a/", 1}, "/b/c", "outside"},
		{Scope{"/a/", 1}, "/a", "outside"},
		{Scope{"/registry/", 1}, "/registry/example.com/widgets/ns/w", "/registry/example.com/widgets/"},
		{Scope{"", 2}, "/registry/example.com/widgets/ns/w", "/registry/example.com/widgets/ns/"},
		{Scope{"/registry/pods/", 1}, "/registry/pods/ns/p", "/registry/pods/ns/"},
	} {
		got := "outside"
		if end, within := groupLen(c.scope, c.key); within {
			got = c.key[:end]
		}
		if got != c.want {
			t.Errorf("in %+v, %q is under %q, want %q", c.scope, c.key, got, c.want)
		}
	}
	if name := Resource("/registry/pods/ns/"); name != "" {
		t.Errorf("a namespace is taken for the resource %q", name)
	}
	for _, scope := range []Scope{{"", 0}, {"", DepthMax + 1}, {strings.Repeat("x", nameBytesMax+1), 1}} {
		if scope.Validate() == nil {
			t.Errorf("%+v is accepted", scope)
		}
	}
}

func TestEachScopeHasItsOwnCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m Meter
		report := func(s Scope) *usagepb.ReportResponse {
			return m.Report(s, sizes{"/a/x/1": 5, "/b/1": 7}, watched{"/a/x/", "/b/"})
		}
		narrow := Scope{"/a/", 1}
		report(Whole)
		report(narrow)
		m.write("/a/x/1")
		m.serve(Client{User: "elsewhere"}, &pb.PutRequest{Key: []byte("/b/1")})
		m.serve(Client{User: "keyless"}, &pb.LeaseGrantRequest{})
		whole, part := report(Whole), report(narrow)
		expect(t, whole, "/a/", 1, 5, 1, 0, 1)
		expect(t, part, "/a/x/", 1, 5, 1, 0, 1)
		if len(whole.Clients) != 3 || len(part.Clients) != 1 || len(part.Prefixes) != 1 {
			t.Errorf("got %v\nand %v", whole, part)
		}

		time.Sleep(Linger / 2)
		report(narrow)
		time.Sleep(Linger/2 + time.Second)
		if report(narrow).Epoch != part.Epoch || report(Whole).Epoch == whole.Epoch {
			t.Error("each scope must end a Linger after its own last report")
		}
		for depth := range DepthMax {
			report(Scope{Depth: depth + 1})
		}
		if len(m.tallies) != scopesMax {
			t.Errorf("%d scopes are counted", len(m.tallies))
		}
	})
}

func TestClientsAreBounded(t *testing.T) {
	var m Meter
	m.Report(Whole, sizes{}, watched{})
	for i := range 3 * namesMax {
		m.serve(Client{User: fmt.Sprint(i, strings.Repeat("x", 1000))}, update)
	}
	report := m.Report(Whole, sizes{}, watched{})
	if len(report.Clients) != namesMax || len(report.Clients[0].User) != nameBytesMax || report.OtherClients.Writes != 2*namesMax {
		t.Errorf("%d clients such as %v, and the others are %v", len(report.Clients), report.Clients[0], report.OtherClients)
	}
	m.serve(Client{Certificate: "late"}, update)
	if got := m.Report(Whole, sizes{}, watched{}).Clients; len(got) != 1 || string(got[0].Certificate) != "late" {
		t.Errorf("got %d clients, want the one that came late", len(got))
	}
}

func put(key string) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte(key)}}}
}

func TestCountsOnlyWhileAsked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m Meter
		keys, watchers := sizes{"/a": 1, "/a/1": 10, "/a/2": 20, "/b": 2}, watched{"/a/", "/c/x"}
		m.read("/a/1")
		first := m.Report(Whole, keys, watchers)
		expect(t, first, "/a/", 2, 30, 1, 0, 0)
		expect(t, first, "/", 2, 3, 0, 0, 0)

		get := &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: []byte("/a/1")}}}
		nested := &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: &pb.TxnRequest{Success: []*pb.RequestOp{put("/c/1")}}}}
		m.write("/a/3")
		m.serve(Client{User: "u"}, &pb.TxnRequest{Success: []*pb.RequestOp{get}})
		m.serve(Client{User: "u"}, &pb.TxnRequest{Compare: []*pb.Compare{{Key: []byte("/a/1")}}})
		m.serve(Client{User: "u"}, &pb.TxnRequest{Success: []*pb.RequestOp{get}, Failure: []*pb.RequestOp{nested}})
		time.Sleep(Linger - time.Second)
		second := m.Report(Whole, keys, watchers)
		expect(t, second, "/a/", 2, 30, 1, 2, 1)
		expect(t, second, "/c/", 0, 0, 1, 0, 1)

		time.Sleep(Linger + time.Second)
		m.read("/a/1")
		third := m.Report(Whole, keys, watchers)
		expect(t, third, "/a/", 2, 30, 1, 0, 0)
		if first.Epoch != second.Epoch || second.Epoch == third.Epoch {
			t.Errorf("epochs %d, %d, %d: want a new one only after the pause", first.Epoch, second.Epoch, third.Epoch)
		}
	})
}

func TestManyPrefixesHideNeitherTheLargeNorTheBusy(t *testing.T) {
	const n = 10 * namesMax
	var m Meter
	keys, watchers := sizes{"/m/large": 1000, "/n/deleted": -500}, watched{}
	m.Report(Whole, keys, watchers)
	for i := range n {
		keys[fmt.Sprintf("/%c%d/k", 'a'+i%26, i)] = 1
		watchers = append(watchers, fmt.Sprintf("/watched%d/", i))
		m.read(fmt.Sprintf("/read%d/", i))
	}
	report := m.Report(Whole, keys, watchers)
	expect(t, report, "/m/", 1, 1000, 0, 0, 0)
	if !slices.ContainsFunc(report.Prefixes, func(p *usagepb.Prefix) bool { return string(p.Name) == "/n/" && p.HistoryBytes == 500 }) {
		t.Error("a prefix that is all history is not named")
	}
	var total [4]int64
	for _, p := range append(report.Prefixes, report.Other) {
		total = [...]int64{total[0] + p.Keys, total[1] + p.Bytes, total[2] + p.Watchers, total[3] + p.Reads}
	}
	if total != [...]int64{n + 1, n + 1000, n, n} || len(report.Prefixes) > 3*namesMax {
		t.Errorf("%d prefixes with totals %v", len(report.Prefixes), total)
	}
	m.write("/late/k")
	expect(t, m.Report(Whole, keys, watchers), "/late/", 0, 0, 0, 0, 1)
}

var update = &pb.TxnRequest{Success: []*pb.RequestOp{put("/registry/configmaps/kube-system/coredns")}}

func TestCountingDoesNotAllocate(t *testing.T) {
	var m Meter
	m.Report(Whole, sizes{}, watched{})
	if n := testing.AllocsPerRun(100, func() { m.serve(Client{User: "u"}, update) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func BenchmarkCount(b *testing.B) {
	var m Meter
	for _, state := range []string{"off", "on"} {
		b.Run(state, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				m.serve(Client{User: "u"}, update)
			}
		})
		m.Report(Whole, sizes{}, watched{})
	}
}
