package policy

import (
	"crypto/rsa"
	"fmt"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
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

// rotationNotes says how the candidate, which replaces old, is likely to fail clients.
func (c *comparison) rotationNotes(old *certfile.Pair) (notes []string) {
	if dropped := droppedNames(old.Leaf(), c.Leaf); len(dropped) > 0 {
		notes = append(notes, "the certificate no longer covers "+abridge(dropped))
	}
	verified := c.Verified != nil && c.Verified.pair == c.Pair
	switch {
	case verified:
	case certfile.SelfIssued(c.Leaf) && !certfile.SelfIssued(old.Leaf()):
		notes = append(notes, "a self-signed certificate has replaced an issued one; deliver an issued one, unless clients trust this one")
	case c.Pair.Bare() && hasIssuer(old) && !certfile.SelfIssued(old.Issuers()[0]):
		notes = append(notes, fmt.Sprintf("the chain has lost its intermediate; deliver the full chain, unless clients trust %q itself", c.Leaf.Issuer))
	}
	return notes
}

func (o *Outcome) warnOfChain(served *certfile.Pair) {
	leaf := served.Leaf()
	if len(served.Issuers()) > 0 && served.LacksIssuer() {
		o.Warnings = append(o.Warnings, fmt.Sprintf("the chain has %q, which did not issue the leaf; deliver it with the intermediate %q", served.Issuers()[0].Subject, leaf.Issuer))
	}
	if key, ok := leaf.PublicKey.(*rsa.PublicKey); ok && key.N.BitLen() < minRSABits {
		o.Warnings = append(o.Warnings, fmt.Sprintf("the RSA key has %d bits, which many clients refuse; use one of at least %d", key.N.BitLen(), minRSABits))
	}
	size := 0
	for _, der := range served.TLS.Certificate {
		size += len(der)
	}
	if size > maxChainSize {
		o.Warnings = append(o.Warnings, fmt.Sprintf("the chain has %d KiB, and many clients refuse one over %d KiB; use fewer names or issuers", size>>10, maxChainSize>>10))
	}
}

// markRevoked puts the revocation ahead of any fault of the files.
func (o *Outcome) markRevoked(path string) {
	if o.Fault != nil {
		o.Warnings = append(o.Warnings, o.Fault.Message(path))
	}
	o.Fault = fault.New(fault.Revoked, "", "the OCSP responder says that the served certificate is revoked").Fix("deliver a new one")
	o.Warnings = append(o.Warnings, o.Fault.Message(path))
}

func (o *Outcome) warnOfDates(served *certfile.Pair, now time.Time) {
	leaf, extras := served.Leaf(), served.ExtrasExpire()
	lastTenth := leaf.NotAfter.Add(-leaf.NotAfter.Sub(leaf.NotBefore) / 10)
	switch {
	case now.After(leaf.NotAfter):
		o.ExpiredWarning = "the served certificate expired at " + date(leaf.NotAfter) + "; renew it"
	case !now.Before(lastTenth):
		o.Warnings = append(o.Warnings, "the served certificate is in the last tenth of its life, and expires at "+date(leaf.NotAfter))
	}
	if !extras.IsZero() && now.After(extras) {
		o.Warnings = append(o.Warnings, "a certificate in the chain expired at "+date(extras))
	}
	o.Next = certfile.Soonest(now, o.Next, leaf.NotBefore, lastTenth, leaf.NotAfter.Add(time.Nanosecond), extras.Add(time.Nanosecond))
}

// abridge keeps a message short when a certificate has thousands of names.
func abridge(names []string) string {
	const shown = 10
	if len(names) <= shown {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
}
