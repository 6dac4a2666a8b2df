package server

import (
	"runtime"

	"github.com/plinthdb/plinth/internal/backup/upload"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/plinthdb/plinth/internal/format/etcdversion"
	"github.com/plinthdb/plinth/internal/host/memory"
)

// registerMetrics shows the member's state, under etcd's names where it has them. Every value is read from memory.
func (s *Server) registerMetrics() {
	r, factory := s.replica, promauto.With(s.registry)
	s.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), clusterVersion{s}, certificates{s})
	gauge := func(name, help string, value func() int64) {
		factory.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(value()) })
	}
	flag := func(name, help string, value func() bool) {
		gauge(name, help, func() int64 {
			if value() {
				return 1
			}
			return 0
		})
	}
	counter := func(name, help string, value func() int64) {
		factory.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help}, func() float64 { return float64(value()) })
	}
	label := func(name, help, key, value string) {
		factory.NewGauge(prometheus.GaugeOpts{Name: name, Help: help, ConstLabels: prometheus.Labels{key: value}}).Set(1)
	}

	version, _ := Version()
	label("plinth_version", "Plinth's own version.", "version", version)
	label("etcd_server_version", "The etcd version that this member speaks.", "server_version", etcdversion.Server)
	label("etcd_server_go_version", "The Go version of this build.", "server_go_version", runtime.Version())
	label("etcd_server_id", "This member's ID.", "server_id", r.ID().String())

	flag("etcd_server_has_leader", "Whether this member knows a leader.", probes{s}.HasLeader)
	flag("etcd_server_is_leader", "Whether this member leads.", func() bool { return r.Leading() != 0 })
	flag("etcd_server_is_learner", "Whether this member is a learner.", s.api.IsLearner)
	gauge("etcd_server_proposals_committed_total", "The commit index.", func() int64 { return int64(r.Status().Commit) })
	gauge("etcd_server_proposals_applied_total", "The applied index.", func() int64 { return int64(r.Applied().Index) })
	gauge("etcd_server_proposals_pending", "Proposals that wait for their outcome.", func() int64 { return int64(r.Pending()) })

	gauge("etcd_server_quota_backend_bytes", "The size that the store may reach: the quota if one is set, or else what the disk or the index's memory allows.", s.api.Quota)
	gauge("etcd_mvcc_db_total_size_in_bytes", "The size of every key's history.", s.api.StoreBytes)
	gauge("etcd_mvcc_db_total_size_in_use_in_bytes", "The same as the total, since there is nothing to defragment.", s.api.StoreBytes)
	counter("etcd_mvcc_range_total", "Ranges answered.", s.api.Reads.Load)
	gauge("etcd_debugging_mvcc_keys_total", "Keys that hold a value.", func() int64 { return r.KV.View().Keys() })
	gauge("etcd_debugging_mvcc_current_revision", "The store's revision.", func() int64 { return int64(r.KV.View().Rev) })
	gauge("etcd_debugging_mvcc_compact_revision", "The revision of the last compaction.", func() int64 { return int64(r.KV.View().Compacted) })
	gauge("etcd_debugging_mvcc_watch_stream_total", "Open watch streams.", s.watches.Streams.Load)
	gauge("etcd_debugging_mvcc_watcher_total", "Open watchers.", s.watches.Watchers.Load)
	gauge("etcd_debugging_mvcc_slow_watcher_total", "Watchers that are replaying history.", s.watches.Behind.Load)
	counter("etcd_debugging_mvcc_events_total", "Events sent to watchers.", s.watches.Events.Load)
	gauge("etcd_debugging_auth_revision", "The revision of the users and roles.", func() int64 { return int64(r.Auth.Policy().Revision()) })

	gauge("plinth_leases", "Leases that have been granted and not revoked.", func() int64 { return int64(r.Leases.Len()) })
	gauge("plinth_backlog_bytes", "What this member holds in memory ahead of its disk.", func() int64 { return r.Status().BacklogBytes })
	gauge("plinth_backlog_budget_bytes", "The backlog past which this member refuses work.", s.backlog)
	gauge("plinth_memory_live_bytes", "Memory in use at the last collection.", memory.Live)
	gauge("plinth_memory_budget_bytes", "The live memory that this member keeps to, by shrinking its cache.", s.options.Memory.LiveMax)
	gauge("plinth_index_bytes", "Memory that the keys, their history and the leases take, without any value.", s.api.IndexBytes)
	gauge("plinth_index_budget_bytes", "The size of the index past which this member refuses to grow.", s.options.Memory.IndexMax)
	gauge("plinth_cache_bytes", "Memory that values take.", r.KV.CacheBytes)
	flag("plinth_cache_complete", "Whether every current value is in memory, so that no read of one waits for the disk.", r.KV.Warm)
	flag("plinth_backup_enabled", "Whether this member has a backup URL.", func() bool { return s.backup != nil })
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "plinth_backup_unsaved_seconds", Help: "The age of the oldest write that could not be restored from the backup. Zero on a member that leaves the saving to another."},
		func() float64 { return s.unsaved().Seconds() })
	counter("plinth_backup_objects_total", "Objects written to the backup.", s.ofBackup(func(u *upload.Uploader) int64 { return u.Counts.Objects.Load() }))
	counter("plinth_backup_failures_total", "Failed attempts to write or to tidy the backup.", s.ofBackup(func(u *upload.Uploader) int64 { return u.Counts.Failures.Load() }))
	counter("plinth_backup_gaps_total", "Times that history was compacted before it could be saved.", s.ofBackup(func(u *upload.Uploader) int64 { return u.Counts.Gaps.Load() }))
	flag("plinth_disk_full", "Whether this member refuses to grow for lack of disk space.", s.resources.diskFull.Load)
}

// clusterVersion is a gauge whose label changes.
type clusterVersion struct{ *Server }

var clusterVersionDesc = prometheus.NewDesc("etcd_cluster_version", "The cluster's version.", []string{"cluster_version"}, nil)

func (clusterVersion) Describe(descs chan<- *prometheus.Desc) { descs <- clusterVersionDesc }

func (c clusterVersion) Collect(metrics chan<- prometheus.Metric) {
	if v := c.replica.Cluster().Version; v != "" {
		series := etcdversion.Series(v).String()
		metrics <- prometheus.MustNewConstMetric(clusterVersionDesc, prometheus.GaugeValue, 1, series[:len(series)-len(".0")])
	}
}
