package trust

import (
	"crypto/x509"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// maxDelegates bounds the signers of lists that a peer can make us verify.
const maxDelegates = 4

// A path is one verified chain of a peer, while its revocation is checked.
type path struct {
	trust *Trust
	// certs is the chain, continued through the bundle.
	certs []*x509.Certificate
	// delegates are certificates beside the chain that may sign lists for it.
	delegates []*x509.Certificate
}

// CheckRevocation is for a chain of our own. Its paths have the CAs above the leaf.
func (t *Trust) CheckRevocation(leaf *x509.Certificate, issuers []*x509.Certificate, paths [][]*x509.Certificate, now time.Time) error {
	chains := make([][]*x509.Certificate, len(paths))
	for i, above := range paths {
		chains[i] = append([]*x509.Certificate{leaf}, above...)
	}
	return t.checkRevocation(chains, append([]*x509.Certificate{leaf}, issuers...), false, now)
}

// checkRevocation accepts a peer if one of its verified chains has no revoked
// certificate and, where that is required, no certificate without a list.
func (t *Trust) checkRevocation(chains [][]*x509.Certificate, presented []*x509.Certificate, requireCRL bool, now time.Time) error {
	if len(chains) == 1 && !requireCRL && (len(t.lists) == 0 || !slices.ContainsFunc(t.extend(chains[0]), t.listed)) {
		return nil
	}
	// A certificate that is revoked on one chain is revoked on all.
	var revoked []*x509.Certificate
	paths := make([]path, len(chains))
	for i, chain := range chains {
		paths[i] = path{trust: t, certs: t.extend(chain)}
		paths[i].delegates = paths[i].findDelegates(presented, now)
		revoked = append(revoked, paths[i].revoked()...)
	}
	err := refuse(Untrusted, "no verified chain")
	for i, p := range paths {
		if j := slices.IndexFunc(revoked, func(cert *x509.Certificate) bool { return slices.ContainsFunc(p.certs, cert.Equal) }); j >= 0 {
			err = refuse(Revoked, "the certificate of %q with serial %x is revoked", revoked[j].Subject, revoked[j].SerialNumber)
			continue
		}
		below := chains[i][:len(chains[i])-1]
		j := slices.IndexFunc(below, func(cert *x509.Certificate) bool { return requireCRL && !p.covered(cert, now) })
		if j < 0 {
			return nil
		}
		err = refuse(NoCRL, "no valid revocation list of %q covers the certificate with serial %x", below[j].Issuer, below[j].SerialNumber)
	}
	return err
}

// listed reports whether any list names a certificate, replaced or not.
func (t *Trust) listed(cert *x509.Certificate) bool {
	issuer := t.nameOf(cert.RawIssuer)
	id := idOf(issuer, cert.SerialNumber)
	return slices.ContainsFunc(t.byIssuer[issuer], func(list edition) bool { return list.revoked.has(id) })
}

// MayBeRejected guesses, with no check of a signature, whether a chain that used to be
// accepted is now revoked or has lost its CA.
func (t *Trust) MayBeRejected(presented []*x509.Certificate) bool {
	return slices.ContainsFunc(presented, t.listed) || !slices.ContainsFunc(presented, func(cert *x509.Certificate) bool {
		return slices.ContainsFunc(t.bySubject[t.nameOf(cert.RawIssuer)], func(ca *x509.Certificate) bool {
			return certfile.MayHaveIssued(ca, cert.RawIssuer, cert.AuthorityKeyId)
		})
	})
}

// revoked returns the certificates of the path that are revoked. The top one
// counts too unless it is a root: its issuer need not be in the bundle.
func (p path) revoked() (revoked []*x509.Certificate) {
	for i, cert := range p.certs {
		if i == len(p.certs)-1 && certfile.SelfIssued(cert) {
			break
		}
		issuer := certfile.NameOf(cert.RawIssuer)
		id := idOf(issuer, cert.SerialNumber)
		if slices.ContainsFunc(p.trust.byIssuer[issuer], func(list edition) bool {
			return list.revoked.has(id) && !p.lifted(list, id) && (list.issuer != issuer || !p.unrelated(list))
		}) {
			revoked = append(revoked, cert)
		}
	}
	return revoked
}

// lifted reports whether a later list, proven to be sound, takes back an entry.
func (p path) lifted(list edition, id certID) bool {
	return slices.ContainsFunc(p.trust.byIssuer[list.issuer], func(later edition) bool {
		if !later.replaces(list) && (!later.buildsOn(list) || !later.released.has(id)) {
			return false
		}
		signer := later.signer
		if signer == nil {
			signer = p.signerOf(later)
		}
		return signer != nil && later.sharesSigner(list, signer)
	})
}

// unrelated reports whether the bundle proves that a list comes from a mere
// namesake of a CA on the path: one with another key, under a root of another name.
func (p path) unrelated(list edition) bool {
	if list.signer == nil || p.signerOf(list) != nil {
		return false
	}
	theirs := p.trust.extend([]*x509.Certificate{list.signer})
	root, otherRoot := p.certs[len(p.certs)-1], theirs[len(theirs)-1]
	return certfile.SelfIssued(root) && certfile.SelfIssued(otherRoot) && certfile.NameOf(root.RawSubject) != certfile.NameOf(otherRoot.RawSubject)
}

// signerOf returns the CA of the path, or the delegate, that signed a list, or nil.
func (p path) signerOf(list edition) *x509.Certificate {
	for _, cert := range slices.Concat(p.certs[1:], p.delegates) {
		if certfile.NameOf(cert.RawSubject) != list.issuer {
			continue
		}
		if list.signer != nil && sameKey(list.signer, cert) || list.signer == nil && list.signature.fits(cert) {
			return cert
		}
	}
	return nil
}

// findDelegates returns the certificates, presented or in the bundle, that
// sign lists with a key that is not on the path, such as a CA's next key. They
// must lead to the same root (RFC 5280 §6.3.3), and not be revoked themselves.
func (p path) findDelegates(presented []*x509.Certificate, now time.Time) (delegates []*x509.Certificate) {
	var candidates []*x509.Certificate
	offPath := func(cert *x509.Certificate) bool {
		return cert != nil && !slices.ContainsFunc(p.certs, cert.Equal) && !slices.ContainsFunc(candidates, cert.Equal)
	}
	presented = presented[:min(len(presented), certfile.MaxChain)]
	for _, cert := range presented {
		if len(candidates) < maxDelegates && offPath(cert) && p.trust.signers[certfile.NameOf(cert.RawSubject)] {
			candidates = append(candidates, cert)
		}
	}
	for _, cert := range p.certs[:len(p.certs)-1] {
		for _, point := range distributionPoints(cert, certfile.NameOf(cert.RawIssuer)) {
			for _, list := range p.trust.byIssuer[point.issuer] {
				if offPath(list.signer) {
					candidates = append(candidates, list.signer)
				}
			}
		}
	}
	for _, cert := range candidates {
		chains, _ := cert.Verify(x509.VerifyOptions{ // a failure gives no chains
			Roots:         poolOf(p.certs[len(p.certs)-1:]),
			Intermediates: poolOf(slices.Concat(p.certs[1:], presented)),
			CurrentTime:   now,
			KeyUsages:     []x509.ExtKeyUsage{x509.ExtKeyUsageAny},
		})
		if signsLists(cert) && slices.ContainsFunc(chains, func(chain []*x509.Certificate) bool {
			return len(path{trust: p.trust, certs: chain}.revoked()) == 0
		}) {
			delegates = append(delegates, cert)
		}
	}
	return delegates
}

// covered reports whether complete lists that are properly signed, valid and
// understood would name the certificate, whatever the reason for revoking it.
func (p path) covered(cert *x509.Certificate, now time.Time) bool {
	var covered reasons
	issuer := certfile.NameOf(cert.RawIssuer)
	for _, point := range distributionPoints(cert, issuer) {
		for _, list := range slices.Backward(p.trust.byIssuer[point.issuer]) {
			more := list.scope.covers(cert, point) &^ covered
			if more == 0 || list.issuer != point.issuer || list.issuer != issuer && !list.scope.indirect ||
				list.base != nil || list.scope.unknown || list.unknownEntry || now.Before(list.ThisUpdate) || list.overdue(now) {
				continue
			}
			if signer := p.signerOf(list); signer != nil && signsLists(signer) {
				covered |= more
			}
		}
	}
	return covered == allReasons
}

func signsLists(cert *x509.Certificate) bool {
	return cert.KeyUsage&x509.KeyUsageCRLSign != 0 || cert.KeyUsage == 0 && cert.IsCA || cert.Version < 3
}

func poolOf(certs []*x509.Certificate) *x509.CertPool {
	pool := x509.NewCertPool()
	for _, cert := range certs {
		pool.AddCert(cert)
	}
	return pool
}
