// Package trust verifies peers against a bundle of CAs and their revocation
// lists. It does no I/O and reads no clock.
//
// [Decide] turns the files of a mount into a [Trust], which never changes. A
// [Verifier] applies one module's [Rules] to a Trust.
//
// Revocation has two halves. Which lists are in force is in lists.go: a list is
// proven by its signer's certificate, which a peer may present, and goes only
// for a proven successor or when that signer expires. Whom they refuse is in
// revocation.go: a peer needs one whole path on which no list names a certificate.
package trust

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"maps"
	"slices"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// Trust is a set of CAs and the revocation lists in force. It never changes.
type Trust struct {
	// CAs are sorted and distinct.
	CAs     []*x509.Certificate
	Issuers Issuers

	// files are as on disk. CAs also has those that are kept.
	files     bundles
	kept      []keptCA
	pool      *x509.CertPool
	bySubject map[certfile.Name][]*x509.Certificate
	// names and listNames have the subjects of the CAs and the issuers of the lists, by their DER.
	names, listNames map[string]certfile.Name
	// domains has, by their DER, the CAs that vouch only for some SPIFFE trust domains.
	domains map[string][]string
	// noted are CAs that peers have presented, and that lead to the bundle.
	noted []*x509.Certificate
	// isView is set if those are one peer's, and the trust is only for that peer's verdict.
	isView bool

	lists    []list
	byIssuer map[certfile.Name][]list // by the issuers of the certificates that a list speaks for
	// doubtsAll is set if a peer may be refused although no list names what it presents.
	doubtsAll bool
}

// newTrust returns the trust of these CAs, with no lists. With no CAs it trusts no one.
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

// nameOf spares a handshake the work for the names that it is likely to meet.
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

// Adds reports whether the trust has other CAs than an earlier one, which may be nil, or a new list.
func (t *Trust) Adds(earlier *Trust) bool {
	return earlier == nil || !t.files.equal(earlier.files) || len(t.CAs) != len(earlier.CAs) || len(t.ListsBeyond(earlier)) > 0
}

// CRLs returns the latest lists in force.
func (t *Trust) CRLs() (crls []*CRL) {
	for _, l := range t.lists {
		if t.isLatest(l) {
			crls = append(crls, l.CRL)
		}
	}
	return crls
}

// Vouches reports whether a CA may vouch for a leaf, which depends on its bundle's name.
func (t *Trust) Vouches(ca, leaf *x509.Certificate) bool {
	domains, restricted := t.domains[string(ca.Raw)]
	return !restricted || len(leaf.URIs) == 1 && leaf.URIs[0].Scheme == "spiffe" && slices.Contains(domains, leaf.URIs[0].Host)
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
