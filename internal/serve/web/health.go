package web

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/status"
)

// Probed is what the health probes ask of the member.
type Probed interface {
	// Alarms returns the cluster's active alarms.
	Alarms() []*pb.AlarmMember
	HasLeader() bool
	IsLearner() bool
	// Read makes a small read that needs no permission.
	Read(ctx context.Context, serializable bool) error
	// Overloaded reports whether clients should go elsewhere for now. It fails
	// the linearizable checks but never liveness, since a restart would not help.
	Overloaded() bool
}

type health struct {
	member  Probed
	timeout time.Duration
	log     *slog.Logger

	successes, failures prometheus.Counter // of /health
	lastResult          *prometheus.GaugeVec
	results             *prometheus.CounterVec
}

// check is one line of /livez or /readyz.
type check struct {
	name string
	run  func(context.Context) error
}

func newHealth(member Probed, timeout time.Duration, reg prometheus.Registerer, log *slog.Logger) *health {
	factory := promauto.With(reg)
	return &health{
		member: member, timeout: timeout, log: log,
		successes: factory.NewCounter(prometheus.CounterOpts{
			Name: "etcd_server_health_success", Help: "Requests for /health that passed.",
		}),
		failures: factory.NewCounter(prometheus.CounterOpts{
			Name: "etcd_server_health_failures", Help: "Requests for /health that failed.",
		}),
		lastResult: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "etcd_server_healthcheck", Help: "1 if a check of /livez or /readyz last passed, otherwise 0.",
		}, []string{"type", "name"}),
		results: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "etcd_server_healthchecks_total", Help: "Runs of each check of /livez and /readyz, by result.",
		}, []string{"type", "name", "status"}),
	}
}

func (h *health) install(mux *http.ServeMux, certificates func() error) {
	mux.Handle("/health", getOnly(h.serveHealth))
	local := check{"serializable_read", func(ctx context.Context) error { return h.read(ctx, true) }}
	readiness := []check{
		{"data_corruption", h.notCorrupt},
		local,
		{"linearizable_read", func(ctx context.Context) error { return h.read(ctx, false) }},
		{"non_learner", h.notLearner},
	}
	if certificates != nil { // never a check of liveness, since a restart renews nothing
		readiness = append(readiness, check{"certificates", func(context.Context) error { return certificates() }})
	}
	for probe, checks := range map[string][]check{"livez": {local}, "readyz": readiness} {
		mux.Handle("/"+probe, getOnly(func(w http.ResponseWriter, r *http.Request) {
			excluded := r.URL.Query()["exclude"]
			h.serveProbe(w, r, probe, slices.DeleteFunc(slices.Clone(checks), func(c check) bool {
				return slices.Contains(excluded, c.name)
			}))
		}))
		for _, c := range checks {
			mux.Handle("/"+probe+"/"+c.name, getOnly(func(w http.ResponseWriter, r *http.Request) {
				h.serveProbe(w, r, probe, []check{c})
			}))
		}
	}
}

func (h *health) serveHealth(w http.ResponseWriter, r *http.Request) {
	type answer struct {
		Health string `json:"health"`
		Reason string `json:"reason"`
	}
	query := r.URL.Query()
	reason := h.diagnose(r.Context(), query["exclude"], query.Get("serializable") == "true")
	if reason == "" {
		h.successes.Inc()
		writeJSON(w, http.StatusOK, answer{Health: "true"})
		return
	}
	h.failures.Inc()
	h.log.Warn("/health error", "reason", reason, "status-code", http.StatusServiceUnavailable)
	writeJSON(w, http.StatusServiceUnavailable, answer{Health: "false", Reason: reason})
}

// diagnose returns why /health fails, or "" if it passes.
func (h *health) diagnose(ctx context.Context, excludedAlarms []string, serializable bool) string {
	for _, alarm := range h.member.Alarms() {
		if name := alarm.Alarm.String(); !slices.Contains(excludedAlarms, name) {
			return "ALARM " + name
		}
	}
	if !serializable && !h.member.HasLeader() {
		return "RAFT NO LEADER"
	}
	if err := h.read(ctx, serializable); err != nil {
		return "RANGE ERROR:" + status.Convert(err).Message()
	}
	return ""
}

func (h *health) serveProbe(w http.ResponseWriter, r *http.Request, probe string, checks []check) {
	var report strings.Builder
	failed := false
	for _, c := range checks {
		result, value := "success", 1.0
		if err := c.run(r.Context()); err != nil {
			failed, result, value = true, "error", 0
			fmt.Fprintf(&report, "[-]%s failed: %s\n", c.name, status.Convert(err).Message())
		} else {
			fmt.Fprintf(&report, "[+]%s ok\n", c.name)
		}
		h.lastResult.WithLabelValues(probe, c.name).Set(value)
		h.results.WithLabelValues(probe, c.name, result).Inc()
	}
	if failed {
		h.log.Warn("Health check error", "path", r.URL.Path, "reason", report.String(), "status-code", http.StatusServiceUnavailable)
		http.Error(w, report.String(), http.StatusServiceUnavailable)
		return
	}
	if !r.URL.Query().Has("verbose") {
		report.Reset()
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	_, _ = io.WriteString(w, report.String()+"ok\n") // fails only if the client has left
}

func (h *health) read(ctx context.Context, serializable bool) error {
	if !serializable && h.member.Overloaded() {
		return rpctypes.ErrGRPCRequestTooManyRequests
	}
	ctx, cancel := context.WithTimeout(ctx, h.timeout)
	defer cancel()
	return h.member.Read(ctx, serializable)
}

func (h *health) notCorrupt(context.Context) error {
	for _, alarm := range h.member.Alarms() {
		if alarm.Alarm == pb.AlarmType_CORRUPT {
			return errors.New("alarm activated: CORRUPT")
		}
	}
	return nil
}

func (h *health) notLearner(context.Context) error {
	if h.member.IsLearner() {
		return errors.New("not supported for learner")
	}
	return nil
}
