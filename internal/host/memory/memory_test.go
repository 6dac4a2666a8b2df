package memory

import (
	"runtime"
	"runtime/debug"
	"testing"
)

func TestBudgetsFitTogether(t *testing.T) {
	for l := Limit(128 << 20); l <= 1<<40; l += l / 3 {
		if all := l.IndexMax() + l.Backlog() + l.Pool() + l.Recent(); l.Recent() <= 0 || l.ForStore(0) > l.LiveMax() || all > l.heap() || l.heap() >= int64(l) {
			t.Errorf("under a limit of %d the budgets come to %d, %d may be live, and the heap may reach %d", l, all, l.LiveMax(), l.heap())
		}
	}
}

func TestHeadroomIsAsDocumented(t *testing.T) {
	const mib = 1 << 20
	for _, c := range []struct{ live, scanned, headroom int64 }{
		{32, 8, 64}, {100, 50, 100}, {400, 10, 128}, {600, 100, 300}, {10_000, 100, 1000}, {10_000, 500, 2000}, {10_000, 5000, 3000},
	} {
		if got := c.live * int64(Limit(64<<30).headroomPercent(c.live*mib, c.scanned*mib, false)) / 100; got != c.headroom {
			t.Errorf("%d MiB live, %d with pointers: %d MiB of headroom, want %d", c.live, c.scanned, got, c.headroom)
		}
	}
}

func TestBusyMemberGetsMoreHeadroomOnlyIfMemoryIsPlentiful(t *testing.T) {
	const mib, live = 1 << 20, 100
	for _, c := range []struct{ limit, scanned, headroom int64 }{{8192, 50, 256}, {8192, 20, 160}, {8192, 5, 100}, {2048, 50, 128}, {512, 50, 100}} {
		if got := live * int64(Limit(c.limit*mib).headroomPercent(live*mib, c.scanned*mib, true)) / 100; got != c.headroom {
			t.Errorf("a limit of %d MiB, %d with pointers: %d MiB of headroom, want %d", c.limit, c.scanned, got, c.headroom)
		}
	}
}

func TestBusyMemberWithALargeIndexMayDoubleItsHeap(t *testing.T) {
	for busy, want := range map[bool]int{false: 30, true: 100} {
		if got := Limit(64<<30).headroomPercent(2000<<20, 1000<<20, busy); got != want {
			t.Errorf("busy %v: %d%% of headroom, want %d%%", busy, got, want)
		}
	}
}

func TestHeadroomShrinksOnlyJustAfterACollection(t *testing.T) {
	var load allocationLoad
	if load.look(busyBytesPerSecond-1, 1) || !load.look(busyBytesPerSecond, 1) || !load.look(busyBytesPerSecond, 2) {
		t.Fatal("the member is not busy from the stated rate on")
	}
	for look := range 5 * looksPerSecond {
		if !load.look(busyBytesPerSecond, 2) {
			t.Fatalf("the headroom shrank at look %d, with no collection", look)
		}
	}
	if load.look(busyBytesPerSecond, 3) {
		t.Error("an idle member kept its headroom past a collection")
	}
}

func TestDetectHeedsTheRuntimesLimit(t *testing.T) {
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(100 << 20))
	if got := Detect(); got != 100<<20 {
		t.Fatalf("got %d", got)
	}
}

func TestExhaustedFollowsWhatIsLive(t *testing.T) {
	const limit Limit = 64 << 20
	held := make([]byte, limit)
	if runtime.GC(); !limit.Exhausted() {
		t.Errorf("not exhausted with %d bytes live", Live())
	}
	runtime.KeepAlive(held)
	if runtime.GC(); limit.Exhausted() {
		t.Errorf("still exhausted with %d bytes live", Live())
	}
}
