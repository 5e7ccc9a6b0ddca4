package policy

import (
	"bytes"
	"crypto/rsa"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

const (
	minRSABits = 2048
	// maxChainSize is what OpenSSL's clients accept by default.
	maxChainSize = 100 << 10

	droppedNames = "the certificate no longer covers "
)

// hasIssuer reports whether the chain includes the leaf's issuer. If so, it is the first of
// pair.Issuers.
func hasIssuer(pair *certfile.Pair) bool {
	return !pair.LacksIssuer() && !certfile.SelfIssued(pair.Leaf())
}

// compare returns warnings about how next may fail clients that the earlier pairs served.
func compare(next *Entry, before []*Entry, rules Rules, now time.Time) (notes []string) {
	// Skip earlier pairs that look like wrong deliveries. Replacing such a pair loses nothing.
	i := slices.IndexFunc(before, func(e *Entry) bool {
		return e.Doubt == nil && !e.Bootstrap && (len(rules.Hosts) == 0 || e.Names.Count(rules.Hosts) > 0)
	})
	if i < 0 {
		return nil
	}
	old, pair := before[i], next.Pair
	// A lost host is reported separately.
	dropped := slices.DeleteFunc(old.Names.Without(next.Names), rules.Hosts.Has)
	if len(dropped) > 0 && !rules.Allows(fault.LostName) {
		notes = append(notes, droppedNames+Abridge(dropped))
	}
	if next.KeyType == x509.Ed25519 && old.KeyType != x509.Ed25519 {
		notes = append(notes, "the key is now Ed25519, which browsers refuse; use ECDSA or RSA, unless all clients support it")
	}
	switch {
	case next.Doubt != nil: // the doubt already reports the change
	case next.Verified:
		if ca := droppedCrossSign(pair, old.Pair, now); ca != nil {
			notes = append(notes, fmt.Sprintf("the chain no longer reaches the root %q, so clients that trust only that root fail; "+
				"if you have such clients, deliver the chain with the cross-signed %q", ca.Issuer, ca.Subject))
		}
	case certfile.SelfIssued(pair.Leaf()) && !certfile.SelfIssued(old.Pair.Leaf()):
		notes = append(notes, "a self-signed certificate has replaced an issued one; deliver a certificate from a CA, unless clients trust the self-signed certificate")
	case pair.Bare() && hasIssuer(old.Pair) && !certfile.SelfIssued(old.Pair.Issuers()[0]):
		notes = append(notes, fmt.Sprintf("the chain has lost its intermediate; deliver the full chain, unless clients trust %q itself", pair.Leaf().Issuer))
	}
	return notes
}

// droppedCrossSign returns the cross-signed CA by which the old chain led on to another root, if
// the new chain lacks that CA. Otherwise it returns nil.
func droppedCrossSign(next, old *certfile.Pair, now time.Time) *x509.Certificate {
	own := Chain{Pair: next}.carried(now)
	for _, ca := range (Chain{Pair: old}).carried(now) {
		if certfile.SelfIssued(ca) || !certfile.InDate(ca, now) {
			continue
		}
		issuedBy := func(cert *x509.Certificate) bool {
			return certfile.MayHaveIssued(ca, cert.RawIssuer, cert.AuthorityKeyId)
		}
		leadsAsFar := func(cert *x509.Certificate) bool {
			return bytes.Equal(cert.RawSubject, ca.RawSubject) && bytes.Equal(cert.RawIssuer, ca.RawIssuer)
		}
		if slices.ContainsFunc(own, issuedBy) && !slices.ContainsFunc(own, leadsAsFar) {
			return ca
		}
	}
	return nil
}

// warnOfChain warns of defects that only some clients refuse.
func (o *Outcome) warnOfChain(e *Entry) {
	served, leaf := e.Pair, e.Pair.Leaf()
	if i := slices.IndexFunc(e.Names, func(name string) bool { return strings.HasPrefix(name, "*.") && strings.Count(name, ".") == 1 }); i >= 0 {
		o.Warnings = append(o.Warnings, "the wildcard "+e.Names[i]+" has only one label after the *, which browsers and curl refuse; issue the certificate with each name in full")
	}
	if leaf.KeyUsage != 0 && leaf.KeyUsage&x509.KeyUsageDigitalSignature == 0 {
		o.Warnings = append(o.Warnings, "the key usage lacks digital signature, which browsers require; issue the certificate with that usage")
	}
	if len(served.Issuers()) > 0 && served.LacksIssuer() {
		o.Warnings = append(o.Warnings, fmt.Sprintf("the chain has %q, which did not issue the leaf; deliver it with the intermediate %q", served.Issuers()[0].Subject, leaf.Issuer))
	}
	if key, ok := leaf.PublicKey.(*rsa.PublicKey); ok && key.N.BitLen() < minRSABits {
		o.Warnings = append(o.Warnings, fmt.Sprintf("the RSA key has %d bits, which many clients refuse; use one of at least %d", key.N.BitLen(), minRSABits))
	}
	if hasWeakSignature(leaf) || slices.ContainsFunc(linked(leaf, served.Issuers()), hasWeakSignature) {
		o.Warnings = append(o.Warnings, "the chain has a signature that many clients refuse, such as SHA-1; have the certificate issued again")
	}
	size := 0
	for _, der := range served.TLS.Certificate {
		size += len(der)
	}
	if size > maxChainSize {
		o.Warnings = append(o.Warnings, fmt.Sprintf("the chain has %d KiB, and many clients refuse one over %d KiB; use fewer names or issuers", size>>10, maxChainSize>>10))
	}
}

func (o *Outcome) warnOfDates(e *Entry, now time.Time) {
	lastTenth := e.NotAfter.Add(-e.NotAfter.Sub(e.NotBefore) / 10)
	switch {
	case now.After(e.NotAfter):
		o.ExpiredWarning = "the served certificate expired at " + date(e.NotAfter) + "; renew it"
	case !now.Before(lastTenth):
		o.Warnings = append(o.Warnings, "the served certificate is in the last tenth of its life, and expires at "+date(e.NotAfter))
	}
	o.Next = certfile.Soonest(now, o.Next, lastTenth)

	switch ca := firstOutOfDate(e.Pair.Issuers(), now); {
	case ca == nil, !e.InDate:
	case now.After(ca.NotAfter):
		o.Warnings = append(o.Warnings, "a certificate in the chain expired at "+date(ca.NotAfter))
	default:
		o.Warnings = append(o.Warnings, "a certificate in the chain is not valid before "+date(ca.NotBefore))
	}
}
