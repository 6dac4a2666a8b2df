package top

import (
	"cmp"
	"fmt"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
)

func size(bytes int64) string { return humanize.IBytes(uint64(bytes)) }

// known formats a figure that may be missing.
func known[Figure int64 | float64 | backup](figure *Figure, format func(Figure) string) string {
	if figure == nil {
		return "-"
	}
	return format(*figure)
}

func (b backup) age() string {
	if b.UnsavedSeconds == nil {
		return "standby"
	}
	return fmt.Sprintf("%.1fs", *b.UnsavedSeconds)
}

// label puts first what a client cannot choose, so that no name can pass for another's address.
func (c clientName) label() string {
	switch {
	case c.User != "":
		return c.Address + " user " + c.User
	case c.Certificate != "":
		return c.Address + " certificate " + c.Certificate
	}
	return c.Address
}

// text draws the view, with at most so many clients. Names come last in a line, so that a long one moves no column.
func (v view) text(clientsMax int) string {
	var out strings.Builder
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	line := func(format string, args ...any) { _, _ = fmt.Fprintf(table, format+"\n", args...) } // to memory
	line("MEMBER\tROLE\tREVISION\tLAG\tSYNC\tBACKLOG\tSIZE\tQUOTA\tBACKUP\tENDPOINT")
	for _, m := range v.Members {
		if !m.answered {
			line("%s\t%s\t-\t-\t-\t-\t-\t-\t-\t%s", cmp.Or(m.Name, "-"), m.Role, m.Endpoint)
			continue
		}
		sync := known(m.SyncMillis, func(millis float64) string { return fmt.Sprintf("%.1fms", millis) })
		line("%s\t%s\t%d\t%d\t%s\t%s\t%s\t%s\t%s\t%s", m.Name, m.Role, m.Revision, m.Lag, sync,
			known(m.BacklogBytes, size), size(m.Bytes), known(m.QuotaBytes, size), known(m.Backup, backup.age), m.Endpoint)
	}
	for _, note := range v.Notes {
		line("! %s", note)
	}
	if shown := v.Clients[:min(len(v.Clients), clientsMax)]; len(shown) > 0 {
		line("\n%9s %9s %9s %9s %9s  %s", "READS/S", "WRITES/S", "OTHER/S", "PUT/S", "SENT/S", "CLIENT")
		for _, c := range shown {
			line("%9.1f %9.1f %9.1f %9s %9s  %s", c.Reads, c.Writes, c.Others, size(int64(c.PutBytes)), size(int64(c.SentBytes)), c.label())
		}
		if more := len(v.Clients) - len(shown); more > 0 {
			line("%49s  and %d more", "", more)
		}
	}
	if len(v.Prefixes) > 0 {
		line("\n%9s %9s %9s %9s %9s %9s  %s", "KEYS", "BYTES", "HISTORY", "READS/S", "WRITES/S", "WATCHERS", "RESOURCE OR PREFIX")
	}
	for _, p := range v.Prefixes {
		line("%9d %9s %9s %9.1f %9.1f %9d  %s", p.Keys, size(p.Bytes), known(p.HistoryBytes, size), p.Reads, p.Writes, p.Watchers, cmp.Or(p.Resource, p.Prefix))
	}
	_ = table.Flush()
	return out.String()
}
