package trust

import (
	"cmp"
	"crypto/x509"
	"iter"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

const (
	// maxChecks bounds the signatures that are checked above a peer's verified chains.
	maxChecks = 64
	// maxSteps bounds how often the results of those checks are used, since cross-signing multiplies
	// paths.
	maxSteps = 4096
)

// listRules say whether valid CRLs must cover a peer, and whether the dates of CRLs are ignored.
type listRules struct{ required, anyDate bool }

// CheckRevocation checks a chain that Caddy itself serves. Each of the paths has the CAs above the
// leaf.
func (t *Trust) CheckRevocation(leaf *x509.Certificate, issuers []*x509.Certificate, paths [][]*x509.Certificate, now time.Time) error {
	chains, sent := make([][]*x509.Certificate, len(paths)), append([]*x509.Certificate{leaf}, issuers...)
	for i, above := range paths {
		chains[i] = append([]*x509.Certificate{leaf}, above...)
	}
	if !t.doubtsAll && !slices.ContainsFunc(sent, t.listed) {
		return nil
	}
	return t.withPresented(t.presented(chains, sent, now), now).checkRevocation(chains, sent, listRules{}, now)
}

// checkRevocation accepts a peer if one of its verified chains has no revoked certificate, up to
// the root.
func (t *Trust) checkRevocation(chains [][]*x509.Certificate, sent []*x509.Certificate, rules listRules, now time.Time) error {
	if !rules.required && !t.doubtsAll && !slices.ContainsFunc(sent, t.listed) {
		return nil
	}
	w := t.newWalk(sent[:min(len(sent), certfile.MaxChain)], now)
	w.anyDate = rules.anyDate
	var refusal error
	for _, chain := range chains {
		_, err := w.above(chain[len(chain)-1:])
		for i := 0; i < len(chain)-1 && err == nil; i++ {
			err = w.link(chain[i], chain[i+1])
		}
		for i := 0; i < len(chain)-1 && err == nil && rules.required; i++ {
			if !w.covered(chain[i], chain[i+1]) {
				err = refuse(NoCRL, "no valid CRL of %q covers the certificate with serial %x", chain[i].Issuer, chain[i].SerialNumber)
			}
		}
		if w.exhausted() {
			return refuse(Untrusted, "the chain of %q has too many possible paths", sent[0].Subject)
		}
		if err == nil {
			return nil
		}
		refusal = cmp.Or(refusal, err)
	}
	return refusal
}

// listed reports whether any CRL lists a certificate, even a CRL that a later one claims to
// replace.
func (t *Trust) listed(cert *x509.Certificate) bool {
	if len(t.lists) == 0 {
		return false
	}
	issuer := t.nameOf(cert.RawIssuer)
	id := idOf(issuer, cert.SerialNumber)
	return slices.ContainsFunc(t.byIssuer[issuer], func(l list) bool { return l.revoked.has(id) })
}

// A walk is the check of one peer.
type walk struct {
	*Trust
	sent    []*x509.Certificate
	now     time.Time
	anyDate bool
	// signed has the signatures that were checked, by CA and certificate.
	signed map[[2]*x509.Certificate]bool
	steps  int
}

func (t *Trust) newWalk(sent []*x509.Certificate, now time.Time) *walk {
	return &walk{Trust: t, sent: sent, now: now, signed: make(map[[2]*x509.Certificate]bool)}
}

func (w *walk) exhausted() bool { return len(w.signed) > maxChecks || w.steps > maxSteps }

// hasSigned reports whether ca signed cert. It is always false once the walk is exhausted.
func (w *walk) hasSigned(ca, cert *x509.Certificate) bool {
	w.steps++
	if w.exhausted() {
		return false
	}
	pair := [2]*x509.Certificate{ca, cert}
	if _, checked := w.signed[pair]; !checked {
		w.signed[pair] = certfile.Signed(ca, cert)
	}
	return w.signed[pair]
}

// issuers yields the valid CAs that signed a certificate. It looks in the bundle and in others.
func (w *walk) issuers(cert *x509.Certificate, others []*x509.Certificate) iter.Seq[*x509.Certificate] {
	return func(yield func(*x509.Certificate) bool) {
		bundled := w.bySubject[w.nameOf(cert.RawIssuer)]
		for i, ca := range slices.Concat(bundled, others) {
			isFromOthers := i >= len(bundled)
			if isFromOthers && (!ca.IsCA || w.has(ca)) {
				continue
			}
			if ca.Equal(cert) || !certfile.InDate(ca, w.now) || !certfile.MayHaveIssued(ca, cert.RawIssuer, cert.AuthorityKeyId) {
				continue
			}
			if w.hasSigned(ca, cert) && !yield(ca) {
				return
			}
		}
	}
}

// above continues a path upwards. A verified chain ends at the first CA of the bundle, but the
// issuer of that CA may have revoked it. The certificates that a peer sent count only if they lead
// back to the bundle, since anyone can certify a CA's key.
func (w *walk) above(path []*x509.Certificate) (anchored bool, err error) {
	cert := path[len(path)-1]
	if certfile.SelfIssued(cert) {
		return w.has(cert), nil
	}
	for ca := range w.issuers(cert, w.sent) {
		if slices.ContainsFunc(path, ca.Equal) {
			continue
		}
		reached, refusal := w.above(append(path[:len(path):len(path)], ca))
		if !reached {
			continue
		}
		anchored, err = true, cmp.Or(w.link(cert, ca), refusal)
		if err == nil {
			break
		}
	}
	if anchored {
		return true, err
	}
	return w.has(cert), w.link(cert, nil)
}

// link returns why the CRLs refuse a certificate, or nil. issuer is nil if it is unknown.
func (w *walk) link(cert, issuer *x509.Certificate) error {
	name := w.nameOf(cert.RawIssuer)
	id, lists := idOf(name, cert.SerialNumber), w.byIssuer[name]
	for _, l := range lists {
		if l.revoked.has(id) && !w.released(l, id) && w.applies(l, cert, issuer) {
			return refuse(Revoked, "the certificate of %q with serial %x is revoked", cert.Subject, cert.SerialNumber)
		}
	}
	for _, l := range lists {
		isIssuersDamagedCRL := l.damaged && issuer != nil && sameKey(l.signer, issuer)
		if isIssuersDamagedCRL && !hasSoundList(l, lists) {
			return refuse(NoCRL, "the only CRL of %q is damaged", cert.Issuer)
		}
	}
	return nil
}

// released reports whether a proven delta takes an entry back.
func (w *walk) released(l list, id certID) bool {
	return l.proven() && slices.ContainsFunc(w.byIssuer[l.issuer], func(delta list) bool {
		isInForce := delta.proven() && !w.now.Before(delta.ThisUpdate)
		return isInForce && delta.buildsOn(l) && delta.released.has(id)
	})
}

// applies reports whether a CRL that lists cert's issuer name and serial really means cert. A CRL
// on disk applies whoever signed it, unless its signer is proven to be an unrelated CA with the
// same name as cert's issuer.
func (w *walk) applies(l list, cert, issuer *x509.Certificate) bool {
	switch {
	case !l.onDisk:
		return w.isProvenFor(l, cert, issuer)
	case l.signer == nil, issuer != nil && sameKey(l.signer, issuer):
		return true
	case l.origin == departed:
		return issuer == nil && certfile.Signed(l.signer, cert)
	case issuer == nil, l.issuer != w.nameOf(cert.RawIssuer):
		return true
	}
	ours, theirs := w.lineage(issuer, w.sent), w.lineage(l.signer, w.sent)
	roots, otherRoots := w.rootNames(ours), w.rootNames(theirs)
	if shareAKey(ours, theirs) || len(roots) == 0 || len(otherRoots) == 0 {
		return true
	}
	// Roots of one name may be two keys of one CA, which keeps one CRL.
	shareARootName := slices.ContainsFunc(roots, func(name certfile.Name) bool { return slices.Contains(otherRoots, name) })
	isIssuersOwnCRL := func(own list) bool { return own.base == nil && w.isValid(own) && sameKey(own.signer, issuer) }
	return shareARootName && !slices.ContainsFunc(w.byIssuer[l.issuer], isIssuersOwnCRL)
}

// isProvenFor reports whether a CRL was signed by a certificate's issuer, or by a CA under the same root.
func (w *walk) isProvenFor(l list, cert, issuer *x509.Certificate) bool {
	switch {
	case !l.proven():
		return false
	case issuer == nil:
		return certfile.Signed(l.signer, cert)
	case sameKey(l.signer, issuer):
		return true
	}
	return l.origin != departed && shareAKey(w.lineage(issuer, w.sent), w.lineage(l.signer, w.sent))
}

func (t *Trust) rootNames(cas []*x509.Certificate) (names []certfile.Name) {
	for _, ca := range cas {
		if certfile.SelfIssued(ca) {
			names = append(names, t.nameOf(ca.RawSubject))
		}
	}
	return names
}

// lineage returns a CA, the other certificates of its key, and all CAs above them. Anyone can make
// up the unverified certificates, so a result that uses them may only serve to refuse a peer.
func (w *walk) lineage(ca *x509.Certificate, unverified []*x509.Certificate) []*x509.Certificate {
	others, found := slices.Concat(unverified, w.noted), []*x509.Certificate{ca}
	add := func(cert *x509.Certificate) {
		if !slices.ContainsFunc(found, cert.Equal) {
			found = append(found, cert)
		}
	}
	for i := 0; i < len(found); i++ {
		for _, cert := range slices.Concat(w.bySubject[w.nameOf(found[i].RawSubject)], others) {
			// A root that the peer made up must not pass for the root of its CA.
			if sameKey(cert, found[i]) && (!certfile.SelfIssued(cert) || w.has(cert)) {
				add(cert)
			}
		}
		if !certfile.SelfIssued(found[i]) || len(found[i].AuthorityKeyId) == 0 && !w.hasSigned(found[i], found[i]) {
			for issuer := range w.issuers(found[i], others) {
				if !certfile.SelfIssued(issuer) || w.has(issuer) {
					add(issuer)
				}
			}
		}
	}
	return found
}

func shareAKey(a, b []*x509.Certificate) bool {
	return slices.ContainsFunc(a, func(one *x509.Certificate) bool {
		return slices.ContainsFunc(b, func(other *x509.Certificate) bool { return sameKey(one, other) })
	})
}

// isValid reports whether a CRL is proven and usable.
func (w *walk) isValid(l list) bool { return l.proven() && w.isUsable(l) }

// isUsable reports whether a CRL is within its dates and has no unknown critical extension.
func (w *walk) isUsable(l list) bool {
	inDate := !w.now.Before(l.ThisUpdate) && !l.overdue(w.now)
	return !l.scope.unknown && !l.unknownEntry && (w.anyDate || inDate)
}

// covered reports whether valid complete CRLs cover a certificate for every reason of revocation.
func (w *walk) covered(cert, issuer *x509.Certificate) bool {
	var covered reasons
	name := w.nameOf(cert.RawIssuer)
	for _, point := range distributionPoints(cert, name) {
		for _, l := range slices.Backward(w.byIssuer[point.issuer]) {
			more := l.scope.covers(cert, point) &^ covered
			hasRightIssuer := l.issuer == point.issuer && (l.issuer == name || l.scope.indirect)
			if more == 0 || !hasRightIssuer || l.base != nil {
				continue
			}
			if w.isValid(l) && w.speaksFor(l.signer, issuer) {
				covered |= more
			}
		}
	}
	return covered == allReasons
}

// speaksFor reports whether a CRL's signer is the issuer, or a valid delegate under
// the same root (RFC 5280 §6.3.3).
func (w *walk) speaksFor(signer, issuer *x509.Certificate) bool {
	if sameKey(signer, issuer) {
		return signsLists(issuer)
	}
	anchored, err := w.above([]*x509.Certificate{signer})
	isTrusted := anchored && err == nil
	isInDate := w.anyDate || certfile.InDate(signer, w.now)
	return isTrusted && isInDate && shareAKey(w.lineage(signer, nil), w.lineage(issuer, nil))
}

func signsLists(cert *x509.Certificate) bool {
	isUnrestrictedCA := cert.KeyUsage == 0 && cert.IsCA || cert.Version < 3
	return cert.KeyUsage&x509.KeyUsageCRLSign != 0 || isUnrestrictedCA
}

func poolOf(certs []*x509.Certificate) *x509.CertPool {
	pool := x509.NewCertPool()
	for _, cert := range certs {
		pool.AddCert(cert)
	}
	return pool
}
