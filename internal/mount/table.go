package mount

import (
	"slices"
	"sync"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
)

// A Table maps a name to the mounts that have a certificate for it. One table holds all server mounts of
// a process. Reading takes no lock. A nil table ignores changes.
type Table struct {
	rows sync.Map // from a name to a []Claim, which is never changed in place

	mu        sync.Mutex // held for one name at a time, so a certificate with many names delays no other mount
	lastClaim uint64
}

// A Claim is one mount's entry in the row of a name.
type Claim struct {
	*State
	// Since orders the mounts by when each began to hold the name. A lower value is earlier.
	Since uint64
}

// Lookup returns the claims on exactly this name. The caller must not change the slice.
func (t *Table) Lookup(name string) []Claim {
	value, _ := t.rows.Load(name)
	row, _ := value.([]Claim)
	return row
}

// replace adds a mount's new names before it removes the old names, so that a host whose certificate
// changes to a wildcard is never without a certificate.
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

// file adds next to the row of each of its names, keeping old's Claim.Since. old is the previous state
// of the same mount, or the state of the mount that it inherits from.
func (t *Table) file(old, next *State) {
	if t == nil {
		return
	}
	for _, name := range next.FiledNames() {
		t.edit(name, func(row []Claim) []Claim {
			t.lastClaim++
			claim := Claim{next, t.lastClaim}
			at := slices.IndexFunc(row, func(c Claim) bool { return c.Mount == old.Mount })
			// A mount that regains a name goes last, since another mount may have served the name
			// meanwhile.
			if regains := next.Holds(name) && !old.Holds(name); at >= 0 && !regains {
				claim.Since = row[at].Since
			} else if wildcard := policy.Wildcard(name); next.Options().ExclusiveNames && old.Holds(wildcard) {
				// The mount's wildcard already kept other tenants from this name, so the claim is as old
				// as the wildcard's.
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

// edit calls change with a copy of a name's row, and stores the result.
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
