// Package release holds the plugin's version.
package release

import (
	"reflect"
	"runtime/debug"
	"strings"
	"sync"
)

// Version is the release that this source belongs to. The Makefile reads it from this line.
const Version = "v0.4.0"

// Built returns the version of the module as Go recorded it in the binary. Go records no
// useful version for a build from a local checkout, so Built then returns [Version].
var Built = sync.OnceValue(func() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, m := range info.Deps {
			isThisModule := strings.HasPrefix(reflect.TypeFor[marker]().PkgPath(), m.Path+"/")
			if isThisModule && m.Replace == nil && m.Version != "(devel)" {
				return m.Version
			}
		}
	}
	return Version
})

// marker gives reflection this package's import path, which starts with the module's path, even in a fork.
type marker struct{}
