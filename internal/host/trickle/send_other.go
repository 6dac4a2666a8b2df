//go:build !linux

package trickle

import "os"

func send(*os.File, int64) error { return nil }
