// Package harness runs etcd-compatible servers as real processes on loopback, and ends them with the test.
// It knows only etcd's flags and wire protocol, so any member may be Plinth or etcd.
package harness

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// checkout is the root of the repository, as seen from the folder in which go test runs a package.
const checkout = "../.."

var server = sync.OnceValues(func() (string, error) {
	if binary := os.Getenv("PLINTH_BIN"); binary != "" {
		return exec.LookPath(binary)
	}
	if _, err := output("make", "-C", checkout, "build"); err != nil {
		return "", err
	}
	return filepath.Abs(filepath.Join(checkout, "bin", "plinth"))
})

// Server returns the binary under test: the one that PLINTH_BIN names, or else a fresh build of Plinth.
func Server(t testing.TB) string {
	t.Helper()
	binary, err := server()
	Check(t, err)
	return binary
}

// Peer returns the path of an outside program, such as "etcd-3.7", which it installs on first use.
func Peer(t testing.TB, name string) string {
	t.Helper()
	return filepath.Join(strings.TrimSpace(Run(t, filepath.Join(checkout, "test", "scripts", "peers"), name)), name)
}

// Run runs a program to its end, which must be a good one, and returns its standard output.
func Run(t testing.TB, program string, args ...string) string {
	t.Helper()
	out, err := output(program, args...)
	Check(t, err)
	return out
}

func output(program string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.Command(program, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%v: %w\n%s%s", cmd, err, out, &stderr)
	}
	return string(out), nil
}
