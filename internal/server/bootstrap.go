package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/plinthdb/plinth/internal/format/raftlog"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/peer"

	"github.com/plinthdb/plinth/internal/format/etcdversion"
	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/host/certs"
	"github.com/plinthdb/plinth/internal/offline"
	"github.com/plinthdb/plinth/internal/replication/discovery"
	"github.com/plinthdb/plinth/internal/server/config"
	"github.com/plinthdb/plinth/internal/storage/datadir"
)

// prepare leaves the directory holding a member. For one that has just joined, it returns the others.
func (s *Server) prepare(ctx context.Context, dir *datadir.Dir) (remotes []membership.Member, err error) {
	switch kind, err := dir.Kind(); {
	case err != nil:
		return nil, err
	case kind == datadir.Plinth:
		return nil, dir.Open()
	case kind == datadir.Etcd:
		return nil, offline.Import(ctx, dir, offline.ImportOptions{
			QuotaBytes: s.config.Limits.QuotaBytes, Memory: s.options.Memory, Logger: s.log,
			Rules: offline.Rules{ElectionTimeout: s.config.Cluster.ElectionTimeout, LearnersMax: s.config.Cluster.MaxLearners},
		})
	}
	initial, err := s.initialCluster(ctx)
	if err != nil {
		return nil, err
	}
	founders, self := membership.Founders(initial.PeerURLs, initial.Token, s.config.Member.Name)
	var otherURLs []string
	for _, m := range founders {
		if m.Name != self.Name {
			otherURLs = append(otherURLs, m.PeerURLs...)
		}
	}
	if s.config.Cluster.Existing {
		return s.join(ctx, dir, self, otherURLs, len(founders))
	}
	return nil, s.found(ctx, dir, self, founders, otherURLs)
}

// initialCluster returns a cluster that has this member in it.
func (s *Server) initialCluster(ctx context.Context) (discovery.Cluster, error) {
	cfg, d := s.config, s.config.Discovery
	self := discovery.Self{Name: cfg.Member.Name, PeerURLs: cfg.Advertise.Peer}
	switch {
	case d.SRVDomain != "":
		return discovery.SRV{Domain: d.SRVDomain, ServiceName: d.SRVName, Token: cfg.Cluster.Token, Resolver: net.DefaultResolver}.Find(ctx, self, s.log)
	case d.Enabled():
		service := discovery.Service{Client: d.Client, Token: d.Token, RequestTimeout: d.RequestTimeout}
		if !d.InsecureTransport {
			source, err := certs.Open(d.TLS, certs.Auto{}, s.log)
			if err != nil {
				return discovery.Cluster{}, err
			}
			defer source.Close()
			service.Client.TLS = source.ClientConfig("")
		}
		return service.Join(ctx, self, s.log)
	}
	return discovery.Cluster{PeerURLs: cfg.Cluster.Initial, Token: cfg.Cluster.Token}, cfg.CheckBootstrap(ctx)
}

// askMembers asks every peer URL at once for its view of the cluster. It returns the views by URL,
// and an error for the URLs that gave none.
func (s *Server) askMembers(ctx context.Context, urls []string, timeout time.Duration) (views map[string]peer.View, failures error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	views = map[string]peer.View{}
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, url := range urls {
		asking.Go(func() {
			view, err := s.ports.peerClient.Members(ctx, url)
			mu.Lock()
			defer mu.Unlock()
			if failures = errors.Join(failures, err); err != nil {
				s.log.Info("failed to get cluster response", "address", url, "error", err)
				return
			}
			if views[url] = view; len(views) == 1 { // one that hangs must not hold up the start for long
				time.AfterFunc(s.config.Cluster.ElectionTimeout, cancel)
			}
		})
	}
	asking.Wait()
	return views, failures
}

// found makes this member a founder, unless its cluster turns out to exist already.
// Silence proves nothing, so the same is checked again whenever a peer is met.
func (s *Server) found(ctx context.Context, dir *datadir.Dir, self membership.Member, founders []membership.Member, otherURLs []string) error {
	if err := s.checkNoBackup(ctx, self, founders, otherURLs); err != nil {
		return err
	}
	views, _ := s.askMembers(ctx, otherURLs, s.config.Cluster.ElectionTimeout) // in a new cluster the others may not be up
	for _, view := range views {
		cluster, ours := clusterOf(founders, view)
		if !ours {
			continue
		}
		if err := s.checkNeverStarted(self, cluster, view); err != nil {
			return err
		}
	}
	if len(founders) == 1 && s.mayHaveLostPeers() {
		if err := s.listenForPeers(ctx, self); err != nil {
			return err
		}
	}
	clusterID, entries := membership.ClusterID(founders), membership.FoundingEntries(founders)
	return dir.Create(datadir.Seed{
		Cluster: clusterID, History: clusterID, Member: self.ID, Term: 1, Commit: raftlog.Index(len(entries)), Entries: entries,
	}, s.log)
}

// mayHaveLostPeers reports whether a member that is alone may be one of a larger cluster, for all that its flags say.
func (s *Server) mayHaveLostPeers() bool { return s.config.Cluster.InitialGiven && !s.options.Embedded }

// clusterOf reports whether a peer is of the cluster that these founders make, and the ID under which to ask
// it for a repair. A cluster that has been restored with the same flags is still asked under its founding ID.
func clusterOf(founders []membership.Member, view peer.View) (_ membership.ID, ours bool) {
	founded := membership.ClusterID(founders)
	if view.Cluster == founded || view.Cluster == membership.RestoredClusterID(founded, view.History) {
		return founded, true
	}
	return view.Cluster, sharesFounder(founders, view)
}

// sharesFounder reports whether a peer's cluster was founded with the same token, if not with the same
// members. A founder's ID comes from its address and the token, and many tools rewrite --initial-cluster as members change.
func sharesFounder(founders []membership.Member, view peer.View) bool {
	return slices.ContainsFunc(view.Members, func(m membership.Member) bool {
		return slices.ContainsFunc(founders, func(founder membership.Member) bool {
			return founder.ID == m.ID || slices.ContainsFunc(m.Succeeds.Former, func(f membership.Former) bool { return f.ID == founder.ID })
		})
	})
}

// checkNeverStarted refuses a member with no files if a peer has a member at its address that has run.
func (s *Server) checkNeverStarted(self membership.Member, cluster membership.ID, view peer.View) error {
	for _, m := range view.Members {
		isSelf := m.ID == self.ID || m.SharesAddress(self)
		if isSelf && (history.HasStarted(view.Members, m.ID) || len(m.Succeeds.Former) > 0) {
			self.ID = m.ID
			return &emptied{history.Unfit(self, history.Emptied), cluster, s.patient(nil).Others(view.Members)}
		}
	}
	return nil
}

// listenForPeers is for a member whose flags say nothing of its cluster. Those of kubeadm's first node
// name only itself, and so do every node's after an upgrade. If it once had peers, they call it ten times a second.
func (s *Server) listenForPeers(ctx context.Context, self membership.Member) error {
	caller, err := s.awaitCaller(ctx)
	if caller.ID == 0 {
		return err
	}
	self.ID = cmp.Or(caller.Wants, self.ID)
	finding := fmt.Sprintf("its data directory is empty, but member %s of cluster %s at %.200q still calls it, "+
		"so it founds no cluster of its own; to found one all the same, stop that cluster and empty the directory again", caller.ID, caller.Cluster, caller.PeerURLs)
	return &emptied{history.Unfit(self, finding), 0, strings.Split(caller.PeerURLs, ",")}
}

// awaitCaller returns the first member to call the peer port within a second, or a zero one.
func (s *Server) awaitCaller(ctx context.Context) (caller peer.Caller, _ error) {
	porter, dismiss, err := s.postPorter()
	if err != nil {
		return caller, err
	}
	defer dismiss()
	select {
	case caller = <-porter.Called():
	case <-time.After(time.Second):
	case <-ctx.Done():
	}
	return caller, ctx.Err()
}

// postPorter opens the peer port for a while, before the member itself does.
func (s *Server) postPorter() (_ *peer.Porter, dismiss func(), _ error) {
	porter := peer.NewPorter()
	_, closer, err := s.listen(s.config.Listen.Peer, s.peerPortOptions(), porter, nil)
	return porter, func() { _ = closer() }, err
}

// otherInitialURLs returns the peer URLs of the other members in --initial-cluster.
func (s *Server) otherInitialURLs() (others []string) {
	for name, urls := range s.config.Cluster.Initial {
		if name != s.config.Member.Name && len(s.config.Cluster.Initial) > 1 {
			others = append(others, urls.StringSlice()...)
		}
	}
	return others
}

func (s *Server) join(ctx context.Context, dir *datadir.Dir, self membership.Member, otherURLs []string, expected int) ([]membership.Member, error) {
	const timeout = 10 * time.Second
	views, err := s.askMembers(ctx, otherURLs, timeout)
	i := slices.IndexFunc(otherURLs, func(url string) bool { return len(views[url].Members) == expected })
	if i < 0 { // none has heard of every member; the first to answer says what is wrong
		i = slices.IndexFunc(otherURLs, func(url string) bool { return views[url].Cluster != 0 })
	}
	if i < 0 {
		// The members in the flags may have been replaced since, by others that call this one.
		if caller, _ := s.awaitCaller(ctx); caller.ID != 0 {
			views, _ := s.askMembers(ctx, strings.Split(caller.PeerURLs, ","), timeout)
			for _, view := range views {
				if err := s.checkNeverStarted(self, 0, view); err != nil {
					return nil, err
				}
			}
		}
		return nil, fmt.Errorf("cannot fetch cluster info from peer urls: %w", cmp.Or(err, errors.New("--initial-cluster names no other member")))
	}
	from, view := otherURLs[i], views[otherURLs[i]]
	if err := s.checkVersionOf(ctx, from, timeout); err != nil {
		return nil, err
	}
	var urls [][]string
	for _, m := range view.Members {
		urls = append(urls, m.PeerURLs)
	}
	switch i, err = config.FindByURLs(ctx, self.PeerURLs, urls); {
	case err != nil:
		return nil, err
	case i < 0:
		if err := s.listenForPeers(ctx, self); errors.Is(err, history.ErrUnfit) { // it is between two IDs
			return nil, err
		}
		return nil, fmt.Errorf("the cluster has no member with the peer URLs %v: run `etcdctl member add` first", self.PeerURLs)
	}
	self.ID = view.Members[i].ID
	for _, other := range views {
		if other.Cluster != view.Cluster {
			continue
		} else if err := s.checkNeverStarted(self, 0, other); err != nil {
			return nil, err
		}
		view.History = cmp.Or(view.History, other.History)
	}
	if len(view.Members) != expected {
		return nil, fmt.Errorf("member count is unequal: the cluster has %d members, and --initial-cluster lists %d", len(view.Members), expected)
	}
	return view.Members, dir.Create(datadir.Seed{Cluster: view.Cluster, History: view.History, Member: self.ID}, s.log)
}

func (s *Server) checkVersionOf(ctx context.Context, peerURL string, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	version, err := s.ports.peerClient.Version(ctx, peerURL)
	if err == nil {
		err = version.Check()
	}
	if err != nil {
		return fmt.Errorf("cannot join the cluster of %s: %w", peerURL, err)
	}
	if etcdversion.Series(etcdversion.Server).LessThan(etcdversion.Series(version.Cluster)) {
		return fmt.Errorf("the cluster's version is %s, and this release speaks up to %s", version.Cluster, etcdversion.Server)
	}
	return nil
}
