package site

import (
	"cmp"
	"crypto/x509"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// maxShortRow is the most claims on one name that a lookup examines one by one. A longer row of the
// mount table is reduced to a shortlist first.
const maxShortRow = 8

// A site holds the sources that are configured for a host, in config order. It may have no sources.
type site struct {
	index   *index
	sources []*Source
	hasGlob bool
	// shortlists caches the results of [site.claims] for long rows, by name. It is created on first use.
	shortlists atomic.Pointer[sync.Map]
}

func (s *site) add(sources ...*Source) {
	for _, source := range sources {
		if !s.has(source.Source) {
			s.index.order[membership{s, source.Source}] = len(s.sources)
			s.sources, s.hasGlob = append(s.sources, source), s.hasGlob || source.Options().Glob
		}
	}
}

func (s *site) has(source *mount.Source) bool {
	_, ok := s.placeOf(source)
	return ok
}

// placeOf returns the place of a source among the site's sources.
func (s *site) placeOf(source *mount.Source) (place int, ok bool) {
	if s != s.index.all {
		place, ok = s.index.order[membership{s, source}]
		return place, ok
	}
	// The feed asks this site while the other sites are still being added to order.
	if own := s.index.sources[source]; own != nil {
		return own.place, true
	}
	return 0, false
}

// candidates returns the site's pairs that may be served for a name, unsorted. If standIns is false,
// it leaves out earlier pairs and departed tenants. It can then be called before the other sites are
// provisioned.
func (s *site) candidates(name string, limits keyLimits, standIns bool) (candidates []candidate) {
	wildcard := policy.Wildcard(name)
	exact, above := s.claims(name), s.claims(wildcard)
	add := func(claim mount.Claim, row string) {
		order, isOwn := s.placeOf(claim.Mount.Source())
		if !isOwn {
			return
		}
		if !claim.Departed && claim.Newest.IsFiledUnder(row) {
			candidates = append(candidates, candidate{Entry: claim.Newest, claim: claim, exact: row == name, order: order})
		}
		if standIns && (claim.Departed || len(claim.Earlier) > 0) {
			for _, c := range s.index.standIns(claim, name, limits) {
				if c.exact == (row == name) {
					c.order = order
					candidates = append(candidates, c)
				}
			}
		}
	}
	for _, claim := range exact {
		if _, withheld := heldBy(claim, name, limits, exact, above); !withheld {
			add(claim, name)
		}
	}
	for _, claim := range above {
		if _, withheld := heldBy(claim, wildcard, limits, above, nil); !withheld && wildcard != name {
			add(claim, wildcard)
		}
	}
	return candidates
}

// standIns returns the pairs of a mount that are still served for a name although they are no longer
// on disk. For each key type, it returns the most recent pair that covers the name.
func (x *index) standIns(claim mount.Claim, name string, limits keyLimits) (candidates []candidate) {
	for i, e := range claim.Served() {
		var reason fault.Reason
		switch {
		case !e.Names.Covers(name), !e.Sound():
		case slices.ContainsFunc(candidates, func(c candidate) bool { return c.KeyType == e.KeyType }):
		case claim.Departed:
			if x.isExactHost(claim.State, name) {
				reason = fault.LostName
			}
		case i > 0:
			reason = inUse(claim.State, e, name, x.sites().hasHost(name), limits)
		}
		if reason != "" {
			candidates = append(candidates, candidate{Entry: e, claim: claim, standsIn: reason, exact: e.Names.Has(name)})
		}
	}
	return candidates
}

// defaults returns the pairs that the site may serve for a name that no pair covers. Globs provide no
// default.
func (s *site) defaults(name string, limits keyLimits) (candidates []candidate) {
	for order, source := range s.sources {
		m := source.Single()
		if m == nil || m.State().Newest == nil {
			continue
		}
		claim := mount.Claim{State: m.State()}
		candidates = append(candidates, candidate{Entry: claim.Newest, claim: claim, order: order})
		for _, e := range claim.Earlier {
			if reason := inUse(claim.State, e, name, true, limits); reason != "" && (e.OnlySPIFFE || !claim.Newest.Sound()) {
				candidates = append(candidates, candidate{Entry: e, claim: claim, standsIn: reason, order: order})
			}
		}
		if claim.Newest.Sound() && len(candidates) > maxShortRow {
			break // a site may have thousands of mounts, and any name may be asked for
		}
	}
	// A leaf with only a SPIFFE ID covers every host of its site.
	if isSPIFFE := func(c candidate) bool { return c.OnlySPIFFE }; slices.ContainsFunc(candidates, isSPIFFE) {
		return slices.DeleteFunc(candidates, func(c candidate) bool { return !c.OnlySPIFFE })
	}
	return candidates
}

// A shortlist holds the claims from a long row that could win on a site, and the row that they came
// from.
type shortlist struct{ row, claims []mount.Claim }

// claims returns the claims on a name, which may include claims from other sites. If there are many,
// it returns only the claims that could win on this site, so that lookups stay fast when thousands of
// tenants share a name.
func (s *site) claims(name string) []mount.Claim {
	row := scope.Table().Lookup(name)
	if len(row) <= maxShortRow {
		return row
	}
	s.shortlists.CompareAndSwap(nil, new(sync.Map))
	if last, ok := s.shortlists.Load().Load(name); ok && &last.(shortlist).row[0] == &row[0] {
		return last.(shortlist).claims
	}
	claims := s.shorten(row, name)
	s.shortlists.Load().Store(name, shortlist{row, claims})
	return claims
}

// A class groups the claims that differ only in config order, issue date and time of arrival.
type class struct {
	// source is nil for the single mounts that no tag can select.
	source                             *mount.Source
	key                                x509.PublicKeyAlgorithm
	holds, inDate, doubted, isVerified bool
}

// shorten keeps two claims from each class: the first in order, and the most recently issued.
func (s *site) shorten(row []mount.Claim, name string) (kept []mount.Claim) {
	type leaders struct {
		first, latest mount.Claim
		order         int
	}
	classes := make(map[class]*leaders)
	var inOrder []*leaders
	for _, claim := range row {
		order, isOwn := s.placeOf(claim.Mount.Source())
		if !isOwn {
			continue
		}
		e, source := claim.Newest, s.sources[order]
		if len(claim.Earlier) > 0 {
			kept = append(kept, claim)
			continue
		}
		c := class{key: e.KeyType, holds: claim.Holds(name), inDate: e.InDate, doubted: e.Doubt != nil, isVerified: e.Verified}
		if source.Options().Glob || len(source.Tags) > 0 && !source.inSite {
			c.source = source.Source
		}
		l := classes[c]
		switch {
		case l == nil:
			classes[c] = &leaders{claim, claim, order}
			inOrder = append(inOrder, classes[c])
			continue
		case order < l.order, order == l.order && claim.Since < l.first.Since:
			l.first, l.order = claim, order
		}
		if cmp.Or(e.NotBefore.Compare(l.latest.Newest.NotBefore), cmp.Compare(l.latest.Since, claim.Since)) > 0 {
			l.latest = claim
		}
	}
	for _, l := range inOrder {
		kept = append(kept, l.first)
		if l.latest != l.first {
			kept = append(kept, l.latest)
		}
	}
	return kept
}

// isExactHost reports whether a name is listed literally as a host, either of the mount or of any
// site.
func (x *index) isExactHost(state *mount.State, name string) bool {
	_, isSites := x.sites().hosts[name]
	return isSites || state.Options().Hosts.Has(name)
}
