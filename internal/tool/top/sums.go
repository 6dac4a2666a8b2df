package top

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/plinthdb/plinth/internal/format/pb/usagepb"
	"github.com/plinthdb/plinth/internal/serve/usage"
)

type prefix struct {
	Prefix       string  `json:"prefix"`
	Resource     string  `json:"resource,omitempty"`
	Keys         int64   `json:"keys"`
	Bytes        int64   `json:"bytes"`
	HistoryBytes *int64  `json:"history_bytes"`
	Reads        float64 `json:"reads_per_second"`
	Writes       float64 `json:"writes_per_second"`
	Watchers     int64   `json:"watchers"`
}

func (p *prefix) history() int64 {
	if p.HistoryBytes == nil {
		return 0
	}
	return *p.HistoryBytes
}

// total is what the prefix takes of the quota.
func (p *prefix) total() int64 { return p.Bytes + p.history() }

type clientName struct {
	User        string `json:"user,omitempty"`
	Certificate string `json:"certificate,omitempty"`
	Address     string `json:"address"`
}

type client struct {
	clientName
	Reads     float64 `json:"reads_per_second"`
	Writes    float64 `json:"writes_per_second"`
	Others    float64 `json:"others_per_second"`
	PutBytes  float64 `json:"put_bytes_per_second"`
	SentBytes float64 `json:"sent_bytes_per_second"`
}

// A member reports a prefix under such a name only if it was asked for that very prefix, and never an address.
const noPrefix, otherPrefixes, localAddress, otherClients = "(no prefix)", "(other prefixes)", "(local)", "(other clients)"

// interval returns the report from which to subtract, which may be nil, and what turns a difference into a rate.
func (s sample) interval() (before *usagepb.ReportResponse, perSecond func(now, earlier int64) float64) {
	if s.before.GetEpoch() == s.usage.Epoch { // or else the counts have started again from zero
		before = s.before
	}
	elapsed := time.Duration(s.usage.CountedNanos - before.GetCountedNanos())
	return before, func(now, earlier int64) float64 {
		if elapsed <= 0 {
			return 0
		}
		return float64(now-earlier) / elapsed.Seconds()
	}
}

func prefixesByName(report *usagepb.ReportResponse) map[string]*usagepb.Prefix {
	named := map[string]*usagepb.Prefix{otherPrefixes: report.GetOther()}
	for _, p := range report.GetPrefixes() {
		named[cmp.Or(string(p.Name), noPrefix)] = p
	}
	return named
}

// sumPrefixes adds up the members' watchers and rates. Sizes are the same on all, so they
// come from one: the freshest of those that report history.
func sumPrefixes(samples []sample) []*prefix {
	rows, sizer := map[string]*prefix{}, 0
	for i, s := range samples {
		best := samples[sizer]
		if cmp.Or(cmp.Compare(s.usage.Depth, best.usage.Depth), cmp.Compare(s.status.RaftAppliedIndex, best.status.RaftAppliedIndex)) > 0 {
			sizer = i
		}
	}
	for i, s := range samples {
		before, perSecond := s.interval()
		earlier := prefixesByName(before)
		for name, p := range prefixesByName(s.usage) {
			if rows[name] == nil {
				rows[name] = &prefix{Prefix: printable(name), Resource: printable(usage.Resource(name))}
				if samples[sizer].detailed() {
					rows[name].HistoryBytes = new(int64)
				}
			}
			row := rows[name]
			row.Watchers += p.GetWatchers()
			row.Reads += perSecond(p.GetReads(), earlier[name].GetReads())
			row.Writes += perSecond(p.GetWrites(), earlier[name].GetWrites())
			if i != sizer {
				continue
			}
			if row.Keys, row.Bytes = p.GetKeys(), p.GetBytes(); s.detailed() {
				*row.HistoryBytes = p.GetHistoryBytes()
			}
		}
	}
	return slices.DeleteFunc(slices.AppendSeq([]*prefix{}, maps.Values(rows)), func(p *prefix) bool {
		return p.total()+p.Keys+p.Watchers == 0 && p.Reads+p.Writes == 0
	})
}

func clientsByName(report *usagepb.ReportResponse) map[clientName]*usagepb.Client {
	named := map[clientName]*usagepb.Client{{Address: otherClients}: report.GetOtherClients()}
	for _, c := range report.GetClients() {
		named[clientName{printable(string(c.User)), printable(string(c.Certificate)), cmp.Or(printable(c.Address), localAddress)}] = c
	}
	return named
}

// sumClients adds up what each client has asked of the members, and leaves out the idle.
func sumClients(samples []sample) []*client {
	rows := map[clientName]*client{}
	for _, s := range samples {
		before, perSecond := s.interval()
		earlier := clientsByName(before)
		for name, now := range clientsByName(s.usage) {
			if rows[name] == nil {
				rows[name] = &client{clientName: name}
			}
			row, then := rows[name], earlier[name]
			row.Reads += perSecond(now.GetReads(), then.GetReads())
			row.Writes += perSecond(now.GetWrites(), then.GetWrites())
			row.Others += perSecond(now.GetOthers(), then.GetOthers())
			row.PutBytes += perSecond(now.GetPutBytes(), then.GetPutBytes())
			row.SentBytes += perSecond(now.GetSentBytes(), then.GetSentBytes())
		}
	}
	return slices.DeleteFunc(slices.AppendSeq([]*client{}, maps.Values(rows)), func(c *client) bool { return *c == client{clientName: c.clientName} })
}
