// Package kubeadm runs the manual's commands for kubeadm, a kubelet and systemd in a virtual machine,
// with the image and the Debian package that a release has.
package kubeadm

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/plinthdb/plinth/test/harness"
)

var (
	summaryFile = flag.String("summary", "", "write the line that sums up the steps to this file")
	keep        = flag.String("keep", "", "keep the guest in this folder, named by its full path, and save it before each step")
	from        = flag.String("from", "", "go on from this step, in the guest that -keep has saved")
)

// A step goes on from the guest that the one before it left, and returns its words for the summary.
// What a later step needs to know stays in the guest, so that a run can go on from any of them.
type step struct {
	name string
	run  func(*guest) string
}

var steps = []step{
	{"init-etcd", initOnEtcd},
	{"fill", fill},
	{"move", moveToPlinth},
	{"upgrade", upgrade},
	{"backup", turnOnBackup},
	{"undo", undo},
	{"restore", restore},
	{"power", cutPower},
	{"back", backToEtcd},
	{"package", debianPackage},
	{"unit", etcdsUnit},
	{"init-plinth", initOnPlinth},
}

func TestManual(t *testing.T) {
	first := 0
	if *from != "" {
		first = slices.IndexFunc(steps, func(s step) bool { return s.name == *from })
		if first < 0 || *keep == "" {
			t.Fatal("-from needs the name of a step, and -keep")
		}
	}
	dir := *keep
	if dir == "" {
		dir = t.TempDir()
	}
	harness.Check(t, os.MkdirAll(dir, 0o700))
	g := newGuest(t, dir)

	began := time.Now()
	var passed []string
	defer func() { sumUp(t, steps[first:], passed, time.Since(began)) }()
	if *from == "" {
		g.start()
	} else {
		g.resume(*from)
	}
	defer func() {
		if t.Failed() {
			g.logState()
		}
	}()
	for _, s := range steps[first:] {
		if *keep != "" && s.name != *from {
			g.save(s.name)
		}
		stepBegan := time.Now()
		words := s.run(g)
		t.Logf("step %s passed in %v: %s", s.name, time.Since(stepBegan).Round(time.Second), words)
		passed = append(passed, words)
	}
}

func sumUp(t *testing.T, tried []step, passed []string, took time.Duration) {
	line := fmt.Sprintf("kubeadm: %d of %d steps passed in %v", len(passed), len(steps), took.Round(time.Second))
	if *from != "" {
		line += ", going on from " + *from
	}
	if len(passed) < len(tried) {
		passed = append(passed, "FAILED at "+tried[len(passed)].name)
	}
	line += ": " + strings.Join(passed, "; ")
	if *summaryFile == "" {
		t.Log(line)
		return
	}
	harness.Check(t, os.WriteFile(*summaryFile, []byte(line+"\n"), 0o600))
}
