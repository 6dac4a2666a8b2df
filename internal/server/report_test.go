package server

import (
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/plinthdb/plinth/internal/format/pb/usagepb"
	"github.com/plinthdb/plinth/internal/offline"
	"github.com/plinthdb/plinth/internal/storage/datadir"
)

func (m *member) report() *usagepb.ReportResponse {
	m.t.Helper()
	report, err := usagepb.NewUsageClient(m.dial()).Report(m.ctx, &usagepb.ReportRequest{})
	check(m.t, err)
	return report
}

func TestTopIsToldOfRepairs(t *testing.T) {
	_, leader, followers := startThree(t)
	m := followers[0]
	m.must(`Put key:"k"`)
	m.stop()
	m.empty()
	m.startAndRepair()
	if r := m.report().Repairs; len(r) != 1 || r[0].Kind != "member" || r[0].Count != 1 || r[0].LastUnixSeconds == 0 {
		t.Errorf("the repaired member reports %v", r)
	}
	if r := leader.report().Repairs; len(r) > 0 {
		t.Errorf("the leader reports %v", r)
	}
}

func TestMarkOfARestoreIsNoKey(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	m.must(`Put key:"/a/k"`)
	backup, self := m.backUp(), m.replica.Cluster().Members
	m.stop()
	m.empty()
	_, err := offline.Restore(t.Context(), backup, offline.RestoreOptions{Paths: datadir.Paths{FS: vfs.Default, Data: m.dir}, Self: self[0].ID, Founders: self, BumpRevision: 100})
	check(t, err)
	m.start()
	if p := m.report().Prefixes; len(p) != 1 || p[0].Keys != 1 {
		t.Errorf("the prefixes are %v", p)
	}
	if view := m.replica.KV.View(); view.Keys() != 1 || view.Compacted != view.Rev {
		t.Errorf("%d keys at revision %d, compacted at %d", view.Keys(), view.Rev, view.Compacted)
	}
}
