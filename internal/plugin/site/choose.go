package site

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// rankEachTime is the longest list of the table that a site ranks at each lookup.
const rankEachTime = 8

// A site is the mounts of a host, in order. It may have none.
type site struct {
	index   *index
	mounts  []*Source
	hasGlob bool
	// rankings keeps those of long lists, by name. It is made when first needed.
	rankings atomic.Pointer[sync.Map]
}

// A ranking is what a site makes of a list of the table: its own pairs, and of those the verified ones that work.
type ranking struct{ of, ranked, verified []*mount.Served }

// A supportsFunc reports whether a client can use a certificate's key.
type supportsFunc func(*tls.Certificate) bool

func (s *site) add(mounts []*Source) {
	for _, m := range mounts {
		if !s.has(m.Group()) {
			s.index.order[membership{s, m.Group()}] = len(s.mounts)
			s.mounts, s.hasGlob = append(s.mounts, m), s.hasGlob || m.isGlob()
		}
	}
}

func (s *site) has(g *mount.Group) bool {
	_, ok := s.index.order[membership{s, g}]
	return ok
}

// ranked returns the site's pairs that have exactly this name: those that work
// first, then in the order of the config, then as they came to serve it.
func (s *site) ranked(name string) []*mount.Served { return s.ranking(name).ranked }

func (s *site) ranking(name string) (r ranking) {
	r.of = scope.Table().Lookup(name)
	if len(r.of) > rankEachTime {
		s.rankings.CompareAndSwap(nil, new(sync.Map))
		if last, ok := s.rankings.Load().Load(name); ok && &last.(ranking).of[0] == &r.of[0] {
			return last.(ranking)
		}
		defer func() { s.rankings.Load().Store(name, r) }()
	}
	r.ranked = s.rank(r.of)
	for _, served := range r.ranked {
		if served.Verified && served.Standing != mount.Broken {
			r.verified = append(r.verified, served)
		}
	}
	return r
}

func (s *site) rank(list []*mount.Served) (ranked []*mount.Served) {
	for _, served := range list {
		if s.has(served.Mount.Group()) {
			ranked = append(ranked, served)
		}
	}
	place := func(served *mount.Served) int { return s.index.order[membership{s, served.Mount.Group()}] }
	slices.SortStableFunc(ranked, func(a, b *mount.Served) int {
		return cmp.Or(cmp.Compare(a.Standing, b.Standing), cmp.Compare(place(a), place(b)))
	})
	return ranked
}

// fixed returns the best that the site serves outside its globs, whatever the names, or nil.
func (s *site) fixed(supports supportsFunc) *mount.Served {
	var list []*mount.Served
	for _, m := range s.mounts {
		if pair, ok := m.Pairs.(*mount.Pair); ok {
			if served := pair.Current(); served != nil && served.Standing == mount.Works && supports(&served.Pair.TLS) {
				return served
			} else if served != nil {
				list = append(list, served)
			}
		}
	}
	return best(supports, s.rank(list))
}

// choose returns the site's best pair for a name, or nil. With givesWay, Caddy's
// own lookup comes first.
func (s *site) choose(name string, supports supportsFunc) (served *mount.Served, givesWay bool) {
	exact, wildcard := s.ranking(name), s.ranking(policy.Wildcard(name))
	served = best(supports, exact.ranked, wildcard.ranked)
	switch {
	case served == nil:
		return nil, false
	case served.Standing == mount.Broken:
		return served, served.Mount.Group().Options().Glob
	case !isDoubtful(served):
		return served, false
	}
	if other := best(supports, exact.verified, wildcard.verified); other != nil && supports(&other.Pair.TLS) {
		return other, false
	}
	return served, slices.ContainsFunc(s.index.cached(name), func(e private.Entry) bool { return s.index.isVerified(&e.Certificate) })
}

// prefers reports whether what Caddy's lookup found is better than a pair that gives way.
func (s *site) prefers(cert *tls.Certificate, name string, served *mount.Served) bool {
	if cert.Leaf == nil { // a get_certificate module need not parse it
		return true
	}
	works := !isBroken(cert.Leaf, name) && !isBroken(cert.Leaf, policy.Wildcard(name))
	return policy.CoverageOf(cert.Leaf).Covers(name) && (served.Standing == mount.Broken || works && s.index.isVerified(cert))
}

// isDoubtful reports whether a pair gives way to any verified certificate.
func isDoubtful(served *mount.Served) bool {
	return served.IsUnverifiedTenant() && !slices.Contains(served.Mount.Group().Options().Allow, fault.Untrusted)
}

// CachedNames returns those under which a pair is filed in Caddy's cache. One that
// does not work leaves out those for which Caddy has a certificate of its own.
func CachedNames(cache *private.Cache, served *mount.Served) []string {
	if served.Standing != mount.Broken {
		return served.Names()
	}
	return slices.DeleteFunc(slices.Clone(served.Names()), func(name string) bool { return hasOwn(cache, name) })
}

// hasOwn reports whether Caddy has a valid certificate for a name that is no mount's.
func hasOwn(cache *private.Cache, name string) bool {
	return slices.ContainsFunc(append(cache.Entries(name), cache.Entries(policy.Wildcard(name))...), func(e private.Entry) bool {
		return !e.Mounted && certfile.InDate(e.Leaf, time.Now())
	})
}

// Rank orders the pairs of a name in Caddy's cache, as far as an order can say it.
func Rank(served *mount.Served) uint8 {
	rank := uint8(served.Standing)
	if isDoubtful(served) || served.Standing == mount.Broken {
		rank += uint8(mount.Broken)
	}
	return rank
}

// best returns the pair of the best standing that the client supports, or else the
// best of all. Of equals it takes the first, and of ranked lists that of the earlier.
func best(supports supportsFunc, lists ...[]*mount.Served) (found *mount.Served) {
	var first *mount.Served
	count := 0
	for _, list := range lists {
		if count += len(list); len(list) > 0 && (first == nil || list[0].Standing < first.Standing) {
			first = list[0]
		}
	}
	if count <= 1 {
		return first
	}
	for _, list := range lists {
		i := slices.IndexFunc(list, func(served *mount.Served) bool { return supports(&served.Pair.TLS) })
		if i >= 0 && (found == nil || list[i].Standing < found.Standing) {
			found = list[i]
		}
	}
	return cmp.Or(found, first)
}

// cached returns the certificates in Caddy's cache that cover a name, in its order.
func (x *index) cached(name string) []private.Entry {
	return append(x.cache.Entries(name), x.cache.Entries(policy.Wildcard(name))...)
}

// isBroken reports whether a leaf is that of a pair which has exactly this name, and does not work.
func isBroken(leaf *x509.Certificate, name string) bool {
	return slices.ContainsFunc(scope.Table().Lookup(name), func(s *mount.Served) bool { return s.Standing == mount.Broken && s.Pair.Leaf() == leaf })
}

// passOverBroken returns a better certificate from the cache, if Caddy's lookup found
// a pair that does not work. That takes an exact name before any wildcard.
func (x *index) passOverBroken(cert *tls.Certificate, name string, supports supportsFunc) *tls.Certificate {
	if !isBroken(cert.Leaf, name) {
		return cert
	}
	for _, e := range x.cached(name) {
		if !isBroken(e.Leaf, name) && !isBroken(e.Leaf, policy.Wildcard(name)) && certfile.InDate(e.Leaf, time.Now()) && supports(&e.Certificate) {
			return &e.Certificate
		}
	}
	return cert
}

// isVerified reports whether a certificate is valid under the system's CAs. It
// verifies each chain once.
func (x *index) isVerified(cert *tls.Certificate) bool {
	now, roots, key := time.Now(), mount.SystemRoots().Roots, weak.Make(cert.Leaf)
	value, known := x.verified.Load(key)
	paths, _ := value.(*policy.Paths)
	if !paths.From(roots) {
		issuers, _ := x509.ParseCertificates(slices.Concat(cert.Certificate[1:]...)) // without them it does not verify
		paths = roots.Verify(cert.Leaf, issuers)
		x.verified.Store(key, paths)
	}
	if !known {
		runtime.AddCleanup(cert.Leaf, func(x weak.Pointer[index]) {
			if x := x.Value(); x != nil {
				x.verified.Delete(key)
			}
		}, weak.Make(x))
	}
	return paths.Verified(now) && certfile.InDate(cert.Leaf, now) && certfile.Permits(cert.Leaf, status.RoleServer)
}
