// Package trust verifies peers against a bundle of CAs and their revocation
// lists. It does no I/O and reads no clock.
package trust

import (
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
)

// maxAccepted bounds the accepted chains that are remembered. Each takes the
// same 100 bytes or so, whatever the size of its certificates.
const maxAccepted = 100_000

// Trust is a set of CAs and the revocation lists in force. Neither changes,
// so an accepted chain stays good until the next date that bears on it.
type Trust struct {
	CAs  []*x509.Certificate
	CRLs []*CRL

	pool *x509.CertPool

	mu       sync.RWMutex
	accepted map[[sha256.Size]byte]period // by the digest of the chain
}

type period struct{ from, until time.Time }

// New returns the trust of exactly these CAs; with none it trusts no one.
func New(cas []*x509.Certificate, lists []*CRL) *Trust {
	t := &Trust{CAs: cas, CRLs: lists, pool: x509.NewCertPool()}
	t.AddTo(t.pool)
	return t
}

// AddTo adds the CAs to a pool.
func (t *Trust) AddTo(pool *x509.CertPool) {
	for _, ca := range t.CAs {
		pool.AddCert(ca)
	}
}

// Is reports whether the trust consists of just these CAs and lists.
func (t *Trust) Is(cas []*x509.Certificate, lists []*CRL) bool {
	return slices.EqualFunc(t.CAs, cas, (*x509.Certificate).Equal) && slices.EqualFunc(t.CRLs, lists, (*CRL).same)
}

// VerifyClient checks the path, dates, usage and revocation of the chain that
// a client sent, leaf first.
func (t *Trust) VerifyClient(chain [][]byte, now time.Time) error {
	if len(chain) == 0 {
		return errors.New("no client certificate")
	}
	now = now.Round(0) // dates follow the wall clock, also when it is set back
	digest := digestOf(chain)
	t.mu.RLock()
	known := t.accepted[digest]
	t.mu.RUnlock()
	if !now.Before(known.from) && now.Before(known.until) {
		return nil
	}

	certs := make([]*x509.Certificate, len(chain))
	for i, der := range chain {
		var err error
		if certs[i], err = x509.ParseCertificate(der); err != nil {
			return err
		}
	}
	// Refusals are not remembered, since anyone can cause them.
	if err := t.verify(certs, now); err != nil {
		return err
	}
	known = period{now.Truncate(time.Second), certfile.NextDate(slices.Concat(certs, t.CAs), now)}

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.accepted == nil || len(t.accepted) >= maxAccepted {
		t.accepted = make(map[[sha256.Size]byte]period)
	}
	t.accepted[digest] = known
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

func (t *Trust) verify(certs []*x509.Certificate, now time.Time) error {
	intermediates := x509.NewCertPool()
	for _, cert := range certs[1:] {
		intermediates.AddCert(cert)
	}
	chains, err := certs[0].Verify(x509.VerifyOptions{
		Roots:         t.pool,
		Intermediates: intermediates,
		CurrentTime:   now,
		KeyUsages:     []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
	if err != nil {
		return err
	}
	return t.CheckRevocation(chains)
}
