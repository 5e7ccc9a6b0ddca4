package mount

import (
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// IsGlob reports whether a path is a pattern.
func IsGlob(path string) bool { return hasWildcard(path) && !isAcmeShPath(path) }

func hasWildcard(path string) bool { return strings.ContainsAny(path, "*?[") }

// IsSurelyGlob is IsGlob without reading the disk. It is false for a path that may be an acme.sh
// directory.
func IsSurelyGlob(path string) bool { return hasWildcard(path) && acmeShProof(path) == "" }

// acmeShPaths remembers the acme.sh paths that were found, so that a mount does not turn into a glob
// while its volume is unavailable.
var acmeShPaths sync.Map

// isAcmeShPath reports whether a path is in a directory that acme.sh has named after a wildcard
// certificate, such as *.example.com_ecc. No other path with a wildcard is taken literally. Otherwise, a
// tenant directory called * would turn its glob into a single mount.
func isAcmeShPath(path string) bool {
	proof := acmeShProof(path)
	if proof == "" {
		return false
	}
	if _, known := acmeShPaths.Load(proof); known {
		return true
	}
	found := make(chan bool, 1)
	panics.Go(func() { found <- snapshot.Probe(nil, proof) == nil })
	select {
	case ok := <-found:
		if ok {
			acmeShPaths.Store(proof, true)
		}
		return ok
	case <-time.After(time.Second): // a volume that hangs must not hang a load
		return false
	}
}

// acmeShProof returns the file or directory whose existence shows that acme.sh made a path. It returns
// "" if the path does not have acme.sh's form.
func acmeShProof(path string) string {
	p := split(filepath.Clean(path))
	domain, ok := strings.CutPrefix(p.wildcard, "*.")
	isWildcardName := ok && strings.Contains(domain, ".") && !hasWildcard(domain)
	restIsGlob := hasWildcard(strings.TrimPrefix(p.rest, "*."+strings.TrimSuffix(domain, "_ecc")))
	if !isWildcardName || restIsGlob {
		return ""
	}
	if strings.HasSuffix(domain, "_ecc") {
		return filepath.Join(p.base, p.wildcard)
	}
	return filepath.Join(p.base, p.wildcard, p.wildcard+".conf")
}

// ValidateGlob checks the syntax of a path's wildcards, if it has any.
func ValidateGlob(path string) error {
	for part := range strings.SplitSeq(filepath.ToSlash(path), "/") {
		if _, err := filepath.Match(part, ""); hasWildcard(part) && err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return nil
}

// A pattern is a glob, split at its first element that has a wildcard.
type pattern struct{ base, wildcard, rest string }

// split splits a glob, which must be a clean path.
func split(glob string) (p pattern) {
	for p.base = glob; hasWildcard(p.base); p.base = filepath.Dir(p.base) {
		p.wildcard, p.rest = filepath.Base(p.base), filepath.Join(p.wildcard, p.rest)
	}
	return p
}

// matches reports whether a name matches the wildcard. As in a shell, a leading dot must be matched
// explicitly. Kubelet's names, which start with "..", never match.
func (p pattern) matches(name string) bool {
	if strings.HasPrefix(name, "..") || strings.HasPrefix(name, ".") && !strings.HasPrefix(p.wildcard, ".") {
		return false
	}
	ok, _ := filepath.Match(p.wildcard, name) // ValidateGlob checked the syntax
	return ok
}
