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
	// standsIn is the reason why an earlier pair is still served. It is "" for a mount's newest pair.
	standsIn fault.Reason
	// exact is set if the pair has the name itself, and not a wildcard for it.
	exact bool
	// order is the position of the pair's source in the config.
	order int

	// rank sets unsupported if the client or the site cannot use the key, and givesWay if the pair is an
	// unverified tenant's and a verified pair is available.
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
	{lastIf(func(c *candidate) bool { return c.Fault() != nil && !c.InDate }), "it is expired or not yet valid"},
	{lastIf(func(c *candidate) bool { return c.Doubt != nil }), "its chain has changed in a way that may be a mistake"},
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

// byIssue puts the more recently issued of two verified tenants first. Unverified certificates keep
// their order of arrival, since anyone can put any date in them.
func byIssue(a, b *candidate) int {
	if !a.Verified || !b.Verified || a.claim.Options().ExclusiveNames || a.claim.Mount == b.claim.Mount {
		return 0
	}
	return b.NotBefore.Compare(a.NotBefore)
}

// compareBy compares two candidates by the first step that tells them apart.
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
	// An unverified tenant gives way only to a verified pair that is tied for first place after the
	// earlier steps.
	best := slices.MinFunc(candidates, func(a, b candidate) int { return compareBy(steps[:stepsBeforeVouching], &a, &b) })
	hasVerified := slices.ContainsFunc(candidates, func(c candidate) bool { return c.Verified && compareBy(steps[:stepsBeforeVouching], &c, &best) == 0 })
	for i := range candidates {
		candidates[i].givesWay = hasVerified && candidates[i].needsVouching()
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int { return compareBy(steps, &a, &b) })
}

// needsVouching reports whether the pair belongs to an unverified tenant, so that any verified
// certificate is preferred to it.
func (c *candidate) needsVouching() bool {
	return c.claim.IsUnverifiedTenant(c.Entry) && !c.claim.Options().Allows(fault.Untrusted)
}

// isLastResort reports whether any valid certificate that Caddy has is preferred to the pair.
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

// heldBy returns the other tenant that already holds a name, if exclusive_names therefore denies the
// name to claim. exact holds the claims on the name, and above holds the claims on its wildcard. A
// tenant whose key the site cannot use holds no name.
func heldBy(claim mount.Claim, name string, limits keyLimits, exact, above []mount.Claim) (mount.Claim, bool) {
	if !claim.Options().ExclusiveNames {
		return mount.Claim{}, false
	}
	own := claim.Main()
	firstIn := func(row []mount.Claim, held string) (mount.Claim, bool) {
		for _, rival := range row {
			isEarlierTenant := rival.Mount != claim.Mount && rival.Mount.Source() == claim.Mount.Source() && rival.Since < claim.Since
			if !isEarlierTenant || !rival.Holds(held) || !limits.fits(rival.Newest.KeyType) {
				continue
			}
			// A rival with the same leaf is this tenant, before its directory was renamed.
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
