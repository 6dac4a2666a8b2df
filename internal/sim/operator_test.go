package sim

import (
	"maps"
	"slices"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/replication/history"
)

// The operator's mistakes all hit one member, so that a quorum is left. They are made only when
// every other member can tell. Where none can, there is nothing to require of the first moments.

// copy returns what a snapshot of the member's disks would hold.
func (d directory) copy() directory {
	copied := d
	copied.drives, copied.backends, copied.witnessed = nil, backends{}, maps.Clone(d.witnessed)
	for _, drive := range d.drives {
		copied.drives = append(copied.drives, drive.copy())
	}
	for generation, b := range d.backends {
		copied.backends[generation] = &backend{rows: b.flushed, flushed: b.flushed}
	}
	return copied
}

// An oldCopy is one that the operator has taken of a member's directory.
type oldCopy struct {
	of *member
	directory
}

// takeCopy copies a directory, whether or not its member is running.
func (c *cluster) takeCopy(m *member) {
	if c.oldCopy == nil && !m.impostor && !m.directoryIsStalled() {
		c.oldCopy = &oldCopy{m, m.copy()}
	}
}

// allCanTell reports whether every other member has durably seen more records of m's log than so many.
func (c *cluster) allCanTell(m *member, records uint64) bool {
	return !m.succeeded && !slices.ContainsFunc(c.machines(), func(other *member) bool {
		return other.impostor || other.ledger.Case != nil || other != m && other.witnessed[m.id] <= records
	})
}

func (c *cluster) swapDirectory(m *member, mistake string, swap func()) {
	c.note(mistake, m.id)
	m.kill()
	swap()
	m.impostor = true
	c.after(c.upTo(3*tick), m.start)
}

func (c *cluster) empty(m *member) {
	if c.allCanTell(m, 0) {
		c.swapDirectory(m, "emptied", func() { m.create(oneOf(c.rng, nil, c.founding), nil) })
	}
}

func (c *cluster) setBack(m *member) {
	if old := c.oldCopy; old == nil {
		c.takeCopy(m)
	} else if c.allCanTell(old.of, old.records+1) { // a record that was being written may be in the copy
		c.swapDirectory(old.of, "set back", func() { old.of.directory = old.directory })
	}
}

// restore gives one member a backup of its own data, as the only one to be restored.
func (c *cluster) restore(m *member) {
	if m.process == nil || !m.process.HasStored(raftlog.Index(c.founders)) || !c.allCanTell(m, 0) { // a restore always names members
		return
	}
	_, generation := m.process.Backend()
	start := raftlog.Position{Index: raftlog.Index(c.founders), Term: 1}.Rows()
	restored := &backend{rows: m.backends[generation].rows}
	batch := restored.NewBatch()
	batch.Add(start[0])
	batch.Add(start[1])
	must(batch.Commit())
	c.swapDirectory(m, "restored", func() {
		m.create(nil, restored.rows)
		m.Restored, m.History = true, oneOf[ID](c.rng, 0, 2) // not every history is known
	})
}

// clone starts a copy of a member's directory at another address, with the flags of another cluster.
func (c *cluster) clone(m *member) {
	if !m.isSound() || m.drawn || m.directoryIsStalled() {
		return
	}
	twin := &member{c: c, id: m.id, address: m.address, directory: m.copy()}
	p, err := twin.open()
	must(err)
	stored, flags := p.Stored(), twin.flags()
	flags.Self.Name, flags.Self.PeerURLs, flags.OtherURLs = m.id.String(), []string{"sim://elsewhere"}, []string{"sim://stranger"}
	moved, err := history.CheckFlags(stored, flags)
	if moved {
		err = history.CheckMove(stored, flags, history.Whereabouts{Original: m.process != nil, Listed: m.self().PeerURLs})
	}
	if c.note("cloned", m.id); err == nil {
		failf("a copy of member %d may start at another address", m.id)
	}
}

func (c *cluster) anyTampered() bool {
	return slices.ContainsFunc(c.members, func(m *member) bool { return m.tampered })
}
