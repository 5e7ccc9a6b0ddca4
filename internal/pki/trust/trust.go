// Package trust verifies peers against a bundle of CAs and their revocation
// lists. It does no I/O and reads no clock.
//
// [Decide] turns the files of a mount into a [Trust], which never changes. A
// [Verifier] applies one module's [Rules] to a Trust.
//
// Revocation follows three rules:
//
//   - A certificate that a list names is refused, whoever signed the list,
//     unless the bundle proves that an unrelated CA of the same name did.
//   - Only a later list of the same series, with a signature that fits, lifts
//     a revocation. A series is the lists of one issuer, key and scope.
//   - A list leaves memory when it is replaced, or together with its CA.
//
// A list whose signer is in the bundle is proven when it is read. The key of
// any other issuer arrives only with a peer's chain, so several editions of its
// list are kept, and each verification works out which of them count.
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

	lists    []edition
	byIssuer map[certfile.Name][]edition // by the issuers of the certificates that a list speaks for
	signers  map[certfile.Name]bool      // the issuers of the lists themselves
}

// newTrust returns the trust of these CAs, with no lists. With no CAs it trusts no one.
func newTrust(files bundles) *Trust {
	t := &Trust{CAs: files.union(), files: files, pool: x509.NewCertPool(), bySubject: make(map[certfile.Name][]*x509.Certificate), names: make(map[string]certfile.Name)}
	t.Issuers = issuersOf(t.CAs)
	t.AddTo(t.pool)
	for _, ca := range t.CAs {
		subject := certfile.NameOf(ca.RawSubject)
		t.bySubject[subject], t.names[string(ca.RawSubject)] = append(t.bySubject[subject], ca), subject
	}
	return t
}

// withLists returns the trust of the same CAs with these lists in force.
func (t *Trust) withLists(lists []edition) *Trust {
	if slices.EqualFunc(t.lists, lists, edition.equal) {
		return t
	}
	next := *t
	next.lists, next.byIssuer, next.signers = lists, make(map[certfile.Name][]edition), make(map[certfile.Name]bool)
	next.names = maps.Clone(t.names)
	for _, list := range lists {
		next.signers[list.issuer], next.names[string(list.rawIssuer)] = true, list.issuer
		for issuer := range list.speaksFor {
			next.byIssuer[issuer] = append(next.byIssuer[issuer], list)
		}
	}
	return &next
}

// nameOf spares a handshake the work for the names that it is likely to meet.
func (t *Trust) nameOf(der []byte) certfile.Name {
	if known, ok := t.names[string(der)]; ok {
		return known
	}
	return certfile.NameOf(der)
}

// AddTo adds the CAs to a pool.
func (t *Trust) AddTo(pool *x509.CertPool) {
	for _, ca := range t.CAs {
		pool.AddCert(ca)
	}
}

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

// CRLs returns the latest lists in force.
func (t *Trust) CRLs() []*CRL {
	var lists []*CRL
	for _, list := range t.lists {
		if list.latest {
			lists = append(lists, list.CRL)
		}
	}
	return lists
}

// extend continues a chain through the bundle. A verified chain ends at the
// first CA of the bundle, which a CA above it may have revoked.
func (t *Trust) extend(chain []*x509.Certificate) []*x509.Certificate {
	chain = slices.Clip(chain)
	for top := chain[len(chain)-1]; !certfile.SelfIssued(top) && len(chain) < 2*certfile.MaxChain; {
		i, _ := certfile.FindIssuer(top, t.CAs)
		if i < 0 || slices.ContainsFunc(chain, t.CAs[i].Equal) {
			break
		}
		top = t.CAs[i]
		chain = append(chain, top)
	}
	return chain
}
