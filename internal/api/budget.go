package api

import (
	"context"
	"net"
	"runtime"
	"sync"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/peer"
)

// A responseBudget bounds the memory of large responses, from when they are made until their
// clients have taken them. One connection may hold a quarter of it, or one response of any size
// at the price of half, so a client that stops reading cannot shut out the others.
type responseBudget struct {
	limit int64

	mu           sync.Mutex
	held         int64
	byConnection map[net.Addr]int64
}

func newResponseBudget(limit int64) *responseBudget {
	return &responseBudget{limit: limit, byConnection: map[net.Addr]int64{}}
}

// charge counts m against the budget, or refuses it. The answer to a write that has taken effect is never refused.
func (b *responseBudget) charge(ctx context.Context, m *message, tookEffect bool) error {
	if m.size <= smallBytes {
		return nil
	}
	var connection net.Addr
	if p, ok := peer.FromContext(ctx); ok {
		connection = p.Addr
	}
	cost := min(int64(m.held), b.limit/2)
	b.mu.Lock()
	defer b.mu.Unlock()
	if own := b.byConnection[connection]; !tookEffect && (b.held+cost > b.limit || own > 0 && own+cost > b.limit/4) {
		return rpctypes.ErrGRPCRequestTooManyRequests
	}
	b.held, b.byConnection[connection] = b.held+cost, b.byConnection[connection]+cost
	m.whenSent(sync.OnceFunc(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.held -= cost
		if b.byConnection[connection] -= cost; b.byConnection[connection] == 0 {
			delete(b.byConnection, connection)
		}
	}))
	return nil
}

// whenSent calls done, perhaps twice, once gRPC has no more use for the message. The only sign
// of that is that it gives a buffer back to its pool, so the last byte is moved into such a buffer.
func (m *message) whenSent(done func()) {
	const pooledBytesMin = 1<<10 + 1 // gRPC does not pool smaller buffers
	last := m.pieces[len(m.pieces)-1].ReadOnlyData()
	end := append(make([]byte, 0, pooledBytesMin), last[len(last)-1])
	m.pieces[len(m.pieces)-1] = mem.SliceBuffer(last[:len(last)-1])
	m.pieces = append(m.pieces, mem.NewBuffer(&end, sentHook(done)))
	runtime.AddCleanup(&end, func(done func()) { done() }, done) // a connection that breaks just drops its buffers
}

type sentHook func()

func (sentHook) Get(length int) *[]byte { return new(make([]byte, length)) }

func (done sentHook) Put(*[]byte) { done() }
