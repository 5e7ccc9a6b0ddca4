package trust

import (
	"bytes"
	"crypto/x509"
	"slices"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// A standing says whether the peers of a list's signer can still get in. Leaving
// the bundle does not settle that, since peers send intermediates themselves.
type standing int

const (
	// active is also that of a signer that has never been in the bundle.
	active standing = iota
	// uncertain is that of an intermediate whose root is unknown, and may be in the
	// bundle. Until it expires its list stays in force, but nobody need publish that.
	uncertain
	retired
)

func (m *merge) standing(list edition) standing {
	if list.signer == nil || slices.ContainsFunc(m.cas.bySubject[list.issuer], func(ca *x509.Certificate) bool {
		return sameKey(ca, list.signer) && !m.now.After(ca.NotAfter)
	}) {
		return active
	}
	top := list.signerChain[len(list.signerChain)-1]
	// A CA from the same issuer is beside top, and not above it.
	mayBeAbove := func(ca *x509.Certificate) bool { return !bytes.Equal(ca.RawIssuer, top.RawIssuer) }
	switch {
	case m.now.After(list.signer.NotAfter):
		return retired
	case slices.ContainsFunc(list.signerChain, m.issuedByBundle):
		return active
	case !certfile.SelfIssued(top) && slices.ContainsFunc(m.cas.CAs, mayBeAbove):
		return uncertain
	}
	return retired
}

func (m *merge) issuedByBundle(cert *x509.Certificate) bool {
	return !certfile.SelfIssued(cert) && slices.ContainsFunc(m.cas.CAs, func(ca *x509.Certificate) bool {
		return certfile.MayHaveIssued(ca, cert.RawIssuer, cert.AuthorityKeyId)
	})
}

// chainOf continues what earlier bundles have shown of a signer's issuers.
func (m *merge) chainOf(signer *x509.Certificate, held []edition) []*x509.Certificate {
	if signer == nil {
		return nil
	}
	if i := slices.IndexFunc(held, func(list edition) bool { return signer.Equal(list.signer) }); i >= 0 {
		return m.cas.extend(held[i].signerChain)
	}
	return m.cas.extend([]*x509.Certificate{signer})
}

// withdrawn reports whether a list was taken away, and not just damaged or put
// back to an older edition. Another root may have cross-signed a retired one.
func (m *merge) withdrawn(list edition) bool {
	return !slices.Contains(m.unusable, list.file) &&
		!slices.ContainsFunc(m.lists, func(other edition) bool { return m.onDisk(other) && other.sameSeries(list) })
}
