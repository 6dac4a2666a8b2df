// Package web owns the HTTP side of the client and metrics ports: health
// probes, version, metrics, profiles, and the JSON gateway to the gRPC API.
package web

import (
	"encoding/json"
	"log/slog"
	"net/http"
	"net/http/pprof"
	"runtime"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/grpc"

	"github.com/plinthdb/plinth/internal/host/memory"
)

const scrapesMax = 16 // at once; more get 503

// Config is what both ports need.
type Config struct {
	Probed      Probed
	Versions    func() version.Versions // the answer to /version
	ReadTimeout time.Duration           // of a health check's read
	Registerer  prometheus.Registerer   // takes the counts of probes and scrapes
	Gatherer    prometheus.Gatherer     // is served at /metrics
	Log         *slog.Logger

	// Certificates says why the member's certificates are of no use now. It is nil without TLS.
	Certificates func() error
}

// ClientConfig is what only the client port needs.
type ClientConfig struct {
	// Gateway reaches the gRPC services for /v3/; nil turns the gateway off. It
	// must carry no identity of its own, such as a client certificate.
	Gateway *grpc.ClientConn
	// MaxRequestBytes is the server's bound on a request, from which the bound on
	// its JSON form follows.
	MaxRequestBytes int
	// Pool is charged for large requests and answers.
	Pool *memory.Pool
	// CertNamesUser reports whether a client certificate's common name now names
	// a user, which is so while auth and client-cert-auth are both on.
	CertNamesUser func() bool
	Pprof         bool
}

// Site makes the handlers of one member.
type Site struct {
	status *http.ServeMux
}

// New registers the site's metrics and returns it.
func New(cfg Config) *Site {
	mux := http.NewServeMux()
	newHealth(cfg.Probed, cfg.ReadTimeout, cfg.Registerer, cfg.Log).install(mux, cfg.Certificates)
	mux.Handle("/version", getOnly(func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, http.StatusOK, cfg.Versions())
	}))
	mux.Handle("/metrics", promhttp.InstrumentMetricHandler(cfg.Registerer,
		promhttp.HandlerFor(cfg.Gatherer, promhttp.HandlerOpts{MaxRequestsInFlight: scrapesMax})))
	return &Site{status: mux}
}

// MetricsHandler serves /health, /livez, /readyz, /version and /metrics.
func (s *Site) MetricsHandler() http.Handler { return s.status }

// ClientHandler serves what MetricsHandler does, /debug/ and the gateway.
// Like every handler of a port, it belongs behind Access.Protect.
func (s *Site) ClientHandler(cfg ClientConfig) (http.Handler, error) {
	mux := http.NewServeMux()
	mux.Handle("/", s.status)
	// Neither this nor the profiles show the command line, which can hold a password.
	mux.Handle("/debug/vars", getOnly(serveVars))
	if cfg.Pprof {
		mux.HandleFunc("/debug/pprof/", pprof.Index)
		mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
		mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	if cfg.Gateway != nil {
		gateway, err := newGateway(cfg)
		if err != nil {
			return nil, err
		}
		mux.Handle("/v3/", gateway)
		mux.Handle("/v3beta/", gateway)
	}
	return mux, nil
}

func serveVars(w http.ResponseWriter, _ *http.Request) {
	var vars struct {
		MemStats runtime.MemStats `json:"memstats"`
	}
	runtime.ReadMemStats(&vars.MemStats)
	writeJSON(w, http.StatusOK, &vars)
}

func getOnly(serve http.HandlerFunc) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet {
			w.Header().Set("Allow", http.MethodGet)
			http.Error(w, "Method Not Allowed", http.StatusMethodNotAllowed)
			return
		}
		serve(w, r)
	})
}

// writeJSON ends the body without a newline, since scripts compare it whole.
func writeJSON(w http.ResponseWriter, code int, v any) {
	body, err := json.Marshal(v)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_, _ = w.Write(body) // fails only if the client has left
}
