// Package trust verifies peers against a bundle of CAs and their CRLs. It does no I/O and reads no
// clock.
//
// [Decide] turns the files of a mount into a [Trust], which never changes. A [Verifier] applies one
// module's [Rules] to a Trust.
//
// Revocation has two halves. lists.go decides which CRLs are in force. A CRL is "proven" once its
// signature has been checked against its signer's certificate, which is in the bundle or comes from
// a peer. A CRL stays in force until a later proven CRL replaces it, or its signer expires.
// revocation.go decides which peers are refused: a peer needs one whole path on which no
// certificate is revoked.
package trust

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"maps"
	"slices"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// Trust is a set of CAs and the CRLs in force. It never changes.
type Trust struct {
	// CAs are sorted and distinct.
	CAs     []*x509.Certificate
	Issuers Issuers

	// files has the CAs that are on disk. CAs also includes the kept CAs.
	files     bundles
	kept      []keptCA
	pool      *x509.CertPool
	bySubject map[certfile.Name][]*x509.Certificate
	// names and listNames cache the parsed subjects of the CAs and issuers of the CRLs, by their DER.
	names, listNames map[string]certfile.Name
	// domains has, by their DER, the CAs that vouch only for some SPIFFE trust domains.
	domains map[string][]string
	// noted are the CAs that peers have presented, and that chain to the bundle.
	noted []*x509.Certificate
	// isView is set if noted has the CAs of one peer, and the trust serves only to verify that peer.
	isView bool

	lists    []list
	byIssuer map[certfile.Name][]list // by the issuers of the certificates that a CRL speaks for
	// doubtsAll is set if a peer may be refused although none of the certificates that it sends is
	// revoked. That happens when a CA of the bundle is revoked, or a CRL is damaged.
	doubtsAll bool
}

// newTrust returns the trust of these CAs, with no CRLs. With no CAs it trusts no one.
func newTrust(files bundles, kept []keptCA) *Trust {
	all := files.with(kept)
	t := &Trust{
		CAs: all.union(), files: files, kept: kept, domains: all.domains(),
		bySubject: make(map[certfile.Name][]*x509.Certificate), names: make(map[string]certfile.Name),
	}
	t.Issuers, t.pool = issuersOf(t.CAs), poolOf(t.CAs)
	for _, ca := range t.CAs {
		subject := certfile.NameOf(ca.RawSubject)
		t.bySubject[subject], t.names[string(ca.RawSubject)] = append(t.bySubject[subject], ca), subject
	}
	return t
}

// nameOf parses a distinguished name. It has a cache of the names that handshakes are likely to
// meet.
func (t *Trust) nameOf(der []byte) certfile.Name {
	if known, ok := t.names[string(der)]; ok {
		return known
	}
	if known, ok := t.listNames[string(der)]; ok {
		return known
	}
	return certfile.NameOf(der)
}

func (t *Trust) has(cert *x509.Certificate) bool {
	return slices.ContainsFunc(t.bySubject[t.nameOf(cert.RawSubject)], cert.Equal)
}

// SameAs reports whether two trusts give every peer the same verdict.
func (t *Trust) SameAs(other *Trust) bool {
	return other != nil && t.pool == other.pool && slices.EqualFunc(t.lists, other.lists, list.equal)
}

// Adds reports whether t differs from earlier in its CAs, or has a CRL that earlier lacks. earlier
// may be nil.
func (t *Trust) Adds(earlier *Trust) bool {
	if earlier == nil {
		return true
	}
	return !t.files.equal(earlier.files) || len(t.CAs) != len(earlier.CAs) || len(t.ListsBeyond(earlier)) > 0
}

// CRLs returns the latest CRLs in force.
func (t *Trust) CRLs() (crls []*CRL) {
	for _, l := range t.lists {
		if t.isLatest(l) {
			crls = append(crls, l.CRL)
		}
	}
	return crls
}

// Vouches reports whether a CA may vouch for a leaf. A CA from the bundle of a SPIFFE trust domain
// vouches only for the SPIFFE IDs of that domain.
func (t *Trust) Vouches(ca, leaf *x509.Certificate) bool {
	domains, restricted := t.domains[string(ca.Raw)]
	if !restricted {
		return true
	}
	return len(leaf.URIs) == 1 && leaf.URIs[0].Scheme == "spiffe" && slices.Contains(domains, leaf.URIs[0].Host)
}

// HasDomains reports whether Vouches can be false.
func (t *Trust) HasDomains() bool { return len(t.domains) > 0 }

// Issuers are the names by which a client can pick its certificate.
type Issuers struct {
	// Names are in DER.
	Names [][]byte
	// ID is the same for the same names.
	ID [sha256.Size]byte
}

func issuersOf(cas []*x509.Certificate) Issuers {
	names := make([][]byte, len(cas))
	for i, ca := range cas {
		// A client whose own certificate is in the bundle looks for its issuer.
		if names[i] = ca.RawSubject; !ca.IsCA && ca.Version >= 3 {
			names[i] = ca.RawIssuer
		}
	}
	slices.SortFunc(names, bytes.Compare)
	names = slices.CompactFunc(names, bytes.Equal)
	return Issuers{names, digestOf(names)}
}

// HasFirstPath reports whether any CA came from the first path of the mount.
func (t *Trust) HasFirstPath() bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(t.files)), func(key bundleKey) bool { return key.path == 0 })
}
