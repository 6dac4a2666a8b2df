package disk

import "unsafe"

// BlockBytes is the unit in which a file must be written after BypassCache.
const BlockBytes = 4096

// AlignedBytes returns n zeros that start at a multiple of BlockBytes in memory.
func AlignedBytes(n int) []byte {
	b := make([]byte, n+BlockBytes)
	skip := int(-uintptr(unsafe.Pointer(&b[0])) % BlockBytes)
	return b[skip : skip+n : skip+n]
}
