package repair

import (
	"errors"

	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

// Diagnose returns the case for an error that has stopped a member, if a repair can mend that.
// inState reports whether a path is within the state, so that damage there leaves the log sound.
func Diagnose(err error, inState func(path string) bool) (_ Case, repairable bool) {
	if unfit, ok := errors.AsType[*history.Unfitness](err); ok {
		if unfit.StateOnly {
			return Case{Kind: State, Finding: unfit.Finding}, true
		}
		return Case{Kind: Member, Finding: unfit.Finding}, true
	}
	damage, ok := errors.AsType[*disk.Damage](err)
	switch {
	case !ok:
		return Case{}, false
	case inState(damage.Path):
		return Case{Kind: State, Finding: damage.Finding()}, true
	}
	return Case{Kind: Member, Finding: damage.Finding()}, true
}
