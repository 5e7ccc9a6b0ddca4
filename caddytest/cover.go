package caddytest

import "flag"

var (
	coverDir      = flag.String("cover-dir", "", "the folder into which each Caddy writes its coverage counters")
	coverPackages = flag.String("cover-packages", "", "the packages that -cover-dir is about, separated by commas")
)

// coverFlags returns the flags that build Caddy for -cover-dir. Go writes counters only
// if the main package has them too.
func coverFlags() []string {
	if *coverDir == "" {
		return nil
	}
	return []string{"-cover", "-coverpkg=" + *coverPackages + "," + mainPackage}
}
