package policy

import (
	"bytes"
	"cmp"
	"crypto/fips140"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status"
)

const (
	// maxRemembered limits the number of issuer chains whose verification is cached.
	maxRemembered = 1024
	// maxPartial limits the number of paths that are tried through the issuers of one chain.
	maxPartial = 16
)

// Roots are the CAs that chains are verified against. They never change.
type Roots struct {
	pool *x509.CertPool
	// trust is nil without a trust mount.
	trust *trust.Trust
	// dated maps each copy in the pool, made by [undated], to the original CA.
	dated map[*x509.Certificate]*x509.Certificate
	// perLeaf is set if two leaves of one issuer may verify differently, so that no result can be
	// cached.
	perLeaf bool

	mu         sync.Mutex
	remembered map[[sha256.Size]byte]*Paths
}

// NewRoots joins the system's CAs and those of a trust mount. Either may be nil.
func NewRoots(system *x509.CertPool, t *trust.Trust) *Roots {
	r := &Roots{pool: cmp.Or(system, x509.NewCertPool()), trust: t, dated: make(map[*x509.Certificate]*x509.Certificate)}
	if t != nil {
		r.pool = r.pool.Clone()
		r.perLeaf = t.HasDomains()
		for _, ca := range t.CAs {
			r.pool.AddCert(undated(ca, r.dated))
			r.perLeaf = r.perLeaf || !ca.IsCA
		}
	}
	return r
}

// Paths are the chains from a leaf to the roots, found without regard to validity periods or key
// usages. They stay correct for as long as the roots are the same, so no chain is verified twice.
type Paths struct {
	roots *Roots
	// chains have the CAs above the leaf.
	chains [][]*x509.Certificate
	// If there are no chains, failure says why, and partial has the paths that stop short of a
	// root.
	failure string
	partial []partialPath
	// general is set if the paths also hold for any other leaf with the same issuers.
	general bool
}

// A partialPath leads up from a leaf through the issuers that were delivered with it. It may be
// empty.
type partialPath struct {
	cas []*x509.Certificate
	// defect says why the path would fail to verify even if its root were trusted.
	defect string
}

// From reports whether the paths, which may be nil, were found under these roots.
func (p *Paths) From(r *Roots) bool { return p != nil && p.roots == r }

// Verified reports whether the CAs on some path are all valid.
func (p *Paths) Verified(now time.Time) bool {
	return slices.ContainsFunc(p.chains, func(chain []*x509.Certificate) bool { return firstOutOfDate(chain, now) == nil })
}

// PathsOf is [Roots.Verify] with a cache, so that many certificates from one issuer cost one
// verification. This is safe because package certfile has already checked the leaf's signature.
func (r *Roots) PathsOf(pair *certfile.Pair) *Paths {
	leaf, issuers := pair.Leaf(), pair.Issuers()
	if r.perLeaf || !isSignedByFirstIssuer(pair) || len(leaf.UnhandledCriticalExtensions) > 0 {
		return r.Verify(leaf, issuers)
	}
	key := sha256.Sum256(append(slices.Concat(pair.TLS.Certificate[1:]...), byte(leaf.SignatureAlgorithm)))
	r.mu.Lock()
	paths := r.remembered[key]
	r.mu.Unlock()
	if paths != nil {
		return paths
	}
	if paths = r.Verify(leaf, issuers); paths.general {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.remembered == nil || len(r.remembered) >= maxRemembered {
			r.remembered = make(map[[sha256.Size]byte]*Paths)
		}
		r.remembered[key] = paths
	}
	return paths
}

// isSignedByFirstIssuer reports whether package certfile has checked the leaf's signature
// against the first issuer. That needs matching key IDs: without them, certfile takes a bad
// signature to mean that the issuer is another CA of the same name.
func isSignedByFirstIssuer(pair *certfile.Pair) bool {
	if !hasIssuer(pair) {
		return false
	}
	leaf, issuer := pair.Leaf(), pair.Issuers()[0]
	sameKeyID := len(leaf.AuthorityKeyId) > 0 && bytes.Equal(leaf.AuthorityKeyId, issuer.SubjectKeyId)
	return sameKeyID && bytes.Equal(leaf.RawIssuer, issuer.RawSubject)
}

// Verify finds the paths of a leaf.
func (r *Roots) Verify(leaf *x509.Certificate, issuers []*x509.Certificate) *Paths {
	dated := make(map[*x509.Certificate]*x509.Certificate)
	options := x509.VerifyOptions{Roots: r.pool, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}}
	for _, issuer := range issuers {
		options.Intermediates.AddCert(undated(issuer, dated))
	}
	chains, err := verify(undated(leaf, dated), options)
	if r.trust != nil && err == nil {
		chains = slices.DeleteFunc(chains, func(chain []*x509.Certificate) bool { return !r.trust.Vouches(chain[len(chain)-1], leaf) })
		if len(chains) == 0 {
			err = errors.New("its CA vouches only for SPIFFE IDs of its own trust domain")
		}
	}
	_, unknown := errors.AsType[x509.UnknownAuthorityError](err)
	p := &Paths{roots: r, general: (err == nil || unknown) && !slices.ContainsFunc(issuers, hasConstraints)}
	for _, chain := range chains {
		above := make([]*x509.Certificate, len(chain)-1)
		for i, ca := range chain[1:] {
			above[i] = cmp.Or(dated[ca], r.dated[ca], ca)
		}
		p.chains = append(p.chains, above)
		p.general = p.general && len(above) > 0 && !slices.ContainsFunc(above, hasConstraints)
	}
	if err == nil {
		return p
	}
	// Clients may trust a root that is unknown here. Even so, the certificates that were delivered
	// must verify against each other.
	p.failure, p.partial = err.Error(), partialPaths(leaf, issuers)
	for i, path := range p.partial {
		options.Roots, options.Intermediates = x509.NewCertPool(), x509.NewCertPool()
		options.Roots.AddCert(undated(topOfCheckable(leaf, path.cas), dated))
		for _, ca := range path.cas {
			options.Intermediates.AddCert(undated(ca, dated))
		}
		if _, err := verify(undated(leaf, dated), options); err != nil {
			p.partial[i].defect, p.general = err.Error(), false
		}
	}
	return p
}

// partialPaths returns every path up from the leaf through the issuers, the shortest first. A
// chain may carry both an old and a renewed issuer at any level, and in any order.
func partialPaths(leaf *x509.Certificate, issuers []*x509.Certificate) []partialPath {
	paths := []partialPath{{}}
	for i := 0; i < len(paths); i++ {
		cas := paths[i].cas
		below := top(leaf, cas)
		if certfile.SelfIssued(below) {
			continue
		}
		for _, ca := range issuers {
			if len(paths) < maxPartial && !slices.Contains(cas, ca) && certfile.MayHaveIssued(ca, below.RawIssuer, below.AuthorityKeyId) {
				paths = append(paths, partialPath{cas: append(slices.Clip(cas), ca)})
			}
		}
	}
	return paths
}

// furthest returns the paths that cannot be extended. Above the leaf's own issuer, a CA that is
// expired or not yet valid extends no path: clients cannot use that CA, and may not need it.
func furthest(paths []partialPath, now time.Time) (ends []partialPath) {
	for _, p := range paths {
		if n := len(p.cas); n == 0 || firstOutOfDate(p.cas[1:], now) == nil {
			ends = append(slices.DeleteFunc(ends, func(end partialPath) bool { return slices.Equal(end.cas, p.cas[:n-1]) }), p)
		}
	}
	return ends
}

// topOfCheckable returns the highest certificate on the path that Go can verify up to. It stops at
// a link that Go refuses but other clients accept: a weak signature, or an issuer's name in
// another encoding.
func topOfCheckable(cert *x509.Certificate, path []*x509.Certificate) *x509.Certificate {
	for _, ca := range path {
		if hasWeakSignature(cert) || !bytes.Equal(cert.RawIssuer, ca.RawSubject) {
			break
		}
		cert = ca
	}
	return cert
}

func hasWeakSignature(cert *x509.Certificate) bool {
	weak := []x509.SignatureAlgorithm{x509.UnknownSignatureAlgorithm, x509.MD5WithRSA, x509.SHA1WithRSA, x509.DSAWithSHA1, x509.DSAWithSHA256, x509.ECDSAWithSHA1}
	return slices.Contains(weak, cert.SignatureAlgorithm) && !certfile.SelfIssued(cert)
}

// verify predicts what clients will do, so it ignores this process's FIPS 140-only mode.
func verify(leaf *x509.Certificate, options x509.VerifyOptions) (chains [][]*x509.Certificate, err error) {
	fips140.WithoutEnforcement(func() { chains, err = leaf.Verify(options) })
	return chains, err
}

// undated returns a copy of cert that is valid at all times, and records the original in
// originals.
func undated(cert *x509.Certificate, originals map[*x509.Certificate]*x509.Certificate) *x509.Certificate {
	always := *cert
	always.NotBefore, always.NotAfter = time.Time{}, time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)
	originals[&always] = cert
	return &always
}

func hasConstraints(ca *x509.Certificate) bool {
	nameConstraints := asn1.ObjectIdentifier{2, 5, 29, 30}
	return slices.ContainsFunc(ca.Extensions, func(e pkix.Extension) bool { return e.Id.Equal(nameConstraints) })
}

// linked returns the issuers at the start of the list that form a path up from the leaf.
func linked(leaf *x509.Certificate, issuers []*x509.Certificate) []*x509.Certificate {
	for i, ca := range issuers {
		if below := top(leaf, issuers[:i]); certfile.SelfIssued(below) || !certfile.MayHaveIssued(ca, below.RawIssuer, below.AuthorityKeyId) {
			return issuers[:i]
		}
	}
	return issuers
}

func top(leaf *x509.Certificate, path []*x509.Certificate) *x509.Certificate {
	if len(path) == 0 {
		return leaf
	}
	return path[len(path)-1]
}

func firstOutOfDate(certs []*x509.Certificate, now time.Time) *x509.Certificate {
	for _, cert := range certs {
		if !certfile.InDate(cert, now) {
			return cert
		}
	}
	return nil
}

// best returns the path that a client will rely on. If no path verifies, it returns the longest
// delivered path, without a root that sits above an intermediate.
func (p *Paths) best(leaf *x509.Certificate, role status.Role, now time.Time) partialPath {
	paths := furthest(p.partial, now)
	for i, path := range paths {
		if n := len(path.cas); n > 1 && certfile.SelfIssued(path.cas[n-1]) {
			paths[i].cas = path.cas[:n-1]
		}
	}
	for _, chain := range p.chains {
		paths = append(paths, partialPath{cas: chain})
	}
	rank := func(path partialPath) int {
		switch {
		case firstOutOfDate(path.cas, now) != nil:
			return 0
		case path.defect != "" || wrongUsage(leaf, path.cas, role) != nil:
			return 1
		case len(p.chains) > 0:
			return 2
		}
		return 2 + len(path.cas)
	}
	return slices.MaxFunc(paths, func(a, b partialPath) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), earliestEnd(leaf, a.cas).Compare(earliestEnd(leaf, b.cas)))
	})
}

func earliestEnd(leaf *x509.Certificate, path []*x509.Certificate) time.Time {
	end := leaf.NotAfter
	for _, ca := range path {
		if ca.NotAfter.Before(end) {
			end = ca.NotAfter
		}
	}
	return end
}
