package doctor

import (
	"slices"
	"strings"
)

// repairStages are the causes that one repair of a Plinth member can pass through.
var repairStages = []cause{causeRepairAlone, causeRepairLimit, causeRepair}

// A repair that waits gives its reason in these words, in its own line and in those of failed probes.
const (
	wordsNoMajority  = "alone are no healthy majority"
	wordsRepairLimit = "times within a day"
)

func (s *source) noteRepair(stage cause, how severity, lasts lifetime, e *entry, fields ...string) {
	s.troubles.add(stage, trouble{how, []troubleLine{{evidence: e.quoteWhole(fields...), key: clip(e.msg, nameBytesMax)}}, e.time, lasts})
}

func repairStep(how severity, lasts lifetime, fields ...string) handler {
	return func(_ *analysis, s *source, e *entry) { s.noteRepair(causeRepair, how, lasts, e, fields...) }
}

// readRepairDue counts as a stop, since the member then starts again within its process.
func (*analysis) readRepairDue(s *source, e *entry) {
	s.noteRepair(causeRepair, grave, untilReady, e, "finding")
	s.noteStop(e)
}

func (*analysis) readRepairWait(s *source, e *entry) {
	stage := causeRepair
	if reason := e.text("for"); strings.Contains(reason, wordsNoMajority) {
		stage = causeRepairAlone
	} else if strings.Contains(reason, wordsRepairLimit) {
		stage = causeRepairLimit
	}
	s.noteRepair(stage, grave, untilReady, e, "for")
}

// settleRepair leaves only the stage that a member's repair has reached, with the lines of the earlier ones.
// If the member has stopped for good since, its last words say why, and the repair is over.
func (all troubles) settleRepair() {
	var reached cause
	var story trouble
	for _, stage := range repairStages {
		if t := all[stage]; t != nil {
			if !t.last.Before(story.last) {
				reached = stage
			}
			story.join(*t)
			delete(all, stage)
		}
	}
	if reached == "" {
		return
	}
	for _, t := range all {
		if t.lines[0].fatal && !t.lines[0].Time.Before(story.last) {
			return
		}
	}
	all[reached] = &story
}

// yieldToRepairs ends what members said of a peer's data before a repair took that in hand.
func (all outages) yieldToRepairs() {
	for _, c := range []cause{causeLostData, causeDiverged, causeDamaged} {
		o := all[c]
		// A member that has stopped with these words is not the one under repair, or it would have started since.
		if o != nil && !o.lines[0].fatal && slices.ContainsFunc(repairStages, func(stage cause) bool { return all[stage] != nil && !all[stage].last.Before(o.last) }) {
			o.ongoing = false
		}
	}
}
