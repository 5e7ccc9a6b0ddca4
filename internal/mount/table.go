package mount

import (
	"slices"
	"sync"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
)

// A Table leads from a name to the pairs that have it, in the order in which they
// came to serve it. One holds all server mounts of a process. Reading takes no lock.
type Table struct {
	names sync.Map // from a string to a []*Served, which is never changed in place

	// claims is held from a decision to its store, where two mounts must not
	// both take a name, or both leave it to the other.
	claims sync.Mutex

	mu      sync.Mutex // held for one name at a time, so a certificate with many holds up no other
	waiting map[string]map[*Pair]bool
}

// Lookup returns the pairs that have exactly this name. Nobody may change the list.
func (t *Table) Lookup(name string) []*Served {
	value, _ := t.names.Load(name)
	list, _ := value.([]*Served)
	return list
}

// update replaces one mount's pairs. Each takes its predecessor's place, unless it
// is better: another may have served the name meanwhile. With keep, the old ones stay.
func (t *Table) update(old, next *Served, keep bool) {
	for _, served := range next.All() {
		for _, name := range served.Names() {
			t.edit(name, func(list []*Served) []*Served {
				at := slices.IndexFunc(list, func(s *Served) bool { return old != nil && s.Mount == old.Mount })
				if at < 0 || served.Standing < list[at].Standing {
					at = len(list)
				}
				return slices.Insert(list, at, served)
			})
		}
	}
	if keep {
		return
	}
	for _, served := range old.All() {
		for _, name := range served.Names() {
			t.edit(name, func(list []*Served) []*Served {
				return slices.DeleteFunc(list, func(s *Served) bool { return s == served })
			})
		}
	}
}

func (t *Table) putFirst(name string, m *Pair) {
	t.edit(name, func(list []*Served) []*Served {
		if at := slices.IndexFunc(list, func(s *Served) bool { return s.Mount == m }); at > 0 {
			list[0], list[at] = list[at], list[0]
		}
		return list
	})
}

func (t *Table) edit(name string, change func([]*Served) []*Served) {
	t.mu.Lock()
	defer t.mu.Unlock()
	old := t.Lookup(name)
	if list := change(append(make([]*Served, 0, len(old)+1), old...)); len(list) > 0 {
		t.names.Store(name, list)
	} else {
		t.names.Delete(name)
	}
	for m := range t.waiting[name] {
		m.Wake()
	}
	delete(t.waiting, name)
}

// await has a mount decide again when the pairs that cover a name change. It is
// called with the mount's lock held. A change that comes first is left to the poll.
func (t *Table) await(m *Pair, name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.waiting == nil {
		t.waiting = make(map[string]map[*Pair]bool)
	}
	for _, name := range []string{name, policy.Wildcard(name)} {
		if t.waiting[name] == nil {
			t.waiting[name] = make(map[*Pair]bool)
		}
		if !t.waiting[name][m] {
			t.waiting[name][m], m.awaited = true, append(m.awaited, name)
		}
	}
}

func (t *Table) stopWaiting(m *Pair) {
	for _, name := range m.awaited {
		t.mu.Lock()
		if delete(t.waiting[name], m); len(t.waiting[name]) == 0 {
			delete(t.waiting, name)
		}
		t.mu.Unlock()
	}
	m.awaited = nil
}
