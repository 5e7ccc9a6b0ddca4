// Package trust verifies peers against a bundle of CAs and their revocation
// lists. It does no I/O and reads no clock.
//
// [Decide] turns the files of a mount into a [Trust], which never changes. A
// [Verifier] applies one module's [Rules] to a Trust.
//
// Revocation has two halves. Which lists are in force is in lists.go: a list is
// proven by its signer's certificate, which a handshake may bring, and goes only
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

	files     bundles
	pool      *x509.CertPool
	bySubject map[certfile.Name][]*x509.Certificate
	names     map[string]certfile.Name // of the CAs and the lists, by their DER
	// domains has, by their DER, the CAs that vouch only for some SPIFFE trust domains.
	domains map[string][]string
	// taught are certificates from handshakes that lead to the bundle.
	taught []*x509.Certificate

	lists    []list
	byIssuer map[certfile.Name][]list // by the issuers of the certificates that a list speaks for
	// doubtsAll is set if a peer may be refused although no list names what it presents.
	doubtsAll bool
}

// newTrust returns the trust of these CAs, with no lists. With no CAs it trusts no one.
func newTrust(files bundles) *Trust {
	t := &Trust{
		CAs: files.union(), files: files, domains: files.domains(),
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
	return certfile.NameOf(der)
}

func (t *Trust) has(cert *x509.Certificate) bool {
	return slices.ContainsFunc(t.bySubject[t.nameOf(cert.RawSubject)], cert.Equal)
}

// SameFiles reports whether two trusts differ only in what handshakes have taught them.
func (t *Trust) SameFiles(other *Trust) bool {
	return other != nil && t.files.equal(other.files) && !slices.ContainsFunc(t.lists, func(l list) bool {
		return !slices.ContainsFunc(other.byIssuer[l.issuer], func(known list) bool { return known.id == l.id })
	})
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

// BundleFiles returns the names of the files that the CAs came from.
func (t *Trust) BundleFiles() []string { return slices.Collect(maps.Keys(t.files)) }
