package machine

import (
	"encoding/json"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/format/schema"
)

// A Cluster is the membership, version and alarms at one moment. Once published it never changes.
//
// The applier changes a clone and then publishes that, so any goroutine reads one without a lock.
// Raft's configuration is derived from its members, and is stored nowhere else. A member's learner
// mark must therefore change only with the entries that change its role in Raft.
type Cluster struct {
	membership.Membership
	Version   string // such as 3.7.0; empty until the first leader has set it
	Downgrade Downgrade
	Alarms    []*pb.AlarmMember
}

// Downgrade is etcd's record of a downgrade under way.
type Downgrade struct {
	TargetVersion string `json:"target-version"`
	Enabled       bool   `json:"enabled"`
}

func (c *Cluster) clone() *Cluster {
	members := membership.Membership{Members: slices.Clone(c.Members), Removed: slices.Clone(c.Removed), Vacancies: slices.Clone(c.Vacancies)}
	return &Cluster{members, c.Version, c.Downgrade, slices.Clone(c.Alarms)}
}

// Alarmed reports whether any member has raised an alarm of this kind.
func (c *Cluster) Alarmed(kind pb.AlarmType) bool {
	return slices.ContainsFunc(c.Alarms, func(a *pb.AlarmMember) bool { return a.Alarm == kind })
}

// AlarmsOf returns the alarms of one kind, or all of them for AlarmType_NONE.
func (c *Cluster) AlarmsOf(kind pb.AlarmType) []*pb.AlarmMember {
	return slices.DeleteFunc(slices.Clone(c.Alarms), func(a *pb.AlarmMember) bool { return kind != pb.AlarmType_NONE && a.Alarm != kind })
}

// add loads a row, if it is of one of the cluster's buckets.
func (c *Cluster) add(row schema.Row) (err error) {
	switch {
	case row.Bucket == schema.BucketAlarm:
		alarm := &pb.AlarmMember{}
		err = proto.Unmarshal(row.Key, alarm)
		c.Alarms = append(c.Alarms, alarm)
	case row.Bucket == schema.BucketCluster && string(row.Key) == schema.ClusterVersion:
		c.Version = string(row.Value)
	case row.Bucket == schema.BucketCluster && string(row.Key) == schema.ClusterDowngrade:
		err = json.Unmarshal(row.Value, &c.Downgrade)
	default:
		err = c.Load(row)
	}
	return err
}

func (c *Cluster) save(m membership.Member, edits *schema.Edits) {
	c.Set(m)
	*edits = append(*edits, m.Row())
}

func (c *Cluster) applyAlarm(r *pb.AlarmRequest, edits *schema.Edits) []*pb.AlarmMember {
	alarm := &pb.AlarmMember{MemberID: r.MemberID, Alarm: r.Alarm}
	key, _ := proto.Marshal(alarm) // two integers always encode
	i := slices.IndexFunc(c.Alarms, func(a *pb.AlarmMember) bool { return a.MemberID == r.MemberID && a.Alarm == r.Alarm })
	switch {
	case r.Action == pb.AlarmRequest_GET:
		return c.AlarmsOf(r.Alarm)
	case r.Action == pb.AlarmRequest_ACTIVATE && r.Alarm != pb.AlarmType_NONE:
		if i < 0 {
			c.Alarms = append(c.Alarms, alarm)
			edits.Put(schema.BucketAlarm, key, nil)
		}
	case r.Action == pb.AlarmRequest_DEACTIVATE && i >= 0:
		c.Alarms = slices.Delete(c.Alarms, i, i+1)
		edits.Remove(schema.BucketAlarm, key)
	default:
		return nil
	}
	return []*pb.AlarmMember{alarm}
}

func (c *Cluster) applySetting(r *pb.InternalRaftRequest, edits *schema.Edits) {
	switch {
	case r.ClusterVersionSet != nil:
		c.Version = r.ClusterVersionSet.Ver
		edits.Put(schema.BucketCluster, []byte(schema.ClusterVersion), []byte(c.Version))
	case r.ClusterMemberAttrSet != nil:
		if m, found := c.Member(membership.ID(r.ClusterMemberAttrSet.Member_ID)); found {
			attributes := r.ClusterMemberAttrSet.MemberAttributes
			m.Name, m.ClientURLs = attributes.GetName(), attributes.GetClientUrls()
			c.save(m, edits)
		}
	case r.DowngradeInfoSet != nil:
		c.Downgrade = Downgrade{}
		if r.DowngradeInfoSet.Enabled {
			c.Downgrade = Downgrade{r.DowngradeInfoSet.Ver, true}
		}
		value, _ := json.Marshal(c.Downgrade) // a string and a boolean always encode
		edits.Put(schema.BucketCluster, []byte(schema.ClusterDowngrade), value)
	}
}

// applyConfChange applies a change of membership. One that is refused changes nothing, in Raft either.
func (m *Machine) applyConfChange(data []byte, b *Batch) Outcome {
	change := &raftpb.ConfChange{}
	if proto.Unmarshal(data, change) != nil {
		return Outcome{}
	}
	cluster := m.Cluster().clone()
	err := cluster.change(change, m.config.LearnersMax, &b.Edits)
	m.reviewChange(change, err)
	if err != nil {
		return Outcome{RequestID: change.GetId(), Err: err}
	}
	m.cluster.Store(cluster)
	b.ConfChanges = append(b.ConfChanges, ConfChange{m.applied.Index, change})
	return Outcome{RequestID: change.GetId(), Cluster: cluster}
}

func (c *Cluster) change(change *raftpb.ConfChange, learnersMax int, edits *schema.Edits) error {
	id, kind := membership.ID(change.GetNodeId()), change.GetType()
	var wanted membership.MemberChange
	if kind != raftpb.ConfChangeRemoveNode {
		err := json.Unmarshal(change.Context, &wanted)
		if namesIt := id != 0 && wanted.ID == id; err != nil || !namesIt {
			return rpctypes.ErrGRPCMemberBadURLs
		}
	}
	member, exists := c.Member(id)
	adds := !wanted.IsPromote && (kind == raftpb.ConfChangeAddNode || kind == raftpb.ConfChangeAddLearnerNode)
	switch {
	case slices.Contains(c.Removed, id), !adds && !exists:
		return rpctypes.ErrGRPCMemberNotFound
	case adds && exists:
		return rpctypes.ErrGRPCMemberExist
	case kind == raftpb.ConfChangeRemoveNode:
		return c.remove(member, change.Context, edits)
	case wanted.IsPromote && kind == raftpb.ConfChangeAddNode:
		if !member.IsLearner {
			return rpctypes.ErrGRPCMemberNotLearner
		}
		member = member.WithRole(false)
	case c.usesAnyOf(wanted.PeerURLs, id):
		return rpctypes.ErrGRPCPeerURLExist
	case kind == raftpb.ConfChangeUpdateNode:
		member.PeerURLs, member.MarkLost = wanted.PeerURLs, member.IsLearner && !wanted.IsLearner
	case !adds:
		return rpctypes.ErrGRPCMemberBadURLs
	case kind == raftpb.ConfChangeAddLearnerNode && len(c.ConfState().Learners) >= learnersMax:
		return rpctypes.ErrGRPCTooManyLearners
	default:
		member = wanted.Member
		member.IsLearner = kind == raftpb.ConfChangeAddLearnerNode
		c.fillVacancies(member, edits)
	}
	c.save(member, edits)
	return nil
}

func (c *Cluster) remove(m membership.Member, context []byte, edits *schema.Edits) error {
	if !m.IsLearner && len(c.ConfState().Voters) == 1 {
		return rpctypes.ErrGRPCMemberNotEnoughStarted // Raft cannot be left with no voter
	}
	c.Members = slices.DeleteFunc(c.Members, func(other membership.Member) bool { return other.ID == m.ID })
	c.Removed = append(c.Removed, m.ID)
	edits.Remove(schema.BucketMembers, []byte(m.ID.String()))
	row := membership.RemovedRow(m.ID)
	var wanted membership.MemberChange
	if json.Unmarshal(context, &wanted) == nil && wanted.Vacancy != nil && wanted.Vacancy.IsOf(m.ID) {
		c.Vacancies, row = append(c.Vacancies, *wanted.Vacancy), wanted.Vacancy.Row()
	}
	*edits = append(*edits, row)
	return nil
}

// fillVacancies drops the vacancy that a new member succeeds to. An operator who adds one has gone
// by a list that shows no vacancies, so that ends them all.
func (c *Cluster) fillVacancies(added membership.Member, edits *schema.Edits) {
	c.Vacancies = slices.DeleteFunc(c.Vacancies, func(v membership.Vacancy) bool {
		filled := len(added.Succeeds.Former) == 0 || added.Succeeds.Had(v.Last().ID)
		if filled {
			*edits = append(*edits, membership.RemovedRow(v.Last().ID))
		}
		return filled
	})
}

// usesAnyOf reports whether a member other than except has one of the peer URLs.
func (c *Cluster) usesAnyOf(urls []string, except membership.ID) bool {
	return slices.ContainsFunc(c.Members, func(m membership.Member) bool {
		return m.ID != except && slices.ContainsFunc(m.PeerURLs, func(u string) bool { return slices.Contains(urls, u) })
	})
}
