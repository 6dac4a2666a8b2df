package doctor

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/consensus"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/repair"
)

func (r result) causes() string {
	var causes []string
	for _, f := range r.Findings {
		causes = append(causes, f.Cause)
	}
	return strings.Join(causes, " ")
}

func newestFirst(log string) string {
	lines := slices.Collect(strings.Lines(log))
	slices.Reverse(lines)
	return strings.Join(lines, "")
}

// levelLine is logLine with another level.
func levelLine(ms int, level, msg string, pairs ...string) string {
	return logLine(ms, msg, append(pairs, "level", level)...)
}

func startLine(ms int) string {
	return levelLine(ms, "info", "starting an etcd server", "name", "a", "plinth-version", "1.0.0")
}

func readyLine(ms int) string { return levelLine(ms, "info", "ready to serve client requests") }

func TestOutagesInRealLogsOfEtcd(t *testing.T) {
	for _, c := range []struct{ log, causes, shown string }{
		{"port-in-use-3.5", "port-in-use", "address already in use"},
		{"unknown-flag-3.7", "settings", "-no-such-flag"},
		{"missing-key-file-3.6", "certificate", "server.key: no such file"},
		{"damaged-files-3.7", "damaged-data", "invalid database"},
		{"damaged-files-console-3.6", "damaged-data", "invalid database"},
		{"emptied-directory-3.5", "lost-data", "already been bootstrapped"},
		{"killed-and-restarted-3.6", "killed", "no stop"},
		{"follower-killed-3.7", "member-down", "EOF"},
		{"followers-killed-3.6", "no-quorum member-down", "lost leader"},
		{"started-alone-3.5", "no-quorum member-down", "new election"},
		{"removed-3.7", "removed", "permanently removed"},
		{"other-cluster-3.6", "cluster-id", "cluster ID mismatch"},
		{"client-expired-3.5", "certificate", "has expired"},
		{"client-untrusted-3.7", "certificate", "unknown authority"},
		{"peer-expired-3.7", "certificate", "has expired"},
		{"quota-earlier-3.6", "quota", "NOSPACE"},
	} {
		t.Run(c.log, func(t *testing.T) {
			log := contents(t, "testdata/outages/"+c.log+".log")
			r := diagnose(t, log)
			equal(t, "causes", r.causes(), c.causes)
			equal(t, "ongoing", r.Findings[0].Ongoing, c.causes != "killed")
			if lines := fmt.Sprint(r.Findings[0].Evidence); !strings.Contains(lines, c.shown) {
				t.Errorf("no %q in %s", c.shown, lines)
			}
			equal(t, "verdict, newest first", diagnose(t, newestFirst(log)).Summary.Verdict, r.Summary.Verdict)
			equal(t, "verdict, as CSV", diagnose(t, asCSV(log, ',', "Time", "Line")).Summary.Verdict, r.Summary.Verdict)
			inJournal := eachOf(log, func(_ int, l string) string { return "Dec 25 14:31:15 cp1 etcd[7]: " + l })
			equal(t, "causes, in the journal", diagnose(t, inJournal).causes(), c.causes)
			if page := output(t, "html", log); !strings.Contains(page, c.shown) {
				t.Errorf("no %q in the page", c.shown)
			}
		})
	}
}

func TestEveryCauseHasWords(t *testing.T) {
	for _, p := range patterns {
		if !slices.Contains(outageOrder, p.cause) {
			t.Errorf("%s would never be reported", p.cause)
		}
	}
	for _, c := range outageOrder {
		if x := explanations[c]; x.title == "" || x.reasoning == "" || len(x.advice) == 0 {
			t.Errorf("%s lacks words: %+v", c, x)
		}
	}
}

func TestWhatIsNotKnownIsShown(t *testing.T) {
	up := startLine(0) + readyLine(1)
	odd := func(ms int) string { return logLine(ms, fmt.Sprint("gear ", ms, " slipped"), "error", "no teeth") }
	slowSync := logLine(9000, "slow fdatasync", "took", "3s")
	for _, c := range []struct{ name, log, causes, shown string }{
		{"fatal line", up + levelLine(2, "fatal", "the moon is gone", "error", "no tide"), "crash", "the moon is gone: no tide"},
		{"fatal line alone", levelLine(2, "fatal", "the moon is gone"), "crash", "the moon is gone"},
		{"panic", up + "panic: runtime error: index out of range\n\ngoroutine 1 [running]:\nmain.main()\n\t/src/main.go:3 +0x1d\n", "crash", "index out of range"},
		{"panic in a container's file", "2026-01-02T03:00:00Z stderr F fatal error: concurrent map writes\n", "crash", "concurrent map writes"},
		{"fatal line, cut off", up + `{"level":"fatal","ts":"2026-01-02T03:00:01Z","msg":"the moon is gone","error":"no ti>`, "crash", "the moon is gone: no ti"},
		{"fatal console line, cut off", up + "2026-01-02T03:00:01Z\tfatal\ta/b.go:1\tthe moon is gone\t{\"err", "crash", "the moon is gone"},
		{"one error", up + levelLine(2, "error", "the moon wobbles"), "errors", "the moon wobbles"},
		{"repeated warning", up + odd(2) + odd(3) + odd(4), "errors", "gear 4 slipped: no teeth (3 times)"},
		{"repeated warning beside a stall", up + odd(2) + odd(3) + odd(4) + slowSync, "disk errors", "no teeth"},
		{"one warning", up + odd(2), "", "nothing found"},
		{"another program's panic", up + "Jan 02 03:00:00 cp1 kubelet[4]: panic: nil map\n", "", "nothing found"},
	} {
		equal(t, c.name, diagnose(t, c.log).causes(), c.causes)
		if text := output(t, "text", c.log); !strings.Contains(text, c.shown) {
			t.Errorf("%s: no %q in\n%s", c.name, c.shown, text)
		}
	}
}

func TestPlinthsRefusalsToTakePart(t *testing.T) {
	self := membership.Member{Name: "a"}
	stopped := func(err error) string { return levelLine(1, "fatal", "the member has stopped", "error", err.Error()) }
	refused := func(err error) string { return logLine(1, "refused a peer", "peer", "b", "error", err.Error()) }
	for _, c := range [][2]string{
		{"lost-data", stopped(history.Unfit(self, history.Emptied))},
		{"lost-data", stopped(history.Unfit(self, consensus.ErrLogLost.Error()))},
		{"lost-data", refused(history.ErrPeerUnfit)},
		{"other-history", refused(history.ErrOtherHistory)},
		{"other-history", stopped(history.Unfit(self, consensus.ErrDiverged.Error()))},
		{"diverged", stopped(history.Unfit(self, "its data differs from that of a majority of the members, at entry 9"))},
		{"diverged", levelLine(1, "error", "members hold different data")},
	} {
		equal(t, c[1], diagnose(t, startLine(0)+c[1]).causes(), c[0])
	}
}

func TestCallerCannotChooseTheVerdict(t *testing.T) {
	log := readyLine(0) + logLine(1, "refused an HTTP request", "remote-addr", "192.0.2.1:1", "reason", `the host "NOSPACE" is not allowed`)
	equal(t, "causes", diagnose(t, log).causes(), "")
}

func TestComplaintsFarApartAreNotOneOutage(t *testing.T) {
	var log string
	for hour := range 4 {
		log += logLine(3_600_000*hour, "serving /health false; no leader") + logLine(3_600_000*hour+1, "lost the leader")
	}
	equal(t, "causes", diagnose(t, log).causes(), "elections")
}

func TestUsersDataIsNotQuoted(t *testing.T) {
	log := readyLine(0)
	for ms := range 3 {
		log += logLine(ms, "failed to apply request", "request", "password:hunter2", "error", "etcdserver: no space")
		log += logLine(ms, "gear slipped", "value", "hunter2")
	}
	got := output(t, "json", log)
	equal(t, "causes", diagnose(t, log).causes(), "quota errors")
	equal(t, "quotes the secret", strings.Contains(got, "hunter2"), false)
}

func TestOutageThatIsOverRanksBelowAStall(t *testing.T) {
	failed := startLine(0) + levelLine(1, "fatal", "the member has stopped", "error", "bind: address already in use")
	slowSync := logLine(9000, "slow fdatasync", "took", "3s")
	raised := func(ms int) string { return logLine(ms, "alarm raised", "alarm", "NOSPACE") }
	disarmed := logLine(2, "alarm disarmed", "alarm", "NOSPACE")
	full := startLine(0) + readyLine(1) + logLine(2, "disk is nearly full") + slowSync + levelLine(3_600_000, "info", "an hour on")
	for _, c := range []struct{ name, log, causes string }{
		{"started after all", failed + startLine(2) + readyLine(3) + slowSync, "disk port-in-use"},
		{"failed after the stall", slowSync + strings.ReplaceAll(failed, "03:00:00", "03:01:00"), "port-in-use disk"},
		{"still full", full, "disk-full disk"},
		{"no longer full", full + levelLine(3_600_001, "info", "disk has room again"), "disk disk-full"},
		{"alarm disarmed", raised(1) + disarmed + slowSync, "disk quota"},
		{"alarm raised again", raised(1) + disarmed + raised(3) + slowSync, "quota disk"},
		{"overloaded", readyLine(0) + logLine(1, "refused a call under overload", "error", "etcdserver: too many requests"), "overload"},
		{"a stray client", readyLine(0) + slowSync + logLine(9001, "rejected connection", "error", "tls: bad certificate"), "disk certificate"},
	} {
		equal(t, c.name, diagnose(t, c.log).causes(), c.causes)
	}
}

func TestDeadPeerIsNotBlamedOnTheNetwork(t *testing.T) {
	log := logLine(0, "no connection to a peer", "peer", "b", "error", "EOF") + logLine(5000, "dropped messages to a peer", "peer", "b")
	equal(t, "causes", diagnose(t, log).causes(), "member-down")
}

func TestRemovedPeerIsNotDown(t *testing.T) {
	down := startLine(0) + readyLine(1) + logLine(2, "no connection to a peer", "peer", "b7", "error", "EOF")
	for voters, causes := range map[string]string{"a1 c3": "", "a1 b7 c3": "member-down"} {
		log := down + levelLine(3000, "info", "a1 switched to configuration voters=("+voters+")", "logger", "raft")
		equal(t, voters, diagnose(t, log).causes(), causes)
	}
}

func TestLongOutageKeepsItsStart(t *testing.T) {
	log := startLine(0) + readyLine(1)
	for second := range 4 * eventsMax {
		log += levelLine(1000*(second+1), "info", "a is starting a new election at term 2", "logger", "raft")
	}
	r := diagnose(t, log)
	equal(t, "causes", r.causes(), "no-quorum")
	equal(t, "causes, newest first", diagnose(t, newestFirst(log)).causes(), "no-quorum")
	equal(t, "lines", [2]int{r.Findings[0].Evidence[0].Line, r.Findings[0].Evidence[1].Line}, [2]int{3, 2 + 4*eventsMax})
}

func TestAdviceFitsTheServer(t *testing.T) {
	onEtcd := output(t, "text", "", "testdata/quota-3.6.log")
	onPlinth := output(t, "text", startLine(0)+logLine(1, "alarm raised", "alarm", "NOSPACE"))
	equal(t, "etcd is to be defragmented", strings.Contains(onEtcd, "defrag"), true)
	equal(t, "Plinth is to be defragmented", strings.Contains(onPlinth, "defrag"), false)
	equal(t, "Plinth's alarm is to be disarmed", strings.Contains(onPlinth, "alarm disarm"), true)
}

func TestUnreadableLogGetsNoAllClear(t *testing.T) {
	disk, healthy := contents(t, "testdata/disk-3.7.log"), contents(t, "testdata/healthy-3.6-cp3.log")
	paged := eachOf(disk, func(_ int, l string) string { return l[:min(len(l), 170)] + ">" })
	prose := strings.Repeat("words in no known form\n", 100)
	for _, c := range []struct{ name, log, verdict string }{
		{"cut by a pager", paged, "unreadable"},
		{"cut by a pager, in the console format", eachOf(asConsole(t, disk, "\t"), func(_ int, l string) string { return l[:len(l)-1] }) + healthy, "unreadable"},
		{"healthy among unknown lines", healthy + prose, "unreadable"},
		{"a finding among unknown lines", disk + prose, "disk"},
		{"healthy among another program's lines", healthy + strings.Repeat("I1225 14:31:15.000000 1 kubelet.go:1] sync\n", 100), "none"},
	} {
		equal(t, c.name, diagnose(t, c.log).Summary.Verdict, c.verdict)
	}
}

func TestRepairs(t *testing.T) {
	const damage = "damaged data in /d/plinth/log/1.log: bad checksum"
	due := startLine(0) + levelLine(1, "error", "this member needs a repair, and will get it from its peers; the disk may be failing", "finding", damage) + startLine(2)
	waits := func(ms int, reason string) string {
		return logLine(ms, "the repair of this member waits", "for", reason, "finding", damage)
	}
	const noMajority = "no peer answers, so the other members alone are no healthy majority"
	probe := logLine(200_000, "Health check error", "reason", "this member is repairing itself, and waits: "+noMajority+"; the finding: "+damage)
	joins := logLine(5000, "joining under a new ID, as a learner")
	done := readyLine(5001) + logLine(5002, "this member has repaired itself; check its disk", "finding", damage)
	stopped := func(err string) string { return levelLine(9, "fatal", "the member has stopped", "error", err) }
	for _, c := range []struct {
		name, log, causes string
		ongoing           bool
		shown             string
	}{
		{"under way", due + waits(3, "member 7 is still heard from"), "repair", true, "still heard from"},
		{"done", due + waits(3, noMajority) + joins + done, "repair", false, "bad checksum"},
		{"no majority", due + waits(3, noMajority), "repair-no-majority", true, "no peer answers"},
		{"no majority, and probed", due + waits(3, noMajority) + probe, "repair-no-majority", true, "no peer answers"},
		{"at the limit", due + waits(3, "the member has been repaired 8 times within a day"), "repair-limit", true, "8 times"},
		{"no peer can help", due + stopped(history.Unfit(membership.Member{}, damage+". It cannot repair itself").Error()), "damaged-data", true, "cannot repair itself"},
		{"removed", due + stopped(repair.ErrRemoved.Error()), "removed", true, "permanently removed"},
		{"of another cluster", due + stopped(history.ErrForeign.Error()+": it is of cluster 1"), "cluster-id", true, "of cluster 1"},
		{"of another history", due + stopped(history.ErrForeign.Error()+": one of the two is from before a restore"), "other-history", true, "before a restore"},
		{"seen from the leader", startLine(0) + readyLine(1) + logLine(2, "refused a peer", "peer", "b", "error", history.ErrPeerUnfit.Error()) +
			logLine(3, "another member is repairing itself", "remote-peer-name", "b"), "repair lost-data", false, "remote-peer-name=b"},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := diagnose(t, c.log)
			equal(t, "causes", r.causes(), c.causes)
			equal(t, "ongoing", r.Findings[0].Ongoing, c.ongoing)
			if lines := fmt.Sprint(r.Findings[0].Evidence); !strings.Contains(lines, c.shown) {
				t.Errorf("no %q in %s", c.shown, lines)
			}
			equal(t, "verdict, newest first", diagnose(t, newestFirst(c.log)).Summary.Verdict, r.Summary.Verdict)
		})
	}
}

func TestDenialsAreNamedAndHideNothing(t *testing.T) {
	up := startLine(0) + readyLine(1)
	denied := func(reason string) string {
		return logLine(2, "denied a call", "user-name", "app", "remote-addr", "192.0.2.1:1", "error", "etcdserver: "+reason)
	}
	thrice := strings.Repeat(denied("permission denied"), 3)
	for _, c := range []struct{ name, log, causes string }{
		{"one", up + denied("permission denied"), ""},
		{"three", up + thrice, "denied"},
		{"tokens that ran out", up + strings.Repeat(denied("invalid auth token"), 3), ""},
		{"beside an unknown error", up + thrice + levelLine(3, "error", "the moon wobbles"), "errors denied"},
	} {
		equal(t, c.name, diagnose(t, c.log).causes(), c.causes)
	}
}
