package main

import (
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

func TestVersionStartsWithTheLineThatToolsParse(t *testing.T) {
	if got := versionText(); !regexp.MustCompile(`^etcd Version: 3\.\d+\.\d+\nPlinth Version: \S+\nGit SHA: \S+\n`).MatchString(got) {
		t.Errorf("got %q", got)
	}
}

func TestEveryCommandHasAnExample(t *testing.T) {
	var visit func(*cobra.Command)
	visit = func(parent *cobra.Command) {
		for _, command := range parent.Commands() {
			if !strings.Contains(command.Example, command.CommandPath()) {
				t.Errorf("%s has no example", command.CommandPath())
			}
			if command.Name() != "completion" { // cobra's own help for each shell has one
				visit(command)
			}
		}
	}
	visit(commands())
}

func TestCompletion(t *testing.T) {
	for line, want := range map[string]string{
		"sn": "snapshot", "snapshot re": "restore", "doctor --fo": "--format",
		"--data-d": "--data-dir", "--name a --listen-p": "--listen-peer-urls", "--name=a --wal-f": "--wal-failover-dir",
	} {
		var out strings.Builder
		root := commands()
		root.SetArgs(append([]string{cobra.ShellCompNoDescRequestCmd}, strings.Fields(line)...))
		root.SetOut(&out)
		root.SetErr(io.Discard)
		if err := root.Execute(); err != nil || !slices.Equal(strings.Fields(strings.Split(out.String(), ":")[0]), []string{want}) {
			t.Errorf("%s: got %q, %v; want %s", line, &out, err, want)
		}
	}
}
