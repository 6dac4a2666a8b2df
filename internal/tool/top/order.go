package top

import (
	"cmp"
	"slices"
)

// An order is a way to sort prefixes and clients, with its name for --sort and its key in the live view.
// Where one of the two has no such figure, it goes by the one that causes it, or follows from it.
type order struct {
	name     string
	key      byte
	ofPrefix func(*prefix) float64
	ofClient func(*client) float64
}

const keysHelp = "[a]ll requests [r]eads [w]rites [k]eys [b]ytes [h]istory wa[t]chers [s]ent [q]uit"

var orders = []order{
	{"requests", 'a', func(p *prefix) float64 { return p.Reads + p.Writes }, (*client).requests},
	{"reads", 'r', func(p *prefix) float64 { return p.Reads }, func(c *client) float64 { return c.Reads }},
	{"writes", 'w', func(p *prefix) float64 { return p.Writes }, func(c *client) float64 { return c.Writes }},
	{"keys", 'k', func(p *prefix) float64 { return float64(p.Keys) }, func(c *client) float64 { return c.Writes }},
	{"bytes", 'b', func(p *prefix) float64 { return float64(p.total()) }, func(c *client) float64 { return c.PutBytes }},
	{"history", 'h', func(p *prefix) float64 { return float64(p.history()) }, func(c *client) float64 { return c.PutBytes }},
	{"watchers", 't', func(p *prefix) float64 { return float64(p.Watchers) }, func(c *client) float64 { return c.SentBytes }},
	{"sent", 's', func(p *prefix) float64 { return p.Reads }, func(c *client) float64 { return c.SentBytes }},
}

func (c *client) requests() float64 { return c.Reads + c.Writes + c.Others }

// sort returns the name of the order that it has used. If none is asked for, a full store is sorted by what fills it.
func (v view) sort(by string) string {
	if by == "" {
		if by = "requests"; v.full {
			by = "bytes"
		}
	}
	o := orders[slices.IndexFunc(orders, func(o order) bool { return o.name == by })]
	slices.SortFunc(v.Prefixes, func(a, b *prefix) int {
		return cmp.Or(cmp.Compare(o.ofPrefix(b), o.ofPrefix(a)), cmp.Compare(b.total(), a.total()), cmp.Compare(a.Prefix, b.Prefix))
	})
	slices.SortFunc(v.Clients, func(a, b *client) int {
		return cmp.Or(cmp.Compare(o.ofClient(b), o.ofClient(a)), cmp.Compare(b.requests(), a.requests()), cmp.Compare(a.label(), b.label()))
	})
	return by
}
