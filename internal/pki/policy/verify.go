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
	// maxRemembered bounds the chains of issuers whose paths are remembered.
	maxRemembered = 1024
	// maxPartial bounds the ways up through the issuers of one chain.
	maxPartial = 16
)

// Roots are the CAs that chains are verified against. They never change.
type Roots struct {
	pool *x509.CertPool
	// trust is nil without a trust mount.
	trust *trust.Trust
	// dated leads from the copies in the pool to the CAs themselves.
	dated map[*x509.Certificate]*x509.Certificate
	// perLeaf is set if two leaves of one issuer may fare differently.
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

// Paths are the ways from a leaf to some roots, whatever their dates and usages.
// So they hold for as long as the roots do, and no chain is verified twice.
type Paths struct {
	roots *Roots
	// chains have the CAs above the leaf.
	chains [][]*x509.Certificate
	// If there are none, failure says why, and partial are the beginnings of one.
	failure string
	partial []partialPath
	// general is set if they hold for any leaf of the same issuers.
	general bool
}

// A partialPath leads up from a leaf through delivered issuers, and may have none.
type partialPath struct {
	cas []*x509.Certificate
	// defect says why it would verify under no root.
	defect string
}

// From reports whether the paths, which may be nil, were found under these roots.
func (p *Paths) From(r *Roots) bool { return p != nil && p.roots == r }

// Verified reports whether the CAs on some path are all valid.
func (p *Paths) Verified(now time.Time) bool {
	return slices.ContainsFunc(p.chains, func(chain []*x509.Certificate) bool { return firstOutOfDate(chain, now) == nil })
}

// PathsOf is Verify for a pair, whose leaf's signature the reader has checked. So
// a fleet under one issuer costs one verification.
func (r *Roots) PathsOf(pair *certfile.Pair) *Paths {
	leaf, issuers := pair.Leaf(), pair.Issuers()
	// With no key ID, the reader takes a signature that does not fit for a namesake's.
	if r.perLeaf || !hasIssuer(pair) || len(leaf.AuthorityKeyId) == 0 || !bytes.Equal(leaf.AuthorityKeyId, issuers[0].SubjectKeyId) ||
		!bytes.Equal(leaf.RawIssuer, issuers[0].RawSubject) || len(leaf.UnhandledCriticalExtensions) > 0 {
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
	// The root is unknown here, but the links that were delivered must hold.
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

// partialPaths returns all of them, the shortest first. A chain may carry an old
// and a renewed issuer at any level, and in any order.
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

// furthest returns the paths that cannot be continued. Above the leaf's issuer, a CA
// that is out of date continues none: a client may not need it, and cannot use it.
func furthest(paths []partialPath, now time.Time) (ends []partialPath) {
	for _, p := range paths {
		if n := len(p.cas); n == 0 || firstOutOfDate(p.cas[1:], now) == nil {
			ends = append(slices.DeleteFunc(ends, func(end partialPath) bool { return slices.Equal(end.cas, p.cas[:n-1]) }), p)
		}
	}
	return ends
}

// topOfCheckable stops at a link that Go refuses and other clients take: a weak
// signature, or an issuer's name in another encoding.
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

// verify describes what clients will do, so FIPS 140-only mode has no say in it.
func verify(leaf *x509.Certificate, options x509.VerifyOptions) (chains [][]*x509.Certificate, err error) {
	fips140.WithoutEnforcement(func() { chains, err = leaf.Verify(options) })
	return chains, err
}

// undated returns a copy that is always valid, and files the original under it.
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

// linked returns the issuers that lead up from a leaf. A chain has them first.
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

// best returns the CAs on which a client will rely. If no path verifies, they are the
// furthest that were delivered, less a root above an intermediate.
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
