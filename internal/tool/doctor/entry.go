package doctor

import (
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

const (
	nameBytesMax  = 100
	quoteBytesMax = 240
	wholeBytesMax = 700
	fieldsMax     = 256 // read from a line; the start-up line has about 60
)

// An entry is one line of a log. Its strings point into the line, so
// whatever outlives it goes through clip.
type entry struct {
	fields                     []field
	time                       time.Time
	level, msg, caller, logger string
	file                       string
	line                       int
}

type field struct {
	name  string
	value gjson.Result
}

// parse replaces the entry, reusing its memory, and reports whether text begins with one.
func (e *entry) parse(text string) bool {
	if !e.readFields(text) {
		return false
	}
	e.level, e.caller, e.logger = strings.ToLower(e.firstOf("level", "severity").Str), e.text("caller"), e.text("logger")
	e.msg = strings.TrimSpace(e.firstOf("msg", "message").Str)
	e.time = e.timeOf("ts", "time", "timestamp", "@timestamp")
	return e.isComplete()
}

func (e *entry) readFields(text string) bool {
	json := text[:strings.LastIndexByte(text, '}')+1]
	if !isJSON(json) {
		return false
	}
	clear(e.fields)
	e.fields = e.fields[:0]
	gjson.Parse(json).ForEach(func(key, value gjson.Result) bool {
		e.fields = append(e.fields, field{key.Str, value})
		return len(e.fields) < fieldsMax
	})
	return true
}

func (e *entry) isComplete() bool { return e.msg != "" && e.level != "" && !e.time.IsZero() }

func (e *entry) isFatal() bool { return e.level == "fatal" || e.level == "panic" }

// failure returns what went wrong. The lines about health checks have it under other names.
func (e *entry) failure() string { return e.firstOf("error", "reason", "output").Str }

// peer returns the ID of the other member that the entry is about, if any.
func (e *entry) peer() string {
	return e.firstOf("remote-peer-id", "remote-member-id", "peer-id", "peer").Str
}

// isJSON refuses more brackets than any entry has, since the validator recurses.
func isJSON(text string) bool {
	const bracketsMax = 64 << 10
	return (len(text) <= bracketsMax || strings.Count(text, "[")+strings.Count(text, "{") <= bracketsMax) && gjson.Valid(text)
}

// parseTime returns the zero time if text is not one.
func parseTime(text string) time.Time {
	// The second is the layout of Plinth and of early releases of 3.5, and the third that of many exports.
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05Z0700", time.DateTime} {
		if t, err := time.Parse(layout, text); err == nil {
			return t.UTC()
		}
	}
	// A number counts seconds since 1970, or thousandths of them, and so on. Only one unit gives a time in this era.
	const secondsMin, secondsMax = 1e9, 1e10
	n, _ := strconv.ParseFloat(text, 64)
	for perSecond := 1.0; perSecond <= 1e9; perSecond *= 1000 {
		if seconds := n / perSecond; seconds >= secondsMin && seconds < secondsMax {
			return time.UnixMicro(int64(math.Round(n * (1e6 / perSecond)))).UTC()
		}
	}
	return time.Time{}
}

func (e *entry) timeOf(fields ...string) time.Time { return parseTime(e.firstOf(fields...).String()) }

// isFromServer tells the server's lines from those of other programs that log in the same format.
// Plinth's carry no mark, so they count once one is recognised. A fatal line or an error counts
// whatever wrote it, if its writer may be the server: better to show too much than to pass it over.
func (e *entry) isFromServer(s *source, origin string) bool {
	switch {
	case strings.Contains(e.logger, "client"):
		return false
	case s != nil && (s.isPlinth || e.isFatal() || e.level == "error" && e.caller != ""):
		return true
	case e.isFatal():
		return mayBeServer(origin) || e.hasEtcdCaller() || e.hasPlinthCaller()
	}
	return e.hasEtcdCaller() || e.hasPlinthCaller() || e.logger == "raft" || handlerFor(e.msg) != nil
}

// hasPlinthCaller knows only the directories that other programs are unlikely to have.
func (e *entry) hasPlinthCaller() bool {
	dir, _, _ := strings.Cut(e.caller, "/")
	return dir == "plinth" || dir == "replica" || dir == "node" || dir == "peer" || dir == "listen" || dir == "certs"
}

func (e *entry) hasEtcdCaller() bool {
	dir, _, _ := strings.Cut(e.caller, "/")
	switch dir {
	case "etcdserver", "etcdmain", "embed", "traceutil", "v3rpc", "rafthttp", "etcdhttp", "membership",
		"mvcc", "wal", "snap", "backend", "fileutil", "osutil", "netutil", "v3compactor", "txn", "zapgrpc", "v3discovery", "v3alarm":
		return true
	}
	switch file, _, _ := strings.Cut(e.caller, ":"); file { // directories that other programs have too
	case "api/capability.go", "auth/store.go", "lease/lessor.go", "flags/flag.go", "storage/backend.go",
		"storage/quota.go", "storage/util.go", "schema/schema.go", "schema/migration.go", "schema/membership.go",
		"version/monitor.go", "read/read.go", "apply/apply.go", "apply/backend.go", "transport/listener.go":
		return true
	}
	return e.logger == "bbolt"
}

func (e *entry) get(name string) gjson.Result {
	for i := range e.fields {
		if e.fields[i].name == name {
			return e.fields[i].value
		}
	}
	return gjson.Result{}
}

// firstOf returns the first of the fields that the entry has, and that is not empty.
func (e *entry) firstOf(names ...string) gjson.Result {
	for _, name := range names {
		if value := e.get(name); value.Type == gjson.Number || value.Str != "" {
			return value
		}
	}
	return gjson.Result{}
}

func (e *entry) text(field string) string { return e.get(field).Str }

// duration reads "1.5s", or a number. Anything else is 0. zap writes a number of seconds where it writes
// times as numbers, and slog one of nanoseconds. No call that is worth a line takes under 0.1 ms or over a day.
func (e *entry) duration(field string) time.Duration {
	const secondsMax = 1e5
	value := e.get(field)
	if n := value.Float(); n >= secondsMax {
		return max(0, time.Duration(value.Int()))
	} else if n > 0 {
		return time.Duration(math.Round(n * float64(time.Second)))
	}
	d, _ := time.ParseDuration(value.Str)
	return max(0, d)
}

// An evidence is a line of a log, shortened to what matters.
type evidence struct {
	File string    `json:"file"`
	Line int       `json:"line"`
	Time time.Time `json:"time,omitzero"`
	Text string    `json:"text"`
}

// quote gives the entry's message and those of the fields that it has.
func (e *entry) quote(fields ...string) evidence {
	text, _, _ := strings.Cut(e.msg, ";")
	for _, field := range fields {
		if value := e.get(field).String(); value != "" {
			text += " " + field + "=" + value
		}
	}
	return e.quoteAs(text)
}

// quoteWhole is for a line whose words are the diagnosis. It leaves out the fields that are not asked for, which may hold a user's data.
func (e *entry) quoteWhole(fields ...string) evidence {
	text := e.msg
	for _, field := range []string{"remote-addr", "peer", "remote-peer-id", "local-member-cluster-id", "remote-peer-cluster-id"} {
		if value := e.text(field); value != "" {
			text += " " + field + "=" + clip(value, nameBytesMax)
		}
	}
	for _, field := range fields {
		if value := e.text(field); value != "" {
			text += " " + field + "=" + clip(value, wholeBytesMax)
		}
	}
	if failure := e.failure(); failure != "" {
		text += ": " + strings.Join(strings.Fields(failure[:min(len(failure), wholeBytesMax)]), " ")
	}
	return evidence{File: e.file, Line: e.line, Time: e.time, Text: clip(text, wholeBytesMax)}
}

func (e *entry) quoteAs(text string) evidence {
	return evidence{File: e.file, Line: e.line, Time: e.time, Text: clip(text, quoteBytesMax)}
}

// between returns the text after the first open, up to the next end.
func between(text, open, end string) string {
	_, text, _ = strings.Cut(text, open)
	text, _, _ = strings.Cut(text, end)
	return text
}

// numberAfter returns the number that follows label in text, or 0.
func numberAfter(text, label string) int64 {
	_, text, _ = strings.Cut(text, label)
	n, _ := strconv.ParseInt(text[:len(text)-len(strings.TrimLeft(text, "0123456789"))], 10, 64)
	return n
}

// clip returns a printable copy of about the first n bytes of text.
func clip(text string, n int) string {
	if len(text) <= n {
		return strings.Clone(plain(text))
	}
	for n > 0 && !utf8.RuneStart(text[n]) {
		n--
	}
	return plain(text[:n]) + "…"
}

// plain replaces whatever a terminal would act on instead of showing.
func plain(text string) string {
	return strings.Map(func(r rune) rune {
		if r >= ' ' && r <= '~' || unicode.IsPrint(r) {
			return r
		}
		return utf8.RuneError
	}, text)
}
