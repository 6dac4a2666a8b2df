package main

import (
	"io"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/plinthdb/plinth/internal/format/etcdfile"
	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/format/schema"
)

func TestCommandsOnStoppedMember(t *testing.T) {
	t.Chdir(t.TempDir())
	kv := keyspace.KeyValue{Key: []byte("k"), Value: []byte("v"), Create: 2, Mod: 2, Version: 1}
	_, err := etcdfile.WriteDB("bare.db", schema.AtPosition(func(yield func(schema.Row, error) bool) {
		yield(schema.Row{Bucket: schema.BucketKey, Key: keyspace.RevisionKey{Rev: 2}.Append(nil), Value: kv.Encode()}, nil)
	}, 9, 2))
	if err != nil {
		t.Fatal(err)
	}
	for _, step := range []struct {
		line, want string
		fails      bool
	}{
		{"verify bare.db", "no checksum", true},
		{"snapshot restore bare.db", "--skip-hash-check", true},
		{"snapshot restore bare.db --bump-revision 5 --mark-compacted=false", "go together", true},
		{"snapshot restore bare.db --name a --initial-cluster b=http://localhost:2380", `local name "a"`, true},
		{"snapshot restore bare.db --skip-hash-check --bump-revision 0", "member 8e9e05c52164694d of cluster", false}, // etcd's defaults
		{"verify default.etcd", "revision 2, 1 keys, cluster version 3.5.0", false},
		{"import default.etcd", "already", false},
		{"import .", "not the data directory", true},
		{"retire-failover default.etcd", "--wal-failover-dir", true},
		{"snapshot save --wal-dir elsewhere out.db", "--data-dir", true},
		{"snapshot save --data-dir default.etcd --wal-dir elsewhere out.db", "the log is not there", true},
		{"snapshot save --data-dir default.etcd out.db", "Snapshot saved at out.db", false},
		{"verify out.db", "is sound", false},
		{"snapshot status out.db", ", 2, 1, ", false},
		{"snapshot status -w json out.db", `"revision":2,"totalKey":1,`, false},
		{"snapshot status -w table out.db", "TOTAL KEYS", false},
		{"snapshot status -w xml out.db", "none of", true},
		{"snapshot restore out.db --name b --bump-revision 100 --mark-compacted", "Restored b.etcd", false},
		{"verify b.etcd", "revision 102, 1 keys", false},
		{"snapshot save --data-dir b.etcd bumped.db", "Snapshot saved", false},
		{"verify bumped.db", "revision 102, 1 keys", false},
		{"snapshot status -w json bumped.db", `"totalKey":2,`, false}, // as etcdutl counts
		{"snapshot restore out.db --name c", "Restored c.etcd", false},
		{"verify c.etcd", "revision 1000000002", false},
		{"snapshot svae", "unknown command", true},
	} {
		var out strings.Builder
		root := commands()
		root.SetArgs(strings.Fields(step.line))
		root.SetOut(&out)
		root.SetErr(io.Discard)
		err := root.ExecuteContext(t.Context())
		if err != nil {
			out.WriteString(err.Error())
		}
		if (err != nil) != step.fails || !strings.Contains(out.String(), step.want) {
			t.Fatalf("%s: got %q, want %q", step.line, &out, step.want)
		}
	}
	if left, _ := filepath.Glob("*.part"); len(left) > 0 {
		t.Errorf("saving left %v", left)
	}
}

func TestConnectionFlagsOutrankVariables(t *testing.T) {
	t.Setenv("ETCDCTL_ENDPOINTS", "127.0.0.1:1, 127.0.0.1:2")
	t.Setenv("ETCDCTL_USER", "variable:secret")
	command := &cobra.Command{}
	c := addConnectionFlags(command)
	if err := command.ParseFlags([]string{"--user=flag:a:b"}); err != nil {
		t.Fatal(err)
	}
	config, err := c.config(t.Context())
	if err != nil || !slices.Equal(config.Endpoints, []string{"127.0.0.1:1", "127.0.0.1:2"}) || config.Username != "flag" || config.Password != "a:b" {
		t.Fatalf("got %+v, %v", config, err)
	}
	t.Setenv("ETCDCTL_DIAL_TIMEOUT", "soon")
	if _, err := c.config(t.Context()); err == nil || !strings.Contains(err.Error(), "ETCDCTL_DIAL_TIMEOUT") {
		t.Fatalf("got %v", err)
	}
}
