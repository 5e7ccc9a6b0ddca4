package site

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"runtime"
	"slices"
	"time"
	"weak"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/status"
)

// This file weighs the certificates that Caddy's own lookup finds against the pairs of mounts.

var errNoCertificate = errors.New("no certificate is available")

// askCaddy returns the result of Caddy's own lookup. Caddy prefers an exact name to any wildcard, and
// takes the first entry for a name. If that entry is only a last resort, askCaddy looks in the cache
// for a better certificate.
func (x *index) askCaddy(r request) choice {
	cert, err := r.askCaddy()
	if err != nil || len(cert.Certificate) == 0 {
		return choice{err: cmp.Or(err, errNoCertificate)}
	}
	found := x.identify(cert, r)
	if found.pair == nil || r.hasSelection {
		return found
	}
	if !found.pair.isLastResort() && r.limits.fits(found.pair.KeyType) {
		return found
	}
	pairs := []candidate{*found.pair}
	for _, other := range x.cached(r) {
		if other.works() && r.supports(other.cert) {
			return other
		}
		if other.pair != nil {
			pairs = append(pairs, *other.pair)
		}
	}
	// An earlier pair for a lost name is a last resort too, but a better one than a pair with a fault.
	return chosen(first(pairs, r))
}

// identify finds the mount that a certificate for a name came from, if any.
func (x *index) identify(cert *tls.Certificate, r request) choice {
	// Two mounts have the same pair if both have inherited it, and it may be only an earlier pair in one.
	owners := slices.DeleteFunc(x.all.candidates(r.name, r.limits, true), func(c candidate) bool {
		return &c.Pair.TLS.Certificate[0][0] != &cert.Certificate[0][0]
	})
	if owner := first(owners, r); owner != nil {
		return choice{cert: cert, pair: owner}
	}
	return choice{cert: private.WithLeaf(cert)}
}

// cached returns the certificates in Caddy's cache that cover a name, in its order.
func (x *index) cached(r request) (choices []choice) {
	for _, e := range append(x.cache.Entries(r.name), x.cache.Entries(policy.Wildcard(r.name))...) {
		// A mounted pair that is not known here is another config's.
		if c := x.identify(&e.Certificate, r); c.pair != nil || !e.Mounted {
			choices = append(choices, c)
		}
	}
	return choices
}

// lookInCache imitates Caddy's lookup, but never obtains or renews a certificate.
func (x *index) lookInCache(r request) (*tls.Certificate, error) {
	for _, name := range []string{r.name, policy.Wildcard(r.name)} {
		entries := x.cache.Entries(name)
		if len(entries) == 0 {
			continue
		}
		i := slices.IndexFunc(entries, func(e private.Entry) bool { return r.supports(&e.Certificate) && certfile.InDate(e.Leaf, time.Now()) })
		return &entries[max(0, i)].Certificate, nil
	}
	return nil, errNoCertificate
}

// works reports whether the certificate is fit to serve. A mount's pair must not be a last resort, and
// any other certificate must be within its validity period.
func (c choice) works() bool {
	if c.pair != nil {
		return !c.pair.isLastResort()
	}
	return c.cert.Leaf == nil || certfile.InDate(c.cert.Leaf, time.Now()) // a get_certificate module need not parse it
}

// covers reports whether a client that asks for a name accepts the certificate's names.
func (c choice) covers(name string) bool {
	switch {
	case c.cert == nil:
		return false
	case c.pair != nil:
		return c.pair.Names.Covers(name) || c.pair.OnlySPIFFE
	}
	return c.cert.Leaf == nil || policy.CoverageOf(c.cert.Leaf).Covers(name)
}

// isBetter reports whether c, which Caddy found, should be served instead of own, the site's best
// pair.
func (x *index) isBetter(c choice, own *candidate, r request) bool {
	switch {
	case !c.covers(r.name), !c.works(), !r.supports(c.cert) && r.supports(&own.Pair.TLS):
		return false
	case own.isLastResort(), !r.limits.fits(own.KeyType) && r.supports(c.cert):
		return true
	case !own.needsVouching():
		return false
	case c.pair != nil:
		return c.pair.Verified
	}
	return c.cert.Leaf == nil || x.isVerified(c.cert)
}

// isVerified reports whether a certificate of Caddy's is valid under the system's CAs. It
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

// hasOwn reports whether Caddy's cache has a valid certificate for exactly this name that did not come
// from a mount.
func (x *index) hasOwn(name string) bool {
	return slices.ContainsFunc(x.cache.Entries(name), func(e private.Entry) bool { return !e.Mounted && certfile.InDate(e.Leaf, time.Now()) })
}
