package policy

import (
	"crypto/rsa"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

const (
	minRSABits = 2048
	// maxChainSize is what OpenSSL's clients accept by default.
	maxChainSize = 100 << 10
)

// hasIssuer reports whether the leaf's issuer is in the chain, where it comes first.
func hasIssuer(pair *certfile.Pair) bool {
	return !pair.LacksIssuer() && !certfile.SelfIssued(pair.Leaf())
}

// rotationNotes says how the candidate, which replaces the served pair, is likely to fail clients.
func (in *Inputs) rotationNotes(v Verdict) (notes []string) {
	if in.Served == nil {
		return nil
	}
	old, pair := in.Served.Pair, in.Candidate.Pair
	if dropped := in.Served.Coverage.Without(in.Candidate.Coverage); len(dropped) > 0 {
		notes = append(notes, "the certificate no longer covers "+Abridge(dropped))
	}
	if pair.Leaf().PublicKeyAlgorithm == x509.Ed25519 && old.Leaf().PublicKeyAlgorithm != x509.Ed25519 {
		notes = append(notes, "the key is now Ed25519, which browsers refuse; use ECDSA or RSA, unless all clients support it")
	}
	switch {
	case v.Verified:
	case certfile.SelfIssued(pair.Leaf()) && !certfile.SelfIssued(old.Leaf()):
		notes = append(notes, "a self-signed certificate has replaced an issued one; deliver an issued one, unless clients trust this one")
	case pair.Bare() && hasIssuer(old) && !certfile.SelfIssued(old.Issuers()[0]):
		notes = append(notes, fmt.Sprintf("the chain has lost its intermediate; deliver the full chain, unless clients trust %q itself", pair.Leaf().Issuer))
	}
	return notes
}

// warnOfChain names what only some clients refuse.
func (o *Outcome) warnOfChain(offer *Offer) {
	served, leaf := offer.Pair, offer.Pair.Leaf()
	if i := slices.IndexFunc(offer.Coverage, func(name string) bool { return strings.HasPrefix(name, "*.") && strings.Count(name, ".") == 1 }); i >= 0 {
		o.Warnings = append(o.Warnings, "the wildcard "+offer.Coverage[i]+" is over one label, which browsers and curl refuse; list the names")
	}
	if leaf.KeyUsage != 0 && leaf.KeyUsage&x509.KeyUsageDigitalSignature == 0 {
		o.Warnings = append(o.Warnings, "the key usage lacks digital signature, which browsers demand; issue the certificate with it")
	}
	if len(served.Issuers()) > 0 && served.LacksIssuer() {
		o.Warnings = append(o.Warnings, fmt.Sprintf("the chain has %q, which did not issue the leaf; deliver it with the intermediate %q", served.Issuers()[0].Subject, leaf.Issuer))
	}
	if key, ok := leaf.PublicKey.(*rsa.PublicKey); ok && key.N.BitLen() < minRSABits {
		o.Warnings = append(o.Warnings, fmt.Sprintf("the RSA key has %d bits, which many clients refuse; use one of at least %d", key.N.BitLen(), minRSABits))
	}
	if hasWeakSignature(leaf) || slices.ContainsFunc(linked(leaf, served.Issuers()), hasWeakSignature) {
		o.Warnings = append(o.Warnings, "the chain has a signature that many clients refuse, such as SHA-1; have it issued again")
	}
	size := 0
	for _, der := range served.TLS.Certificate {
		size += len(der)
	}
	if size > maxChainSize {
		o.Warnings = append(o.Warnings, fmt.Sprintf("the chain has %d KiB, and many clients refuse one over %d KiB; use fewer names or issuers", size>>10, maxChainSize>>10))
	}
}

func (d *Decision) warnOfDates(now time.Time) {
	start, end := d.Serve.Pair.Leaf().NotBefore, d.Verdict.NotAfter
	lastTenth := end.Add(-end.Sub(start) / 10)
	switch {
	case now.After(end):
		d.ExpiredWarning = "the served certificate expired at " + date(end) + "; renew it"
	case !now.Before(lastTenth):
		d.Warnings = append(d.Warnings, "the served certificate is in the last tenth of its life, and expires at "+date(end))
	}
	if ca := firstOutOfDate(d.Serve.Pair.Issuers(), now); ca != nil && d.Verdict.InDate && now.After(ca.NotAfter) {
		d.Warnings = append(d.Warnings, "a certificate in the chain expired at "+date(ca.NotAfter))
	} else if ca != nil && d.Verdict.InDate {
		d.Warnings = append(d.Warnings, "a certificate in the chain is not valid before "+date(ca.NotBefore))
	}
	d.Next = certfile.Soonest(now, d.Next, d.Verdict.Next, lastTenth)
}

// Abridge keeps a message short when a certificate has thousands of names.
func Abridge(names []string) string {
	const shown = 10
	if len(names) == 0 {
		return "no name"
	}
	if len(names) <= shown {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
}
