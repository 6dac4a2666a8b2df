package memory

// Pool returns the size of the pool for what requests make the member hold.
func (l Limit) Pool() int64 { return max(l.spare()/4, 1<<20) }

// AnswerMax returns the most that one answer may take. Even alone, a larger one would end the process.
func (l Limit) AnswerMax() int64 { return max(l.spare()*3/4, 64<<20) }

// PeerQueue returns the size of one queue of messages to a peer. Its entries are mostly the backlog's own.
func (l Limit) PeerQueue() int64 { return min(max(l.spare()/8, 4<<20), 64<<20) }

// A Class is one use of the pool. A call that holds a claim may wait only for a class that comes
// later in this list, so that no two calls can wait for each other.
type Class uint8

const (
	// Connections are open connections and streams. They stay for as long as their clients like,
	// so nothing waits for them.
	Connections Class = iota
	// JSONRequests are the gateway's request bodies.
	JSONRequests
	// Arrivals are large writes, from their first byte until they may be proposed.
	Arrivals
	// Reads are the answers to ranges that need no disk, until the client has taken them.
	Reads
	// ColdReads are the answers to the other ranges. They are apart so that a stalled disk holds up no other read.
	ColdReads
	// Chunks are the parts of range streams, which a client may leave unread while it makes other calls.
	Chunks
	// Outcomes are the answers to writes. They are apart from Reads so that no write waits behind a list.
	Outcomes
	// Writes are proposals that wait for their outcome.
	Writes
	// Pages are buffers that make a list faster to send. Nothing waits for one.
	Pages
	// Ahead are the next pages of lists, read from the disk before their clients ask. Nothing waits for one.
	Ahead
	// JSONAnswers are the gateway's answers.
	JSONAnswers
	// Watchers are open watchers. Like connections, nothing waits for them.
	Watchers
	// Events are watch responses, until the client has taken them.
	Events

	classCount
)

// A share is a class's part of the pool, in parts of poolParts.
type share struct {
	name string
	// floor is kept for the class alone. Past it, up to ceiling, the class draws on what no floor keeps.
	floor, ceiling int64
	// quick is kept for Borrow, beside the floor and the ceiling.
	quick int64
	// clientPaced marks a class whose claims last until a client has sent or read something.
	// One owner gets only a part of such a class, since it may never give that part back.
	clientPaced bool
	// arriving marks a class whose claims already hold up to UnaskedBytes while they wait.
	arriving bool
	// apart marks a class whose floor comes on top of the pool's total. What it holds is held for hours,
	// so the cache has time to give way to it.
	apart bool
}

const poolParts = 32

// UnaskedBytes is how much of a request a client may send before the member has made room for it.
const UnaskedBytes = 64 << 10

var shares = [classCount]share{
	Connections:  {name: "connections", floor: 66, ceiling: 80, apart: true},
	JSONRequests: {name: "json_requests", floor: 1, ceiling: 8, clientPaced: true, arriving: true},
	Arrivals:     {name: "arrivals", floor: 2, ceiling: 8, clientPaced: true, arriving: true},
	Reads:        {name: "reads", floor: 4, ceiling: 16, clientPaced: true},
	ColdReads:    {name: "cold_reads", floor: 2, ceiling: 16, clientPaced: true},
	Chunks:       {name: "chunks", floor: 1, ceiling: 8, clientPaced: true},
	Outcomes:     {name: "outcomes", floor: 1, ceiling: 8, clientPaced: true},
	Writes:       {name: "writes", floor: 1, ceiling: 7, quick: 1, arriving: true},
	Pages:        {name: "pages", ceiling: 2},
	Ahead:        {name: "ahead", ceiling: 6},
	JSONAnswers:  {name: "json_answers", floor: 1, ceiling: 8, clientPaced: true},
	Watchers:     {name: "watchers", floor: 2, ceiling: 16},
	Events:       {name: "events", floor: 2, ceiling: 8, clientPaced: true},
}

func (c Class) String() string { return shares[c].name }
