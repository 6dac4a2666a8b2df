package repair

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/history"
)

// The classes of error with which a patient gives up. history.ErrForeign is a third.
var (
	ErrRemoved = errors.New("the member has been permanently removed from the cluster")
	ErrUnable  = errors.New("no peer can repair this member: they run etcd or an earlier Plinth, or have --self-repair=false")
)

// A Patient is a member whose Ledger is Due. In each round its host saves the ledger, puts the Plea
// to every peer of the case, and does what Decide says.
type Patient struct {
	Ledger *Ledger
	Self   membership.Member // the name and peer URLs in its flags
	Secret [2]uint64
	// DrawID returns a random ID.
	DrawID func() ID

	// These are about the last attempt to fetch the state, if it has failed.
	failure string
	pause   time.Duration
	retryAt time.Time
}

// Each attempt to fetch makes the sponsor flush its backend, and holds up every other repair. So the
// pause after one that fails grows, until it outlasts the sponsor's patience with a silent borrower.
const pauseMin, pauseMax = time.Second, 2 * time.Minute

// Failed takes the error with which fetching or grafting has failed, and returns what the patient now waits for.
func (p *Patient) Failed(now time.Time, err error) (waitsFor string) {
	p.pause = min(max(2*p.pause, pauseMin), pauseMax)
	p.failure, p.retryAt = "the state could not be fetched: "+err.Error(), now.Add(p.pause)
	return p.failure
}

// Plea returns the request of the next round, or else what it must wait for.
func (p *Patient) Plea(now time.Time) (_ Plea, waitsFor string) {
	c := p.Ledger.Case
	if c.Kind == Member && c.NewID == 0 {
		c.NewID = p.DrawID()
	} else if c.Kind == State && now.Before(p.retryAt) {
		waitsFor = p.failure
	} else if c.Kind == State {
		waitsFor = overLimit(now, p.Ledger.Grafts)
	}
	return Plea{
		Kind: c.Kind, Cluster: c.Cluster, History: c.Files.History, Member: c.Files.Member,
		Name: p.Self.Name, PeerURLs: p.Self.PeerURLs, NewID: c.NewID, Secret: p.Secret,
	}, waitsFor
}

// A Reply is the answer from one URL. Its Verdict is empty if there was none, and then its Reason says why.
type Reply struct {
	URL string
	Answer
}

// Settles reports whether a round need wait for no other reply.
func (r Reply) Settles() bool {
	return slices.Contains([]Verdict{Join, Fetch, Spent, Replaced, Removed}, r.Verdict)
}

// Decide ends a round. After an error the member stops. Otherwise the reply's verdict is one of these:
//
//   - Join: make a new directory for Case.NewID, and set the old files aside.
//   - Fetch: copy the state that is lent at the reply's URL, and graft the log onto it.
//   - Wait: try again.
func (p *Patient) Decide(replies []Reply) (Reply, error) {
	c := p.Ledger.Case
	if i := slices.IndexFunc(replies, Reply.Settles); i >= 0 {
		return p.obey(replies[i])
	}
	asked := len(c.Peers)
	count := map[Verdict]int{}
	for _, r := range replies {
		// A peer that is Unable has not said whether it is of the patient's cluster, but its list does.
		if count[r.Verdict]++; r.Verdict == Wait || r.Verdict == Refer || r.Verdict == Unable && slices.ContainsFunc(r.Members, p.Self.SharesAddress) {
			c.Learn(p.Others(r.Members))
		}
	}
	// A peer that is silent, or that has yet to be asked, may be the one that can help.
	hopeless := asked > 0 && count[Foreign]+count[Unable] == len(c.Peers)
	rank := func(r Reply) int { return slices.Index([]Verdict{"", Refer, Unable, Foreign, Wait}, r.Verdict) }
	var best Reply
	if len(replies) > 0 {
		best = slices.MaxFunc(replies, func(a, b Reply) int { return cmp.Or(rank(a)-rank(b), cmp.Compare(b.URL, a.URL)) })
	}
	switch {
	case hopeless && best.Verdict == Foreign:
		p.Ledger.Case = nil
		return best, fmt.Errorf("%w, and nothing in it has been changed: the peer at %s says that %s", history.ErrForeign, best.URL, best.Reason)
	case hopeless:
		p.Ledger.Case = nil
		return best, ErrUnable
	case best.Verdict == "":
		return wait("no peer answers, so " + noMajority), nil
	case best.Verdict == Wait:
		return wait(best.Reason), nil
	}
	reason := fmt.Sprintf("no peer that answers can help: of the one at %s, %s", best.URL, best.Reason)
	if best.Verdict == Unable { // the silent one may be gone for good
		self := p.Self
		self.ID = c.Files.Member
		reason += ". " + history.ByHand(self)
	}
	return wait(reason), nil
}

func wait(reason string) Reply { return Reply{Answer: Answer{Verdict: Wait, Reason: reason}} }

func (p *Patient) obey(r Reply) (Reply, error) {
	c := p.Ledger.Case
	switch {
	case r.Verdict == Removed: // the case stays, or a founder with no files would found a cluster at its next start
		return r, ErrRemoved
	case r.Verdict == Spent:
		c.NewID = 0
		return wait("it needs another new ID"), nil
	case r.Verdict == Replaced:
		c.Kind = Member
		return wait("its ID has been replaced already"), nil
	case r.Verdict == Fetch && c.Kind == State:
		return r, nil
	}
	i := slices.IndexFunc(r.Members, func(m membership.Member) bool { return m.ID == c.NewID })
	if r.Verdict != Join || c.Kind != Member || i < 0 {
		return wait(fmt.Sprintf("the peer at %s has not answered what was asked", r.URL)), nil
	}
	c.Voter = c.Voter || r.Members[i].Succeeds.Voter
	return r, nil
}

// Others returns the peer URLs of the members other than the patient.
func (p *Patient) Others(members []membership.Member) (urls []string) {
	for _, m := range members {
		if !p.Self.SharesAddress(m) {
			urls = append(urls, m.PeerURLs...)
		}
	}
	return urls
}
