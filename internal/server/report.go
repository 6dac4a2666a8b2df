package server

import (
	"maps"
	"slices"

	"github.com/plinthdb/plinth/internal/format/pb/usagepb"
)

// describe adds to a report for plinth top what the services cannot know.
func (s *Server) describe(report *usagepb.ReportResponse) {
	report.Warnings = slices.Concat(s.warnings(), s.backupWarnings(), certificates{s}.warnings())
	if s.backup != nil {
		age := s.unsaved()
		report.Backup = &usagepb.Backup{UnsavedNanos: int64(age), Standby: age == 0 && s.replica.Leading() == 0}
	}
	ledger := s.ledger.current()
	for _, kind := range slices.Sorted(maps.Keys(ledger.Counts)) {
		report.Repairs = append(report.Repairs, &usagepb.Repairs{Kind: string(kind), Count: int64(ledger.Counts[kind]), LastUnixSeconds: ledger.Last})
	}
}
