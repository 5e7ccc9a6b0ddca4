package trust

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/fips140"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// maxAccepted bounds the accepted chains that a Verifier remembers. Each takes
// the same 100 bytes or so, whatever the size of its certificates.
const maxAccepted = 100_000

// Rules are what one module asks of a peer, beyond a good chain.
type Rules struct {
	// Peers must match the leaf, unless it is empty. Deny must not match the leaf.
	Peers, Deny Peers
	// AllowServerUsage accepts a client whose certificate is for servers only.
	AllowServerUsage bool
	// RequireCRL refuses a certificate that no valid CRL covers.
	RequireCRL bool
	// ExtraRoots, if not nil, are trusted beside the bundle.
	ExtraRoots *x509.CertPool
	// Upstream is set if the peers are servers, whose host name the caller checks.
	Upstream bool
}

// A Verifier checks peers against one Trust. A Trust never changes, so an accepted chain stays good
// until a certificate or a CRL becomes valid or expires.
type Verifier struct {
	trust *Trust
	rules Rules
	roots *x509.CertPool

	mu       sync.RWMutex
	accepted map[[sha256.Size]byte]period // by the digest of the chain
	// views spare a handshake from checking each CRL's signature against the CAs that the peer
	// presents.
	views map[[sha256.Size]byte]view // by the digest of those CAs
}

// A view is the trust for the peers that present the same CAs.
type view struct {
	*Trust
	period
}

// A period is in Unix seconds, which follow the wall clock also when it is set back.
type period struct{ from, until int64 }

func (p period) has(t time.Time) bool { return p.from <= t.Unix() && t.Unix() < p.until }

// NewVerifier returns a verifier that remembers no one yet.
func NewVerifier(t *Trust, rules Rules) *Verifier {
	v := &Verifier{trust: t, rules: rules, roots: t.pool}
	if rules.ExtraRoots != nil {
		v.roots = rules.ExtraRoots.Clone()
		for _, ca := range t.CAs {
			v.roots.AddCert(ca)
		}
	}
	return v
}

// Trust returns what the verifier checks against.
func (v *Verifier) Trust() *Trust { return v.trust }

// Roots returns the trusted CAs, which the caller must not change.
func (v *Verifier) Roots() *x509.CertPool { return v.roots }

// AcceptedUntil checks the chain that a peer sent, leaf first: its path, dates,
// usage, revocation and names. It also says when to ask again, which is zero for never.
func (v *Verifier) AcceptedUntil(sent []*x509.Certificate, now time.Time) (time.Time, error) {
	return v.Admit(sent, now, nil)
}

// Admit is AcceptedUntil for a new peer. If the peer's chain verifies, Admit passes the CAs that
// the peer presented to note, which may be nil.
func (v *Verifier) Admit(sent []*x509.Certificate, now time.Time, note func([]*x509.Certificate)) (time.Time, error) {
	digest := digestOfChain(sent)
	v.mu.RLock()
	known := v.accepted[digest]
	v.mu.RUnlock()
	if known.has(now) {
		return time.Unix(known.until, 0), nil
	}
	// Refusals are not remembered, since anyone can cause them.
	chains, err := v.verify(sent, false, now, note)
	if err != nil {
		return time.Time{}, err
	}
	until := certfile.Soonest(now, certfile.NextDate(slices.Concat(append(chains, sent, v.trust.CAs)...), now), v.trust.nextListDate(now))
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.accepted == nil || len(v.accepted) >= maxAccepted {
		v.accepted = make(map[[sha256.Size]byte]period)
	}
	v.accepted[digest] = period{now.Unix(), until.Unix()}
	return until, nil
}

// Verify is AcceptedUntil without the cache of accepted chains. It returns the verified chains.
func (v *Verifier) Verify(sent []*x509.Certificate, now time.Time) ([][]*x509.Certificate, error) {
	return v.verify(sent, false, now, nil)
}

// IsOnlyLate reports whether a peer that was accepted at acceptedAt is now refused only because
// something has expired: its certificate, a CA, or a CRL that require_crl needs.
func (v *Verifier) IsOnlyLate(sent []*x509.Certificate, acceptedAt, now time.Time) bool {
	unexpired := make([]*x509.Certificate, len(sent))
	for i, cert := range sent {
		unexpired[i] = cert
		if cert.NotAfter.Before(now) && cert.NotAfter.After(acceptedAt) {
			unexpired[i] = new(*cert)
			unexpired[i].NotAfter = now
		}
	}
	_, err := v.verify(unexpired, true, now, nil)
	if ReasonOf(err) == Expired { // a CA of the bundle has expired
		_, err = v.verify(sent, true, acceptedAt, nil)
	}
	return err == nil
}

// MayRefuse guesses whether a chain that used to be accepted is now revoked, has lost its CA, or is
// refused by a pattern. It checks no signature, so it is fast.
func (v *Verifier) MayRefuse(sent []*x509.Certificate) bool {
	t := v.trust
	return v.rules.checkPatterns(sent[0]) != nil || slices.ContainsFunc(sent, t.listed) ||
		!slices.ContainsFunc(sent, func(cert *x509.Certificate) bool {
			return slices.ContainsFunc(t.bySubject[t.nameOf(cert.RawIssuer)], func(ca *x509.Certificate) bool {
				return certfile.MayHaveIssued(ca, cert.RawIssuer, cert.AuthorityKeyId) && !t.listed(ca)
			})
		})
}

func (v *Verifier) verify(sent []*x509.Certificate, anyListDate bool, now time.Time, note func([]*x509.Certificate)) ([][]*x509.Certificate, error) {
	if len(sent) == 0 {
		return nil, refuse(Untrusted, "no certificate")
	}
	usages := []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}
	if v.rules.Upstream {
		usages = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	} else if v.rules.AllowServerUsage {
		usages = append(usages, x509.ExtKeyUsageServerAuth)
	}
	leaf, t := sent[0], v.trust
	chains, err := leaf.Verify(x509.VerifyOptions{Roots: v.roots, Intermediates: poolOf(sent[1:]), CurrentTime: now, KeyUsages: usages})
	chains = slices.DeleteFunc(chains, func(chain []*x509.Certificate) bool {
		unfit := v.checkChain(chain)
		err = cmp.Or(err, unfit)
		return unfit != nil
	})
	if len(chains) == 0 {
		return nil, err
	}
	if cas := t.presented(chains, sent, now); len(cas) > 0 {
		t = v.viewFor(cas, now)
		if note != nil {
			note(cas)
		}
	}
	if err := t.checkRevocation(chains, sent, listRules{required: v.rules.RequireCRL, anyDate: anyListDate}, now); err != nil {
		return nil, err
	}
	if err := v.rules.checkPatterns(leaf); err != nil {
		return nil, err
	}
	return chains, nil
}

func (r Rules) checkPatterns(leaf *x509.Certificate) error {
	if denial, ok := r.Deny.find(leaf, true); ok {
		return refuse(Denied, "the certificate with serial %x is denied by the pattern %s", leaf.SerialNumber, denial)
	}
	if len(r.Peers) > 0 && !r.Peers.match(leaf) {
		return refuse(WrongName, "the certificate with serial %x has no name that peers allows; it has %s", leaf.SerialNumber, strings.Join(namesOf(leaf), ", "))
	}
	return nil
}

// CheckHost checks the host name of an upstream, unless a pattern identifies its leaf.
func (v *Verifier) CheckHost(leaf *x509.Certificate, host string) error {
	if v.rules.Peers.identifies(leaf) {
		return nil
	}
	return leaf.VerifyHostname(host)
}

// viewFor returns the trust for a peer that presents some CAs.
func (v *Verifier) viewFor(cas []*x509.Certificate, now time.Time) *Trust {
	if len(v.trust.lists) == 0 {
		return v.trust
	}
	digest := digestOfChain(cas)
	v.mu.RLock()
	known := v.views[digest]
	v.mu.RUnlock()
	if known.period.has(now) {
		return known.Trust
	}
	t := v.trust.withPresented(cas, now)
	until := certfile.Soonest(now, t.nextListDate(now), v.trust.nextListDate(now), now.Add(time.Hour))
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.views == nil || len(v.views) >= MaxNoted {
		v.views = make(map[[sha256.Size]byte]view)
	}
	v.views[digest] = view{t, period{now.Unix(), until.Unix()}}
	return t
}

// checkChain applies the rules that crypto/x509 does not know.
func (v *Verifier) checkChain(chain []*x509.Certificate) error {
	leaf, ca := chain[0], chain[len(chain)-1]
	switch {
	case v.rules.AllowServerUsage && rejectsClients(ca): // allow wrong_usage does not override the bundle's trust settings
		return refuse(WrongUsage, "the bundle rejects the CA of %q for clients", leaf.Subject)
	case !v.trust.Vouches(ca, leaf):
		return refuse(Untrusted, "%q vouches only for SPIFFE IDs of its own trust domain", ca.Subject)
	case fips140.Enabled() && slices.ContainsFunc(chain, isWeakForFIPS):
		return refuse(Untrusted, "the chain of %q has a key that FIPS 140 mode does not allow", leaf.Subject)
	}
	return nil
}

// isWeakForFIPS is the rule that crypto/tls applies to the chains which it verifies itself.
func isWeakForFIPS(cert *x509.Certificate) bool {
	switch key := cert.PublicKey.(type) {
	case *rsa.PublicKey:
		return key.N.BitLen() < 2048
	case *ecdsa.PublicKey:
		return key.Curve.Params().BitSize < 256
	}
	return cert.PublicKeyAlgorithm != x509.Ed25519
}

func digestOfChain(certs []*x509.Certificate) [sha256.Size]byte {
	chain := make([][]byte, 0, 4)
	for _, cert := range certs {
		chain = append(chain, cert.Raw)
	}
	return digestOf(chain)
}

func digestOf(chain [][]byte) (digest [sha256.Size]byte) {
	for _, der := range chain {
		var both [2 * sha256.Size]byte
		own := sha256.Sum256(der)
		copy(both[copy(both[:], digest[:]):], own[:])
		digest = sha256.Sum256(both[:])
	}
	return digest
}
