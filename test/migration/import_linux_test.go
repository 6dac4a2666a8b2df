package migration

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/plinthdb/plinth/test/harness"
)

// BenchmarkImport imports 2 GiB of current values after kill -9, and then serves them from a fresh process.
func BenchmarkImport(b *testing.B) {
	const valueBytes, perTxn, quota = 8 << 10, 128, "--quota-backend-bytes=4000000000"
	const keys = 2 << 30 / valueBytes
	server := harness.Server(b)
	c := harness.Start(b, harness.Options{Flags: []string{quota, "--snapshot-count=100", "--snapshot-catchup-entries=10"}}, harness.Peer(b, "etcd-3.6"))
	m, random := c.Members[0], rand.NewChaCha8([32]byte{})
	for first := 0; first < keys; first += perTxn {
		var txn pb.TxnRequest
		for i := range perTxn {
			put := &pb.PutRequest{Key: fmt.Appendf(nil, "/registry/pods/%08d", first+i), Value: make([]byte, valueBytes)}
			_, _ = random.Read(put.Value) // it never fails
			txn.Success = append(txn.Success, harness.PutOp(put))
		}
		harness.Eventually(b, "a write", func() error {
			_, err := m.Txn(harness.Within(harness.Patience), &txn)
			return err
		})
	}
	last := &pb.RangeRequest{Key: fmt.Appendf(nil, "/registry/pods/%08d", keys-1)}
	want := must(m.Range(harness.Within(harness.Patience), last))(b).Kvs[0]
	m.Kill()

	command, began := exec.Command(server, "import", quota, m.DataDir), time.Now()
	if out, err := command.CombinedOutput(); err != nil {
		b.Fatalf("%v: %s", err, out)
	}
	b.ReportMetric(time.Since(began).Seconds(), "import-s")
	b.ReportMetric((command.ProcessState.UserTime() + command.ProcessState.SystemTime()).Seconds(), "import-cpu-s")
	b.ReportMetric(float64(command.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)/1024, "import-peak-MiB")

	m.Binary = server
	c.Start()
	count := must(m.Range(harness.Within(harness.Patience), &pb.RangeRequest{Key: []byte("/"), RangeEnd: []byte("0"), CountOnly: true}))(b).Count
	if got := must(m.Range(harness.Within(harness.Patience), last))(b).Kvs; count != keys || !proto.Equal(got[0], want) {
		b.Fatalf("got %d of %d keys, or the last one differs", count, keys)
	}
	peak := regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", m.PID())))(b))
	b.ReportMetric(must(strconv.ParseFloat(string(peak[1]), 64))(b)/1024, "serving-peak-MiB")
	b.ReportMetric(0, "ns/op")
}
