package doctor

import "time"

// A cause is named as in the JSON report.
type cause string

const (
	causeNone      cause = "none"
	causeDisk      cause = "disk"
	causeLarge     cause = "large-requests"
	causeCPU       cause = "cpu"
	causeNetwork   cause = "network"
	causeElections cause = "elections"
	causeDefrag    cause = "defragmentation"
	causeUnknown   cause = "unknown"
	causeQuota     cause = "quota"
	causeCorrupt   cause = "corruption"
	causeDiskFull  cause = "disk-full"
	causeMemory    cause = "memory"
	causeBacklog   cause = "backlog"
	causeClock     cause = "clock-drift"

	causePort        cause = "port-in-use"
	causeLocked      cause = "directory-in-use"
	causePermissions cause = "permissions"
	causeSettings    cause = "settings"
	causeCertificate cause = "certificate"
	causeClusterID   cause = "cluster-id"
	causeRemoved     cause = "removed"
	causeLostData    cause = "lost-data"
	causeDiverged    cause = "diverged"
	causeHistory     cause = "other-history"
	causeDamaged     cause = "damaged-data"
	causeRestore     cause = "restore-needed"
	causeNoPeer      cause = "cannot-join"
	causeRepair      cause = "repair"
	causeRepairAlone cause = "repair-no-majority"
	causeRepairLimit cause = "repair-limit"
	causeOverload    cause = "overload"
	causeDenied      cause = "denied"
	causeCrash       cause = "crash"
	causeNoQuorum    cause = "no-quorum"
	causeMemberDown  cause = "member-down"
	causeKilled      cause = "killed"
	causeErrors      cause = "errors"
	causeUnreadable  cause = "unreadable"
)

// A certainty says how far the log supports a cause.
type certainty uint8

const (
	possible  certainty = iota // inferred, and another cause would look the same
	likely                     // inferred
	confirmed                  // the log measures or names it
)

func (c certainty) String() string { return [...]string{"possible", "likely", "confirmed"}[c] }

func (c certainty) MarshalText() ([]byte, error) { return []byte(c.String()), nil }

// A rule is one way to explain an episode.
type rule struct {
	cause     cause
	certainty certainty
	reasoning string
	shownBy   []signKind
}

var (
	slowSync = &rule{causeDisk, confirmed,
		"The server timed its own calls to the disk, and they were slow. No write is acknowledged before its sync.",
		[]signKind{signSync, signWriteWaited, signReadWaited, signHealthFailed}}
	loneMemberWaited = &rule{causeDisk, likely,
		"No line names the disk: a sync is logged only past 1 s. But writes waited to commit, and with one member " +
			"there is no network to wait for. A starved CPU could look the same.",
		[]signKind{signWriteWaited, signLargeWrite, signReadWaited, signHealthFailed}}
	leaderBlocked = &rule{causeDisk, likely,
		"No line times the disk. But writes waited while the leader sent no heartbeats, as when it is held in a sync. " +
			"A starved CPU could look the same.",
		[]signKind{signLateHeartbeat, signWriteWaited, signReadWaited}}
	commitsWaited = &rule{causeDisk, possible,
		"Writes waited to commit, and no line says for what. A disk is the usual reason; the network between members " +
			"would look the same. The other members' logs may tell.",
		[]signKind{signWriteWaited, signLargeWrite, signReadWaited}}
	readsHeld = &rule{causeDisk, possible,
		"Small reads were slow while no slow write was logged. They wait like this behind a commit of the database " +
			"file, and also when the CPU is starved.",
		[]signKind{signReadHeld, signReadWaited}}
	readsHeldInMemory = &rule{causeCPU, possible,
		"Small reads were slow while no disk stall and no slow write was logged. Plinth reads current keys from memory, so " +
			"they waited for a CPU, or in a cluster for the other members.",
		[]signKind{signReadHeld}}
	largeReads = &rule{causeLarge, confirmed,
		"Reads of many keys or bytes spent their time collecting the result, not waiting for a write.",
		[]signKind{signLargeRead, signHealthFailed}}
	largeReadsAmongWrites = &rule{causeLarge, likely,
		"Reads of many keys or bytes took longer than any write beside them. A slow disk could have held up both.",
		[]signKind{signLargeRead, signWriteWaited, signHealthFailed}}
	largeWrites = &rule{causeLarge, likely,
		"Large values were written at over 10 MB/s during the stall. A slow disk would make this worse.",
		[]signKind{signLargeWrite, signReadWaited}}
	slowInMemory = &rule{causeCPU, likely,
		"Small requests were slow in steps that use neither disk nor network.",
		[]signKind{signComputed, signLateHeartbeat}}
	idleLeaderLate = &rule{causeCPU, possible,
		"The leader sent heartbeats late. Its message blames the disk, but no write was slow then, which suggests " +
			"that the process was not running.",
		[]signKind{signLateHeartbeat, signReadHeld}}
	peersUnreachable = &rule{causeNetwork, likely,
		"Connections between members timed out or messages were dropped. A host that is down or frozen looks the same.",
		[]signKind{signNetwork, signPeersSilent, signLeaderLost}}
	peersSilent = &rule{causeNetwork, possible,
		"The other members did not answer in time, though none closed its connection and none logged a slow disk. " +
			"A stall on a member whose log is missing would look the same.",
		[]signKind{signPeersSilent, signReadWaited, signLeaderLost}}
	leaderLost = &rule{causeElections, confirmed,
		"The cluster lost its leader. Until it has another, it serves no write and no linearizable read.",
		[]signKind{signLeaderLost, signElected, signPeerStopped}}
	quorumLost   = &rule{causeNoQuorum, confirmed, "", nil} // Its words and lines are those of the outage.
	defragmented = &rule{causeDefrag, confirmed,
		"The member was defragmenting its database, which holds up its requests.",
		[]signKind{signDefrag, signHealthFailed}}
	unexplained = &rule{causeUnknown, possible,
		"A health check failed, and no slow request explains it.",
		[]signKind{signHealthFailed}}
)

// judge returns the rule that explains an episode, or nil if nothing was wrong.
// Causes come before their effects: a stalled disk also delays heartbeats, silences
// peers and brings on elections.
func (a *analysis) judge(ep *episode) *rule {
	const largeWriteRate = 10e6 // bytes a second
	// A sign explains an episode only if it accounts for much of the longest wait.
	explains := func(kind signKind) bool { return ep.has(kind) && ep.signs[kind].total >= ep.worst/2 }
	wrote := ep.has(signWriteWaited) || ep.has(signLargeWrite)
	peerStopped := ep.has(signPeerStopped)
	leaderless := ep.has(signLeaderLost) || ep.has(signElected)
	// Lists can keep an episode going for far longer than one slow sync in it.
	mostlyLists := explains(signLargeRead) && ep.signs[signSync].total < ep.duration()/10

	switch {
	case explains(signDefrag) && ep.requests() > 0:
		return defragmented
	case ep.has(signSync) && !mostlyLists:
		return slowSync
	case explains(signLargeRead) && !wrote:
		return largeReads
	case mostlyLists && ep.signs[signLargeRead].worst > ep.signs[signWriteWaited].worst:
		return largeReadsAmongWrites
	case ep.has(signHandover) && ep.requests() == 0:
		return nil
	case ep.has(signNetwork):
		return peersUnreachable
	case ep.has(signNoQuorum):
		return quorumLost
	case explains(signComputed):
		return slowInMemory
	case float64(ep.largeWriteBytes) > largeWriteRate*max(ep.duration(), time.Second/2).Seconds():
		return largeWrites
	case explains(signLateHeartbeat) && wrote:
		return leaderBlocked
	case explains(signLateHeartbeat):
		return idleLeaderLate
	case ep.has(signPeersSilent) && !peerStopped && a.sawPeers:
		return peersSilent
	case leaderless:
		return leaderLost
	case wrote && a.sawStart && !a.sawPeers:
		return loneMemberWaited
	case wrote:
		return commitsWaited
	case ep.has(signReadWaited) && a.sawPeers && !peerStopped:
		return peersSilent
	case ep.requests() > 0 && allPlinth(ep.sources):
		return readsHeldInMemory
	case ep.requests() > 0:
		return readsHeld
	case ep.has(signHealthFailed):
		return unexplained
	}
	return nil
}

// A tally sums up episodes by the rule that explains them.
type tally []*share

type share struct {
	rule     *rule
	stalls   int
	stalled  time.Duration
	requests int
	signs    [signKinds]signal
}

func (t *tally) add(ep *episode, r *rule) {
	if r == nil {
		return
	}
	s := t.share(r, ep)
	s.requests += ep.requests()
	if ep.isStall() {
		s.stalls++
		s.stalled += ep.duration()
	}
	if r != leaderLost && r != quorumLost && ep.has(signLeaderLost) && !ep.has(signHandover) {
		t.share(leaderLost, ep) // worth saying, though the stall is charged to its cause
	}
}

// share adds an episode's signs to those of a rule.
func (t *tally) share(r *rule, ep *episode) *share {
	var found *share
	for _, s := range *t {
		if s.rule == r {
			found = s
		}
	}
	if found == nil {
		found = &share{rule: r}
		*t = append(*t, found)
	}
	for _, kind := range r.shownBy {
		found.signs[kind].join(ep.signs[kind])
	}
	return found
}

// isStall is false for a line that stands alone and has no length.
func (ep *episode) isStall() bool { return ep.requests() > 0 || ep.duration() > 0 }

// outageOrder lists what a log can say outright. A cause comes before what it brings about.
var outageOrder = []cause{
	causeCorrupt, causeQuota, causeDiskFull, causeMemory, causePort, causeLocked, causePermissions,
	causeRestore, causeRepairAlone, causeRepairLimit, causeRepair, causeDamaged, causeDiverged,
	causeHistory, causeLostData, causeRemoved, causeClusterID, causeCertificate, causeSettings, causeNoPeer, causeCrash, causeNoQuorum, causeMemberDown, causeKilled,
	causeOverload, causeBacklog, causeClock,
}
