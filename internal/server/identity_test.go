package server

import (
	"os"
	"strings"
	"testing"
	"time"
)

func TestDirectoryOfANamesakeInAnotherCluster(t *testing.T) {
	all, _, _ := startThree(t)
	expectSameData(all)
	const warning = "seems to be another cluster's"
	own := all[0]
	own.stop()
	own.start()
	own.stop()
	if strings.Contains(own.logged.String(), warning) {
		t.Error("a member was warned of its own directory")
	}
	namesake := newCluster(t, 3)[0]
	namesake.dir = own.dir
	check(t, namesake.open())
	namesake.awaitLog(warning)
}

func TestScrubRunsByItself(t *testing.T) {
	t.Parallel()
	m := newCluster(t, 1)[0]
	m.scrubPause = 10 * time.Millisecond
	m.start()
	path := m.files("plinth/identity")[0]
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	check(t, err)
	_, err = file.WriteAt([]byte{'#'}, 30)
	check(t, err)
	check(t, file.Close())
	eventually(t, "the member to fail", func() bool { return m.Err() != nil })
	if err := m.Close(); !strings.Contains(err.Error(), "checksum") || !strings.Contains(err.Error(), path) {
		t.Error(err)
	}
	m.Server = nil
}
