package internal_test

import (
	"go/build"
	"os"
	"regexp"
	"strings"
	"testing"
)

// The order of the packages is read from the architecture page, so that the page cannot go stale.
func TestImportsFollowTheArchitecturePage(t *testing.T) {
	page, err := os.ReadFile("../docs/architecture.md")
	if err != nil {
		t.Fatal(err)
	}
	layers := map[string]int{}
	for _, row := range regexp.MustCompile("(?m)^\\| ([1-9]) \\| `([a-z]+)` \\|").FindAllStringSubmatch(string(page), -1) {
		layers[row[2]] = int(row[1][0] - '0')
	}
	entries, err := os.ReadDir(".")
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		name := entry.Name()
		pkg, err := build.ImportDir(name, 0)
		if err != nil {
			t.Fatal(err)
		}
		if layers[name] == 0 || !strings.HasPrefix(pkg.Doc, "Package "+name) {
			t.Errorf("%s needs a place on the architecture page, and a doc comment", name)
		}
		for _, path := range pkg.Imports {
			imported, ours := strings.CutPrefix(path, "github.com/plinthdb/plinth/internal/")
			imported, _, _ = strings.Cut(imported, "/")
			if ours && imported != name && layers[imported] >= layers[name] || strings.HasPrefix(path, "go.etcd.io/etcd/server") {
				t.Errorf("%s must not import %s", name, path)
			}
		}
	}
}
