package kubeadm

import (
	"bufio"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/plinthdb/plinth/test/harness"
)

// patience bounds each command. Emulation makes the guest tens of times slower than its host.
const patience = 15 * time.Minute

// A guest is the virtual machine, which takes commands on a serial port.
type guest struct {
	t       *testing.T
	base    string // the folder that guest/build made
	dir     string // this run's disk and sockets
	console string // the log of the present boot
	qemu    *harness.Process
	agent   net.Conn
	answers *bufio.Reader
}

// newGuest prepares a guest whose second drive is a tar file of the release and of testdata.
func newGuest(t *testing.T, dir string) *guest {
	g := &guest{t: t, dir: dir, base: strings.TrimSpace(harness.Run(t, "guest/build"))}
	// The version is that of the manual's examples, so that they run as written.
	harness.Run(t, "env", "VERSION=v0.1.0", "PLATFORMS=linux/amd64", "DIST="+g.path("dist"),
		"sh", "-c", "../../packaging/release image && ../../packaging/release dist")
	harness.Run(t, "tar", "-cf", g.path("files.tar"), "testdata", "-C", dir, "dist")
	return g
}

func (g *guest) path(name string) string { return filepath.Join(g.dir, name) }

// start boots a fresh disk, which leaves the cached one as it is.
func (g *guest) start() {
	harness.Run(g.t, "qemu-img", "create", "-f", "qcow2", "-F", "qcow2", "-b", filepath.Join(g.base, "disk.qcow2"), g.path("disk.qcow2"))
	g.boot()
}

// boot returns once the guest takes commands.
func (g *guest) boot(args ...string) {
	socket := func(name string) string { return "unix:" + g.path(name) + ",server=on,wait=off" }
	g.console = harness.NewLog(g.t, "console")
	g.qemu = harness.Spawn(g.t, g.console, "env", append([]string{
		"KERNEL_ARGS=systemd.debug_shell=ttyS2", "guest/boot", g.base, g.path("disk.qcow2"),
		"-drive", "file=" + g.path("files.tar") + ",format=raw,if=virtio,readonly=on",
		"-serial", socket("agent"), "-serial", socket("shell"), "-monitor", socket("monitor"),
	}, args...)...)
	g.agent = g.dial("agent")
	g.answers = bufio.NewReader(g.agent)
	// What is sent before the agent has opened its port is lost.
	for began := time.Now(); ; {
		_, err := g.try("true", time.Second)
		if err == nil {
			return
		}
		harness.Check(g.t, g.qemu.Exited())
		if time.Since(began) > patience {
			g.t.Fatalf("the guest did not boot: %v", err)
		}
	}
}

func (g *guest) dial(socket string) (conn net.Conn) {
	harness.Eventually(g.t, "QEMU's "+socket, func() (err error) {
		harness.Check(g.t, g.qemu.Exited())
		conn, err = net.Dial("unix", g.path(socket))
		return err
	})
	g.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// cutPower loses all that the guest has not yet handed to its drive.
func (g *guest) cutPower() { g.qemu.Kill() }

// save keeps the running machine in its disk, for resume.
func (g *guest) save(name string) {
	monitor := g.dial("monitor")
	harness.Check(g.t, monitor.SetDeadline(time.Now().Add(patience)))
	_, err := fmt.Fprintf(monitor, "savevm %s\ninfo status\n", name)
	harness.Check(g.t, err)
	lines := bufio.NewScanner(monitor)
	for lines.Scan() && !strings.HasPrefix(lines.Text(), "VM status") {
		if strings.HasPrefix(lines.Text(), "Error") {
			g.t.Fatalf("saving the guest: %s", lines.Text())
		}
	}
	harness.Check(g.t, errors.Join(lines.Err(), monitor.Close()))
}

func (g *guest) resume(name string) { g.boot("-loadvm", name) }

// run runs the lines in bash as root, and returns their output. The first that fails ends the test.
func (g *guest) run(lines ...string) string {
	g.t.Helper()
	script := strings.Join(lines, "\n")
	out, err := g.try(script, patience)
	if err != nil {
		g.t.Fatalf("%s\n%s\n%v", script, out, err)
	}
	return out
}

// expect requires that the lines print want.
func (g *guest) expect(want string, lines ...string) {
	g.t.Helper()
	if got := g.run(lines...); got != want {
		g.t.Fatalf("%s\nprinted %q, want %q", strings.Join(lines, "\n"), got, want)
	}
}

// await repeats the lines until all succeed, and returns what they printed then.
func (g *guest) await(lines ...string) string {
	g.t.Helper()
	script := strings.Join(lines, "\n")
	for began := time.Now(); ; time.Sleep(3 * time.Second) {
		out, err := g.try(script, patience)
		if err == nil {
			return out
		}
		if time.Since(began) > patience/2 {
			g.t.Fatalf("gave up waiting for:\n%s\n%s\n%v", script, out, err)
		}
	}
}

// try speaks the protocol of guest/root/usr/local/sbin/agent.
func (g *guest) try(script string, limit time.Duration) (string, error) {
	id := fmt.Sprint(time.Now().UnixNano())
	if err := g.agent.SetDeadline(time.Now().Add(limit + 10*time.Second)); err != nil {
		return "", err
	}
	if _, err := fmt.Fprintln(g.agent, id, int(limit.Seconds()), base64.StdEncoding.EncodeToString([]byte(script))); err != nil {
		return "", err
	}
	for {
		line, err := g.answers.ReadString('\n')
		if err != nil {
			return "", err
		}
		fields := strings.Split(strings.TrimSuffix(line, "\n"), " ")
		if len(fields) != 4 || fields[0] != id {
			continue // an echo, or the answer to a command that was given up
		}
		stdout, outErr := base64.StdEncoding.DecodeString(fields[2])
		stderr, errErr := base64.StdEncoding.DecodeString(fields[3])
		if err = errors.Join(outErr, errErr); err == nil && fields[1] != "0" {
			err = fmt.Errorf("exit status %s: %s", fields[1], stderr)
		}
		return strings.TrimSpace(string(stdout)), err
	}
}

// printed returns what the guest has written to its console since it booted.
func (g *guest) printed() string {
	text, err := os.ReadFile(g.console)
	harness.Check(g.t, err)
	return string(text)
}
