package usage

import (
	"fmt"
	"strings"
)

const (
	// DepthMax is the most directories that a Scope may go down.
	DepthMax = 16
	// nameBytesMax bounds the name of a prefix, and that of a client.
	nameBytesMax = 256
	registry     = "/registry/"
)

// A Scope says which keys are counted, and how finely they are grouped.
type Scope struct {
	Prefix string
	Depth  int // in directories below Prefix
}

// Whole is the scope of all keys, by their first directory.
var Whole = Scope{Depth: 1}

// Validate refuses a scope that is out of bounds.
func (s Scope) Validate() error {
	switch {
	case s.Depth < 1 || s.Depth > DepthMax:
		return fmt.Errorf("the depth is %d, and must be from 1 to %d", s.Depth, DepthMax)
	case len(s.Prefix) > nameBytesMax:
		return fmt.Errorf("the prefix has %d bytes, and may have at most %d", len(s.Prefix), nameBytesMax)
	}
	return nil
}

type text interface{ string | []byte }

// groupLen returns the length of the prefix under which a key is counted, and whether it is counted at all.
func groupLen[Key text](s Scope, key Key) (end int, within bool) {
	if len(key) < len(s.Prefix) || string(key[:len(s.Prefix)]) != s.Prefix {
		return 0, false
	}
	key = key[:min(len(key), nameBytesMax)]
	end, levels := firstLevel(key), s.Depth-1
	if end <= len(s.Prefix) {
		end, levels = len(s.Prefix), s.Depth
	}
	for range levels {
		end = descend(key, end)
	}
	return end, true
}

// descend returns the end of the directory that starts at from, or from if there is none.
func descend[Key text](key Key, from int) int {
	for i := from; i < len(key); i++ {
		if key[i] == '/' {
			return i + 1
		}
	}
	return from
}

// firstLevel returns the end of a key's first directory or, for a Kubernetes object, of its
// resource's directory. It is zero for a key in no directory.
func firstLevel[Key text](key Key) int {
	end := descend(key, 0)
	if end == len("/") {
		end = descend(key, end)
	}
	if string(key[:end]) != registry {
		return end
	}
	end = descend(key, end)
	// An API group holds several resources, and so does services.
	grouped := string(key[len(registry):end]) == "services/"
	for i := len(registry); i < end && !grouped; i++ {
		grouped = key[i] == '.'
	}
	if grouped {
		return descend(key, end)
	}
	return end
}

// Resource names the Kubernetes resource whose directory is prefix, as kubectl does, or returns "".
func Resource(prefix string) string {
	path, ok := strings.CutPrefix(prefix, registry)
	if !ok || firstLevel(prefix) != len(prefix) {
		return ""
	}
	first, second, _ := strings.Cut(strings.TrimSuffix(path, "/"), "/")
	switch {
	case first == "minions":
		return "nodes"
	case second == "", first == "services" && second == "specs":
		return first
	case first == "services":
		return second
	}
	return second + "." + first
}
