package cores

import "testing"

func TestOnlyASmallMachineWithNoLimitGetsAThreadMore(t *testing.T) {
	for _, c := range []struct{ cores, allowed, want int }{{1, 1, 2}, {2, 2, 3}, {4, 4, 5}, {5, 5, 5}, {4, 2, 2}, {64, 2, 2}} {
		if got := threads(c.cores, c.allowed); got != c.want {
			t.Errorf("%d cores, of which %d are allowed: %d threads, want %d", c.cores, c.allowed, got, c.want)
		}
	}
}
