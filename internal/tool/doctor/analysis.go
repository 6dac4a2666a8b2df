package doctor

import (
	"strings"
)

const (
	membersPerFileMax = 2 * originsMax // further members of a file are read as the one before
	termsMax          = 1 << 16        // leader changes past this are not counted
)

// An analysis is all that has been learnt from the lines so far.
type analysis struct {
	inputs   []input
	sources  []*source
	flushed  int // sources[:flushed] belong to files that have been read
	timeline timeline
	retired  tally // the episodes that the timeline had no room for

	sawStart, sawPeers bool
	terms              map[int64]bool // in which a leader replaced a lost one
	healthFailures     int
}

func newAnalysis() *analysis {
	a := &analysis{terms: map[int64]bool{}}
	a.timeline.retire = func(ep *episode) { a.retired.add(ep, a.judge(ep)) }
	return a
}

func (a *analysis) newSource(file, origin string) *source {
	s := newSource(file, origin)
	a.sources = append(a.sources, s)
	return s
}

// read learns from an entry and returns its source, which is not s if another
// member's log begins here.
func (a *analysis) read(s *source, e *entry) *source {
	if e.msg == "starting an etcd server" {
		s = a.sourceStarting(s, e)
	}
	// The lines before the start-up line cannot be told from the previous member's.
	if e.msg != "Running:" && !strings.HasPrefix(e.msg, "Running http") || s.Starts == 0 {
		s.cover(e.time, e.time)
	}
	if s.ID == "" {
		s.ID = clip(e.text("local-member-id"), nameBytesMax)
	}
	handle, trouble := handlerFor(e.msg), patternFor(e)
	if s.Starts == 0 && e.logger != "raft" && (handle != nil || trouble != nil) { // Both servers log Raft's lines.
		s.isPlinth = !e.hasEtcdCaller() && (e.caller != "" || !e.isFatal() || s.isPlinth)
	}
	if handle != nil {
		handle(a, s, e)
	}
	if trouble != nil {
		s.readTrouble(trouble, e)
	} else if handle == nil {
		s.readUnknown(e)
	}
	s.lastTime, s.lastWasFatal = e.time, e.isFatal()
	return s
}

func (a *analysis) sourceStarting(s *source, e *entry) *source {
	name, peerURLs := identity(e)
	if s.Starts == 0 {
		return s
	}
	args := s.args
	for _, known := range a.sources[a.flushed:] {
		if known.Name == name && known.peerURLs == peerURLs && known.origin == s.origin {
			known.args = args
			return known
		}
	}
	if len(a.sources)-a.flushed < membersPerFileMax {
		s = a.newSource(s.file, s.origin)
		s.args = args
	}
	return s
}

// flush ends a file.
func (a *analysis) flush() {
	for _, s := range a.sources[a.flushed:] {
		a.settle(s, len(s.recent))
		s.recent = nil
	}
	a.flushed = len(a.sources)
}

type handler func(*analysis, *source, *entry)

// handlerFor returns nil for a message that says nothing of use.
func handlerFor(msg string) handler {
	if handle := handlers[msg]; handle != nil {
		return handle
	}
	switch {
	case strings.HasPrefix(msg, "trace["):
		return (*analysis).readTrace
	case strings.HasPrefix(msg, "raft.node: "), strings.Contains(msg, " became leader at term "):
		return (*analysis).readLeader
	case strings.HasPrefix(msg, "dropped ") && strings.HasSuffix(msg, "(overloaded network)"):
		return (*analysis).readDropped
	case strings.HasSuffix(msg, " stepped down to follower since quorum is not active"):
		return (*analysis).readSilence
	case strings.Contains(msg, " is starting a new election at term "):
		return (*analysis).readCampaign
	case strings.Contains(msg, " became follower at term "):
		return (*analysis).readFollower
	case strings.Contains(msg, " MsgTimeoutNow "):
		return sign(signHandover, "")
	case strings.Contains(msg, " switched to configuration voters=("):
		return (*analysis).readConfiguration
	}
	return nil
}

var handlers = map[string]handler{
	"Running:":                       func(_ *analysis, s *source, e *entry) { s.readArgs(e) },
	"starting an etcd server":        (*analysis).readStart,
	"ready to serve client requests": (*analysis).readReady,
	"received signal; shutting down": func(_ *analysis, s *source, e *entry) { s.noteStop(e) },
	"backlog is within its budget":   func(*analysis, *source, *entry) {},

	"db file is flocked by another process, or taking too long": (*analysis).readLockWait,

	"failed to publish local member to cluster through raft": leaderEvent(starved),
	"waiting for a quorum of the cluster before serving":     leaderEvent(starved),
	"lost the leader":                  (*analysis).loseLeader,
	"found a leader":                   func(a *analysis, s *source, e *entry) { a.findLeader(s, e, e.get("term").Int()) },
	"serving /health false; no leader": leaderEvent(lost),

	"trace":                       (*analysis).readTrace,
	"apply request took too long": (*analysis).readApply,
	"request stats":               (*analysis).readStats,

	"slow fdatasync":                   sign(signSync, "took"),
	"disk stall began":                 sign(signSync, "", "disk", "call", "path"),
	"disk stall ended":                 sign(signSync, "took", "disk", "call", "writes-waited", "reads-served"),
	"log moved to the other disk":      sign(signSync, "", "from", "to"),
	"finished defragmenting directory": sign(signDefrag, "took"),

	"leader failed to send out heartbeat on time; took too long, leader is overloaded likely from slow disk": (*analysis).readLateHeartbeat,

	"timed out waiting for read index response (local node might have slow network)": (*analysis).readSilence,

	"lost TCP streaming connection with remote peer":     (*analysis).readPeerError,
	"peer became inactive (message send to peer failed)": (*analysis).readPeerError,
	"prober detected unhealthy status":                   (*analysis).readPeerError,
	"failed to reach the peer URL":                       (*analysis).readPeerError,

	"peer became active":  peerEvent(found),
	"removed remote peer": peerEvent(dismissed),

	"no connection to a peer":    (*analysis).readPeerError,
	"dropped messages to a peer": (*analysis).readDropped,
	"connected to a peer":        peerEvent(found),
	"disconnected from a peer":   (*analysis).readDisconnect,
	"changed the membership":     (*analysis).readMembership,

	"this member needs a repair, and will get it from its peers; the disk may be failing": (*analysis).readRepairDue,

	"the repair of this member waits":                   (*analysis).readRepairWait,
	"fetching the state from a peer":                    repairStep(grave, untilEnded, "address"),
	"joining under a new ID, as a learner":              repairStep(grave, untilEnded, "local-member-id"),
	"this member has repaired itself; check its disk":   repairStep(impaired, ended, "finding"),
	"another member is repairing itself":                repairStep(impaired, ended, "remote-peer-name"),
	"the ledger of repairs is damaged, and starts anew": repairStep(impaired, ended, "path"),

	"denied a call":           (*analysis).readDenial,
	"failed login":            (*analysis).readDenial,
	"refused an HTTP request": (*analysis).readDenial,

	"/health error":      (*analysis).readHealth,
	"Health check error": (*analysis).readHealth,

	"refused a call under an alarm":                 func(*analysis, *source, *entry) {}, // Its error names the alarm.
	"refused a call under overload":                 alert(causeOverload, impaired, "method", "remote-addr", "error"),
	"alarm disarmed":                                (*analysis).readDisarm,
	"alarm raised":                                  (*analysis).readAlarm,
	"serving /health false due to an alarm":         (*analysis).readAlarm,
	"message exceeded backend quota; raising alarm": alert(causeQuota, alarm, "quota-size"),
	"backlog is over its budget":                    alert(causeBacklog, notice),
	"disk is nearly full":                           readRoom(causeDiskFull, untilEnded),
	"disk has room again":                           readRoom(causeDiskFull, ended),
	"memory is nearly full":                         readRoom(causeMemory, untilEnded),
	"memory has room again":                         readRoom(causeMemory, ended),
	"prober found high clock drift":                 alert(causeClock, notice, "clock-drift", "remote-peer-id"),
}

// sign handles a line that ends a span as long as its field took, or marks a moment.
func sign(kind signKind, took string, fields ...string) handler {
	return func(a *analysis, s *source, e *entry) {
		if took == "" {
			a.timeline.addSign(s, kind, e.time, 0, e.quote(fields...))
			return
		}
		a.timeline.addSign(s, kind, e.time, e.duration(took), e.quote(append([]string{took}, fields...)...))
	}
}

func alert(c cause, how severity, fields ...string) handler {
	return func(_ *analysis, s *source, e *entry) { s.complain(c, how, e, e.quote(fields...)) }
}

// readRoom takes the lines that Plinth writes once as it runs out of room, and once as it has room again.
func readRoom(c cause, lasts lifetime) handler {
	return func(_ *analysis, s *source, e *entry) {
		s.troubles.add(c, trouble{grave, []troubleLine{{evidence: e.quote(), key: clip(e.msg, nameBytesMax)}}, e.time, lasts})
	}
}

func (*analysis) readReady(s *source, e *entry) {
	if e.time.After(s.readyAt) {
		s.readyAt = e.time
	}
	s.leader.add(s.event(found, e))
}

func (*analysis) readLockWait(s *source, e *entry) {
	s.troubles.add(causeLocked, trouble{severity: grave, lines: []troubleLine{{evidence: e.quote("path")}}, last: e.time, lasts: untilReady})
}

func (a *analysis) readStart(s *source, e *entry) {
	a.settle(s, len(s.recent)) // while it is known which server answered them
	s.readStart(e)
	s.noteProcess(started, e)
	a.sawStart = true
	first, _, _ := strings.Cut(e.text("initial-cluster"), "=")
	for peer := range strings.SplitSeq(e.text("initial-cluster"), ",") {
		a.sawPeers = a.sawPeers || peer != "" && !strings.HasPrefix(peer, first+"=")
	}
}

func (a *analysis) readLateHeartbeat(s *source, e *entry) {
	a.sawPeers = true
	gap := e.duration("expected-duration") + e.duration("exceeded-duration")
	a.timeline.addSign(s, signLateHeartbeat, e.time, gap, e.quote("exceeded-duration"))
}

func (a *analysis) readHealth(s *source, e *entry) {
	if e.get("status-code").Int() >= 500 { // not a probe with the wrong method
		a.healthFailures++
		a.timeline.addSign(s, signHealthFailed, e.time, 0, e.quote("path", "reason", "output"))
	}
	if strings.Contains(e.failure(), "RAFT NO LEADER") {
		s.leader.add(s.event(lost, e))
	}
}

func (*analysis) readAlarm(s *source, e *entry) {
	if c := alarmOf(e); c != causeNone {
		s.complain(c, alarm, e, e.quote("alarm"))
	}
}

// readDisarm takes the line that says that no alarm of a kind is left, on any member.
func (*analysis) readDisarm(s *source, e *entry) {
	if c := alarmOf(e); c != causeNone {
		s.troubles.add(c, trouble{impaired, []troubleLine{{evidence: e.quote("alarm"), key: clip(e.msg, nameBytesMax)}}, e.time, ended})
	}
}

func alarmOf(e *entry) cause {
	switch name := e.text("alarm"); {
	case strings.Contains(name, "NOSPACE"):
		return causeQuota
	case strings.Contains(name, "CORRUPT"):
		return causeCorrupt
	}
	return causeNone
}
