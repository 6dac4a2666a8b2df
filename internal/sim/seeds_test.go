package sim

import (
	"flag"
	"fmt"
	"maps"
	"runtime/debug"
	"slices"
	"testing"
)

var (
	seedCount = flag.Uint64("seeds", 200, "how many seeds to run")
	firstSeed = flag.Uint64("first", 1, "the first seed to run")
	onlySeed  = flag.Uint64("seed", 0, "run this seed alone")
)

func TestSeeds(t *testing.T) {
	first, count := *firstSeed, *seedCount
	if *onlySeed != 0 {
		first, count = *onlySeed, 1
	}
	defer debug.SetGCPercent(debug.SetGCPercent(800)) // the live heap is tiny
	seen := map[string]int{}
	for seed := first; seed < first+count; seed++ {
		c, err := simulate(t, seed, anySettings, troubleThenHeal)
		if err != nil {
			t.Fatalf("seed %d fails %v\nreplay it: go test -tags audit ./internal/sim -run TestSeeds -seed %d -events", seed, err, seed)
		}
		for what, n := range c.seen {
			seen[what] += n
		}
		seen["revision"] += int(c.history.rev())
	}
	for _, what := range slices.Sorted(maps.Keys(seen)) {
		t.Logf("%9d %s", seen[what], what)
	}
	if count < 100 {
		return
	}
	for _, what := range []string{
		"snapshot installed", "member added", "overload", "power cut in a record", "commit index raised", "damage refused",
		"log moved to directory 1", "full disk", "lease expired", "lease renewed", "write denied", "revision watched", "step of a purge",
		"emptied", "set back", "restored", "cloned", "found unfit", "second disk lost", "token accepted", "refused under an alarm", "query",
		"log read for a follower", "wiped", "joined under a new ID", "state grafted", "found foreign", "repairs wait for a majority",
	} {
		if seen[what] == 0 {
			t.Errorf("no seed reached this: %s", what)
		}
	}
}

func TestReplayIsExact(t *testing.T) {
	outcomes := map[string]bool{}
	for seed := range uint64(25) {
		outcome := func() string {
			c, err := simulate(t, seed, anySettings, troubleThenHeal)
			return fmt.Sprint(c.digest, c.now, c.serial, c.rng.Uint64(), c.seen, err)
		}
		first, second := outcome(), outcome()
		if first != second || outcomes[first] {
			t.Errorf("seed %d does not have one outcome of its own:\n%s\n%s", seed, first, second)
		}
		outcomes[first] = true
	}
}
