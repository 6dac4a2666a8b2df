package history

import (
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"github.com/plinthdb/plinth/internal/format/membership"
)

// The reasons for which a peer is refused.
var (
	ErrOtherHistory = errors.New("the peer is of another history: one of the two is from before a restore, or they were restored from different backups. " +
		"Restore the same backup on every member, or remove the odd one and add it again with an empty data directory")
	ErrPeerUnfit = errors.New("the peer's data directory has been emptied, set back or copied; unless it repairs itself, remove that member, and add it again with an empty one")
)

// A Directory is what a data directory was given when it was made.
type Directory struct {
	Member, Origin, History ID
	Restored                bool // from a backup
}

// notes is what a member keeps in its log's note.
type notes struct {
	Lineage
	Marks map[ID]Memory `json:"marks,omitempty"`
	// Finding, once set, keeps the member out for good. Its witness may be gone at the next start.
	Finding string `json:"finding,omitempty"`
	// StateOnly says that the finding ends with the state that it is about.
	StateOnly bool `json:"stateOnly,omitempty"`
	// Forced says that --force-new-cluster has acted, and has been given at every start since.
	Forced bool `json:"forced,omitempty"`
}

// marksMax bounds the marks that are kept of former members.
const marksMax = 32

// A Keeper holds a member's own runs, and its marks of the others. It is safe for concurrent use.
//
// All of it lives in the log's note, so that it is emptied, set back or copied exactly when the log
// is. What a member tells others of itself is always durable already, so a crash can never make it
// look set back. What it learns of others is written a little later; losing that only means that
// it cannot tell.
type Keeper struct {
	dir Directory

	mu      sync.Mutex
	notes   notes
	records uint64 // the last durable record that held a promise
	changes uint64 // to notes, in this run
}

// Load returns the keeper of a directory whose log holds note, which is nil before the first run.
func Load(dir Directory, note []byte) (*Keeper, error) {
	k := &Keeper{dir: dir, notes: notes{Lineage: Lineage{Origin: dir.Origin}, Marks: map[ID]Memory{}}}
	if note == nil {
		return k, nil
	}
	return k, json.Unmarshal(note, &k.notes)
}

// FirstRun reports whether the directory has yet to begin a run.
func (k *Keeper) FirstRun() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return len(k.notes.Runs) == 0
}

// Forced reports whether --force-new-cluster has acted already, and has never been taken off since.
func (k *Keeper) Forced() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.notes.Forced
}

// Succeed is for a directory that a repair has made. It runs with the flags of the one before it,
// and a --force-new-cluster among those was never meant for it.
func (k *Keeper) Succeed() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.notes.Forced = k.notes.Forced || len(k.notes.Runs) == 0
}

// Unfit returns why this member must stay out of its cluster, or nil.
func (k *Keeper) Unfit(self membership.Member) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.notes.Finding == "" {
		return nil
	}
	return &Unfitness{self, k.notes.Finding, k.notes.StateOnly}
}

// Condemn keeps the member out of its cluster from now on.
func (k *Keeper) Condemn(finding string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.condemnLocked(finding)
}

// condemnLocked lets the first finding stand, unless that is only about the state.
func (k *Keeper) condemnLocked(finding string) {
	if finding != "" && (k.notes.Finding == "" || k.notes.StateOnly) {
		k.notes.Finding, k.notes.StateOnly = finding, false
		k.changes++
	}
}

// CondemnState keeps the member out until StateReplaced.
func (k *Keeper) CondemnState(finding string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.notes.Finding == "" {
		k.notes.Finding, k.notes.StateOnly = finding, true
		k.changes++
	}
}

// StateReplaced ends a finding about the state. Its note must be in the record that names the new state.
func (k *Keeper) StateReplaced() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.notes.StateOnly {
		k.notes.Finding, k.notes.StateOnly = "", false
		k.changes++
	}
}

// Remembers reports whether this member has met, or been told of, a run of another.
func (k *Keeper) Remembers(id ID) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	_, marked := k.notes.Marks[id]
	return marked
}

// Displaces reports whether this directory began empty where the sender of a greeting has known another,
// as that of the given member. One that was restored, imported or forced is meant to take another's place.
func (k *Keeper) Displaces(member ID, g *Greeting) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	beganEmpty := k.dir.History != 0 && !k.dir.Restored && k.notes.Origin == k.dir.Origin
	known := g.Marks[member].Origin
	return beganEmpty && known != 0 && known != k.dir.Origin
}

// Fork begins a new history, for --force-new-cluster. What the old members remember of this one
// then concerns another directory, even if this is an old copy.
func (k *Keeper) Fork(origin ID) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.notes = notes{Lineage: Lineage{Origin: origin}, Marks: map[ID]Memory{}, Forced: true}
}

// Begin adds a run. Its note must be durable before anyone is greeted.
func (k *Keeper) Begin(run Run, forceFlag bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	m := &k.notes
	m.Runs = append(m.Runs[max(0, len(m.Runs)+1-runsMax):], run)
	m.Forced = m.Forced && forceFlag
	k.changes++
}

// Promised says that a record with entries, a term or a vote is durable. Other records do not
// count, or two idle members would go on noting each other's notes for ever.
func (k *Keeper) Promised(record uint64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.records = record
}

// Version grows whenever the note changes.
func (k *Keeper) Version() uint64 {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.changes
}

// Note returns what the log should keep, and its Version.
func (k *Keeper) Note() (note []byte, version uint64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	note, _ = json.Marshal(k.notes) // numbers and strings always encode
	return note, k.changes
}

// Mark returns this member's own. It is for the time after Begin.
func (k *Keeper) Mark() Mark {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.notes.markAt(k.records)
}

// Knows reports whether this directory bears a mark out, or remembers a peer with the mark's directory.
func (k *Keeper) Knows(m Mark) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, memory := range k.notes.Marks {
		if memory.Origin == m.Origin || memory.Heard.Origin == m.Origin {
			return m.Origin != 0
		}
	}
	return k.notes.bearsOut(m)
}

// Greet returns this member's greeting to another.
func (k *Keeper) Greet(to ID, members membership.Membership) *Greeting {
	k.mu.Lock()
	defer k.mu.Unlock()
	g := &Greeting{From: k.dir.Member, History: k.dir.History, Lineage: k.notes.Lineage, Records: k.records, Marks: map[ID]Memory{}}
	if members.Replaced(to) {
		g.Replaced = to
	}
	for id, memory := range k.notes.Marks {
		if _, current := members.Member(id); current || id == to {
			g.Marks[id] = memory
		}
	}
	return g
}

// Meet judges a peer's greeting, which is nil if it sent none. After an error the two must exchange
// nothing. A peer that shows this member to have lost its past condemns it, if the peer is believed.
func (k *Keeper) Meet(peer ID, g *Greeting, members membership.Membership, believed bool) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if g != nil {
		if err := k.judgeSelf(g, believed); err != nil {
			return err
		}
	}
	if k.notes.Finding != "" {
		return ErrUnfit
	}
	known, seen := k.notes.Marks[peer]
	if g == nil {
		if seen { // no program that does not greet opens the directory of one that has
			return ErrPeerUnfit
		}
		return nil
	}
	if _, found := g.gap(known); found {
		return ErrPeerUnfit
	}
	k.remember(peer, known.with(g.markAt(g.Records), true), members)
	for id, theirs := range g.Marks {
		for _, mark := range theirs.marks() {
			k.remember(id, k.notes.Marks[id].with(mark, false), members)
		}
	}
	return nil
}

func (k *Keeper) judgeSelf(g *Greeting, believed bool) error {
	if g.History != 0 && k.dir.History != 0 && g.History != k.dir.History {
		return ErrOtherHistory
	}
	if g.Replaced == k.dir.Member && believed && k.notes.Origin == k.dir.Origin {
		k.condemnLocked(Replaced)
		return ErrUnfit
	}
	mark, found := k.gap(g.Marks[k.dir.Member])
	if !found {
		return nil
	}
	// A restore or a fork means to leave the past behind. It is the peer that is out of date.
	startedOver := k.dir.Restored || k.notes.Origin != k.dir.Origin
	replaced := mark.Origin != k.notes.Origin
	switch {
	case replaced && startedOver, !believed:
		return ErrOtherHistory
	case replaced:
		k.condemnLocked(fmt.Sprintf("member %s knew it with another data directory, so it has been emptied and has forgotten what it acknowledged", g.From))
	default:
		k.condemnLocked(fmt.Sprintf("member %s has seen its log get further than this data directory shows, "+
			"so the directory is an older copy, or a copy of it runs elsewhere", g.From))
	}
	return ErrUnfit
}

// gap also finds a run that has itself gone back, as in a virtual machine that is reverted with its
// memory. Only the member can tell that: to a peer it looks like a greeting that was slow on its way.
func (k *Keeper) gap(m Memory) (_ Mark, found bool) {
	now := k.notes.markAt(k.records)
	for _, mark := range m.marks() {
		if mark.sameRun(now) && mark.Records > now.Records {
			return mark, true
		}
	}
	return k.notes.gap(m)
}

func (k *Keeper) remember(id ID, memory Memory, members membership.Membership) {
	if _, current := members.Member(id); !current || id == k.dir.Member {
		return
	}
	marks := k.notes.Marks
	if marks[id] == memory {
		return
	}
	marks[id] = memory
	k.changes++
	for _, former := range members.Removed {
		if len(marks) > len(members.Members)+marksMax {
			delete(marks, former)
		}
	}
}
