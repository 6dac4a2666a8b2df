package server

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

var updateMetrics = flag.Bool("update", false, "rewrite the generated part of docs/metrics.md")

type metricDoc struct {
	kind, help string
	labels     []string
}

// described is a collector of nothing but a description.
type described struct{ *prometheus.Desc }

func (d described) Describe(descs chan<- *prometheus.Desc) { descs <- d.Desc }
func (described) Collect(chan<- prometheus.Metric)         {}

var (
	// A Desc shows its fields only as text.
	descText  = regexp.MustCompile(`fqName: "(\w+)", help: ("(?:[^"\\]|\\.)*"),.* constLabels: \{(.*)\}, variableLabels: \{(.*)\}\}$`)
	constName = regexp.MustCompile(`(\w+)="`)
)

// allMetrics returns what a member can serve. It goes by descriptions, since a scrape lacks the metrics that have no value yet.
func allMetrics(t *testing.T) map[string]metricDoc {
	certificate := filepath.Join(t.TempDir(), "peer.pem")
	writeCertificate(t, certificate, time.Now().AddDate(0, 6, 0))
	m := startOne(t, append(securePeerPort(certificate), "--metrics=extensive")...)
	eventually(t, "the cluster's version", func() bool { return m.replica.Cluster().Version != "" })
	families, err := m.registry.Gather()
	check(t, err)
	kinds := map[string]string{}
	for _, family := range families {
		kinds[family.GetName()] = strings.ToLower(family.GetType().String())
	}
	descs := make(chan *prometheus.Desc, 4096)
	m.registry.Describe(descs)
	close(descs)
	all := map[string]metricDoc{}
	for desc := range descs {
		fields := descText.FindStringSubmatch(desc.String())
		if fields == nil {
			t.Fatalf("cannot read %s", desc)
		}
		doc := metricDoc{kind: kinds[fields[1]], labels: strings.FieldsFunc(fields[4], func(r rune) bool { return r == ',' })}
		doc.help, err = strconv.Unquote(fields[2])
		check(t, err)
		for _, label := range constName.FindAllStringSubmatch(fields[3], -1) {
			doc.labels = append(doc.labels, label[1])
		}
		if doc.kind == "" {
			doc.kind = kindOfEmpty(t, m.registry, desc)
		}
		all[fields[1]] = doc
	}
	return all
}

// kindOfEmpty finds the collector behind desc by trying to take its place.
func kindOfEmpty(t *testing.T, registry *prometheus.Registry, desc *prometheus.Desc) string {
	taken, _ := errors.AsType[prometheus.AlreadyRegisteredError](registry.Register(described{desc}))
	switch taken.ExistingCollector.(type) {
	case *prometheus.CounterVec:
		return "counter"
	case *prometheus.GaugeVec:
		return "gauge"
	case *prometheus.HistogramVec:
		return "histogram"
	}
	t.Fatalf("%s has no value on this test's member, so its type is not known", desc)
	return ""
}

func TestMetricsReferenceIsCurrent(t *testing.T) {
	t.Parallel()
	const page, command = "../../docs/metrics.md", "go test ./internal/server -run MetricsReference -update"
	const marker = "<!-- The rest is generated: " + command + " -->\n"
	have, err := os.ReadFile(page)
	check(t, err)
	prose, _, ok := strings.Cut(string(have), marker)
	if !ok {
		t.Fatalf("%s lacks the line %s", page, marker)
	}
	if want := prose + marker + metricsReference(allMetrics(t)); *updateMetrics {
		check(t, os.WriteFile(page, []byte(want), 0o644))
	} else if string(have) != want {
		t.Errorf("%s is out of date; run: %s", page, command)
	}
}

func metricsReference(all map[string]metricDoc) string {
	var b strings.Builder
	for _, group := range []struct{ prefix, title string }{{"plinth_", "Plinth's own"}, {"etcd_", "Under etcd's names"}, {"grpc_", "Calls"}} {
		fmt.Fprintf(&b, "\n## %s\n\n| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n", group.title)
		for _, name := range slices.Sorted(maps.Keys(all)) {
			if doc, labels := all[name], ""; strings.HasPrefix(name, group.prefix) {
				if len(doc.labels) > 0 {
					labels = "`" + strings.Join(doc.labels, "`, `") + "`"
				}
				fmt.Fprintf(&b, "| `%s` | %s | %s | %s |\n", name, doc.kind, labels, doc.help)
			}
		}
	}
	return b.String()
}

var (
	// metricUse finds a metric's name, and any labels by which it is selected.
	metricUse       = regexp.MustCompile(`\b((?:plinth|etcd|grpc_server)_\w+)(?:\{([^}]*)\})?`)
	labelMatch      = regexp.MustCompile(`(\w+)[=!]`)
	histogramSuffix = regexp.MustCompile(`_(bucket|count|sum)$`)
)

func TestAlertsAndDashboardNameMetricsThatExist(t *testing.T) {
	t.Parallel()
	all := allMetrics(t)
	for _, file := range []string{"packaging/prometheus/alerts.yaml", "packaging/prometheus/alerts_test.yaml", "packaging/grafana/plinth.json", "docs/monitoring.md"} {
		text, err := os.ReadFile("../../" + file)
		check(t, err)
		uses := metricUse.FindAllStringSubmatch(string(text), -1)
		if len(uses) == 0 {
			t.Errorf("%s names no metric", file)
		}
		for _, use := range uses {
			doc, exists := all[use[1]]
			if base := all[histogramSuffix.ReplaceAllString(use[1], "")]; base.kind == "histogram" {
				doc, exists = base, true
			}
			if !exists {
				t.Errorf("%s names %s, which no member serves", file, use[1])
			}
			for _, label := range labelMatch.FindAllStringSubmatch(use[2], -1) {
				if !slices.Contains(doc.labels, label[1]) && !slices.Contains([]string{"job", "instance", "le"}, label[1]) {
					t.Errorf("%s selects %s by %s, which is not one of its labels", file, use[1], label[1])
				}
			}
		}
	}
}
