package harness

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
)

// A Process is a program that runs in the background until it is killed or its test ends.
type Process struct {
	t      testing.TB
	cmd    *exec.Cmd
	exited chan struct{}
}

// NewLog returns the path of a new log file. If the test fails, the end of the file is printed;
// with go test -artifacts, all of it is kept.
func NewLog(t testing.TB, name string) string {
	t.Helper()
	file, err := os.CreateTemp(t.ArtifactDir(), name+"-*.log")
	Check(t, err)
	Check(t, file.Close())
	t.Cleanup(func() {
		if !t.Failed() {
			return
		}
		if log, err := os.ReadFile(file.Name()); err == nil {
			t.Logf("the end of %s:\n%s", filepath.Base(file.Name()), log[max(0, len(log)-3000):])
		}
	})
	return file.Name()
}

// Spawn starts a program with its output appended to the file at logPath.
func Spawn(t testing.TB, logPath, program string, args ...string) *Process {
	t.Helper()
	log, err := os.OpenFile(logPath, os.O_APPEND|os.O_WRONLY, 0)
	Check(t, err)
	p := &Process{t: t, cmd: exec.Command(program, args...), exited: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr, p.cmd.SysProcAttr = log, log, dieWithParent()
	Check(t, errors.Join(p.cmd.Start(), log.Close()))
	go func() {
		_ = p.cmd.Wait() // the outcome is in ProcessState
		close(p.exited)
	}()
	t.Cleanup(p.Kill)
	return p
}

// PID returns the process's ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal sends s, unless the process has ended.
func (p *Process) Signal(s syscall.Signal) { _ = p.cmd.Process.Signal(s) }

// Kill is kill -9. It returns once the process is gone.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.exited
}

// Stop sends SIGTERM and waits for the process to end.
func (p *Process) Stop() {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	select {
	case <-p.exited:
	case <-Within(Patience).Done():
		p.t.Fatalf("%s did not stop on SIGTERM", p.cmd.Path)
	}
}

// Exited returns nil while the process runs, and then how it ended.
func (p *Process) Exited() error {
	select {
	case <-p.exited:
		return fmt.Errorf("%s ended: %v", p.cmd.Path, p.cmd.ProcessState)
	default:
		return nil
	}
}

var takenAddrs sync.Map

// FreeAddr returns an unused loopback address. Its port lies below the range from which the kernel
// picks, so that a restarted process finds it still free.
func FreeAddr(t testing.TB) string {
	t.Helper()
	for range 1000 {
		addr := fmt.Sprint("127.0.0.1:", 20000+rand.IntN(10000))
		if _, taken := takenAddrs.LoadOrStore(addr, true); taken {
			continue
		}
		if l, err := net.Listen("tcp", addr); err == nil {
			Check(t, l.Close())
			return addr
		}
	}
	t.Fatal("found no free port on 127.0.0.1")
	return ""
}
