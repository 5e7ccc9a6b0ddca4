package discover

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
)

// IsGlob reports whether a path is a pattern.
func IsGlob(path string) bool { return hasWildcard(path) && !isAcmeShPath(path) }

func hasWildcard(path string) bool { return strings.ContainsAny(path, "*?[") }

// isAcmeShPath reports whether a path is in the directory that acme.sh names
// after a wildcard certificate, such as *.example.com_ecc. No other name is
// taken literally, or a tenant called * would end its glob.
func isAcmeShPath(path string) bool {
	p := split(filepath.Clean(path))
	domain, ok := strings.CutPrefix(p.wildcard, "*.")
	if !ok || !strings.Contains(domain, ".") || hasWildcard(domain) || hasWildcard(strings.TrimPrefix(p.rest, "*."+strings.TrimSuffix(domain, "_ecc"))) {
		return false
	}
	proof := filepath.Join(p.base, p.wildcard)
	if !strings.HasSuffix(domain, "_ecc") {
		proof = filepath.Join(proof, p.wildcard+".conf")
	}
	return snapshot.Probe(nil, proof) == nil
}

// Validate checks the syntax of a path's wildcards, if it has any.
func Validate(path string) error {
	for part := range strings.SplitSeq(filepath.ToSlash(path), "/") {
		if _, err := filepath.Match(part, ""); hasWildcard(part) && err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return nil
}

// A pattern is a glob, split at its first element that has a wildcard.
type pattern struct{ base, wildcard, rest string }

// split takes a clean glob.
func split(glob string) (p pattern) {
	for p.base = glob; hasWildcard(p.base); p.base = filepath.Dir(p.base) {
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
