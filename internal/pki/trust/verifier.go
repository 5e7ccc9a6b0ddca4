package trust

import (
	"crypto/sha256"
	"crypto/x509"
	"slices"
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
		t.AddTo(v.roots)
	}
	return v
}

// Trust returns what the verifier checks against.
func (v *Verifier) Trust() *Trust { return v.trust }

// Roots returns the trusted CAs, which the caller must not change.
func (v *Verifier) Roots() *x509.CertPool { return v.roots }

// VerifyClient is AcceptedUntil for a chain in DER.
func (v *Verifier) VerifyClient(chain [][]byte, now time.Time) error {
	if _, ok := v.remembered(digestOf(chain), now); ok {
		return nil
	}
	certs := make([]*x509.Certificate, len(chain))
	for i, der := range chain {
		var err error
		if certs[i], err = x509.ParseCertificate(der); err != nil {
			return err
		}
	}
	_, err := v.AcceptedUntil(certs, now)
	return err
}

func (v *Verifier) remembered(digest [sha256.Size]byte, now time.Time) (until time.Time, ok bool) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	known := v.accepted[digest]
	return time.Unix(known.until, 0), known.from <= now.Unix() && now.Unix() < known.until
}

// AcceptedUntil checks the chain that a client sent, leaf first: its path,
// dates, usage, revocation and names. It also says when to ask again.
func (v *Verifier) AcceptedUntil(certs []*x509.Certificate, now time.Time) (time.Time, error) {
	if len(certs) == 0 {
		return time.Time{}, refuse(Untrusted, "no client certificate")
	}
	chain := make([][]byte, 0, 4)
	for _, cert := range certs {
		chain = append(chain, cert.Raw)
	}
	digest := digestOf(chain)
	if until, ok := v.remembered(digest, now); ok {
		return until, nil
	}
	usages := []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}
	if v.rules.AllowServerUsage {
		usages = append(usages, x509.ExtKeyUsageServerAuth)
	}
	// Refusals are not remembered, since anyone can cause them.
	if err := v.verify(certs, usages, now); err != nil {
		return time.Time{}, err
	}
	until := certfile.Soonest(now, certfile.NextDate(slices.Concat(certs, v.trust.CAs), now), v.trust.nextListDate(now))

	v.mu.Lock()
	defer v.mu.Unlock()
	if v.accepted == nil || len(v.accepted) >= maxAccepted {
		v.accepted = make(map[[sha256.Size]byte]period)
	}
	v.accepted[digest] = period{now.Unix(), until.Unix()}
	return until, nil
}

// VerifyServer checks the chain that an upstream sent. If crypto/tls has
// verified it and its host name, that work is not repeated. If not, only a
// match with Peers can stand in for the host name.
func (v *Verifier) VerifyServer(presented []*x509.Certificate, verified [][]*x509.Certificate, now time.Time) error {
	switch {
	case len(verified) > 0:
		return v.admit(presented, verified, now)
	case len(presented) == 0 || len(v.rules.Peers) == 0:
		return refuse(Untrusted, "no verified chain")
	}
	return v.verify(presented, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}, now)
}

func (v *Verifier) verify(presented []*x509.Certificate, usages []x509.ExtKeyUsage, now time.Time) error {
	chains, err := presented[0].Verify(x509.VerifyOptions{
		Roots: v.roots, Intermediates: poolOf(presented[1:]), CurrentTime: now, KeyUsages: usages,
	})
	if err != nil {
		return err
	}
	// Allowing a server's certificate does not undo what the bundle says of its CA.
	if len(usages) > 1 {
		chains = slices.DeleteFunc(chains, func(chain []*x509.Certificate) bool { return rejectsClients(chain[len(chain)-1]) })
		if len(chains) == 0 {
			return refuse(WrongUsage, "the bundle rejects the CA of %q for clients", presented[0].Subject)
		}
	}
	return v.admit(presented, chains, now)
}

// admit checks what crypto/x509 does not.
func (v *Verifier) admit(presented []*x509.Certificate, chains [][]*x509.Certificate, now time.Time) error {
	if err := v.trust.checkRevocation(chains, presented, v.rules.RequireCRL, now); err != nil {
		return err
	}
	if leaf := presented[0]; len(v.rules.Peers) > 0 && !v.rules.Peers.match(leaf) {
		return refuse(WrongName, "the certificate of %q with serial %x has no name that peers allows", leaf.Subject, leaf.SerialNumber)
	}
	return nil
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
