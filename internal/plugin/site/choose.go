package site

import (
	"cmp"
	"crypto/tls"
	"slices"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A candidate is a pair that may be served for a name.
type candidate struct {
	*policy.Entry
	claim mount.Claim
	// standsIn is why a pair that is not its mount's newest is in use. It is "" for the newest.
	standsIn fault.Reason
	// exact is set if the pair has the name itself, and not a wildcard for it.
	exact bool
	// order is the place of its source in the config.
	order int

	// rank sets these.
	unsupported, givesWay bool
}

// A step is one of the rules that put two candidates in order.
type step struct {
	compare func(a, b *candidate) int
	// loses is how explain describes the candidate that comes second.
	loses string
}

// steps are tried in order, until one tells two candidates apart.
var steps = []step{
	{lastIf(func(c *candidate) bool { return c.unsupported }), "the client or the site cannot use its key"},
	{lastIf(func(c *candidate) bool { return c.Fault() != nil }), "it has a fault"},
	{lastIf(func(c *candidate) bool { return c.Fault() != nil && !c.InDate }), "it is not within its dates"},
	{lastIf(func(c *candidate) bool { return c.Doubt != nil }), "it has a doubt"},
	{lastIf(func(c *candidate) bool { return c.givesWay }), "it is from a glob, and no trusted CA vouches for it"},
	{lastIf(func(c *candidate) bool { return c.standsIn != "" }), "it is its mount's earlier certificate"},
	{lastIf(func(c *candidate) bool { return !c.exact }), "the exact name comes before a wildcard"},
	{func(a, b *candidate) int { return cmp.Compare(a.order, b.order) }, "it comes later in the config"},
	{byIssue, "the other was issued later"},
	{func(a, b *candidate) int { return cmp.Compare(a.claim.Since, b.claim.Since) }, "the other served the name first"},
}

// stepsBeforeVouching counts the steps before the one for givesWay.
const stepsBeforeVouching = 4

func lastIf(isWorse func(*candidate) bool) func(a, b *candidate) int {
	return func(a, b *candidate) int {
		switch worse := isWorse(a); {
		case worse == isWorse(b):
			return 0
		case worse:
			return 1
		}
		return -1
	}
}

// byIssue puts the later of two verified tenants first. Anyone can date a certificate
// that no CA vouches for, so those keep the order in which they came.
func byIssue(a, b *candidate) int {
	if !a.Verified || !b.Verified || a.claim.Options().ExclusiveNames || a.claim.Mount == b.claim.Mount {
		return 0
	}
	return b.NotBefore.Compare(a.NotBefore)
}

// compareBy returns the order of two candidates by the first of some steps that tells them apart.
func compareBy(steps []step, a, b *candidate) int {
	for _, s := range steps {
		if order := s.compare(a, b); order != 0 {
			return order
		}
	}
	return 0
}

// decisive returns the step that tells two candidates apart.
func decisive(a, b *candidate) step {
	for _, s := range steps {
		if s.compare(a, b) != 0 {
			return s
		}
	}
	return steps[len(steps)-1]
}

// rank sorts candidates, the best first.
func rank(candidates []candidate, supports func(*tls.Certificate) bool) {
	if len(candidates) < 2 {
		return
	}
	for i := range candidates {
		candidates[i].unsupported = !supports(&candidates[i].Pair.TLS)
	}
	// A tenant gives way only to a verified pair that the steps before have left.
	best := slices.MinFunc(candidates, func(a, b candidate) int { return compareBy(steps[:stepsBeforeVouching], &a, &b) })
	hasVerified := slices.ContainsFunc(candidates, func(c candidate) bool { return c.Verified && compareBy(steps[:stepsBeforeVouching], &c, &best) == 0 })
	for i := range candidates {
		candidates[i].givesWay = hasVerified && candidates[i].needsVouching()
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int { return compareBy(steps, &a, &b) })
}

// needsVouching reports whether the pair is a tenant's that gives way to any verified certificate.
func (c *candidate) needsVouching() bool {
	return c.claim.IsUnverifiedTenant(c.Entry) && !c.claim.Options().Allows(fault.Untrusted)
}

// isLastResort reports whether any valid certificate of Caddy's is better than the pair.
func (c *candidate) isLastResort() bool { return !c.Sound() || c.standsIn == fault.LostName }

// inUse returns why an earlier pair is in use for a name, or "" if it is not. isHost says
// whether the name matches the host of any site.
func inUse(state *mount.State, earlier *policy.Entry, name string, isHost bool, limits keyLimits) fault.Reason {
	newest, o := state.Newest, state.Options()
	switch {
	case !newest.Sound():
		return newest.Problem().Reason
	case newest.Names.Covers(name), newest.OnlySPIFFE && earlier.OnlySPIFFE:
		if !limits.fits(newest.KeyType) && limits.fits(earlier.KeyType) && !o.Allows(fault.WrongKeyType) {
			return fault.WrongKeyType
		}
	case o.Allows(fault.LostName):
	case isHost, o.Hosts.Covers(name), len(o.Hosts) == 0 && earlier.Unrelated:
		return fault.LostName
	}
	return ""
}

// heldBy returns the tenant that keeps a name from a claim on it under exclusive_names, or false.
// exact and above are the claims on the name and on its wildcard. A key that the site cannot use holds nothing.
func heldBy(claim mount.Claim, name string, limits keyLimits, exact, above []mount.Claim) (mount.Claim, bool) {
	if !claim.Options().ExclusiveNames {
		return mount.Claim{}, false
	}
	own := claim.Main()
	firstIn := func(row []mount.Claim, held string) (mount.Claim, bool) {
		for _, rival := range row {
			isTenant := rival.Mount != claim.Mount && rival.Mount.Source() == claim.Mount.Source()
			if !isTenant || rival.Since >= claim.Since || !rival.Holds(held) || !limits.fits(rival.Newest.KeyType) {
				continue
			}
			// The same leaf is a directory that was renamed.
			if (rival.Newest.Verified || !own.Verified) && rival.Newest.LeafHash != own.LeafHash {
				return rival, true
			}
		}
		return mount.Claim{}, false
	}
	if rival, ok := firstIn(exact, name); ok {
		return rival, true
	}
	return firstIn(above, policy.Wildcard(name))
}
