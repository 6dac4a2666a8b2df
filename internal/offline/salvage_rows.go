package offline

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/pb/leasepb"
	"github.com/plinthdb/plinth/internal/format/schema"
	"github.com/plinthdb/plinth/internal/state/machine"
)

// standInTTL is for a lease that is lost while its keys are not, which would otherwise never go.
// It leaves their owner time to renew it.
const standInTTL = time.Hour

var errNothingSure = errors.New("no key is sure to be current")

// vouched yields the rows of the snapshot, and lists the keys that are lost or doubtful.
func (s *salvage) vouched(m *machine.Machine) schema.Rows {
	return func(yield func(schema.Row, error) bool) {
		missingLeases, kept := map[int64]struct{}{}, 0
		for row, err := range s.state.Rows() {
			keep := !s.options.DropAuth || row.Bucket < schema.BucketAuth || row.Bucket > schema.BucketAuthRoles
			if at, _ := keyspace.ParseRevisionKey(row.Key); row.Bucket == schema.BucketKey && !at.Tombstone && len(row.Value) > 0 {
				kv, _ := keyspace.ParseKeyValue(row.Value) // the backend has parsed both
				if keep, err = s.judge(kv); keep {
					kept++
				}
				if keep && s.trust != exact && kv.Lease != 0 && !m.Leases.Exists(kv.Lease) {
					missingLeases[kv.Lease] = struct{}{}
				}
			}
			if (keep || err != nil) && !yield(row, err) || err != nil {
				return
			}
		}
		if err := s.listUnseen(kept); err != nil {
			yield(schema.Row{}, err)
			return
		}
		for _, id := range slices.Sorted(maps.Keys(missingLeases)) {
			s.lose("Lost leases that have keys are granted again, for %d seconds each: %d.", int64(standInTTL.Seconds()), len(missingLeases))
			value, err := proto.Marshal(&leasepb.Lease{ID: id, TTL: int64(standInTTL.Seconds())})
			if !yield(schema.Row{Bucket: schema.BucketLease, Key: schema.Uint64(uint64(id)), Value: value}, err) {
				return
			}
		}
	}
}

// judge is given each version that is left. If any key is lost or doubtful, those are only the newest.
func (s *salvage) judge(kv keyspace.KeyValue) (keep bool, _ error) {
	doubtful := s.doubts.cover(kv)
	delete(s.doubts.keys, string(kv.Key))
	switch {
	case s.lost.current(string(kv.Key)):
		s.result.Lost++
		return false, s.options.Listed(Lost, kv.Key)
	case doubtful:
		s.result.Doubtful++
		return s.options.KeepDoubtful, s.options.Listed(Doubtful, kv.Key)
	}
	return true, nil
}

// listUnseen lists the keys that only a write in doubt has made.
func (s *salvage) listUnseen(kept int) error {
	for _, key := range slices.Sorted(maps.Keys(s.doubts.keys)) {
		if s.doubts.keys[key].put {
			s.result.Lost++
			if err := s.options.Listed(Lost, []byte(key)); err != nil {
				return err
			}
		}
	}
	switch {
	case kept > 0 || s.result.Lost+s.result.Doubtful == 0 && s.doubts.all == 0:
		return nil
	case s.result.Doubtful > 0:
		return fmt.Errorf("%w: pass --keep-doubtful for a snapshot with the last known values", errNothingSure)
	}
	return errNothingSure
}
