//go:build !linux

package disk

import "github.com/cockroachdb/pebble/v2/vfs"

func dropCache(vfs.File) {}

// BypassCache does nothing on this system.
func BypassCache(vfs.File) {}
