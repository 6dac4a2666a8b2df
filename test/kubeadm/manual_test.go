package kubeadm

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/plinthdb/plinth/test/harness"
)

// manual returns the nth code block under a heading in docs/, counted from 1.
// The test runs these and no copies, so that the manual cannot drift from what is tested.
func (g *guest) manual(page, heading string, n int) string {
	g.t.Helper()
	text, err := os.ReadFile(filepath.Join("..", "..", "docs", page))
	harness.Check(g.t, err)
	var blocks []string
	var under, fenced bool
	for line := range strings.Lines(string(text)) {
		switch {
		case strings.HasPrefix(line, "```"):
			if fenced = !fenced; fenced && under {
				blocks = append(blocks, "")
			}
		case fenced && under:
			blocks[len(blocks)-1] += line
		case !fenced && strings.HasPrefix(line, "#"):
			under = strings.Trim(line, "# \n") == heading
		}
	}
	if len(blocks) < n {
		g.t.Fatalf("%s has %d code blocks under %q, want at least %d", page, len(blocks), heading, n)
	}
	return strings.TrimSpace(blocks[n-1])
}

// manualLine returns the line that has the given words, from the first block under a heading.
func (g *guest) manualLine(page, heading, words string) string {
	g.t.Helper()
	lines := strings.Split(g.manual(page, heading, 1), "\n")
	i := slices.IndexFunc(lines, func(line string) bool { return strings.Contains(line, words) })
	if i < 0 {
		g.t.Fatalf("%s has no command with %q under %q", page, words, heading)
	}
	return lines[i]
}

// writeFile returns the command that writes a text to a file.
func writeFile(path, text string) string { return "cat >" + path + " <<'EOF'\n" + text + "\nEOF" }

// editor returns the commands that let sed stand in for the person at an editor.
func editor(sedScript string) string {
	return writeFile("/root/edits.sed", sedScript) + "\nexport EDITOR='sed -i -E -f /root/edits.sed'"
}
