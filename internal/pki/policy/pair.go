package policy

import (
	"crypto/x509"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Inputs are all that bears on a pair besides the files and the clock.
type Inputs struct {
	Path  string
	Role  status.Role
	Names []string
	Hosts []string // in lower case
	Allow []fault.Reason
	// Roots are those of the trust option, or nil.
	Roots *x509.CertPool
	// SystemRoots is called only when a chain has to be verified against them.
	SystemRoots func() *x509.CertPool
	// Verified is that of the last outcome.
	Verified *Verified
	// Revoked is set if the OCSP responder says so of the served certificate.
	Revoked bool
	// Conflict, if set, says that another mount has one of the candidate's names.
	Conflict *fault.Fault
}

// Decide chooses between the candidate on disk and the served pair, which may be nil.
func Decide(candidate certfile.Parsed, served *certfile.Pair, in Inputs, now time.Time) Decision[certfile.Pair] {
	c := &comparison{candidate, in, now}
	d := c.choose(served)
	d.Verified = c.Verified
	if candidate.Pair != nil {
		d.Next = certfile.NextDate([]*x509.Certificate{candidate.Leaf}, now)
	}
	if d.Serve == nil {
		return d
	}

	if d.State == status.Current {
		d.Warnings = slices.Clone(candidate.Repairs)
		if d.Fault != nil && d.Fault.Reason != fault.Expired {
			d.Warnings = append(d.Warnings, "served for lack of a better pair: "+d.Fault.Message(in.Path))
		}
	}
	if served != nil && d.Serve != served {
		d.Notes = c.rotationNotes(served)
	}
	if d.Serve == served && in.Revoked {
		d.markRevoked(in.Path)
	}
	d.warnOfChain(d.Serve)
	d.warnOfDates(d.Serve, now)
	return d
}

// A comparison holds the arguments of Decide.
type comparison struct {
	certfile.Parsed
	Inputs
	now time.Time
}

func (c *comparison) choose(served *certfile.Pair) Decision[certfile.Pair] {
	if f := c.unusable(); f != nil {
		return Reject(served, f)
	}
	serve := served
	if !c.Pair.Equal(served) {
		// A pair that is held back takes over when it alone is valid.
		if f := c.hold(served); f != nil && served != nil && (certfile.InDate(served.Leaf(), c.now) || !certfile.InDate(c.Leaf, c.now)) {
			return Reject(served, f)
		}
		if c.Conflict != nil {
			return Reject(served, c.Conflict)
		}
		serve = c.Pair
	}
	return Decision[certfile.Pair]{Serve: serve, Outcome: Outcome{State: status.Current, Fault: c.hold(nil)}}
}

// unusable returns why the candidate must never be served.
func (c *comparison) unusable() *fault.Fault {
	if c.Pair == nil {
		return c.Fault
	}
	if c.Role == status.RoleServer && len(c.Leaf.DNSNames) == 0 && len(certfile.Names(c.Leaf)) == 0 {
		return fault.New(fault.Malformed, c.Certificate, "the certificate has no name to be served under").
			Fix("issue it with a subject alternative name")
	}
	for _, name := range c.Names {
		if !certfile.Covers(c.Leaf, name) {
			return fault.New(fault.MissingName, c.Certificate, "the certificate does not cover %s", name).
				Fix("issue it with that subject alternative name, or change the names option")
		}
	}
	return nil
}

// hold returns the first reason, not allowed, to hold the candidate back. The
// start date comes last, since it alone passes by waiting.
func (c *comparison) hold(served *certfile.Pair) *fault.Fault {
	counts := func(reason fault.Reason) bool { return !slices.Contains(c.Allow, reason) }
	leaf, file := c.Leaf, c.Certificate
	if counts(fault.Expired) && c.now.After(leaf.NotAfter) {
		return fault.New(fault.Expired, file, "the certificate expired at %s", date(leaf.NotAfter)).Fix("renew it")
	}
	if counts(fault.Temporary) && certfile.IsTemporary(leaf) && (served == nil || !certfile.IsTemporary(served.Leaf())) {
		return fault.New(fault.Temporary, file, "the certificate is cert-manager's placeholder").
			Fix("see why the Certificate is not ready")
	}
	if counts(fault.WrongUsage) && !permits(leaf, c.Role) {
		return fault.New(fault.WrongUsage, file, "the certificate's extended key usage rules out a TLS %s", c.Role).
			Fix("issue it with the usage " + string(c.Role) + " auth")
	}
	if counts(fault.LostIntermediate) && served != nil {
		if c.Pair.LostIssuer(served) != nil {
			return fault.New(fault.LostIntermediate, file, "the chain lacks its issuer %q, and the served one is whole", leaf.Issuer).
				Fix("deliver the full chain")
		}
	}
	if counts(fault.LostName) && served != nil {
		if lost := lostHosts(c.Hosts, served.Leaf(), leaf); len(lost) > 0 {
			return fault.New(fault.LostName, file, "the certificate does not cover %s, which the served one does", abridge(lost)).
				Fix("issue it for that name, take the name out of the site, or set allow lost_name")
		}
	}
	if !counts(fault.Untrusted) {
		c.Verified = nil
	} else if f := c.untrusted(served); f != nil {
		return f
	}
	if counts(fault.NotYetValid) && c.now.Before(leaf.NotBefore) {
		return fault.New(fault.NotYetValid, file, "the certificate is not valid before %s", date(leaf.NotBefore)).
			Fix("wait, or check the clocks")
	}
	return nil
}

func permits(cert *x509.Certificate, role status.Role) bool {
	usage := x509.ExtKeyUsageServerAuth
	if role == status.RoleClient {
		usage = x509.ExtKeyUsageClientAuth
	}
	return len(cert.ExtKeyUsage)+len(cert.UnknownExtKeyUsage) == 0 ||
		slices.Contains(cert.ExtKeyUsage, usage) || slices.Contains(cert.ExtKeyUsage, x509.ExtKeyUsageAny)
}
