package reload

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
)

// claims know which directories of a glob serve each name.
type claims struct {
	exclusive bool

	mu     sync.Mutex
	owners map[string][]owner
}

type owner struct {
	path string
	pair *certfile.Pair
}

// serverNames leaves out a common name that no client could ask for.
func serverNames(pair *certfile.Pair) []string {
	if pair == nil {
		return nil
	}
	return slices.DeleteFunc(certfile.Names(pair.Leaf()), func(name string) bool { return strings.ContainsAny(name, " @/") })
}

// claim records that path serves next instead of served, unless that would
// take a name from another directory.
func (c *claims) claim(path string, served, next *certfile.Pair, now time.Time) *fault.Fault {
	had, wants := serverNames(served), serverNames(next)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, name := range wants {
		if _, renewal := slices.BinarySearch(had, name); renewal || !c.exclusive {
			continue
		}
		if other := c.holder(name, path, now); other != "" {
			return fault.New(fault.NameConflict, "", "the certificate adds the name %s, which %s serves", name, other).
				Fix("remove the name from one of them")
		}
	}
	c.move(path, had, wants, next)
	return nil
}

// holder returns another directory that serves a name in date. That may be by
// a wildcard, which an exact name would beat.
func (c *claims) holder(name, path string, now time.Time) string {
	_, parent, _ := strings.Cut(name, ".")
	for _, candidate := range []string{name, "*." + parent} {
		for _, o := range c.owners[candidate] {
			if o.path != path && certfile.InDate(o.pair.Leaf(), now) {
				return o.path
			}
		}
	}
	return ""
}

// assign records without asking: a pair that is inherited, or nil for one that goes.
func (c *claims) assign(path string, served, next *certfile.Pair) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.move(path, serverNames(served), serverNames(next), next)
}

func (c *claims) move(path string, had, wants []string, next *certfile.Pair) {
	for _, name := range had {
		if c.owners[name] = slices.DeleteFunc(c.owners[name], func(o owner) bool { return o.path == path }); len(c.owners[name]) == 0 {
			delete(c.owners, name)
		}
	}
	for _, name := range wants {
		c.owners[name] = append(c.owners[name], owner{path, next})
	}
}

// twin warns of another directory between which and path a client cannot choose.
func (c *claims) twin(path string, pair *certfile.Pair) string {
	names := serverNames(pair)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, name := range names {
		for _, o := range c.owners[name] {
			if o.path != path && o.pair.Leaf().PublicKeyAlgorithm == pair.Leaf().PublicKeyAlgorithm {
				return o.path + " also offers " + name + " with the same key type; only one of them is served"
			}
		}
	}
	return ""
}
