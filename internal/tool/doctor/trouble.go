package doctor

import (
	"slices"
	"strings"
	"time"
)

const (
	linesPerTrouble = 3
	// repeatsWithin is longer than either server waits before it complains again of what is still wrong.
	repeatsWithin = 90 * time.Second
)

// A severity decides where a finding stands among the others.
type severity uint8

const (
	notice   severity = iota // comes after every stall
	impaired                 // the cluster may well go on serving
	grave                    // a member or its clients cannot work; the verdict while it lasts
	alarm                    // the verdict even if it is old, since no line need say that an alarm still stands
)

// A lifetime says how to tell that a trouble is over.
type lifetime uint8

const (
	whileRepeated lifetime = iota
	untilReady             // it keeps the member from serving
	untilEnded             // a line will say so, unless the member restarts
	ended
)

// A trouble is something that a log says outright, as opposed to a stall, whose cause has to be
// worked out. It is kept for each source and cause, and nothing in it depends on the order of the
// lines, because many exports put the newest first.
type trouble struct {
	severity severity
	lines    []troubleLine // the latest of each of a few messages
	last     time.Time
	lasts    lifetime // as the latest line has it
}

type troubleLine struct {
	evidence
	key   string // Lines with the same key are repeats.
	fatal bool
}

type troubles map[cause]*trouble

func (all troubles) add(c cause, t trouble) {
	if all[c] == nil {
		all[c] = &trouble{}
	}
	all[c].join(t)
}

func (t *trouble) join(other trouble) {
	t.severity = max(t.severity, other.severity)
	if !other.last.Before(t.last) {
		t.last, t.lasts = other.last, other.lasts
	}
	t.lines = append(t.lines, other.lines...)
	slices.SortStableFunc(t.lines, func(a, b troubleLine) int {
		switch {
		case a.fatal == b.fatal:
			return b.Time.Compare(a.Time)
		case a.fatal:
			return -1
		}
		return 1
	})
	var kept []troubleLine
	for _, line := range t.lines {
		if len(kept) < linesPerTrouble && !slices.ContainsFunc(kept, func(k troubleLine) bool { return k.key == line.key }) {
			kept = append(kept, line)
		}
	}
	t.lines = kept
}

func (s *source) complain(c cause, how severity, e *entry, line evidence) {
	lasts := whileRepeated
	if e.isFatal() {
		lasts = untilReady
	}
	s.troubles.add(c, trouble{how, []troubleLine{{line, clip(e.msg, nameBytesMax), e.isFatal()}}, e.time, lasts})
}

// A pattern names the cause of a warning or an error by words in its message or its error.
type pattern struct {
	cause    cause
	severity severity // of a line that is not fatal
	// onlyFatal is for words that are too common to mean much in a member that goes on.
	onlyFatal bool
	words     []string
}

// patterns are tried in order, so a cause comes before what it brings about: a file that cannot be
// opened is not damaged if the disk is full or the owner is wrong.
var patterns = []pattern{
	{causeDiskFull, impaired, false, []string{"no space left on device", "disk quota exceeded"}},
	{causeRepairAlone, grave, false, []string{wordsNoMajority}},
	{causeRepairLimit, grave, false, []string{wordsRepairLimit}},
	{causeRepair, grave, false, []string{"this member is repairing itself"}},
	{causeRestore, grave, true, []string{"there is a backup at --backup-url"}},
	{causeQuota, alarm, false, []string{"database space exceeded", "etcdserver: no space", "NOSPACE"}},
	{causeCorrupt, alarm, false, []string{"CORRUPT", "corrupt cluster"}},
	{causeDiverged, grave, false, []string{"data inconsistency", "found different hash", "members hold different data", "its data differs from"}},
	{causeHistory, grave, false, []string{"is of another history", "is from before a restore", "contradicts an entry that is committed"}},
	{causeMemory, grave, true, []string{"out of memory", "cannot allocate memory"}},
	{causePort, grave, false, []string{"address already in use"}},
	{causeLocked, grave, false, []string{"another process is using", "file already locked", "cannot lock data directory"}},
	{causeClusterID, grave, false, []string{"cluster ID mismatch", "belongs to another cluster"}},
	{causeRemoved, grave, false, []string{"permanently removed from the cluster", "data-dir used by this member must be removed"}},
	{causeDamaged, grave, false, []string{"cannot take part in its cluster: damaged data in "}},
	{causeLostData, grave, false, []string{"has already been bootstrapped", "raft log corrupted, truncated, or lost",
		"cannot take part in its cluster", "emptied, set back or copied"}},
	{causeCertificate, grave, false, []string{"certificate has expired", "expired certificate", " expired on ", "TLS files need attention"}},
	{causeCertificate, impaired, false, []string{"x509: ", "tls: ", "certificate authentication failed", "certificate serial ", "HTTP response to HTTPS client"}},
	{causePermissions, grave, true, []string{"permission denied", "read-only file system", "operation not permitted"}},
	{causeCertificate, grave, true, []string{".crt:", ".key:", ".pem:", "certificate", "CA bundle"}},
	{causeDamaged, grave, false, []string{"damaged data in "}},
	{causeDamaged, grave, true, []string{"failed to recover", "invalid database", "crc mismatch", "checksum", "snap: ", "wal: ", "walpb: ",
		"failed to read WAL", "failed to repair WAL", "freepages: ", "freelist", "already freed", "Page expected to be"}},
	{causeNoPeer, grave, true, []string{"cannot fetch cluster info from peer urls"}},
	{causeSettings, grave, false, []string{"failed to verify flags"}},
	{causeSettings, grave, true, []string{"flag provided but not defined", "flag needs an argument", `value "`, "plinth: ", "--initial-cluster",
		"error validating peerURLs", "couldn't find local name", "cannot assign requested address", "cannot join the cluster", "check --data-dir", "the directory may be a copy",
		"run `etcdctl member add` first"}},
	{causeCrash, grave, true, []string{""}},
}

// patternFor returns nil for an entry that names no trouble. Every fatal entry has a pattern.
func patternFor(e *entry) *pattern {
	if e.level == "info" || e.level == "debug" {
		return nil
	}
	failure := e.failure()
	if failure == "" && (e.msg == "request stats" || e.msg == "apply request took too long") { // most lines of a slow cluster
		return nil
	}
	says := func(word string) bool { return strings.Contains(e.msg, word) || strings.Contains(failure, word) }
	// A line about a caller may quote it, and no stranger should get to choose the verdict.
	quotesCaller := e.text("remote-addr") != ""
	for i := range patterns {
		p := &patterns[i]
		if p.onlyFatal && !e.isFatal() || quotesCaller && p.cause != causeCertificate && !e.isFatal() {
			continue
		}
		if slices.ContainsFunc(p.words, says) {
			return p
		}
	}
	return nil
}

func (s *source) readTrouble(p *pattern, e *entry) {
	how := p.severity
	// Any stray client can offer a bad certificate. Between members, one keeps the cluster apart.
	if e.isFatal() || p.cause == causeCertificate && (e.peer() != "" || strings.Contains(e.msg, " peer ")) {
		how = max(how, grave)
	}
	s.complain(p.cause, how, e, e.quoteWhole())
	if e.isFatal() || p.cause == causeRemoved {
		s.noteStop(e)
	}
}

// isOngoing reports whether the trouble still held when the member's log ended.
func (t *trouble) isOngoing(m *source) bool {
	switch {
	case t.lasts == ended, t.lasts == untilReady && m.readyAt.After(t.last):
		return false
	case t.lasts == untilEnded:
		return !m.startedAt.After(t.last)
	}
	// Last words that stand alone in a file have no time.
	return t.last.IsZero() || m.To.Sub(t.last) <= repeatsWithin
}

// An outage is one cause of trouble, over all members.
type outage struct {
	trouble
	certainty certainty
	ongoing   bool
	onlyOn    product
}

type outages map[cause]*outage

func (all outages) add(c cause, m *source, t trouble, ongoing bool) {
	o := all[c]
	if o == nil {
		o = &outage{certainty: confirmed, onlyOn: m.product()}
		all[c] = o
	}
	o.join(t)
	o.ongoing = o.ongoing || ongoing
	if o.onlyOn != m.product() {
		o.onlyOn = etcd
	}
}

func (o *outage) finding(c cause) finding {
	f := newFinding(c, o.onlyOn, o.certainty, explanations[c].reasoning)
	for _, line := range o.lines {
		f.Evidence = append(f.Evidence, line.evidence)
	}
	if !o.lines[0].fatal { // Last words stay first. Other lines tell a story.
		slices.SortStableFunc(f.Evidence, func(a, b evidence) int { return a.Time.Compare(b.Time) })
	}
	f.Ongoing, f.LastSeen, f.severity = o.ongoing, o.last, o.severity
	return f
}

// outagesOf gathers what the members' logs say outright, and what their events add up to.
func (a *analysis) outagesOf(members []*source) outages {
	all := outages{}
	for _, m := range members {
		m.troubles.settleRepair()
		for c, t := range m.troubles {
			all.add(c, m, *t, t.isOngoing(m))
		}
		all.addKills(m)
		all.addAbsences(m, members)
		for _, gap := range m.quorumGaps() {
			all.add(causeNoQuorum, m, gap.trouble(grave), gap.ongoing)
			// The requests that waited meanwhile then have their cause, and no disk or network gets the blame.
			a.timeline.addSign(gap.first.source, signNoQuorum, gap.end, gap.end.Sub(gap.first.Time)+m.electionTimeout, gap.first.evidence)
		}
	}
	for _, o := range all {
		if o.severity == alarm && o.lasts == ended { // One member's line is enough, since an alarm is the whole cluster's.
			o.severity, o.ongoing = impaired, false
		}
	}
	all.yieldToRepairs()
	return all
}
