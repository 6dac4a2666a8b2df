package replica

import (
	"testing"
	"time"

	"github.com/plinthdb/plinth/internal/format/raftlog"
)

func TestPassageFindsTheStepsThatPassedAnEntry(t *testing.T) {
	at := func(second int64) time.Time { return time.Unix(second, 0) }
	var line timeline
	line.syncs.add(step{first: 5, last: 6, began: at(10), ended: at(12)})
	line.syncs.add(step{first: 7, last: 7, began: at(20)}) // the disk has stalled
	for _, s := range []step{{first: 5, began: at(9)}, {first: 5, began: at(13)}, {first: 7, began: at(23)}, {first: 8, began: at(33)}, {first: 9, began: at(40)}} {
		line.commits.add(s)
		line.applies.add(step{first: s.first, began: s.began.Add(time.Second)})
	}
	for index, want := range map[raftlog.Index]Passage{
		6: {at(10), at(12), at(13), at(14)},
		7: {at(20), at(23), at(23), at(24)},
		8: {at(33), at(33), at(33), at(34)},
	} {
		if got, ok := line.passage(index); !ok || got != want {
			t.Errorf("entry %d: got %v, want %v", index, got, want)
		}
	}
	for i := range raftlog.Index(stepsKept) {
		line.commits.add(step{first: 10 + i, began: at(50)})
	}
	if got, ok := line.passage(6); ok {
		t.Errorf("a forgotten entry got %v", got)
	}
}
