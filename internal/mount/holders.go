package mount

import (
	"slices"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Holders maps each name that several mounts of a glob want to the path of the mount that holds the
// name. Passing the map to [Source.Start] after a restart gives the names to the same mounts.
func (s *Source) Holders() map[string]string {
	type contest struct {
		holder Claim
		rivals int
	}
	contests := make(map[string]contest)
	for _, m := range s.Mounts() {
		for _, name := range m.State().FiledNames() {
			if _, seen := contests[name]; !seen {
				holder, count := s.holder(name)
				contests[name] = contest{holder, count - 1}
			}
		}
	}

	holders := make(map[string]string)
	for name, c := range contests {
		if c.rivals > 0 {
			holders[name] = c.holder.Mount.Path()
		}
		// With exclusive_names, an exact name also competes with a wildcard that covers it. The earlier
		// claim wins.
		wildcard := policy.Wildcard(name)
		exact, above := c.holder, contests[wildcard].holder
		areRivals := exact.State != nil && above.State != nil && exact.Mount != above.Mount
		switch {
		case !s.options.ExclusiveNames, !areRivals:
		case exact.Since <= above.Since:
			holders[name] = exact.Mount.Path()
		default:
			holders[wildcard] = above.Mount.Path()
		}
	}
	return holders
}

// holder returns the claim that wins a name among the source's mounts, and how many of them want the
// name.
func (s *Source) holder(name string) (holder Claim, count int) {
	for _, c := range s.env.Table.Lookup(name) {
		if c.Mount.source != s || !c.Holds(name) {
			continue
		}
		count++
		switch {
		case holder.State == nil:
			holder = c
		case c.Newest.Verified != holder.Newest.Verified && !s.options.Allows(fault.Untrusted):
			if c.Newest.Verified {
				holder = c
			}
		case c.Since < holder.Since:
			holder = c
		}
	}
	return holder, count
}

// SameClaims reports whether a mount's change from old to next leaves the result of Holders unchanged.
func SameClaims(old, next *State) bool {
	if old.Newest == nil || next.Newest == nil {
		return old.Newest == next.Newest
	}
	a, b := old.Newest, next.Newest
	sameStanding := (a.Fault() == nil) == (b.Fault() == nil) && a.Verified == b.Verified && old.Departed == next.Departed
	return sameStanding && slices.Equal(a.Names, b.Names)
}
