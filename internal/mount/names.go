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

// A nameIndex lists the mounts of a group that offer each name. Its lock is
// taken for one name at a time, so a certificate with many holds up no other.
type nameIndex struct {
	mu     sync.RWMutex
	owners map[string][]*Pair // the slices are never changed in place
}

func (x *nameIndex) lookup(name string) []*Pair {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.owners[name]
}

// add lists m under the names. With a conflict function, it stops at the first
// name that another mount holds, and returns that name and mount.
func (x *nameIndex) add(m *Pair, names []string, conflicts func(other *Pair) bool) (string, *Pair) {
	for _, name := range names {
		x.mu.Lock()
		// An exact name would take requests away from another mount's wildcard.
		for _, owners := range [][]*Pair{x.owners[name], x.owners[policy.Wildcard(name)]} {
			for i := 0; conflicts != nil && i < len(owners); i++ {
				if conflicts(owners[i]) {
					x.mu.Unlock()
					return name, owners[i]
				}
			}
		}
		x.owners[name] = append(x.owners[name], m)
		x.mu.Unlock()
	}
	return "", nil
}

func (x *nameIndex) remove(m *Pair, names []string) {
	for _, name := range names {
		x.mu.Lock()
		if rest := slices.DeleteFunc(slices.Clone(x.owners[name]), func(other *Pair) bool { return other == m }); len(rest) > 0 {
			x.owners[name] = rest
		} else {
			delete(x.owners, name)
		}
		x.mu.Unlock()
	}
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

// nameChanges returns how the index must change. Outside a group there is none.
func (m *Pair) nameChanges(old, next *Served) (added, dropped []string) {
	if m.group == nil {
		return nil, nil
	}
	had, wants := serverNames(old), serverNames(next)
	return without(wants, had.Has), without(had, wants.Has)
}

// claim adds names to the index, unless exclusive_names forbids one of them.
func (m *Pair) claim(names []string, now time.Time) *fault.Fault {
	if len(names) == 0 {
		return nil
	}
	var conflicts func(other *Pair) bool
	if m.options.ExclusiveNames {
		conflicts = func(other *Pair) bool {
			served := other.Current() // nil while it publishes its first pair
			return other != m && (served == nil || certfile.InDate(served.Pair.Leaf(), now))
		}
	}
	name, holder := m.group.names.add(m, names, conflicts)
	if holder == nil {
		return nil
	}
	m.release(names)
	return fault.New(fault.NameConflict, m.candidate.Certificate, "the certificate adds the name %s, which %s serves", name, holder.Path()).
		Fix("remove the name from one of them")
}

func (m *Pair) release(names []string) {
	if len(names) > 0 {
		m.group.names.remove(m, names)
	}
}

// twinWarning names a mount of the group that offers one of this mount's names
// with the same key type, so that no client can choose between them.
func (m *Pair) twinWarning() string {
	if m.group == nil {
		return ""
	}
	own := m.served.Load()
	for _, name := range serverNames(own) {
		for _, other := range m.group.names.lookup(name) {
			if twin := other.Current(); other != m && twin != nil && twin.Pair.Leaf().PublicKeyAlgorithm == own.Pair.Leaf().PublicKeyAlgorithm {
				return other.Path() + " also offers " + name + " with the same key type; only one of them is served"
			}
		}
	}
	return ""
}
