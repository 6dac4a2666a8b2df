package server

import (
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/plinthdb/plinth/internal/replication/repair"
	"github.com/plinthdb/plinth/internal/storage/datadir"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

// A ledgerFile keeps the member's repair.Ledger on its disk, and shows it to probes and metrics.
// It is safe for concurrent use.
type ledgerFile struct {
	dir      *datadir.Dir
	saving   sync.Mutex
	saved    atomic.Pointer[repair.Ledger] // never changed in place
	waitsFor atomic.Pointer[string]
}

// load returns the ledger, which is empty for a member that has never been repaired.
// So is one that is damaged: it holds no promise, and a finding that still stands is made again.
func (f *ledgerFile) load() (ledger repair.Ledger, damage, _ error) {
	data, err := disk.ReadFile(f.dir.FS, f.dir.LedgerPath())
	if err == nil {
		ledger, damage = repair.DecodeLedger(data)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return ledger, nil, datadir.Explain(err)
	}
	f.saved.Store(new(ledger.Clone()))
	return ledger, damage, nil
}

// save makes the ledger durable, unless it is already.
func (f *ledgerFile) save(ledger repair.Ledger) error {
	f.saving.Lock()
	defer f.saving.Unlock()
	return f.saveLocked(ledger)
}

// update saves the ledger with one change.
func (f *ledgerFile) update(change func(*repair.Ledger)) error {
	f.saving.Lock()
	defer f.saving.Unlock()
	ledger := f.current()
	change(&ledger)
	return f.saveLocked(ledger)
}

func (f *ledgerFile) saveLocked(ledger repair.Ledger) error {
	data := ledger.Encode()
	if string(data) == string(f.saved.Load().Encode()) {
		return nil
	}
	if err := disk.WriteFile(f.dir.FS, f.dir.LedgerPath(), data); err != nil {
		return datadir.Explain(err)
	}
	f.saved.Store(new(ledger.Clone()))
	return nil
}

// current returns a copy of the ledger as it was last saved.
func (f *ledgerFile) current() repair.Ledger { return f.saved.Load().Clone() }

// notWhole says why the member is not ready, while it repairs itself.
func (f *ledgerFile) notWhole() error {
	c, status := f.saved.Load().Case, "it is catching up"
	if c == nil {
		return nil
	}
	if waitsFor := f.waitsFor.Load(); !c.Mended && waitsFor != nil {
		status = *waitsFor
	}
	return fmt.Errorf("this member is repairing itself, and %s; the finding: %s", status, c.Finding)
}

var (
	repairInProgress = prometheus.NewDesc("plinth_repair_in_progress",
		"Whether this member is repairing itself. It keeps its ID in a repair of kind state, and gets a new one in a repair of kind member.", []string{"kind"}, nil)
	repairsTotal = prometheus.NewDesc("plinth_repairs_total", "Repairs of this data directory, in all its runs.", []string{"kind"}, nil)
	repairLast   = prometheus.NewDesc("plinth_repair_last_timestamp_seconds", "When a repair last replaced this member's files, or zero.", nil, nil)
)

func (f *ledgerFile) Describe(descs chan<- *prometheus.Desc) { prometheus.DescribeByCollect(f, descs) }

func (f *ledgerFile) Collect(metrics chan<- prometheus.Metric) {
	ledger := f.saved.Load()
	for _, kind := range []repair.Kind{repair.State, repair.Member} {
		var underWay float64
		if ledger.Case != nil && ledger.Case.Kind == kind {
			underWay = 1
		}
		metrics <- prometheus.MustNewConstMetric(repairInProgress, prometheus.GaugeValue, underWay, string(kind))
		metrics <- prometheus.MustNewConstMetric(repairsTotal, prometheus.CounterValue, float64(ledger.Counts[kind]), string(kind))
	}
	metrics <- prometheus.MustNewConstMetric(repairLast, prometheus.GaugeValue, float64(ledger.Last))
}
