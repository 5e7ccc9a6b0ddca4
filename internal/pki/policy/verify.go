package policy

import (
	"bytes"
	"crypto/x509"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Verified is the last chain of a mount that was found to verify. It spares a
// renewal the signature checks. It never changes.
type Verified struct {
	pair  *certfile.Pair
	roots *x509.CertPool
	// public is set if the roots are the system's, for want of a trust option.
	public bool
	// until is when the first CA on the path expires.
	until time.Time
}

// untrusted returns the fault of a candidate that does not verify and should.
func (c *comparison) untrusted(served *certfile.Pair) *fault.Fault {
	if c.Roots != nil {
		if err := c.verify(c.Pair, c.Roots); err != nil {
			return fault.New(fault.Untrusted, c.Certificate, "the chain from %q does not verify against the trust option: %v", c.Leaf.Issuer, err).
				Fix("deliver the full chain from a trusted CA, add its root to the bundle, or set allow untrusted")
		}
		return nil
	}

	// With no served pair to compare with, it matters whether an earlier one verified.
	if served == nil && (c.Verified == nil || !c.Verified.public) ||
		served != nil && (renews(c.Pair, served) || c.verify(served, c.SystemRoots()) != nil) {
		return nil
	}
	if err := c.verify(c.Pair, c.SystemRoots()); err != nil {
		return fault.New(fault.Untrusted, c.Certificate, "the chain from %q does not verify against the system's CAs, as the last one did: %v", c.Leaf.Issuer, err).
			Fix("deliver the full chain from a public CA; for a private one, set trust or allow untrusted")
	}
	return nil
}

// verify leaves the leaf's own dates and usage to the other rules.
func (c *comparison) verify(pair *certfile.Pair, roots *x509.CertPool) error {
	if last := c.Verified; last != nil && last.roots == roots && c.now.Before(last.until) && (last.pair == pair || renews(pair, last.pair)) {
		c.Verified = &Verified{pair, roots, last.public, last.until}
		return nil
	}
	leaf, at := pair.Leaf(), c.now
	if at.Before(leaf.NotBefore) {
		at = leaf.NotBefore
	} else if at.After(leaf.NotAfter) {
		at = leaf.NotAfter
	}
	options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool(), CurrentTime: at, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}}
	for _, issuer := range pair.Issuers() {
		options.Intermediates.AddCert(issuer)
	}
	chains, err := leaf.Verify(options)
	if invalid, ok := err.(x509.CertificateInvalidError); ok { //nolint:errorlint // Verify does not wrap it
		invalid.Detail = "" // it has the time, which would make the fault new at each poll
		return invalid
	} else if err != nil {
		return err
	}
	c.Verified = &Verified{pair: pair, roots: roots, public: c.Roots == nil, until: certfile.NextDate(chains[0][min(1, len(chains[0])-1):], at)}
	return nil
}

// renews reports whether pair verifies wherever old does: it has the same issuers
// and signature algorithm, and no new name that a constraint could rule out.
func renews(pair, old *certfile.Pair) bool {
	a, b := pair.Leaf(), old.Leaf()
	// The reader has checked the signature of an issuer in the chain. For one
	// outside it, the key ID tells it from a namesake.
	sameSigner := hasIssuer(pair) || len(a.AuthorityKeyId) > 0 && !certfile.SelfIssued(a)
	return sameSigner && bytes.Equal(a.RawIssuer, b.RawIssuer) && bytes.Equal(a.AuthorityKeyId, b.AuthorityKeyId) &&
		slices.EqualFunc(pair.TLS.Certificate[1:], old.TLS.Certificate[1:], bytes.Equal) &&
		a.SignatureAlgorithm == b.SignatureAlgorithm && len(a.UnhandledCriticalExtensions) == 0 && len(droppedNames(a, b)) == 0
}
