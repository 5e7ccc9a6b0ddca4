package policy

import (
	"crypto/x509"
	"fmt"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Check returns a copy of entry with its Faults and Doubt brought up to date. It verifies the
// chain again only if the roots have changed.
func Check(entry *Entry, rules Rules, roots *Roots, lastGood Chain, now time.Time) *Entry {
	e, leaf := *entry, entry.Pair.Leaf()
	if !e.paths.From(roots) {
		e.paths = roots.PathsOf(e.Pair)
	}
	path := e.paths.best(leaf, rules.Role, now)
	certs := append([]*x509.Certificate{leaf}, path.cas...)
	outOfDate := firstOutOfDate(certs, now)
	e.Verified, e.InDate, e.NotAfter = e.paths.Verified(now), outOfDate == nil, earliestEnd(leaf, path.cas)
	e.Next = certfile.NextDate(append(certs, e.Pair.Issuers()...), now)

	e.Faults, e.Doubt = nil, nil
	if e.Bootstrap {
		e.Faults = []*fault.Fault{fault.New(fault.Temporary, "", "this is the self-signed bootstrap certificate").Fix("deliver a real certificate")}
		return &e
	}
	// Gravest first. not_yet_valid and no_staple come last, since they clear by themselves.
	for _, f := range []*fault.Fault{
		e.revoked(now),
		expired(outOfDate, leaf, now),
		temporary(leaf),
		wrongUsage(leaf, path.cas, rules.Role),
		e.nameless(rules.Role),
		e.untrusted(path, rules),
		notYetValid(outOfDate, leaf, now),
		e.noStaple(rules),
	} {
		if f != nil && !rules.Allows(f.Reason) {
			e.Faults = append(e.Faults, f)
		}
	}
	if doubt := e.doubt(path, rules, lastGood, now); doubt != nil && !rules.Allows(doubt.Reason) {
		e.Doubt = doubt
	}
	return &e
}

// Each function below returns one of Check's faults, or nil.

func (e *Entry) revoked(now time.Time) *fault.Fault {
	if e.Response().Revoked {
		return fault.New(fault.Revoked, "", "the OCSP responder says that the certificate is revoked").Fix("deliver a new certificate")
	}
	t := e.paths.roots.trust
	if t == nil || len(e.paths.chains) == 0 {
		return nil
	}
	if err := t.CheckRevocation(e.Pair.Leaf(), e.Pair.Issuers(), e.paths.chains, now); err != nil {
		return fault.New(fault.Revoked, "", "according to the CRLs of the trust option, %v", err).Fix("deliver a new certificate")
	}
	return nil
}

func expired(outOfDate, leaf *x509.Certificate, now time.Time) *fault.Fault {
	if outOfDate == nil || !now.After(outOfDate.NotAfter) {
		return nil
	}
	return fault.New(fault.Expired, "", "%s expired at %s", describe(outOfDate, leaf), date(outOfDate.NotAfter)).Fix("renew it")
}

func notYetValid(outOfDate, leaf *x509.Certificate, now time.Time) *fault.Fault {
	if outOfDate == nil || now.After(outOfDate.NotAfter) {
		return nil
	}
	return fault.New(fault.NotYetValid, "", "%s is not valid before %s", describe(outOfDate, leaf), date(outOfDate.NotBefore)).
		Fix("wait, or check the clocks")
}

func temporary(leaf *x509.Certificate) *fault.Fault {
	if !certfile.IsTemporary(leaf) {
		return nil
	}
	return fault.New(fault.Temporary, "", "the certificate is cert-manager's placeholder").Fix("find out why cert-manager's Certificate is not ready")
}

func wrongUsage(leaf *x509.Certificate, path []*x509.Certificate, role status.Role) *fault.Fault {
	for _, cert := range append([]*x509.Certificate{leaf}, path...) {
		if !certfile.Permits(cert, role) {
			return fault.New(fault.WrongUsage, "", "the extended key usage of %s does not allow a TLS %s", describe(cert, leaf), role).
				Fix("issue it with the usage " + string(role) + " auth")
		}
	}
	return nil
}

func (e *Entry) nameless(role status.Role) *fault.Fault {
	if role != status.RoleServer || len(e.Names) > 0 {
		return nil
	}
	return fault.New(fault.LostName, "", "the certificate has no subject alternative name that a client could match").Fix("issue it with a DNS name or an IP address as a subject alternative name")
}

func (e *Entry) untrusted(path partialPath, rules Rules) *fault.Fault {
	issuer := &e.Pair.Leaf().Issuer
	switch {
	case len(e.paths.chains) > 0:
	case rules.HasTrust:
		return fault.New(fault.Untrusted, "", "the chain from %q does not verify against the trust option: %s", issuer, e.paths.failure).
			Fix("deliver the full chain from a trusted CA, or add its root to the bundle")
	case path.defect != "":
		return fault.New(fault.Untrusted, "", "the chain from %q would not verify against any root: %s", issuer, path.defect).
			Fix("have the certificate issued again")
	}
	return nil
}

func (e *Entry) noStaple(rules Rules) *fault.Fault {
	leaf := e.Pair.Leaf()
	if e.Response().Staple != nil || !mustStaple(leaf) {
		return nil
	}
	if _, on := rules.Stapling.Responder(e); !on {
		return nil
	}
	return fault.New(fault.NoStaple, "", "the certificate is Must-Staple, but has no OCSP staple").
		Fix("check that its OCSP responder answers; for a glob whose certificates come from a private CA, set trust")
}

// doubt compares a chain that does not verify with the last good chain. See [Entry.Doubt].
func (e *Entry) doubt(path partialPath, rules Rules, lastGood Chain, now time.Time) *fault.Fault {
	if len(e.paths.chains) > 0 || lastGood.Pair == nil {
		return nil
	}
	last := top(e.Pair.Leaf(), path.cas)
	switch {
	case path.defect == "" && e.lacksIssuerOf(last, lastGood, now):
		return fault.New(fault.LostIntermediate, "", "the chain lacks its issuer %q, but the last good chain was complete", last.Issuer).
			Fix("deliver the full chain")
	case lastGood.Public && rules.Role == status.RoleServer && !rules.HasTrust:
		return fault.New(fault.Untrusted, "", "the chain from %q does not verify against the system's CAs, although the last good chain did: %s",
			&e.Pair.Leaf().Issuer, e.paths.failure).Fix("deliver the full chain from a public CA, or for a private CA set trust")
	}
	return nil
}

// lacksIssuerOf reports whether the chain should have continued past its last certificate, judging
// by the last good chain.
func (e *Entry) lacksIssuerOf(last *x509.Certificate, lastGood Chain, now time.Time) bool {
	carried := lastGood.carried(now)
	if certfile.SelfIssued(last) || len(carried) == 0 {
		return false
	}
	if e.Pair.AwaitsIssuer() {
		return true
	}
	i, _ := certfile.FindIssuer(last, carried)
	if i < 0 || certfile.SelfIssued(carried[i]) { // clients have their roots
		return false
	}
	return last.Equal(e.Pair.Leaf()) || certfile.InDate(carried[i], now)
}

// carried returns the delivered CAs that lie on a path up from the chain's leaf.
func (c Chain) carried(now time.Time) (cas []*x509.Certificate) {
	if c.Pair == nil {
		return nil
	}
	for _, p := range furthest(partialPaths(c.Pair.Leaf(), c.Pair.Issuers()), now) {
		cas = append(cas, p.cas...)
	}
	return cas
}

func describe(cert, leaf *x509.Certificate) string {
	if cert == leaf {
		return "the certificate"
	}
	return fmt.Sprintf("its issuer %q", cert.Subject)
}

func date(t time.Time) string { return t.UTC().Format(time.RFC3339) }
