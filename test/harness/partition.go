package harness

import (
	"net"
	"regexp"
	"strconv"
	"sync"
	"testing"
)

// A partition is the TCP proxies in front of a cluster's peer ports. Like a broken network, and unlike
// a dead process, it closes nothing: bytes wait, and arrive late once it heals.
type partition struct {
	mu         sync.Mutex
	changed    *sync.Cond
	isolated   *Member // nil when whole
	isolatedID uint64
}

// A link is one connection between peers.
type link struct {
	to *Member
	// from is the caller's member ID, or 0 until a request has named it: on loopback, all callers have
	// one address. Guarded by partition.mu.
	from uint64
}

var senderHeader = regexp.MustCompile(`(?i)\r\nX-Server-From: *([0-9a-f]+)\r\n`)

func newPartition() *partition {
	p := &partition{}
	p.changed = sync.NewCond(&p.mu)
	return p
}

func (p *partition) set(m *Member, id uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.isolated, p.isolatedID = m, id
	p.changed.Broadcast()
}

func (p *partition) heal() { p.set(nil, 0) }

// proxy returns an address that leads to target, where the member `to` listens.
func (p *partition) proxy(t testing.TB, to *Member, target string) string {
	listener, err := net.Listen("tcp", FreeAddr(t))
	Check(t, err)
	t.Cleanup(func() {
		_ = listener.Close()
		p.heal() // the connections then end with their members
	})
	go func() {
		for {
			caller, err := listener.Accept()
			if err != nil {
				return
			}
			callee, err := net.Dial("tcp", target)
			if err != nil {
				_ = caller.Close()
				continue
			}
			l := &link{to: to}
			go p.pump(l, callee, caller)
			go p.pump(l, caller, callee)
		}
	}()
	return listener.Addr().String()
}

func (p *partition) pump(l *link, dst, src net.Conn) {
	defer func() { _, _ = dst.Close(), src.Close() }()
	buffer := make([]byte, 32<<10)
	for {
		n, readErr := src.Read(buffer)
		p.admit(l, buffer[:n])
		if _, err := dst.Write(buffer[:n]); err != nil || readErr != nil {
			return
		}
	}
}

// admit returns once data may pass. A caller that has not named itself may be the isolated member, so it waits too.
func (p *partition) admit(l *link, data []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.from == 0 {
		if match := senderHeader.FindSubmatch(data); match != nil {
			l.from, _ = strconv.ParseUint(string(match[1]), 16, 64)
		}
	}
	for p.isolated != nil && (l.to == p.isolated || l.from == p.isolatedID || l.from == 0) {
		p.changed.Wait()
	}
}
