package server

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func (m *member) expectRefusal(want string) {
	m.t.Helper()
	if err := m.open(); err == nil || !strings.Contains(err.Error(), want) {
		m.t.Fatalf("got %v, want a refusal that says %q", err, want)
	}
}

func (m *member) files(pattern string) []string {
	m.t.Helper()
	paths, _ := filepath.Glob(filepath.Join(m.dir, pattern))
	if len(paths) == 0 {
		m.t.Fatalf("no file matches %s", pattern)
	}
	return paths
}

// hide moves a file away until undo.
func (m *member) hide(path string) (undo func()) {
	hidden := filepath.Join(m.t.TempDir(), "hidden")
	check(m.t, os.Rename(path, hidden))
	return func() { check(m.t, os.Rename(hidden, path)) }
}

func (m *member) refuseWrites(errno syscall.Errno) (undo func()) {
	m.disk.refusal = &fs.PathError{Op: "open", Path: m.dir, Err: errno}
	return func() { m.disk.refusal = nil }
}

func (m *member) addFlags(flags ...string) (undo func()) {
	before := m.flags
	m.flags = append(before[:len(before):len(before)], flags...)
	return func() { m.flags = before }
}

func TestMistakeIsExplainedAndLosesNothing(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		make func(*member) (undo func())
		want string
	}{
		"the last segment deleted": {func(m *member) func() {
			segments := m.files("plinth/log/*.log")
			return m.hide(segments[len(segments)-1])
		}, "restore a snapshot"},
		"a state file deleted":       {func(m *member) func() { return m.hide(m.files("plinth/state-1/*.sst")[0]) }, "restore a snapshot"},
		"the state deleted":          {func(m *member) func() { return m.hide(m.files("plinth/state-1")[0]) }, "restore a snapshot"},
		"everything deleted":         {func(m *member) func() { return m.hide(m.files("plinth")[0]) }, "restore a snapshot"},
		"member deleted":             {func(m *member) func() { return m.hide(m.files("member")[0]) }, "to keep the state"},
		"a read-only directory":      {func(m *member) func() { return m.refuseWrites(syscall.EROFS) }, "read-write"},
		"a disk with no room at all": {func(m *member) func() { return m.refuseWrites(syscall.ENOSPC) }, "free some space"},
		"a wrong owner":              {func(m *member) func() { return m.refuseWrites(syscall.EACCES) }, "check their owner"},
		"another --wal-dir":          {func(m *member) func() { return m.addFlags("--wal-dir=" + m.t.TempDir()) }, "--wal-dir must be"},
		"a newer format": {func(m *member) func() {
			path := m.files("plinth/identity")[0]
			undo := m.hide(path)
			check(m.t, os.WriteFile(path, []byte(`{"format": 99}`), 0o600))
			return undo
		}, "run a newer Plinth"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := startOne(t)
			m.load("k", 4, 500<<10) // two segments
			m.stop()
			undo := c.make(m)
			m.expectRefusal(c.want)
			undo()
			m.start()
			m.expect(countAll, "count:4")
		})
	}
}

func TestTwoMembersOnOneDirectory(t *testing.T) {
	t.Parallel()
	first, second := startOne(t), newCluster(t, 1)[0]
	second.dir = first.dir
	second.expectRefusal("another process is using")
	first.must(`Put key:"k"`)
}

func TestAnotherMembersDirectory(t *testing.T) {
	all, _, followers := startThree(t)
	expectSameData(all)
	a, b := followers[0], followers[1]
	a.stop()
	b.stop()
	own := a.dir
	a.dir = b.dir
	a.expectRefusal("belongs to another member")

	stranger := newCluster(t, 4)[3]
	stranger.dir = b.dir
	stranger.expectRefusal("belongs to another member")

	a.dir = own
	startAll(followers)
	b.must(`Put key:"k"`)
	expectSameData(all)
}

func TestEmptiedMemberDoesNotFoundItsClusterAgain(t *testing.T) {
	_, leader, followers := startThree(t, byHand)
	leader.must(`Put key:"k"`)
	followers[1].must(`Range key:"k"`)
	followers[0].stop()
	check(t, os.RemoveAll(followers[0].dir))
	followers[0].addFlags(unhurried)
	followers[0].expectRefusal("has already been bootstrapped")
}

// copyLive goes on, as cp does, past a file that is removed before its turn.
func copyLive(to, from string) error {
	return fs.WalkDir(os.DirFS(from), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			return os.MkdirAll(filepath.Join(to, name), 0o700)
		}
		var data []byte
		if err == nil {
			data, err = os.ReadFile(filepath.Join(from, name))
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(to, name), data, 0o600)
	})
}

func TestCopyOfALiveDirectoryIsWholeOrRefused(t *testing.T) {
	t.Parallel()
	m := startOne(t, "--snapshot-count=20")
	const busyRounds, roundsMax = 3, 10
	for round, opened := 0, 0; round < busyRounds || opened == 0; round++ {
		if round == roundsMax {
			t.Fatal("every copy was refused")
		}
		before, written := m.replica.KV.View().Keys(), make(chan error, 1)
		go func() {
			var err error
			for i := int64(0); i < 60 && err == nil; i++ {
				err = m.put(fmt.Sprintf("k%04d", before+i), 10<<10)
			}
			written <- err
		}()
		eventually(t, "the writes to begin", func() bool { return m.replica.KV.View().Keys() > before+10 })
		clone := newCluster(t, 1)[0]
		if round >= busyRounds { // all so far were refused, so copy at a quieter moment
			eventually(t, "the writes to end", func() bool { return len(written) > 0 })
		}
		check(t, errors.Join(copyLive(clone.dir, m.dir), <-written))
		if err := clone.open(); err != nil {
			if !strings.Contains(err.Error(), "restore a snapshot") {
				t.Fatal(err)
			}
			continue
		}
		opened++
		clone.awaitReady()
		view := clone.replica.KV.View()
		original, err := m.replica.KV.Hash(view.Rev)
		check(t, err)
		clone.expect("HashKV", fmt.Sprint("hash:", original.Sum))
		if view.Keys() < before {
			t.Fatalf("the copy has %d of the %d keys that were there before it began", view.Keys(), before)
		}
		clone.stop()
	}
}

func TestExpiredCertificateIsNamed(t *testing.T) {
	t.Parallel()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	template := &x509.Certificate{NotBefore: time.Now().Add(-48 * time.Hour), NotAfter: time.Now().Add(-time.Hour)}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, &key.PublicKey, key)
	check(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	check(t, err)
	path := filepath.Join(t.TempDir(), "old.pem")
	both := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})...)
	check(t, os.WriteFile(path, both, 0o600))

	m := newCluster(t, 1, "--cert-file="+path, "--key-file="+path, "--listen-client-urls=https://127.0.0.1:0")[0]
	for line := range strings.Lines(fmt.Sprintln(m.open()) + m.logged.String()) {
		if strings.Contains(line, "expired") && strings.Contains(line, path) {
			return
		}
	}
	t.Fatal("nothing says that the certificate has expired")
}
