package server

import (
	"strings"
	"testing"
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
	namesake.stop()
	all[1].must(`Put key:"k"`)
	own.start()
	expectSameData(all)
}
