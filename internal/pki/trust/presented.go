package trust

import (
	"crypto/x509"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// This file is about the CAs that peers present, which may be the signers of CRLs. A peer's verdict
// uses only the CAs that the same peer presents. The mount notes the CAs only for status and storage.

const (
	// MaxNoted bounds the presented CAs that a mount keeps, beside those that sign its CRLs.
	MaxNoted = 256
	// maxDelegates bounds the signers of CRLs that a peer can make us verify.
	maxDelegates = 4
)

// presented returns the CAs of a verified peer that the bundle lacks. These are the CAs of its
// chains, and any other certificates that it sent and that may sign a CRL, such as a CA's next key.
func (t *Trust) presented(chains [][]*x509.Certificate, sent []*x509.Certificate, now time.Time) (cas []*x509.Certificate) {
	delegates := 0
	for _, cert := range sent[1:min(len(sent), certfile.MaxChain)] {
		isOnPath := func(chain []*x509.Certificate) bool {
			return slices.ContainsFunc(chain, cert.Equal) && t.has(chain[len(chain)-1])
		}
		switch {
		case t.has(cert), slices.ContainsFunc(cas, cert.Equal):
		case slices.ContainsFunc(chains, isOnPath):
			cas = append(cas, cert)
		case delegates < maxDelegates && signsLists(cert) && len(t.byIssuer[t.nameOf(cert.RawSubject)]) > 0:
			delegates++
			if t.leadsToBundle(cert, sent, now) {
				cas = append(cas, cert)
			}
		}
	}
	return cas
}

func (t *Trust) leadsToBundle(cert *x509.Certificate, through []*x509.Certificate, now time.Time) bool {
	_, err := cert.Verify(x509.VerifyOptions{Roots: t.pool, Intermediates: poolOf(through), CurrentTime: now, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}})
	return err == nil
}

// withPresented returns the trust as it stands for a peer that presents these CAs.
func (t *Trust) withPresented(cas []*x509.Certificate, now time.Time) *Trust {
	if len(cas) == 0 || len(t.lists) == 0 {
		return t
	}
	next := *t
	next.noted, next.isView = cas, true
	return next.settle(t.lists, now)
}

// withNoted returns a copy of t whose noted CAs are last.noted and more, without any that do not
// chain to t's bundle. The caller must call settle on the copy.
func (t *Trust) withNoted(last *Trust, more []*x509.Certificate, now time.Time) *Trust {
	next := *t
	all := slices.Concat(last.noted, more)
	next.noted = nil
	for i, cert := range all {
		isKnownGood := i < len(last.noted) && t.pool == last.pool && certfile.InDate(cert, now)
		if !slices.ContainsFunc(next.noted, cert.Equal) && (isKnownGood || t.leadsToBundle(cert, all, now)) {
			next.noted = append(next.noted, cert)
		}
	}
	// Each CRL keeps its own signer, so dropping the oldest noted CAs loses no proof.
	next.noted = next.noted[max(0, len(next.noted)-MaxNoted):]
	return &next
}

// HasNoted reports whether the trust knows a presented CA already.
func (t *Trust) HasNoted(ca *x509.Certificate) bool { return slices.ContainsFunc(t.noted, ca.Equal) }

// markStrays marks the CRLs that have left the disk and whose signer does not chain to the bundle.
func (t *Trust) markStrays(now time.Time) {
	through := slices.Clone(t.noted)
	for _, l := range t.lists {
		if l.origin == presented {
			through = append(through, l.signer)
		}
	}
	for i, l := range t.lists {
		if l.onDisk || l.origin == bundled {
			t.lists[i].stray = false
			continue
		}
		t.lists[i].stray = l.origin != presented || !t.leadsToBundle(l.signer, through, now)
	}
	t.index()
}

// ForPeers returns the trust without the CAs that peers have presented, so that no peer's verdict
// depends on which peers came before it.
func (t *Trust) ForPeers() *Trust {
	next := *t
	next.noted, next.lists = nil, slices.Clone(t.lists)
	for i, l := range next.lists {
		if l.origin == presented {
			next.lists[i] = list{CRL: l.CRL, file: l.file, onDisk: l.onDisk, adopted: l.adopted}
		}
		next.lists[i].stray = false
	}
	next.index()
	return &next
}
