package plinth_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	codeBlock   = regexp.MustCompile("(?s)```.*?```")
	link        = regexp.MustCompile(`\]\(([^)#\s]*)(?:#([^)\s]+))?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuation = regexp.MustCompile(`[^\w -]`)
)

func prose(t *testing.T, page string) string {
	text, err := os.ReadFile(page)
	must(t, err)
	return codeBlock.ReplaceAllString(string(text), "")
}

// anchors returns the names that GitHub gives a page's headings.
func anchors(text string) (names []string) {
	for _, h := range heading.FindAllStringSubmatch(text, -1) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(h[1]), ""), " ", "-"))
	}
	return names
}

func TestLinksInTheManualLeadSomewhere(t *testing.T) {
	for _, pattern := range []string{"*.md", "docs/*.md"} {
		pages, err := filepath.Glob(pattern)
		if must(t, err); len(pages) == 0 {
			t.Fatalf("no page matches %s", pattern)
		}
		for _, page := range pages {
			for _, l := range link.FindAllStringSubmatch(prose(t, page), -1) {
				target, anchor := page, l[2]
				if strings.Contains(l[1], "://") {
					continue
				} else if l[1] != "" {
					target = filepath.Join(filepath.Dir(page), l[1])
				}
				if _, err := os.Stat(target); err != nil {
					t.Errorf("%s: %v", page, err)
				} else if anchor != "" && !slices.Contains(anchors(prose(t, target)), anchor) {
					t.Errorf("%s: %s has no #%s", page, target, anchor)
				}
			}
		}
	}
}
