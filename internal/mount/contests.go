package mount

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// noteContest reports whether the mount has begun or ceased to want a name that
// another of its glob has. It is called with the lock held.
func (m *Pair) noteContest(f *fault.Fault) (changed bool) {
	g := m.group.glob
	if g == nil {
		return false
	}
	var wanted []string
	if f != nil && f.Reason == fault.NameConflict {
		wanted = m.offers.candidate.Coverage
	} else if served := m.Current(); served != nil {
		wanted = slices.DeleteFunc(slices.Clone(served.Coverage), func(name string) bool {
			return cmp.Or(g.holder(name), m) == m && !m.predatesWildcard(name)
		})
	}
	return g.contests.set(m, wanted)
}

// contests are the names that several mounts of a glob want.
type contests struct {
	mu      sync.Mutex
	byMount map[*Pair][]string
	// claims counts by name, since thousands of mounts may want the same.
	claims map[string]int
}

// set reports whether a mount now wants other names than before.
func (c *contests) set(m *Pair, wanted []string) (changed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if slices.Equal(c.byMount[m], wanted) {
		return false
	}
	if c.byMount == nil {
		c.byMount, c.claims = make(map[*Pair][]string), make(map[string]int)
	}
	for _, name := range wanted {
		c.claims[name]++
	}
	for _, name := range c.byMount[m] {
		c.claims[name]--
		if c.claims[name] == 0 {
			delete(c.claims, name)
		}
	}
	c.byMount[m] = wanted
	if len(wanted) == 0 {
		delete(c.byMount, m)
	}
	return true
}

func (c *contests) names() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.claims))
}

// predatesWildcard reports whether the mount has a name that exclusive_names would not
// give it now, since another has come with a wildcard for it.
func (m *Pair) predatesWildcard(name string) bool {
	if !m.group.options.ExclusiveNames {
		return false
	}
	wildcard := policy.Wildcard(name)
	m.group.env.Table.await(m, wildcard)
	return cmp.Or(m.group.glob.holder(wildcard), m) != m
}

// Holders returns, for each name that several mounts want, the path of the one that has it.
func (g *Glob) Holders() map[string]string {
	holders := make(map[string]string)
	for _, name := range g.contests.names() {
		if g.holder(name) == nil {
			name = policy.Wildcard(name)
		}
		if holder := cmp.Or(g.verifiedHolder(name), g.holder(name)); holder != nil {
			holders[name] = holder.Path()
		}
	}
	return holders
}

// verifiedHolder returns the mount to which unverified pairs give way for a name, or nil.
func (g *Glob) verifiedHolder(name string) *Pair {
	for _, served := range g.group.env.Table.Lookup(name) {
		if served.Mount.group == g.group && served.Standing == Works && served.Verified && !slices.Contains(g.group.options.Allow, fault.Untrusted) {
			return served.Mount
		}
	}
	return nil
}
