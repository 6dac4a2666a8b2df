package top

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/plinthdb/plinth/internal/serve/usage"
)

// A view is one screen, or one JSON document. All its text has been through printable.
// A figure that a member does not report is nil.
type view struct {
	Members  []member  `json:"members"`
	Clients  []*client `json:"clients"`
	Prefixes []*prefix `json:"prefixes"`
	Notes    []string  `json:"notes"`
	full     bool      // a member refuses to grow
	failure  error     // set if every endpoint failed
}

type member struct {
	Endpoint     string   `json:"endpoint"`
	Name         string   `json:"name"`
	Role         string   `json:"role"`
	Revision     int64    `json:"revision"`
	Lag          uint64   `json:"lag"`
	Bytes        int64    `json:"bytes"`
	QuotaBytes   *int64   `json:"quota_bytes"`
	SyncMillis   *float64 `json:"sync_ms"`
	BacklogBytes *int64   `json:"backlog_bytes"`
	Backup       *backup  `json:"backup"`
	Repairs      []repair `json:"repairs,omitempty"`
	answered     bool
}

type backup struct {
	UnsavedSeconds *float64 `json:"unsaved_seconds"` // nil on a member that leaves the saving to another
}

// printable escapes what a terminal would act on, and bytes that are not UTF-8.
func printable(s string) string {
	quoted := strconv.Quote(s)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}

func newView(samples []sample, scope usage.Scope) view {
	samples = distinct(samples)
	v := view{Notes: disagreements(samples), full: slices.ContainsFunc(samples, sample.full)}
	var failures []error
	var counted []sample
	for _, s := range samples {
		v.Members, v.Notes = append(v.Members, s.member(samples)), append(v.Notes, s.notes(scope)...)
		switch {
		case s.err != nil:
			failures = append(failures, errors.New(s.failure()))
		case s.detailed(), s.usage != nil && scope == usage.Whole:
			counted = append(counted, s)
		}
	}
	if len(failures) == len(samples) {
		v.failure = errors.Join(failures...)
	}
	v.Prefixes, v.Clients = sumPrefixes(counted), sumClients(counted)
	if v.full {
		v.Notes = append(v.Notes, roomAdvice(v.Prefixes))
	}
	return v
}

// distinct leaves out any second endpoint of one member. IDs follow from flags, so those of two clusters can be alike.
func distinct(samples []sample) (kept []sample) {
	for _, s := range samples {
		same := func(other sample) bool { return other.status != nil && other.id() == s.id() && other.sameCluster(s) }
		if s.status == nil || !slices.ContainsFunc(kept, same) {
			kept = append(kept, s)
		}
	}
	return kept
}

func (s sample) id() uint64 { return s.status.GetHeader().GetMemberId() }

// sameCluster takes a history that is not known to match any.
func (s sample) sameCluster(other sample) bool {
	a, b := s.usage.GetHistoryId(), other.usage.GetHistoryId()
	return s.status.GetHeader().GetClusterId() == other.status.GetHeader().GetClusterId() && (a == b || a == 0 || b == 0)
}

func hex(id uint64) string { return strconv.FormatUint(id, 16) }

// label is how notes and tables name a member that has answered.
func (s sample) label() string { return cmp.Or(printable(s.name), hex(s.id())) }

func (s sample) member(all []sample) member {
	m := member{Endpoint: printable(s.endpoint), Name: printable(s.name), answered: s.status != nil}
	switch {
	case s.repairing != "":
		m.Role = "repairing"
	case s.status == nil:
		m.Role = "down"
	case s.status.IsLearner:
		m.Role = "learner"
	case s.status.Leader == s.id():
		m.Role = "leader"
	default:
		m.Role = "follower"
	}
	if !m.answered {
		return m
	}
	m.Name, m.Revision, m.Bytes, m.Repairs = s.label(), s.status.Header.GetRevision(), s.status.DbSize, s.repairs()
	for _, other := range all {
		if commit := other.status.GetRaftIndex(); other.sameCluster(s) {
			m.Lag = max(m.Lag, commit-min(commit, s.status.RaftAppliedIndex))
		}
	}
	if s.status.DbSizeQuota > 0 {
		m.QuotaBytes = &s.status.DbSizeQuota
	}
	if s.usage == nil {
		return m
	}
	m.BacklogBytes = &s.usage.BacklogBytes
	if s.before != nil && s.usage.Syncs > s.before.Syncs && s.usage.SyncSeconds >= s.before.SyncSeconds {
		m.SyncMillis = new(1000 * (s.usage.SyncSeconds - s.before.SyncSeconds) / float64(s.usage.Syncs-s.before.Syncs))
	}
	if b := s.usage.Backup; b != nil {
		if m.Backup = (&backup{}); !b.Standby {
			m.Backup.UnsavedSeconds = new(time.Duration(b.UnsavedNanos).Seconds())
		}
	}
	return m
}
