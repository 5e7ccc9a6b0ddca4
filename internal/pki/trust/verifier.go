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
	// Peers, if there are any, must match a name of the leaf.
	Peers Peers
	// AllowServerUsage accepts a client whose certificate is for servers only.
	AllowServerUsage bool
	// RequireCRL refuses a certificate that no valid list covers.
	RequireCRL bool
	// ExtraRoots, if not nil, are trusted beside the bundle.
	ExtraRoots *x509.CertPool
	// Upstream is set if the peers are servers, whose host name the caller checks.
	Upstream bool
	// Teach, if not nil, is given the CAs of a verified peer that a trust did not know.
	Teach func(*Trust, []*x509.Certificate)
}

// A Verifier checks peers against one Trust. Since that never changes, an
// accepted chain stays good until the next date that bears on it.
type Verifier struct {
	trust *Trust
	rules Rules
	roots *x509.CertPool

	mu       sync.RWMutex
	accepted map[[sha256.Size]byte]period // by the digest of the chain
}

// A period is in Unix seconds, which follow the wall clock also when it is set back.
type period struct{ from, until int64 }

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
	return v.acceptedUntil(sent, now, nil)
}

// Admit is AcceptedUntil for a new peer, whose CAs it passes to Teach. Peers that are
// verified again teach nothing, or each lesson would have them verified once more.
func (v *Verifier) Admit(sent []*x509.Certificate, now time.Time) (time.Time, error) {
	return v.acceptedUntil(sent, now, v.rules.Teach)
}

func (v *Verifier) acceptedUntil(sent []*x509.Certificate, now time.Time, teach func(*Trust, []*x509.Certificate)) (time.Time, error) {
	chain := make([][]byte, 0, 4)
	for _, cert := range sent {
		chain = append(chain, cert.Raw)
	}
	digest := digestOf(chain)
	v.mu.RLock()
	known := v.accepted[digest]
	v.mu.RUnlock()
	if known.from <= now.Unix() && now.Unix() < known.until {
		return time.Unix(known.until, 0), nil
	}
	// Refusals are not remembered, since anyone can cause them.
	chains, err := v.verify(sent, false, now, teach)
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

// Verify is AcceptedUntil with no memory. It returns the verified chains.
func (v *Verifier) Verify(sent []*x509.Certificate, now time.Time) ([][]*x509.Certificate, error) {
	return v.verify(sent, false, now, nil)
}

// IsOnlyLate reports whether a refused peer is merely past a date, its own or a
// required list's. It was last accepted at some time.
func (v *Verifier) IsOnlyLate(sent []*x509.Certificate, acceptedAt, now time.Time) bool {
	lastValid := now
	for _, cert := range sent {
		if cert.NotAfter.Before(lastValid) && cert.NotAfter.After(acceptedAt) {
			lastValid = cert.NotAfter
		}
	}
	_, err := v.verify(sent, true, lastValid, nil)
	if ReasonOf(err) == Expired {
		_, err = v.verify(sent, true, acceptedAt, nil)
	}
	return err == nil
}

// MayRefuse guesses, with no check of a signature, whether a chain that used to be
// accepted is now revoked, has lost its CA, or lacks a name.
func (v *Verifier) MayRefuse(sent []*x509.Certificate) bool {
	t := v.trust
	return len(v.rules.Peers) > 0 && !v.rules.Peers.match(sent[0]) || slices.ContainsFunc(sent, t.listed) ||
		!slices.ContainsFunc(sent, func(cert *x509.Certificate) bool {
			return slices.ContainsFunc(t.bySubject[t.nameOf(cert.RawIssuer)], func(ca *x509.Certificate) bool {
				return certfile.MayHaveIssued(ca, cert.RawIssuer, cert.AuthorityKeyId) && !t.listed(ca)
			})
		})
}

func (v *Verifier) verify(sent []*x509.Certificate, anyListDate bool, now time.Time, teach func(*Trust, []*x509.Certificate)) ([][]*x509.Certificate, error) {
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
	if lessons := t.lessons(chains, sent, now); len(lessons) > 0 {
		t = t.Learn(lessons, now)
		if teach != nil {
			teach(v.trust, lessons)
		}
	}
	if err := t.checkRevocation(chains, sent, listRules{required: v.rules.RequireCRL, anyDate: anyListDate}, now); err != nil {
		return nil, err
	}
	if len(v.rules.Peers) > 0 && !v.rules.Peers.match(leaf) {
		return nil, refuse(WrongName, "the certificate with serial %x has no name that peers allows; it has %s",
			leaf.SerialNumber, strings.Join(certfile.Names(leaf), ", "))
	}
	return chains, nil
}

// checkChain refuses what crypto/x509 does not know to.
func (v *Verifier) checkChain(chain []*x509.Certificate) error {
	leaf, ca := chain[0], chain[len(chain)-1]
	switch {
	case v.rules.AllowServerUsage && rejectsClients(ca): // that does not undo what the bundle says of its CA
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

func digestOf(chain [][]byte) (digest [sha256.Size]byte) {
	for _, der := range chain {
		var both [2 * sha256.Size]byte
		own := sha256.Sum256(der)
		copy(both[copy(both[:], digest[:]):], own[:])
		digest = sha256.Sum256(both[:])
	}
	return digest
}
