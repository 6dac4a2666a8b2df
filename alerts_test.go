package plinth_test

import (
	"io"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"
)

// promtool cannot tell that a rule names a metric that does not exist, and such a rule never fires.
func TestAlertRulesNameMetricsThatAMemberServes(t *testing.T) {
	member, _ := start(t, t.TempDir())
	response, err := http.Get(member.Endpoints()[0] + "/metrics")
	must(t, err)
	served, err := io.ReadAll(response.Body)
	must(t, err)
	must(t, response.Body.Close())
	rules, err := os.ReadFile("packaging/prometheus/alerts.yaml")
	must(t, err)
	names := regexp.MustCompile(`\bplinth_\w+`).FindAllString(string(rules), -1)
	if len(names) == 0 {
		t.Fatal("the rules name no metric")
	}
	for _, name := range names {
		if !strings.Contains(string(served), "\n"+name+" ") {
			t.Errorf("%s is not served", name)
		}
	}
}
