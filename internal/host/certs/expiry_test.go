package certs

import (
	"crypto/x509"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"
)

const day = 24 * time.Hour

func lasting(d time.Duration) func(*x509.Certificate) {
	return func(c *x509.Certificate) { c.NotAfter = time.Now().Add(d) }
}

func expectEnds(t *testing.T, src *Source, serving, authority *identity) {
	t.Helper()
	if got := src.Validities(); len(got) != 2 || !got[0].NotAfter.Equal(serving.cert.NotAfter) || !got[1].NotAfter.Equal(authority.cert.NotAfter) {
		t.Errorf("got %v, want the ends of %s and %s", got, serving.cert.Subject, authority.cert.Subject)
	}
}

func TestWhichCertificateDecides(t *testing.T) {
	retired, ca, next := issue(nil, "retired", expired), issue(nil, "ca", lasting(100*day)), issue(nil, "next", lasting(900*day))
	middle := issue(ca, "middle", lasting(10*day), func(c *x509.Certificate) { c.IsCA, c.BasicConstraintsValid = true, true })
	leaf := issue(middle, "leaf", lasting(50*day))
	s := settings(t, ca, leaf)
	write(t, s.CertFile, slices.Concat(leaf.certPEM(), middle.certPEM()))
	write(t, s.TrustedCAFile, slices.Concat(retired.certPEM(), ca.certPEM(), next.certPEM()))
	src := source(s)
	expectEnds(t, src, middle, ca)

	write(t, s.TrustedCAFile, slices.Concat(retired.certPEM(), next.certPEM()))
	src.reload(time.Now())
	expectEnds(t, src, middle, next)

	renewed := issue(ca, "renewed", lasting(60*day))
	install(t, s, ca, renewed)
	src.reload(time.Now())
	expectEnds(t, src, renewed, ca)
	want(t, src.CheckDates(time.Now()), "")
	want(t, src.CheckDates(time.Now().Add(61*day)), s.CertFile+" expired on")
}

func TestWarnsAheadOnceADay(t *testing.T) {
	ca := issue(nil, "ca", lasting(3650*day))
	for _, c := range []struct{ life, quietAt, dueAt time.Duration }{
		{365 * day, 334 * day, 336 * day},
		{20 * day, 15 * day, 17 * day},
	} {
		var logged strings.Builder
		start := time.Now()
		src := must(load(settings(t, ca, issue(ca, "leaf", lasting(c.life))), Auto{}, slog.New(slog.NewTextHandler(&logged, nil)), start))
		for _, step := range []struct {
			after    time.Duration
			warnings int
		}{{c.quietAt, 0}, {c.dueAt, 1}, {c.dueAt + time.Hour, 1}, {c.dueAt + day, 2}, {c.life + day, 2}} {
			src.reload(start.Add(step.after))
			if got := strings.Count(logged.String(), "due for renewal"); got != step.warnings {
				t.Errorf("%v into a life of %v: %d warnings, want %d", step.after, c.life, got, step.warnings)
			}
		}
	}
}

func TestSelfSignedIsNeverDue(t *testing.T) {
	src := must(load(Settings{AutoTLS: true, ValidityYears: 1}, Auto{Dir: t.TempDir()}, quiet, time.Now()))
	if got := src.Validities(); len(got) != 1 || got[0].Due(got[0].NotAfter.Add(-2*renewMargin)) {
		t.Errorf("got %v", got)
	}
}
