// Package outages causes real outages of real members, and has plinth doctor name each from their logs.
// It keeps doctor's patterns from drifting away from what the servers write.
package outages

import (
	"encoding/json"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/plinthdb/plinth/test/harness"
)

var peers = flag.String("peers", "", "cause the outages on these servers, such as `etcd-3.5,etcd-3.7`, in place of Plinth")

// An outage is something that goes wrong with a server. cause returns the logs that a person would then have.
type outage struct {
	name    string
	cause   func(t *testing.T, server string) (logs []string)
	verdict string
}

// over follows a verdict if nothing may be reported as still wrong.
const over = ", and over"

var outages = []outage{
	{"port-in-use", portInUse, "port-in-use"},
	{"directory-in-use", directoryInUse, "directory-in-use"},
	{"unknown-flag", unknownFlag, "settings"},
	{"missing-key-file", missingKeyFile, "certificate"},
	{"damaged-files", damagedFiles, "damaged-data"},
	{"emptied-directory", withoutRepair(emptiedDirectory), "lost-data"},
	{"set-back-directory", withoutRepair(setBackDirectory), "lost-data"},
	{"repaired", repaired, "repair" + over},
	{"repair-without-majority", repairWithoutMajority, "repair-no-majority"},
	{"repair-limit", repairedTooOften, "repair-limit"},
	{"repair-after-removal", repairAfterRemoval, "removed"},
	{"empty-beside-backup", emptyBesideBackup, "restore-needed"},
	{"denied-calls", deniedCalls, "denied"},
	{"restored-alone", restoredAlone, "cluster-id"},
	{"killed-and-restarted", killedAndRestarted, "killed"},
	{"leader-killed", leaderKilled, "elections"},
	{"follower-killed", followerKilled, "member-down"},
	{"follower-cut-off", followerCutOff, "network"},
	{"followers-killed", followersKilled, "no-quorum"},
	{"followers-killed-console", inConsoleFormat(followersKilled), "no-quorum"},
	{"damaged-files-console", inConsoleFormat(damagedFiles), "damaged-data"},
	{"started-alone", startedAlone, "no-quorum"},
	{"nobody-to-join", nobodyToJoin, "cannot-join"},
	{"removed", removed, "removed"},
	{"other-cluster", otherCluster, "cluster-id"},
	{"client-expired", clientCertificateExpired, "certificate"},
	{"client-untrusted", clientCertificateUntrusted, "certificate"},
	{"peer-expired", peerCertificateExpired, "certificate"},
	{"quota-earlier", quotaReachedEarlier, "quota"},
	{"quota-disarmed", quotaDisarmed, "quota" + over},
	{"rolling-restart", rollingRestart, "none"},
}

func TestDoctorNamesTheOutage(t *testing.T) {
	servers := map[string]string{"plinth": harness.Server(t)}
	if *peers != "" {
		clear(servers)
		for name := range strings.SplitSeq(*peers, ",") {
			servers[name] = harness.Peer(t, name)
		}
	}
	for name, server := range servers {
		for _, o := range outages {
			t.Run(name+"/"+o.name, func(t *testing.T) {
				t.Parallel()
				logs := o.cause(t, server)
				// Members take a while to notice some outages, so their logs are read until they have.
				harness.Eventually(t, "the verdict "+o.verdict, func() error { return diagnose(t, logs).check(o.verdict) })
			})
		}
	}
}

type finding struct {
	Cause, Certainty string
	Ongoing          bool
	Evidence         []struct{ Text string }
}

type diagnosis struct{ Findings []finding }

func diagnose(t *testing.T, logs []string) (d diagnosis) {
	out := harness.Run(t, harness.Server(t), append([]string{"doctor", "--format=json"}, logs...)...)
	harness.Check(t, json.Unmarshal([]byte(out), &d))
	return d
}

func (d diagnosis) check(verdict string) error {
	verdict, isOver := strings.CutSuffix(verdict, over)
	// The machine that runs the test may really have a slow disk or a starved CPU.
	found := slices.DeleteFunc(slices.Clone(d.Findings), func(f finding) bool {
		return f.Cause == "cpu" || f.Cause == "disk" && f.Certainty == "confirmed"
	})
	got := "none"
	if len(found) > 0 {
		got = found[0].Cause
	}
	misleads := func(f finding) bool {
		if verdict == "network" {
			return f.Cause == "member-down"
		}
		if isOver && f.Ongoing {
			return true
		}
		return f.Cause == "network" || f.Cause == "unreadable"
	}
	if got != verdict || slices.ContainsFunc(found, misleads) {
		return fmt.Errorf("doctor found %+v", d.Findings)
	}
	return nil
}
