package sim

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var runPlanted = flag.Bool("planted", false, "build the simulation with each planted bug, and require that the seeds catch it")

// A plant is a bug that the seeds must catch. It replaces a text that occurs once in a package.
// If you change that text, give the plant the new one, and run `make planted`.
type plant struct {
	name, pkg, old, new string
}

var plants = []plant{
	{"a follower acknowledges entries before it has synced them", "replication/consensus",
		"case toPeer && m.GetType() == raftpb.MsgVoteResp",
		"case toPeer && m.GetType() == raftpb.MsgAppResp: d.host.Send(m); case toPeer && m.GetType() == raftpb.MsgVoteResp"},
	{"a candidate asks for votes before its own is synced", "replication/consensus",
		"job.responses = append(job.responses, m)", "d.host.Send(m)"},
	{"the log is cut behind what is stored but not flushed", "replication/consensus",
		"min(d.progress.Flushed, d.tail.base)", "min(d.progress.Stored, d.tail.base)"},
	{"a read is retried under the same ID", "replication/consensus",
		"q.round, q.sentAt = q.round+1, d.ticks",
		"if q.sentAt = d.ticks; q.queue[0].round != 0 { d.node.ReadIndex(binary.BigEndian.AppendUint64(d.readPrefix(), q.round)); d.ready(); return }; q.round++"},
	{"a sole voter reads its latest view though a learner is ahead", "replication/node",
		"Barrier{index: s.Commit}", "Barrier{index: n.Applied().Index}"},

	{"write-behind runs ahead of the log", "replication/node",
		"n.Status().Durable", "n.Status().Commit"},
	{"write-behind lets values leave memory before they are stored", "replication/node",
		"Stored: behind.storedRev.Load()", "Stored: n.KV.View().Rev"},
	{"a purge removes a delete before the put that it hides", "replication/node",
		"slices.SortFunc(p.Rows, keyspace.RevisionKey.Compare)", "slices.SortFunc(p.Rows, keyspace.RevisionKey.Compare); slices.Reverse(p.Rows)"},
	{"the log never names an installed backend", "replication/node",
		"max(record.Generation, w.logged.Generation)", "w.logged.Generation"},
	{"an install leaves the leases as they were", "state/lease",
		"= loaded.leases,", "= t.leases,"},
	{"an install keeps tokens that the skipped entries ended", "state/auth",
		"skipsChanges || !p.users[t.user].hasCredential(t.credential)", "false"},
	{"a member that leads again goes by its old deadlines", "state/lease",
		"l.timing = timing{}", "old := l.deadline; if l.timing = (timing{}); !old.IsZero() { t.schedule(l, now, old.Sub(now)); continue }"},
	{"a lease expires half a second early", "replication/node",
		"Leases.Due(now,", "Leases.Due(now.Add(time.Second/2),"},
	{"a watcher that catches up skips a revision", "serve/watch",
		"job.at.Next, job.at.Wide,", "job.at.Next + 1, job.at.Wide,"},
	{"a watcher that has yet to catch up is told that it has", "serve/watch",
		"w.quiet && !behind &&", "w.quiet && (behind || !behind) &&"},
	{"a copy taken within a run passes for the directory", "replication/history",
		"m.Records <= l.Runs[i+1].After", "true"},
	{"a member tells of a record before it is synced", "replication/node",
		"w.log.Cut(record.Cut)", "w.log.Cut(record.Cut); n.witness.keeper.Promised(w.log.Records() + 2)"},

	{"a segment that is used again keeps its salt", "storage/wal", "old.salt+1", "old.salt"},

	{"a member that has lost its log comes back, to vote under its old ID", "replication/repair",
		`case best.Verdict == "":`,
		`case c.Kind == Member && c.Files.Member != 0: c.NewID = c.Files.Member; return Reply{Answer: Answer{Verdict: Join}}, nil; case best.Verdict == "":`},
	{"a member that gets a peer's state forgets its vote", "replication/node",
		"Vote: contents.Vote, Commit: at.Index", "Commit: at.Index"},
	{"a repair removes an ID as an operator would", "state/machine",
		"wanted.Vacancy.IsOf(m.ID) {", "wanted.Vacancy.IsOf(0) {"},
}

// apply returns the file that the plant changes, and its new contents.
func (p plant) apply(t *testing.T) (path string, planted []byte) {
	t.Helper()
	dir, err := filepath.Abs(filepath.Join("..", p.pkg))
	check(t, err)
	names, err := filepath.Glob(filepath.Join(dir, "*.go"))
	check(t, err)
	found := 0
	for _, name := range names {
		source, err := os.ReadFile(name)
		check(t, err)
		if n := strings.Count(string(source), p.old); n > 0 && !strings.HasSuffix(name, "_test.go") {
			found, path, planted = found+n, name, []byte(strings.Replace(string(source), p.old, p.new, 1))
		}
	}
	if found != 1 {
		t.Fatalf("%s has %q %d times; mend the plant in planted_test.go", p.pkg, p.old, found)
	}
	return path, planted
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestPlantsApply(t *testing.T) {
	for _, p := range plants {
		t.Run(p.name, func(t *testing.T) { p.apply(t) })
	}
}

func TestPlantsAreCaught(t *testing.T) {
	if !*runPlanted {
		t.Skip("it compiles the simulation for each bug: run `make planted`")
	}
	for _, p := range plants {
		t.Run(p.name, func(t *testing.T) {
			path, planted := p.apply(t)
			dir := t.TempDir()
			source, overlay := filepath.Join(dir, "planted.go"), filepath.Join(dir, "overlay.json")
			replacements, err := json.Marshal(map[string]map[string]string{"Replace": {path: source}})
			check(t, err)
			check(t, os.WriteFile(source, planted, 0o600))
			check(t, os.WriteFile(overlay, replacements, 0o600))
			// It is meant to fail. Only a seed's failure counts, and not the compiler's.
			output, _ := exec.CommandContext(t.Context(), "go", "test", "-overlay", overlay, "-vet=off", "-tags", "audit", "-count=1", "-run", "^TestSeeds$", ".",
				"-first", fmt.Sprint(*firstSeed), "-seeds", fmt.Sprint(*seedCount)).CombinedOutput()
			caught := regexp.MustCompile(`seed \d+ fails.*`).Find(output)
			if caught == nil {
				t.Fatalf("no seed catches it:\n%s", output)
			}
			t.Logf("%.160s", caught)
		})
	}
}
