package mount

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A nameIndex lists the mounts of a glob that offer each name. Its lock is
// taken for one name at a time, so a certificate with many holds up no other.
type nameIndex struct {
	// claims is held from a decision to its store, under exclusive_names.
	claims sync.Mutex

	mu     sync.RWMutex
	owners map[string][]*Pair // the slices are never changed in place
}

func (x *nameIndex) lookup(name string) []*Pair {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.owners[name]
}

func (x *nameIndex) isEmpty() bool {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return len(x.owners) == 0
}

func (x *nameIndex) update(m *Pair, old, next *Served) {
	had, has := serverNames(old), serverNames(next)
	for _, name := range slices.Concat(without(has, had.Has), without(had, has.Has)) {
		x.mu.Lock()
		if x.owners == nil {
			x.owners = make(map[string][]*Pair)
		}
		x.owners[name] = slices.DeleteFunc(slices.Clone(x.owners[name]), func(other *Pair) bool { return other == m })
		if has.Has(name) {
			x.owners[name] = append(x.owners[name], m)
		} else if len(x.owners[name]) == 0 {
			delete(x.owners, name)
		}
		x.mu.Unlock()
	}
}

// conflict returns the fault of a candidate that adds a name of another mount.
func (m *Pair) conflict(now time.Time) *fault.Fault {
	if !m.source.options.ExclusiveNames || m.candidate.Pair == nil {
		return nil
	}
	x := &m.source.glob.names
	for _, name := range without(serverNames(newServed(m.candidate.Pair)), serverNames(m.Current()).Has) {
		// An exact name would take requests away from another mount's wildcard.
		for _, other := range slices.Concat(x.lookup(name), x.lookup(policy.Wildcard(name))) {
			if served := other.Current(); other != m && served != nil && certfile.InDate(served.Pair.Leaf(), now) {
				return fault.New(fault.NameConflict, m.candidate.Certificate, "the certificate adds the name %s, which %s serves", name, other.Path()).
					Fix("remove the name from one of them")
			}
		}
	}
	return nil
}

// serverNames leaves out a common name that no client could ask for.
func serverNames(s *Served) policy.Coverage {
	if s == nil {
		return nil
	}
	return without(s.Names(), func(name string) bool { return strings.ContainsAny(name, " @/") })
}

// without leaves the names as they are, and copies them only if any must go.
func without(names []string, unwanted func(string) bool) []string {
	if !slices.ContainsFunc(names, unwanted) {
		return names
	}
	return slices.DeleteFunc(slices.Clone(names), unwanted)
}

// duplicateWarning names a mount of the glob that offers one of this mount's names
// with the same key type, so that no client can choose between them.
func (m *Pair) duplicateWarning() string {
	if m.source.glob == nil {
		return ""
	}
	own := m.served.Load()
	for _, name := range serverNames(own) {
		for _, other := range m.source.glob.names.lookup(name) {
			if duplicate := other.Current(); other != m && duplicate != nil && duplicate.Pair.Leaf().PublicKeyAlgorithm == own.Pair.Leaf().PublicKeyAlgorithm {
				return other.Path() + " also offers " + name + " with the same key type; only one of them is served"
			}
		}
	}
	return ""
}
