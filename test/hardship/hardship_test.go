//go:build linux

// Package hardship puts one real process under greedy clients, a full disk, too little memory,
// an unread log and damaged files.
package hardship

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/test/harness"
)

var everything = &pb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l")}

func key(i int) []byte { return fmt.Appendf(nil, "k%07d", i) }

func value(i, size int) []byte {
	v := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(i), byte(i >> 8), byte(i >> 16)}).Read(v)
	return v
}

// through returns a member whose process is the server, started by a shell after the given commands.
func through(t *testing.T, launcher, commands string, flags ...string) *harness.Member {
	script := filepath.Join(t.TempDir(), "start")
	text := fmt.Sprintf("#!/bin/sh\nexec %s sh -ec '%s\nexec \"$0\" \"$@\"' %q \"$@\"\n", launcher, commands, harness.Server(t))
	harness.Check(t, os.WriteFile(script, []byte(text), 0o700))
	return harness.New(t, harness.Options{Flags: flags}, script).Members[0]
}

func start(m *harness.Member) *harness.Member {
	m.Start()
	m.AwaitReady()
	return m
}

func keysPerTxn(size int) int { return min(128, max(1, 256<<10/size)) }

func puts(first, end, size int) *pb.TxnRequest {
	txn := &pb.TxnRequest{}
	for i := first; i < end; i++ {
		txn.Success = append(txn.Success, harness.PutOp(&pb.PutRequest{Key: key(i), Value: value(i, size)}))
	}
	return txn
}

// load puts keys until there are count or one is refused, and returns how many were acknowledged.
func load(m *harness.Member, count, size int) (loaded int, err error) {
	for loaded < count {
		txn := puts(loaded, min(count, loaded+keysPerTxn(size)), size)
		if _, err := m.Txn(harness.Within(harness.Patience), txn); err != nil {
			return loaded, err
		}
		loaded += len(txn.Success)
	}
	return loaded, nil
}

// mustLoad repeats a transaction that a slow disk has made time out. Its puts are the same each time.
func mustLoad(t *testing.T, m *harness.Member, count, size int) {
	t.Helper()
	for first := 0; first < count; first += keysPerTxn(size) {
		txn := puts(first, min(count, first+keysPerTxn(size)), size)
		harness.Eventually(t, "the keys to be put", func() error {
			_, err := m.Txn(harness.Within(harness.Patience), txn)
			if status.Code(err) != codes.Unavailable || m.Exited() != nil {
				harness.Check(t, err)
			}
			return err
		})
	}
}

func requireLoaded(t *testing.T, m *harness.Member, count, size int) {
	t.Helper()
	harness.Check(t, readLoaded(t, m, count, size))
}

func keysPerPage(size int) int64 { return int64(1 + 8<<20/(size+100)) }

// readLoaded reads in pages, since the store may be larger than the member's memory. Wrong data fails the test.
func readLoaded(t *testing.T, m *harness.Member, count, size int) error {
	t.Helper()
	page, read := &pb.RangeRequest{Key: everything.Key, RangeEnd: everything.RangeEnd, Limit: keysPerPage(size)}, 0
	for more := true; more; page.Key = key(read) {
		got, err := m.Range(harness.Within(harness.Patience), page)
		if err != nil {
			return err
		}
		for _, kv := range got.Kvs {
			if !bytes.Equal(kv.Key, key(read)) || !bytes.Equal(kv.Value, value(read, size)) {
				t.Fatalf("wrong data was served for %q", key(read))
			}
			read++
		}
		more = got.More
	}
	if read != count {
		t.Fatalf("got %d keys, want %d", read, count)
	}
	return nil
}

// shrink deletes every key and compacts.
func shrink(t *testing.T, m *harness.Member) {
	t.Helper()
	var deleted *pb.DeleteRangeResponse
	harness.Eventually(t, "the delete", func() (err error) { // on a busy machine so large a one may time out
		deleted, err = m.DeleteRange(harness.Within(harness.Patience), &pb.DeleteRangeRequest{Key: everything.Key, RangeEnd: everything.RangeEnd})
		return err
	})
	_, err := m.Compact(harness.Within(harness.Patience), &pb.CompactionRequest{Revision: deleted.Header.Revision, Physical: true})
	harness.Check(t, err)
}

func awaitRoom(t *testing.T, m *harness.Member) {
	t.Helper()
	harness.Eventually(t, "writes to resume", func() error { _, err := load(m, 1, 1); return err })
}

func peakMiB(t *testing.T, m *harness.Member) int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", m.PID()))
	harness.Check(t, errors.Join(m.Exited(), err))
	kib, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
	harness.Check(t, err)
	return kib >> 10
}

// undecoded makes a call give the size of each answer, which spares the test the decoding of large ones.
var undecoded = grpc.ForceCodecV2(sizeOnly{encoding.GetCodecV2("proto")})

type sizeOnly struct{ encoding.CodecV2 }

func (sizeOnly) Unmarshal(data mem.BufferSlice, size any) error {
	*size.(*int) = data.Len()
	return nil
}

// inTurn is the patience of a call that waits behind all the others of its test.
const inTurn = 5 * time.Minute

func TestTwentyLists(t *testing.T) {
	for _, c := range []struct {
		name       string
		size       int
		superseded bool
	}{{"1 KiB values", 1024, false}, {"100-byte values", 100, false}, {"1 KiB values of an old revision", 1024, true}} {
		t.Run(c.name, func(t *testing.T) {
			const limitMiB = 768
			m := start(through(t, "", fmt.Sprintf("export GOMEMLIMIT=%dMiB", limitMiB)))
			count, request := 100_000_000/(c.size+len(key(0))), &pb.RangeRequest{Key: everything.Key, RangeEnd: everything.RangeEnd}
			mustLoad(t, m, count, c.size)
			if c.superseded {
				status, err := m.Status(harness.Within(harness.Patience), &pb.StatusRequest{})
				harness.Check(t, err)
				request.Revision = status.Header.Revision
				mustLoad(t, m, count, 1)
			}
			before := peakMiB(t, m)
			var lists sync.WaitGroup
			var answered sync.Map // the sizes of the answers
			for range 20 {
				conn := m.Dial()
				lists.Go(func() {
					var size int
					err := conn.Invoke(harness.Within(inTurn), pb.KV_Range_FullMethodName, request, &size, undecoded)
					if answered.Store(size, true); err != nil {
						t.Errorf("a list got %d bytes and %v", size, err)
					}
				})
			}
			lists.Wait()
			peak := peakMiB(t, m)
			t.Logf("%d keys: %d MiB before, %d MiB at the peak", count, before, peak)
			if peak > limitMiB {
				t.Errorf("want at most %d MiB", limitMiB)
			}
			alone, err := m.Range(harness.Within(harness.Patience), request)
			harness.Check(t, err)
			for size := range answered.Range {
				if len(alone.Kvs) != count || size != proto.Size(alone) {
					t.Errorf("a list got %d bytes; alone it gets %d, and %d of %d keys", size, proto.Size(alone), len(alone.Kvs), count)
				}
			}
		})
	}
}

func TestManyLargePutsAtOnce(t *testing.T) {
	const limitMiB = 256
	m := start(through(t, "", fmt.Sprintf("export GOMEMLIMIT=%dMiB", limitMiB)))
	large := &pb.PutRequest{Key: key(0), Value: value(0, 1<<20)}
	var puts sync.WaitGroup
	for range 4 {
		kv := pb.NewKVClient(m.Dial())
		for range 100 {
			puts.Go(func() {
				ctx := harness.Within(inTurn)
				_, err := kv.Put(ctx, large)
				for status.Code(err) == codes.Unavailable && m.Exited() == nil { // a slow disk can pass its backlog, and clientv3 then retries too
					time.Sleep(100 * time.Millisecond)
					_, err = kv.Put(ctx, large)
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
	}
	puts.Wait()
	peak := peakMiB(t, m)
	t.Logf("%d MiB at the peak", peak)
	if peak > limitMiB {
		t.Errorf("want at most %d MiB", limitMiB)
	}
	requireLoaded(t, m, 1, 1<<20)
}

func TestManyLargeJSONCallsAtOnce(t *testing.T) {
	const limitMiB = 256
	for path, body := range map[string]string{
		"put":   `{"key":"YQ==","value":"` + strings.Repeat("A", 4<<20/3/4*4) + `"}`,
		"range": `{"key":"aw==","range_end":"bA=="}`,
	} {
		t.Run(path, func(t *testing.T) {
			m := start(through(t, "", fmt.Sprintf("export GOMEMLIMIT=%dMiB", limitMiB)))
			mustLoad(t, m, 10, 1<<20)
			client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: inTurn}
			var calls sync.WaitGroup
			for range 150 {
				calls.Go(func() {
					answer, err := client.Post(m.ClientURL+"/v3/kv/"+path, "application/json", strings.NewReader(body))
					if err != nil {
						t.Error(err)
						return
					}
					_, err = io.Copy(io.Discard, answer.Body)
					if err = errors.Join(err, answer.Body.Close()); err != nil || answer.StatusCode != http.StatusOK {
						t.Error(answer.Status, err)
					}
				})
			}
			calls.Wait()
			peak := peakMiB(t, m)
			t.Logf("%d MiB at the peak", peak)
			if peak > limitMiB {
				t.Errorf("want at most %d MiB", limitMiB)
			}
		})
	}
}

func TestUnreadLog(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	harness.Check(t, syscall.Mkfifo(path, 0o600))
	pipe, err := os.OpenFile(path, os.O_RDWR, 0)
	harness.Check(t, err)
	defer func() { _ = pipe.Close() }()
	m := start(through(t, "", fmt.Sprintf("exec >%q 2>&1", path), "--warning-apply-duration=1ns", "--warning-unary-request-duration=1ns"))
	for range 20000 { // two lines each
		_, err := m.Range(harness.Within(harness.Patience), everything)
		harness.Check(t, err)
	}
	mustLoad(t, m, 1000, 100)
	m.Stop()
	if err := m.Exited(); !strings.HasSuffix(err.Error(), "exit status 0") {
		t.Fatal(err)
	}
	requireLoaded(t, start(m), 1000, 100) // with the pipe still full
}

// onTmpfs returns a member whose data directory is on a tmpfs of 128 MiB, and the path by which the test
// reaches that. The mount's namespace is held by a process of its own, so it outlasts a restart.
func onTmpfs(t *testing.T) (m *harness.Member, reached string) {
	mount := t.TempDir()
	holder := harness.Spawn(t, harness.NewLog(t, "mount"), "unshare", "-m", "sh", "-ec", `mount -t tmpfs -o size=128m tmpfs "$0"; : >"$0/mounted"; exec sleep 3600`, mount)
	reached = fmt.Sprintf("/proc/%d/root%s", holder.PID(), mount)
	harness.Eventually(t, "the mount", func() error {
		harness.Check(t, holder.Exited())
		return os.Remove(filepath.Join(reached, "mounted"))
	})
	m = through(t, fmt.Sprint("nsenter -m -t ", holder.PID()), "")
	m.DataDir = filepath.Join(mount, "data")
	return m, reached
}

func TestFullTmpfs(t *testing.T) {
	if out, err := exec.Command("unshare", "-m", "mount", "-t", "tmpfs", "tmpfs", t.TempDir()).CombinedOutput(); err != nil {
		t.Skipf("this needs the right to mount in a private namespace: %v: %s", err, out)
	}
	const size = 10 << 10
	for _, culprit := range []string{"the member", "another"} {
		t.Run("filled by "+culprit, func(t *testing.T) {
			m, mount := onTmpfs(t)
			start(m)
			filler, loaded := filepath.Join(mount, "filler"), 0
			putUntilRefused := func() {
				var err error
				if culprit == "the member" { // a restart can give it some room back
					var count int
					count, err = load(m, 20000, size)
					loaded = max(loaded, count)
				} else {
					harness.Eventually(t, "a refusal", func() error {
						if _, err = load(m, 1, size); err == nil {
							return errors.New("a put was accepted")
						}
						return nil
					})
				}
				if !errors.Is(err, rpctypes.ErrGRPCNoSpace) {
					t.Fatalf("after %d keys: %v", loaded, err)
				}
			}
			if culprit == "another" {
				loaded = 1000
				mustLoad(t, m, loaded, size)
				// Only what is free now: writing on would race for the reserve, which the member gives up meanwhile.
				var usage syscall.Statfs_t
				harness.Check(t, syscall.Statfs(mount, &usage))
				if err := os.WriteFile(filler, make([]byte, usage.Bavail*uint64(usage.Bsize)), 0o600); err != nil && !errors.Is(err, syscall.ENOSPC) {
					t.Fatalf("the disk did not fill: %v", err)
				}
			}
			putUntilRefused()
			t.Logf("refused with %d MiB stored on a disk of 128 MiB", loaded*size>>20)
			requireLoaded(t, m, loaded, size)
			for _, end := range []func(*harness.Process){(*harness.Process).Kill, (*harness.Process).Stop} {
				end(m.Process)
				requireLoaded(t, start(m), loaded, size)
				putUntilRefused()
			}
			shrink(t, m)
			harness.Check(t, os.RemoveAll(filler))
			awaitRoom(t, m)
		})
	}
}

// GOMEMLIMIT kills nobody, so the test holds the process's peak against it as a cgroup would.
func TestMemoryLimit(t *testing.T) {
	const limitMiB, binaryMiB = 256, 48 // the runtime's limit leaves out the binary
	// Large values go to the disk. With small ones it is the index that grows, until writes are refused.
	for size, want := range map[int]error{10 << 10: nil, 10: rpctypes.ErrGRPCNoSpace} {
		t.Run(fmt.Sprintf("values of %d bytes", size), func(t *testing.T) {
			m := start(through(t, "", fmt.Sprintf("export GOMEMLIMIT=%dMiB", limitMiB)))
			loaded, err := load(m, 4*limitMiB<<20/(size+200), size)
			peak := peakMiB(t, m)
			if t.Logf("%d keys were taken, at a peak of %d MiB", loaded, peak); !errors.Is(err, want) || peak > limitMiB {
				t.Fatalf("got %v; want %v, within the limit", err, want)
			}
			requireLoaded(t, m, loaded, size)
			shrink(t, m)
			awaitRoom(t, m)
			peak = peakMiB(t, m)
			if t.Logf("the peak was %d MiB after listing, deleting and compacting them all", peak); peak > limitMiB+binaryMiB {
				t.Error("that is past the limit")
			}
		})
	}
}

func TestFlippedBitsAreNeverServed(t *testing.T) {
	const count, size, flipsPerFile = 300, 1000, 12
	log := filepath.Join(t.TempDir(), "log")
	m := start(through(t, "", fmt.Sprintf("exec >%q 2>&1", log), "--heartbeat-interval=10", "--election-timeout=100"))
	mustLoad(t, m, count, size)
	m.Stop()
	original, rng := m.DataDir, rand.New(rand.NewPCG(1, 1))
	m.DataDir = filepath.Join(t.TempDir(), "damaged")
	harness.Check(t, os.RemoveAll(filepath.Join(original, "plinth", "reserve")))
	harness.Check(t, fs.WalkDir(os.DirFS(original), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := os.ReadFile(filepath.Join(original, name))
		used, refused := len(bytes.TrimRight(data, "\x00")), 0
		if err != nil || used == 0 {
			return err
		}
		for flip := range flipsPerFile {
			damaged, offset := bytes.Clone(data), []int{rng.IntN(used), rng.IntN(used), rng.IntN(min(used, 64)), used - 1 - rng.IntN(min(used, 64))}[flip%4]
			damaged[offset] ^= 1 << rng.IntN(8)
			harness.Check(t, errors.Join(os.RemoveAll(m.DataDir), os.CopyFS(m.DataDir, os.DirFS(original)), os.WriteFile(filepath.Join(m.DataDir, name), damaged, 0o600)))
			m.Start()
			var served bool
			harness.Eventually(t, "the member to serve or stop", func() error {
				_, err := m.Range(harness.Within(time.Second), &pb.RangeRequest{Key: key(0)})
				if err == nil { // a start reads no values, so their damage shows only now
					err = readLoaded(t, m, count, size)
				}
				if served = err == nil; m.Exited() != nil {
					return nil
				}
				return err
			})
			if served {
				m.Kill()
				continue
			}
			refused++
			text, err := os.ReadFile(log)
			harness.Check(t, err)
			last := text[bytes.LastIndexByte(bytes.TrimSpace(text), '\n')+1:]
			for _, want := range []string{"checksum", filepath.Join(m.DataDir, name), "restore a snapshot"} {
				if !bytes.Contains(last, []byte(want)) {
					t.Errorf("%s, byte %d of %d: the message does not say %q: %s", name, offset, used, want, last)
				}
			}
		}
		t.Logf("%s: %d flips refused, %d harmless", name, refused, flipsPerFile-refused)
		return nil
	}))
}
