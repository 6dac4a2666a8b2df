package server

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/replication/history"
	"github.com/plinthdb/plinth/internal/replication/peer"
	"github.com/plinthdb/plinth/internal/server/config"
)

// checkDirectory refuses a data directory that does not go with the flags.
func (s *Server) checkDirectory(ctx context.Context) error {
	err, force := s.compareWithFlags(ctx), s.config.Cluster.ForceNew
	switch {
	case err == nil:
		return nil
	case force && s.replica.ForceIsSpent():
		return fmt.Errorf("%w. Note that %s", err, history.ForceIsSpent)
	}
	return errors.Join(err, s.replica.Refused(force))
}

// compareWithFlags leaves the decision to package history, and asks the network what that needs to
// know. In an ordinary restart that is nothing.
func (s *Server) compareWithFlags(ctx context.Context) error {
	stored := s.replica.Stored()
	flags := history.Flags{
		Self: s.self(), OtherURLs: s.otherInitialURLs(), Force: s.config.Cluster.ForceNew && !s.replica.ForceIsSpent(),
		SameURL: func(a, b string) bool { return a == b },
	}
	if moved, err := history.CheckFlags(stored, flags); !moved && err == nil && !flags.Force {
		return nil // the spellings agree, so no name needs to resolve
	}
	flags.SameURL = func(a, b string) bool { return config.SameURLs(ctx, []string{a}, []string{b}) }
	switch moved, err := history.CheckFlags(stored, flags); {
	case err != nil:
		return err
	case flags.Force:
		return history.CheckForce(stored, flags, slices.Sorted(maps.Keys(s.askStoredMembers(ctx, stored))))
	case moved:
		return s.checkMove(ctx, stored, flags)
	}
	return nil
}

// askStoredMembers returns the views of the members that answer at their stored URLs, as of this cluster.
func (s *Server) askStoredMembers(ctx context.Context, stored history.Stored) map[membership.ID]peer.View {
	var urls []string
	for _, m := range stored.Members.Members {
		urls = append(urls, m.PeerURLs...)
	}
	views, _ := s.askMembers(ctx, urls, s.config.Cluster.ElectionTimeout)
	answers := map[membership.ID]peer.View{}
	for _, m := range stored.Members.Members {
		for _, url := range m.PeerURLs {
			if views[url].Cluster == s.replica.ClusterID() {
				answers[m.ID] = views[url]
			}
		}
	}
	return answers
}

func (s *Server) checkMove(ctx context.Context, stored history.Stored, flags history.Flags) error {
	porter, dismiss, err := s.postPorter()
	if err != nil {
		return err
	}
	defer dismiss()
	var found history.Whereabouts
	for id, view := range s.askStoredMembers(ctx, stored) {
		found.Original = found.Original || id == stored.ID
		listed, _ := membership.Membership{Members: slices.SortedFunc(slices.Values(view.Members), membership.CompareIDs)}.Member(stored.ID)
		found.Listed = append(found.Listed, listed.PeerURLs...)
	}
	self, _ := stored.Members.Member(stored.ID)
	for _, url := range self.PeerURLs {
		attempt, cancel := context.WithTimeout(ctx, s.config.Cluster.ElectionTimeout)
		found.Here = found.Here || porter.AnswersAt(attempt, s.ports.peerClient, url)
		cancel()
	}
	if err := history.CheckMove(stored, flags, found); err != nil {
		return err
	}
	s.log.Warn("this member's stored peer URLs are not those in its flags; if it has moved, make sure that `etcdctl member list` shows the new ones",
		"stored-peer-urls", self.PeerURLs, "initial-advertise-peer-urls", flags.Self.PeerURLs)
	return nil
}
