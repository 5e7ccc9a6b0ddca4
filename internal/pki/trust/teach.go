package trust

import (
	"crypto/x509"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

const (
	// maxTaught bounds the CAs from handshakes that a mount keeps, beside those that sign its lists.
	maxTaught = 256
	// maxDelegates bounds the signers of lists that a peer can make us verify.
	maxDelegates = 4
)

// lessons returns the certificates of a verified peer that are new: the CAs of its
// chains, and others that it presents which may sign a list, such as a CA's next key.
func (t *Trust) lessons(chains [][]*x509.Certificate, sent []*x509.Certificate, now time.Time) (lessons []*x509.Certificate) {
	delegates := 0
	for _, cert := range sent[1:min(len(sent), certfile.MaxChain)] {
		switch {
		case t.has(cert) || slices.ContainsFunc(t.taught, cert.Equal) || slices.ContainsFunc(lessons, cert.Equal):
		case slices.ContainsFunc(chains, func(chain []*x509.Certificate) bool {
			return slices.ContainsFunc(chain, cert.Equal) && t.has(chain[len(chain)-1])
		}):
			lessons = append(lessons, cert)
		case delegates < maxDelegates && signsLists(cert) && len(t.byIssuer[t.nameOf(cert.RawSubject)]) > 0:
			delegates++
			if t.leadsToBundle(cert, sent, now) {
				lessons = append(lessons, cert)
			}
		}
	}
	return lessons
}

func (t *Trust) leadsToBundle(cert *x509.Certificate, through []*x509.Certificate, now time.Time) bool {
	_, err := cert.Verify(x509.VerifyOptions{Roots: t.pool, Intermediates: poolOf(through), CurrentTime: now, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}})
	return err == nil
}

// Learn returns the trust that also knows these certificates, which lead to its bundle.
func (t *Trust) Learn(lessons []*x509.Certificate, now time.Time) *Trust {
	next := *t
	next.taught = slices.Clone(t.taught)
	for _, cert := range lessons {
		if !slices.ContainsFunc(next.taught, cert.Equal) {
			next.taught = append(next.taught, cert)
		}
	}
	// A list keeps its own signer, so the oldest can go.
	next.taught = next.taught[max(0, len(next.taught)-maxTaught):]
	return next.settle(t.lists, now)
}

// forget drops what the last trust was taught and no longer leads to the bundle. It
// returns the held lists, of which those signed by such a CA have departed with it.
func (t *Trust) forget(taught []*x509.Certificate, held []list, now time.Time) []list {
	held, t.taught = slices.Clone(held), nil
	for _, cert := range taught {
		if t.leadsToBundle(cert, taught, now) {
			t.taught = append(t.taught, cert)
			continue
		}
		for i, l := range held {
			if l.signer != nil && l.origin == presented && sameKey(l.signer, cert) {
				held[i].origin = departed
			}
		}
	}
	return held
}
