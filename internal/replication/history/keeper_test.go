package history

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/plinthdb/plinth/internal/format/membership"
)

var everyone = membership.Membership{Members: []membership.Member{{ID: 1}, {ID: 2}, {ID: 3}}}

// A member is a keeper and the little of a log that it needs.
type member struct {
	*Keeper
	t   *testing.T
	log log
}

type log struct {
	note    []byte
	records uint64
}

func startIn(t *testing.T, dir Directory, from log) *member {
	t.Helper()
	k, err := Load(dir, from.note)
	if err != nil {
		t.Fatal(err)
	}
	k.Begin(Run{ID: ID(rand.Uint64()), After: from.records}, false)
	m := &member{k, t, from}
	m.write()
	return m
}

func newMember(t *testing.T, id ID) *member {
	return startIn(t, Directory{Member: id, Origin: ID(rand.Uint64()), History: 1}, log{})
}

func three(t *testing.T) (a, b, c *member) {
	a, b, c = newMember(t, 1), newMember(t, 2), newMember(t, 3)
	a.meets(b, nil, nil)
	a.meets(c, nil, nil)
	b.meets(c, nil, nil)
	return a, b, c
}

// write logs a promise, and returns a copy of the log.
func (m *member) write() log {
	m.log.records++
	m.log.note, _ = m.Note()
	m.Promised(m.log.records)
	return m.log
}

func (m *member) restart() *member           { return m.setBackTo(m.write()) }
func (m *member) setBackTo(old log) *member  { return startIn(m.t, m.dir, old) }
func (m *member) greet(to *member) *Greeting { return m.Greet(to.dir.Member, everyone) }

func (m *member) hears(from *member, g *Greeting, want error) {
	m.t.Helper()
	if err := m.Meet(from.dir.Member, g, everyone, true); !errors.Is(err, want) {
		m.t.Fatalf("member %s meets %s: got %v, want %v", m.dir.Member, from.dir.Member, err, want)
	}
}

// meets has two members greet each other, and checks the verdict of each.
func (m *member) meets(other *member, ours, theirs error) {
	m.t.Helper()
	request, answer := m.greet(other), other.greet(m)
	other.hears(m, request, theirs)
	m.hears(other, answer, ours)
}

func (m *member) isFound(what string) {
	m.t.Helper()
	if finding := m.notes.Finding; !strings.Contains(finding, what) {
		m.t.Fatalf("the finding is %q, and should say %q", finding, what)
	}
}

func TestSoundMemberPassesAfterAnyNumberOfStarts(t *testing.T) {
	for starts := range 2*runsMax + 2 {
		a, b, c := three(t)
		for i := range starts {
			if b = b.restart(); i == starts/2 {
				b.meets(c, nil, nil)
				a.meets(c, nil, nil)
			}
		}
		a.meets(b, nil, nil)
		c.meets(b, nil, nil)
	}
}

func TestEmptiedMemberIsFoundOutForGood(t *testing.T) {
	a, _, _ := three(t)
	b := newMember(t, 2)
	a.meets(b, ErrPeerUnfit, ErrUnfit)
	b = b.restart()
	b.isFound("emptied")
	newMember(t, 3).meets(b, nil, ErrUnfit)
}

func TestSetBackMemberIsFoundOut(t *testing.T) {
	for name, moveOn := range map[string]func(*member) *member{
		"within a run": func(m *member) *member { m.write(); return m },
		"by one run":   (*member).restart,
		"with a full lineage": func(m *member) *member {
			for range runsMax + 1 {
				m = m.restart()
			}
			return m
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b, _ := three(t)
			old := b.write()
			moveOn(b).meets(a, nil, nil)
			b = b.setBackTo(old).restart() // its log is now longer than the one that was lost
			a.meets(b, ErrPeerUnfit, ErrUnfit)
			b.isFound("older copy")
		})
	}
}

func TestRevertedProcessIsFoundOut(t *testing.T) {
	a, b, _ := three(t)
	before := b.write()
	b.write()
	a.meets(b, nil, nil)
	b.Promised(before.records)
	b.hears(a, a.greet(b), ErrUnfit)
}

func TestLateGreetingCondemnsNobody(t *testing.T) {
	a, b, _ := three(t)
	late := b.greet(a)
	b.write()
	a.meets(b, nil, nil)
	a.hears(b, late, nil)
	b = b.restart()
	a.meets(b, nil, nil)
	a.hears(b, late, ErrPeerUnfit)
	a.meets(b, nil, nil)
}

func TestWhatOneHasSeenAllCanTell(t *testing.T) {
	a, b, c := three(t)
	old := b.write()
	b.restart().meets(a, nil, nil)
	a.meets(c, nil, nil)
	c.restart().meets(b.setBackTo(old), ErrPeerUnfit, ErrUnfit)
}

func TestHearsayDoesNotReplaceAWitnessesMark(t *testing.T) {
	for _, judge := range []string{"the witness", "the one who could not tell"} {
		t.Run(judge, func(t *testing.T) {
			witness, b, c := three(t)
			old := b.write()
			b.write()
			b.meets(witness, nil, nil)
			b = b.setBackTo(old)
			b.meets(c, nil, nil)
			witness.meets(c, nil, nil)
			if judge == "the witness" {
				c = witness
			}
			c.meets(b, ErrPeerUnfit, ErrUnfit)
		})
	}
}

func TestIdleMembersStopChangingTheirNotes(t *testing.T) {
	a, b, c := three(t)
	b = b.restart() // a cannot reach it, and goes on telling of its former run
	versions := func() [3]uint64 {
		for range 3 {
			b.meets(c, nil, nil)
			a.meets(c, nil, nil)
		}
		return [3]uint64{a.Version(), b.Version(), c.Version()}
	}
	if first, second := versions(), versions(); first != second {
		t.Fatalf("the notes went from %v to %v", first, second)
	}
}

func TestMemberThatStartedOverIsNotCondemned(t *testing.T) {
	for name, c := range map[string]struct {
		history ID
		verdict error // of the old member
	}{"another history": {2, ErrOtherHistory}, "the same backup again": {1, ErrPeerUnfit}, "an unknown history": {0, ErrPeerUnfit}} {
		t.Run(name, func(t *testing.T) {
			old, _, _ := three(t)
			restored := startIn(t, Directory{Member: 2, Origin: 7, History: c.history, Restored: true}, log{})
			old.meets(restored, c.verdict, ErrOtherHistory)
		})
	}
	old, forced, _ := three(t)
	forced.Condemn("anything")
	forced.Fork(7)
	old.meets(forced.restart(), ErrPeerUnfit, ErrOtherHistory)
}

func TestPeerThatIsNotBelievedStopsNobody(t *testing.T) {
	a, _, _ := three(t)
	b := newMember(t, 2)
	if err := b.Meet(1, a.greet(b), everyone, false); !errors.Is(err, ErrOtherHistory) || b.notes.Finding != "" {
		t.Fatalf("got %v, and the finding %q", err, b.notes.Finding)
	}
}

func TestOnlyAMemberThatNeverGreetedMayBeSilent(t *testing.T) {
	a, b := newMember(t, 1), newMember(t, 2)
	a.hears(b, nil, nil)
	a.meets(b, nil, nil)
	a.hears(b, nil, ErrPeerUnfit)
}

func TestMarksOfFormerMembersAreBounded(t *testing.T) {
	a := newMember(t, 1)
	var removed []ID
	for id := ID(2); id < 3*marksMax; id++ {
		members := membership.Membership{Members: []membership.Member{{ID: 1}, {ID: id}}, Removed: removed}
		if err := a.Meet(id, newMember(t, id).Greet(1, members), members, true); err != nil {
			t.Fatal(err)
		}
		if g := a.Greet(id, members); len(g.Marks) != 1 || len(a.notes.Marks) > marksMax+2 {
			t.Fatalf("%d marks are sent, and %d kept", len(g.Marks), len(a.notes.Marks))
		}
		removed = append(removed, id)
	}
}

func TestParseGreeting(t *testing.T) {
	a, b, _ := three(t)
	text := a.greet(b).String()
	if g, err := ParseGreeting(text); err != nil || g.String() != text {
		t.Errorf("%s is parsed as %v, %v", text, g, err)
	}
	if g, err := ParseGreeting(""); g != nil || err != nil {
		t.Errorf("no text is parsed as %v, %v", g, err)
	}
	for _, bad := range []string{"{", "null", `{"runs":[]}`, `{"runs":[{}` + strings.Repeat(",{}", runsMax) + "]}", text + strings.Repeat(" ", 64<<10)} {
		if _, err := ParseGreeting(bad); err == nil {
			t.Errorf("%.40s is accepted", bad)
		}
	}
}
