//go:build linux

package bench

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/test/harness"
)

// The numbers of RangeResponse.kvs and WatchResponse.events.
const kvsField, eventsField = 2, 11

// pageKeys is the limit with which Kubernetes lists.
const pageKeys = 500

// connections returns four clients a member, for the workload's clients to share.
func connections(c *harness.Cluster) (kvs []pb.KVClient) {
	for range 4 {
		for _, m := range c.Members {
			kvs = append(kvs, pb.NewKVClient(m.Dial()))
		}
	}
	return kvs
}

func puts(_ *testing.B, c *harness.Cluster, _ int) step {
	kvs := connections(c)
	return func(client int) (int, error) {
		_, err := kvs[client%len(kvs)].Put(background, &pb.PutRequest{Key: podKey(rand.IntN(1 << 20)), Value: noise(256)})
		return 1, err
	}
}

func gets(b *testing.B, c *harness.Cluster, _ int) step {
	const stored = 10_000
	loadPods(b, c.Members[0], stored)
	kvs := connections(c)
	return func(client int) (int, error) {
		answer, err := kvs[client%len(kvs)].Range(background, &pb.RangeRequest{Key: podKey(rand.IntN(stored))})
		if err == nil && (len(answer.Kvs) != 1 || len(answer.Kvs[0].Value) != *valueSize) {
			err = fmt.Errorf("a get returned %v", answer)
		}
		return 1, err
	}
}

// updates is the API server's write path: compare-and-swap, with a watch cache that must keep up.
func updates(b *testing.B, c *harness.Cluster, clients int) step {
	const keysPerClient, watchLag = 40, 1000
	kvs, revisions := connections(c), make([]int64, clients*keysPerClient)
	seen := countEvents(b, c.Members[0], 1, &pb.WatchCreateRequest{Key: podsFrom, RangeEnd: podsTo, PrevKv: true})
	var written atomic.Int64
	return func(client int) (int, error) {
		i := client*keysPerClient + rand.IntN(keysPerClient)
		answer, err := kvs[client%len(kvs)].Txn(background, harness.Update(podKey(i), noise(*valueSize), revisions[i]))
		if err != nil {
			return 0, err
		}
		if !answer.Succeeded {
			return 0, fmt.Errorf("an uncontended update failed: %v", answer)
		}
		revisions[i] = answer.Header.Revision
		return 1, seen.await(written.Add(1) - watchLag)
	}
}

// lists pages through every key at one revision, which later writes have already left behind.
func lists(b *testing.B, c *harness.Cluster, clients int) step {
	m := c.Members[0]
	revision := loadPods(b, m, *keys)
	loadPods(b, m, *keys/100)
	conn := m.Dial()
	type cursor struct {
		key  []byte
		left int
	}
	cursors := make([]cursor, clients)
	return func(client int) (int, error) {
		at := &cursors[client]
		if at.left == 0 {
			*at = cursor{podsFrom, *keys}
		}
		page := &tally{field: kvsField}
		request := &pb.RangeRequest{Key: at.key, RangeEnd: podsTo, Limit: pageKeys, Revision: revision}
		err := conn.Invoke(background, pb.KV_Range_FullMethodName, request, page, grpc.ForceCodecV2(tallyCodec{}))
		last, rest := &mvccpb.KeyValue{}, &pb.RangeResponse{}
		if err = errors.Join(err, proto.Unmarshal(page.last, last), proto.Unmarshal(page.rest, rest)); err != nil {
			return 0, err
		}
		if page.count != min(pageKeys, at.left) || rest.Count != int64(at.left) || len(last.Value) != *valueSize || last.ModRevision > revision {
			return 0, fmt.Errorf("a page had %d keys and count %d with %d left", page.count, rest.Count, at.left)
		}
		*at = cursor{append(last.Key, 0), at.left - page.count}
		return page.count, nil
	}
}

// fanOut delivers each put to a thousand watchers on ten connections.
func fanOut(b *testing.B, c *harness.Cluster, _ int) step {
	const streams, watchersPerStream = 10, 100
	m := c.Members[0]
	var seen []*counter
	for range streams {
		seen = append(seen, countEvents(b, m, watchersPerStream, &pb.WatchCreateRequest{Key: podsFrom, RangeEnd: podsTo}))
	}
	var written atomic.Int64
	return func(int) (int, error) {
		if _, err := m.Put(background, &pb.PutRequest{Key: podKey(rand.IntN(1000)), Value: noise(256)}); err != nil {
			return 0, err
		}
		n := written.Add(1)
		for _, s := range seen {
			if err := s.await(n * watchersPerStream); err != nil {
				return 0, err
			}
		}
		return streams * watchersPerStream, nil
	}
}

// A counter counts the events on one watch stream.
type counter struct {
	changed *sync.Cond
	n       int64
	err     error // why the stream ended
}

func (c *counter) await(n int64) error {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	for c.n < n && c.err == nil {
		c.changed.Wait()
	}
	return c.err
}

// countEvents opens n equal watches on a new connection.
func countEvents(b *testing.B, m *harness.Member, n int, r *pb.WatchCreateRequest) *counter {
	stream, err := pb.NewWatchClient(m.Dial()).Watch(background, grpc.ForceCodecV2(tallyCodec{}))
	harness.Check(b, err)
	response := &tally{field: eventsField}
	for range n {
		harness.Check(b, stream.Send(harness.CreateWatch(r)))
		harness.Check(b, stream.RecvMsg(response))
	}
	c := &counter{changed: sync.NewCond(&sync.Mutex{})}
	go func() {
		for err := error(nil); err == nil; c.changed.Broadcast() {
			err = stream.RecvMsg(response)
			c.changed.L.Lock()
			c.n, c.err = c.n+int64(response.count), err
			c.changed.L.Unlock()
		}
	}()
	return c
}
