package mvcc

import (
	"strings"

	"github.com/plinthdb/plinth/internal/format/keyspace"
)

// firstKey is the lowest key that a client can use. The empty one below it is the mark of a restore that raised the revision.
const firstKey = "\x00"

// Sizes visits in order the keys that begin with prefix and have any history, deleted ones too.
// It gives each key's share of View.Bytes: current is zero for a deleted key, and history is the rest.
// What a compaction frees meanwhile may be left out.
func (v *View) Sizes(prefix string, visit func(key string, current, history int64)) {
	for cell := range v.tree.Cells(keyspace.Span{From: max(prefix, firstKey)}) {
		if !strings.HasPrefix(cell.Key, prefix) {
			return
		}
		var current, history int64
		for version := range cell.Versions() {
			switch size := int64(version.Size() + versionOverhead); {
			case version.Rev > v.Rev:
			case current+history == 0 && version.Live():
				current = size
			default:
				history += size
			}
		}
		visit(cell.Key, current, history)
	}
}
