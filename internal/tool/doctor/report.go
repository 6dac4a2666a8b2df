package doctor

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"
)

// A report is the diagnosis. Its JSON form is a documented interface.
type report struct {
	Summary  summary   `json:"summary"`
	Findings []finding `json:"findings"` // the verdict first
	Members  []member  `json:"members"`
	Episodes []stall   `json:"episodes"` // in order of time; only the longest, if there were very many
	Inputs   []input   `json:"inputs"`
}

type summary struct {
	Verdict        cause     `json:"verdict"`
	SlowReads      int       `json:"slow_reads"`
	SlowWrites     int       `json:"slow_writes"`
	Worst          millis    `json:"worst_ms"`
	Episodes       int       `json:"episodes"`
	Stalled        millis    `json:"stalled_ms"`
	HealthFailures int       `json:"failed_health_checks"`
	LeaderChanges  int       `json:"leader_changes"`
	From           time.Time `json:"from"`
	To             time.Time `json:"to"`
	Entries        int       `json:"entries"`
	Skipped        int       `json:"skipped_lines"`
}

type finding struct {
	Cause     cause      `json:"cause"`
	Title     string     `json:"title"`
	Certainty certainty  `json:"certainty"`
	Inferred  bool       `json:"inferred"`
	Reasoning string     `json:"reasoning"`
	Episodes  int        `json:"episodes"`
	Stalled   millis     `json:"stalled_ms"`
	Evidence  []evidence `json:"evidence"`
	Advice    []string   `json:"advice"`
	// These two are set for an outage, and not for a stall.
	Ongoing  bool      `json:"ongoing"` // at the end of a member's log
	LastSeen time.Time `json:"last_seen,omitzero"`

	severity severity
}

// A stall is an episode as it is reported.
type stall struct {
	Start        time.Time       `json:"start"`
	Duration     millis          `json:"duration_ms"`
	Reads        int             `json:"reads"`
	Writes       int             `json:"writes"`
	Members      []string        `json:"members"`
	Resources    []resourceCount `json:"resources"`
	HealthFailed bool            `json:"health_check_failed"`
	Cause        cause           `json:"cause"`
	Certainty    certainty       `json:"certainty"`
	bars         []bar           // with sources that are members
}

// A millis is a duration that is a number of milliseconds in JSON.
type millis time.Duration

func (m millis) MarshalJSON() ([]byte, error) {
	return strconv.AppendFloat(nil, float64(m)/float64(time.Millisecond), 'f', 3, 64), nil
}

func (m millis) String() string { return short(time.Duration(m)) }

func (a *analysis) report() *report {
	r := &report{Inputs: a.inputs, Episodes: []stall{}}
	members, into := joinSources(a.sources)
	var all member
	var slow slowCounts
	for _, m := range members {
		r.Members = append(r.Members, m.member)
		all.cover(m.From, m.To)
		slow.join(cmp.Or(m.traced, m.warned)) // at level warn etcd writes no traces
		slow.join(m.untraced)
	}
	r.Summary = summary{
		Verdict: causeNone, SlowReads: slow.reads, SlowWrites: slow.writes, Worst: millis(slow.worst),
		HealthFailures: a.healthFailures, LeaderChanges: len(a.terms), From: all.From, To: all.To,
	}
	for _, in := range a.inputs {
		r.Summary.Entries += in.Entries
		r.Summary.Skipped += in.Skipped
	}

	outages := a.outagesOf(members)
	shares := a.retired
	for _, ep := range a.timeline.episodes {
		rule := a.judge(ep)
		shares.add(ep, rule)
		if rule != nil && ep.isStall() {
			r.Episodes = append(r.Episodes, newStall(ep, rule, into))
		}
	}
	for _, s := range shares {
		r.Summary.Episodes += s.stalls
		r.Summary.Stalled += millis(s.stalled)
	}
	r.Findings = a.findings(shares, outages, members)
	if len(r.Findings) > 0 {
		r.Summary.Verdict = r.Findings[0].Cause
	}
	return r
}

func newStall(ep *episode, rule *rule, into map[*source]*source) stall {
	s := stall{
		Start: ep.start, Duration: millis(ep.duration()), Reads: ep.reads, Writes: ep.writes,
		Resources: append([]resourceCount{}, ep.resources...), HealthFailed: ep.has(signHealthFailed),
		Cause: rule.cause, Certainty: rule.certainty, bars: ep.bars,
	}
	for _, source := range ep.sources {
		s.Members = append(s.Members, into[source].Name)
	}
	slices.Sort(s.Members)
	s.Members = slices.Compact(s.Members)
	slices.SortFunc(s.Resources, func(a, b resourceCount) int {
		return cmp.Or(cmp.Compare(b.Requests, a.Requests), cmp.Compare(a.Name, b.Name))
	})
	for i := range s.bars {
		s.bars[i].source = into[s.bars[i].source]
	}
	return s
}

// findings gives one finding for each cause, the verdict first.
func (a *analysis) findings(shares tally, outages outages, members []*source) []finding {
	server := etcd
	if allPlinth(members) {
		server = plinth
	}
	found := stallFindings(shares, server, len(outages) > 0)
	for _, c := range outageOrder {
		if outages[c] == nil {
			continue
		}
		f := outages[c].finding(c)
		if i := slices.IndexFunc(found, func(stalls finding) bool { return stalls.Cause == c }); i >= 0 {
			f.Episodes, f.Stalled = found[i].Episodes, found[i].Stalled
			found = slices.Delete(found, i, i+1)
		}
		found = append(found, f)
	}
	slices.SortStableFunc(found, func(a, b finding) int { return cmp.Compare(b.weight(), a.weight()) })
	// What is known to be wrong now outranks a guess at the cause of a stall.
	if i := slices.IndexFunc(found, func(f finding) bool { return f.Ongoing && f.severity > notice }); i > 0 && found[0].Certainty == possible {
		found = slices.Concat(found[i:i+1], found[:i], found[i+1:])
	}

	explained := slices.ContainsFunc(found, func(f finding) bool { return f.Cause != causeUnknown })
	unknowns, denials := unknownsOf(members, explained)
	if len(unknowns) > 0 {
		found = append(found, countedFinding(causeErrors, unknowns))
	}
	if len(denials) > 0 { // Any stranger can cause these, so they come last and explain nothing else.
		found = append(found, countedFinding(causeDenied, denials))
	}
	return a.withUnreadable(found)
}

// weight puts first what stops a member or its writes, and then goes by time stalled. An outage that is
// over, or that leaves the cluster serving, counts as a stall of one second.
func (f finding) weight() millis {
	switch {
	case f.severity == alarm, f.severity == grave && f.Ongoing:
		return math.MaxInt64
	case f.severity > notice:
		return max(f.Stalled, millis(time.Second))
	}
	return f.Stalled
}

// withUnreadable adds a finding if most of any file was not understood. It takes the verdict's place
// if there is no other, or if most of the entries themselves are lost.
func (a *analysis) withUnreadable(found []finding) []finding {
	f := newFinding(causeUnreadable, etcd, confirmed, explanations[causeUnreadable].reasoning)
	entries, cut := 0, 0
	for _, in := range a.inputs {
		entries, cut = entries+in.Entries, cut+in.cut
		if in.Unreadable > in.Entries {
			text := fmt.Sprintf("is the first of %d lines that could not be read, beside %d that could", in.Unreadable, in.Entries)
			f.Evidence = append(f.Evidence, evidence{File: in.Name, Line: in.firstUnreadable, Text: text})
		}
	}
	switch {
	case len(f.Evidence) == 0:
		return found
	case cut > entries:
		return slices.Insert(found, 0, f)
	}
	return append(found, f)
}

func stallFindings(shares tally, server product, hasOutage bool) []finding {
	// A cause is told by its surest rule.
	slices.SortStableFunc(shares, func(a, b *share) int {
		return cmp.Or(cmp.Compare(b.rule.certainty, a.rule.certainty), cmp.Compare(b.stalled, a.stalled))
	})
	found := []finding{}
	for i, s := range shares {
		c := s.rule.cause
		if slices.ContainsFunc(found, func(f finding) bool { return f.Cause == c }) ||
			c == causeUnknown && (hasOutage || len(shares) > 1) {
			continue
		}
		if f, matters := findingOf(s, shares[i:], server); matters {
			found = append(found, f)
		}
	}
	return found
}

// findingOf sums up the shares that have the same cause as the surest. A couple of
// requests just past the threshold, which any server has, do not matter.
func findingOf(surest *share, shares tally, server product) (f finding, matters bool) {
	const blipRequests, blipTime = 2, 300 * time.Millisecond
	rule := surest.rule
	f = newFinding(rule.cause, server, rule.certainty, rule.reasoning)
	for _, kind := range rule.shownBy {
		if sign := surest.signs[kind]; sign.count > 0 && !slices.Contains(f.Evidence, sign.line) {
			f.Evidence = append(f.Evidence, sign.line)
		}
	}
	requests, inferred := 0, 0
	for _, s := range shares {
		if s.rule.cause == rule.cause {
			f.Episodes += s.stalls
			f.Stalled += millis(s.stalled)
			requests += s.requests
			if s.rule.certainty != confirmed {
				inferred += s.stalls
			}
		}
	}
	if rule.cause == causeDisk && rule.certainty > possible && surest.signs[signReadWaited].count > 0 {
		f.Reasoning += " The slow reads are an effect: they queued behind the writes."
	}
	if !f.Inferred && inferred > 0 {
		f.Reasoning += fmt.Sprintf(" For %d of the %d stalls this cause is an inference.", inferred, f.Episodes)
	}
	isBlip := f.Inferred && requests > 0 && requests <= blipRequests && f.Stalled < millis(blipTime)
	return f, !isBlip
}

func newFinding(c cause, server product, sure certainty, reasoning string) finding {
	words := explanations[c]
	return finding{
		Cause: c, Title: words.title, Certainty: sure, Inferred: sure != confirmed,
		Reasoning: reasoning, Advice: words.adviceFor(server),
	}
}

// longest returns the indexes of the n longest stalls, the longest first.
func (r *report) longest(n int) []int {
	order := make([]int, len(r.Episodes))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(r.Episodes[b].Duration, r.Episodes[a].Duration) })
	return order[:min(n, len(order))]
}

// short rounds a duration for reading.
func short(d time.Duration) string {
	switch {
	case d < time.Second:
		return d.Round(time.Millisecond).String()
	case d < time.Minute:
		return d.Round(10 * time.Millisecond).String()
	}
	return d.Round(time.Second).String()
}
