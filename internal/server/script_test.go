package server

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cockroachdb/datadriven"
)

// TestScripts runs each file of testdata on a new member. Under "call", each line is a call, whose
// answers are printed. Under "watch N", each line is sent on the file's one watch stream, and N
// responses are printed. After a deliberate change, run it with -rewrite and read the difference.
func TestScripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		m := startOne(t, "--max-txn-ops=4", "--max-request-bytes=1024")
		var watch *stream
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			var out []string
			lines := strings.FieldsFunc(strings.ReplaceAll(d.Input, "$KIB", strings.Repeat("x", 1024)), func(r rune) bool { return r == '\n' })
			switch d.Cmd {
			case "call":
				for _, line := range lines {
					s := m.stream(line)
					check(t, s.CloseSend())
					for answer := s.next(); answer != "end"; answer = s.next() {
						if out = append(out, answer); strings.HasPrefix(answer, "error") {
							break
						}
					}
				}
			case "watch":
				for _, line := range lines {
					if watch == nil {
						watch = m.stream("Watch " + line)
					} else {
						watch.send(line)
					}
				}
				var n int
				_, err := fmt.Sscan(d.CmdArgs[0].Key, &n)
				check(t, err)
				for range n {
					out = append(out, watch.next())
				}
			case "restart":
				m.stop()
				m.start()
				watch = nil
			default:
				d.Fatalf(t, "unknown command %s", d.Cmd)
			}
			return strings.Join(out, "\n")
		})
	})
}
