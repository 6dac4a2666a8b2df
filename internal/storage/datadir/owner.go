package datadir

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/plinthdb/plinth/internal/format/membership"
	"github.com/plinthdb/plinth/internal/storage/disk"
)

// ownerSuffix ends the name of a file beside a log on another disk, which says whose that log is.
// Once the data directory is lost, nothing else tells that log from another member's.
const ownerSuffix = ".owner"

// otherDisks returns the directories for logs that are outside the data directory.
func (d *Dir) otherDisks() []string {
	return slices.DeleteFunc(slices.Compact([]string{d.WAL, d.Failover}), func(dir string) bool { return dir == "" })
}

func (d *Dir) ownerText(member membership.ID) string {
	return fmt.Sprintf("member %s of cluster %s\n", member, d.Cluster)
}

// SignLogs says, beside each part of an open directory's log that is on another disk, whose it is.
func (d *Dir) SignLogs() (err error) {
	for _, dir := range d.otherDisks() {
		if path := d.FS.PathJoin(dir, logPrefix+d.Log.String()+ownerSuffix); !d.exists(path) {
			err = errors.Join(err, disk.WriteFile(d.FS, path, []byte(d.ownerText(d.Member))))
		}
	}
	return err
}

// DropLogsOf removes the logs that this member has left on other disks under former IDs. It is for a member that is whole.
func (d *Dir) DropLogsOf(former []membership.Former) (dropped []string, err error) {
	if len(former) == 0 {
		return nil, nil
	}
	for _, dir := range d.otherDisks() {
		names, _ := d.FS.List(dir) // what cannot be listed cannot be removed either
		for _, name := range names {
			log, signed := strings.CutSuffix(name, ownerSuffix)
			if !signed || !isLog(log) || log == logPrefix+d.Log.String() {
				continue
			}
			owner, _ := disk.ReadFile(d.FS, d.FS.PathJoin(dir, name))
			if slices.ContainsFunc(former, func(f membership.Former) bool { return string(owner) == d.ownerText(f.ID) }) {
				path := d.FS.PathJoin(dir, log)
				dropped, err = append(dropped, path), errors.Join(err, d.removeLog(path))
			}
		}
	}
	return dropped, err
}

// removeLog removes the owner's file last, so that what a crash leaves is found again.
func (d *Dir) removeLog(path string) error {
	if err := errors.Join(d.FS.RemoveAll(path), d.FS.RemoveAll(path+".lock")); err != nil {
		return err
	}
	return d.FS.RemoveAll(path + ownerSuffix)
}
