package top

import (
	"fmt"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/plinthdb/plinth/internal/serve/usage"
)

// notes returns what the operator should know of one member.
func (s sample) notes(scope usage.Scope) (notes []string) {
	for _, problem := range slices.Concat(s.status.GetErrors(), s.usage.GetWarnings()) {
		notes = append(notes, s.label()+": "+printable(problem))
	}
	for _, r := range s.repairs() {
		notes = append(notes, s.label()+" "+r.String())
	}
	switch {
	case s.err != nil:
		return append(notes, s.failure())
	case s.usage == nil:
		return append(notes, s.label()+" runs etcd "+printable(s.status.Version)+", which reports no syncs, backlog, clients or figures by prefix.")
	case s.detailed():
		return notes
	case scope == usage.Whole:
		return append(notes, s.label()+" runs an earlier Plinth, which reports no clients or history.")
	}
	return append(notes, s.label()+" runs an earlier Plinth, which knows no --prefix or --depth, so its keys and requests are left out.")
}

// failure says why a member could not be read.
func (s sample) failure() string {
	if s.repairing != "" {
		return repairingNote(s.endpoint, s.repairing)
	}
	note := printable(s.endpoint) + ": " + printable(status.Convert(s.err).Message())
	if status.Code(s.err) == codes.PermissionDenied {
		note += " (plinth top needs the root role)"
	}
	return note
}

// full reports whether the member refuses puts for lack of room. A status has alarms only as text.
func (s sample) full() bool {
	quota := s.status.GetDbSizeQuota()
	return quota > 0 && s.status.DbSize >= quota ||
		slices.ContainsFunc(s.status.GetErrors(), func(text string) bool { return strings.Contains(text, pb.AlarmType_NOSPACE.String()) })
}

func roomAdvice(prefixes []*prefix) string {
	const steps = "Make room, and then disarm any alarm with etcdctl alarm disarm."
	var history int64
	for _, p := range prefixes {
		history += p.history()
	}
	if history == 0 {
		return "The store is full. " + steps
	}
	return fmt.Sprintf("The store is full. A compaction would free the %s of history below. %s", size(history), steps)
}

// disagreements points out members that are not of one cluster, or else that differ on who is in it or who leads it.
// They are not asked at one instant, so an election or a change of members can show for one round.
func disagreements(samples []sample) []string {
	cluster := split(samples, "their cluster", func(s sample) string { return hex(s.status.Header.GetClusterId()) })
	history := split(samples, "the history of their cluster, as when only some were restored", func(s sample) string {
		if id := s.usage.GetHistoryId(); id != 0 {
			return hex(id)
		}
		return ""
	})
	if foreign := slices.Concat(cluster, history); len(foreign) > 0 {
		return foreign[:1] // the rest follows from it
	}
	name := func(id uint64) string {
		if i := slices.IndexFunc(samples, func(s sample) bool { return s.status != nil && s.id() == id }); i >= 0 {
			return samples[i].label()
		}
		return hex(id)
	}
	members := split(samples, "who is a member", func(s sample) string {
		var names []string
		for _, id := range s.usage.GetMemberIds() {
			names = append(names, name(id))
		}
		slices.Sort(names)
		return strings.Join(names, "+")
	})
	leader := split(samples, "their leader", func(s sample) string {
		if s.status.Leader == 0 {
			return "none"
		}
		return name(s.status.Leader)
	})
	return append(append([]string{}, members...), leader...)
}

// split returns one note if the members that have answered hold more than one opinion. An empty opinion is none.
func split(samples []sample, subject string, opinionOf func(sample) string) []string {
	var opinions []string
	holders := map[string][]string{}
	for _, s := range samples {
		if s.status == nil {
			continue
		}
		if opinion := opinionOf(s); opinion != "" {
			if holders[opinion] == nil {
				opinions = append(opinions, opinion)
			}
			holders[opinion] = append(holders[opinion], s.label())
		}
	}
	if len(opinions) < 2 {
		return nil
	}
	for i, opinion := range opinions {
		opinions[i] = opinion + " according to " + strings.Join(holders[opinion], ", ")
	}
	return []string{"Members do not agree on " + subject + ": " + strings.Join(opinions, "; ") + "."}
}
