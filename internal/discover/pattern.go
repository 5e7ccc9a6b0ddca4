package discover

import (
	"fmt"
	"path/filepath"
	"strings"
)

// IsGlob reports whether a path has wildcards.
func IsGlob(path string) bool { return strings.ContainsAny(path, "*?[") }

// Validate checks the syntax of a path's wildcards, if it has any.
func Validate(path string) error {
	for part := range strings.SplitSeq(filepath.ToSlash(path), "/") {
		if _, err := filepath.Match(part, ""); IsGlob(part) && err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return nil
}

// A pattern is a glob, split at its first element that has a wildcard.
type pattern struct{ base, wildcard, rest string }

// split takes a clean glob.
func split(glob string) (p pattern) {
	for p.base = glob; IsGlob(p.base); p.base = filepath.Dir(p.base) {
		p.wildcard, p.rest = filepath.Base(p.base), filepath.Join(p.wildcard, p.rest)
	}
	return p
}

// matches hides names that start with a dot as a shell does, and kubelet's always.
func (p pattern) matches(name string) bool {
	if strings.HasPrefix(name, "..") || strings.HasPrefix(name, ".") && !strings.HasPrefix(p.wildcard, ".") {
		return false
	}
	ok, _ := filepath.Match(p.wildcard, name) // Validate checked the syntax
	return ok
}
