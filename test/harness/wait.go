package harness

import (
	"context"
	"testing"
	"time"
)

// Patience bounds a wait that ends at once when all is well. It is long so that a busy machine fails no test.
const Patience = 2 * time.Minute

// Check ends the test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Within returns a context that ends by itself after d.
func Within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	context.AfterFunc(ctx, cancel)
	return ctx
}

// Eventually calls try until it succeeds, and ends the test if that takes longer than Patience.
func Eventually(t testing.TB, what string, try func() error) {
	t.Helper()
	for began := time.Now(); ; {
		err := try()
		if err == nil {
			return
		}
		waited := time.Since(began)
		if waited > Patience {
			t.Fatalf("gave up waiting for %s: %v", what, err)
		}
		time.Sleep(min(5*time.Millisecond+waited/50, 500*time.Millisecond))
	}
}
