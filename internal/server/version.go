package server

import (
	"cmp"
	"runtime/debug"

	"golang.org/x/mod/module"
)

// release and revision are set by the linker in a release build.
var release, revision string

// Version returns Plinth's own version and commit, as far as the build knows them.
func Version() (version, commit string) {
	version, commit = release, revision
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Path == "github.com/plinthdb/plinth" {
		version = cmp.Or(version, info.Main.Version)
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				commit = cmp.Or(commit, setting.Value)
			}
		}
		if fromModule, err := module.PseudoVersionRev(version); err == nil { // go install records no other
			commit = cmp.Or(commit, fromModule)
		}
	}
	return cmp.Or(version, "(devel)"), cmp.Or(commit, "unknown")
}
