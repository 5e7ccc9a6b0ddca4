package mount

import (
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// maxRetained bounds the earlier pairs of one mount.
const maxRetained = 8

// The methods in this file are called with the mount's lock held.

// covered reports whether a host has a pair that works from elsewhere.
func (m *Pair) covered(host string) bool {
	m.group.env.Table.await(m, host)
	covered := m.group.use.Load().Covered
	return covered != nil && covered(host, m)
}

// neighbours yields the pairs that work for a name in the other mounts of the glob.
func (m *Pair) neighbours(name string) iter.Seq[*Served] {
	return func(yield func(*Served) bool) {
		for _, other := range m.group.env.Table.Lookup(name) {
			if other.Mount != m && other.Mount.group == m.group && other.Standing == Works && !yield(other) {
				return
			}
		}
	}
}

// conflict returns the fault of a candidate that adds a name of another mount.
func (m *Pair) conflict(verified bool) *fault.Fault {
	if !m.group.options.ExclusiveNames {
		return nil
	}
	candidate, own := m.offers.candidate, m.Current()
	isCopy := certfile.CopyOf(candidate.Pair.Leaf())
	var stored *map[string]string
	if g := m.group.glob; g != nil {
		stored = g.storedHolders.Load()
	}
	for _, name := range candidate.Coverage {
		if own != nil && own.Coverage.Has(name) || stored != nil && (*stored)[name] == m.Path() {
			continue
		}
		// An exact name would take requests away from another mount's wildcard.
		for _, held := range []string{name, policy.Wildcard(name)} {
			for other := range m.neighbours(held) {
				// The same leaf is a directory that was renamed.
				if (other.Verified || !verified) && !isCopy(other.Pair.Leaf()) {
					m.group.env.Table.await(m, name)
					return fault.New(fault.NameConflict, m.candidate.Certificate, "the certificate adds the name %s, which %s serves", name, other.Mount.Path()).
						Fix("remove the name from one of them")
				}
			}
		}
	}
	return nil
}

// retain returns the earlier pairs that are still needed beside the next one. The
// served pair joins them if the two share no name.
func (m *Pair) retain(d policy.Decision, now time.Time) (retained []*policy.Offer, until time.Time) {
	next, demands := d.Serve, m.demands()
	if next == nil || demands.Role != status.RoleServer || slices.Contains(demands.Allow, fault.LostName) {
		return nil, until
	}
	earlier := m.offers.retained
	if old := m.offers.served; old != nil && old != next && len(old.Coverage.Without(next.Coverage)) == len(old.Coverage) &&
		len(next.Coverage.Without(old.Coverage)) == len(next.Coverage) {
		earlier = append(slices.Clip(earlier), old)
	}
	isNeeded := func(name string) bool { return (!next.Coverage.Covers(name) || !d.Verdict.Works()) && !m.covered(name) }
	demands.Sites, demands.LastGood = nil, policy.LastGood{}
	for _, old := range earlier {
		v := policy.Check(old, &demands, now)
		if len(retained) < maxRetained && v.Works() && v.InDate && slices.ContainsFunc(old.Coverage, isNeeded) {
			retained, until = append(retained, old), certfile.Soonest(now, until, v.Next)
		}
	}
	return retained, until
}

// isNeeded reports whether a host would have no certificate without the mount. It
// takes the lock itself.
func (m *Pair) isNeeded() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	served, demands := m.Current(), m.demands()
	return served != nil && served.Standing == Works && !slices.Contains(demands.Allow, fault.LostName) &&
		slices.ContainsFunc(slices.Concat(demands.Hosts, demands.Adopted), func(host string) bool { return served.Coverage.Covers(host) && !m.covered(host) })
}

// nameWarnings depend on other mounts, so they are worked out again for each status.
func (m *Pair) nameWarnings() (warnings []string) {
	own := m.Current()
	if own == nil {
		return nil
	}
	if ofSites := m.group.use.Load().Warnings; ofSites != nil {
		warnings = ofSites(own)
	}
	for _, old := range own.Retained {
		warnings = append(warnings, fmt.Sprintf("the earlier certificate with serial %x is still served for %s; deliver one for that, or set allow lost_name",
			old.Pair.Leaf().SerialNumber, policy.Abridge(old.Coverage)))
	}
	if m.group.glob == nil {
		return warnings
	}
	leaf := own.Pair.Leaf()
	for _, name := range own.Coverage {
		for other := range m.neighbours(name) {
			if theirs := other.Pair.Leaf(); theirs.PublicKeyAlgorithm == leaf.PublicKeyAlgorithm {
				return append(warnings, other.Mount.Path()+" also offers "+name+" with the same key type; only one of them is served")
			}
		}
	}
	return warnings
}
