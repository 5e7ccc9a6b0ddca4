package mount

import (
	"slices"
	"sync"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
)

// A Table leads from a name to the mounts that have a pair with it. One table holds all
// server mounts of a process. Reading takes no lock. A nil table ignores changes.
type Table struct {
	rows sync.Map // from a name to a []Claim, which is never changed in place

	mu        sync.Mutex // held for one name at a time, so a certificate with many holds up no other
	lastClaim uint64
}

// A Claim is one mount in the row of a name.
type Claim struct {
	*State
	// Since orders the mounts by when each came to hold the name, the earliest lowest.
	Since uint64
}

// Lookup returns the claims on exactly this name. Nobody may change the list.
func (t *Table) Lookup(name string) []Claim {
	value, _ := t.rows.Load(name)
	row, _ := value.([]Claim)
	return row
}

// replace adds the new names of a mount before it takes out the old ones, so that a name
// which moves to a wildcard is never missing.
func (t *Table) replace(old, next *State) {
	if t == nil {
		return
	}
	t.file(old, next)
	kept := policy.Coverage(next.FiledNames())
	for _, name := range old.FiledNames() {
		if !kept.Has(name) {
			t.edit(name, func(row []Claim) []Claim {
				return slices.DeleteFunc(row, func(c Claim) bool { return c.Mount == old.Mount })
			})
		}
	}
}

// file adds next to the row of each of its names, keeping the seniority of old. old is the previous
// state of the same mount, or of the mount that it inherits from.
func (t *Table) file(old, next *State) {
	if t == nil {
		return
	}
	for _, name := range next.FiledNames() {
		t.edit(name, func(row []Claim) []Claim {
			t.lastClaim++
			claim := Claim{next, t.lastClaim}
			at := slices.IndexFunc(row, func(c Claim) bool { return c.Mount == old.Mount })
			// A mount that regains a name goes last, since another may have served it meanwhile.
			if regains := next.Holds(name) && !old.Holds(name); at >= 0 && !regains {
				claim.Since = row[at].Since
			} else if wildcard := policy.Wildcard(name); next.Options().ExclusiveNames && old.Holds(wildcard) {
				// The mount has kept the name from other tenants all along, by its wildcard.
				above := t.Lookup(wildcard)
				if i := slices.IndexFunc(above, func(c Claim) bool { return c.Mount == old.Mount }); i >= 0 {
					claim.Since = above[i].Since
				}
			}
			if at < 0 || old.Mount != next.Mount {
				return append(row, claim)
			}
			row[at] = claim
			return row
		})
	}
}

func (t *Table) putFirst(m *Mount, names []string) {
	if t == nil {
		return
	}
	for _, name := range names {
		t.edit(name, func(row []Claim) []Claim {
			if at := slices.IndexFunc(row, func(c Claim) bool { return c.Mount == m }); at >= 0 {
				row[at].Since = 0
			}
			return row
		})
	}
}

// edit gives change a copy of a row, and stores the result.
func (t *Table) edit(name string, change func([]Claim) []Claim) {
	t.mu.Lock()
	defer t.mu.Unlock()
	old := t.Lookup(name)
	if row := change(append(make([]Claim, 0, len(old)+1), old...)); len(row) > 0 {
		t.rows.Store(name, row)
	} else {
		t.rows.Delete(name)
	}
}
