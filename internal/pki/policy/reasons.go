package policy

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"slices"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Each function here returns one of Check's faults, or nil.

func (o *Offer) revoked(now time.Time) *fault.Fault {
	if o.OCSP.Revoked {
		return fault.New(fault.Revoked, "", "the OCSP responder says that the certificate is revoked").Fix("deliver a new one")
	}
	t := o.Paths.roots.trust
	if t == nil || len(o.Paths.chains) == 0 {
		return nil
	}
	if err := t.CheckRevocation(o.Pair.Leaf(), o.Pair.Issuers(), o.Paths.chains, now); err != nil {
		return fault.New(fault.Revoked, "", "by the lists of the trust option, %v", err).Fix("deliver a new one")
	}
	return nil
}

func temporary(leaf *x509.Certificate) *fault.Fault {
	if !certfile.IsTemporary(leaf) {
		return nil
	}
	return fault.New(fault.Temporary, "", "the certificate is cert-manager's placeholder").Fix("see why the Certificate is not ready")
}

func wrongUsage(leaf *x509.Certificate, path []*x509.Certificate, role status.Role) *fault.Fault {
	for _, cert := range append([]*x509.Certificate{leaf}, path...) {
		if !certfile.Permits(cert, role) {
			return fault.New(fault.WrongUsage, "", "the extended key usage of %s rules out a TLS %s", describe(cert, leaf), role).
				Fix("issue it with the usage " + string(role) + " auth")
		}
	}
	return nil
}

// lostIntermediate looks in the last good chain for the issuer at which a path stops.
func (o *Offer) lostIntermediate(path []*x509.Certificate, defect string, d *Demands, now time.Time) *fault.Fault {
	leaf := o.Pair.Leaf()
	last := top(leaf, path)
	if len(o.Paths.chains) > 0 || defect != "" || len(d.LastGood.Issuers) == 0 || certfile.SelfIssued(last) {
		return nil
	}
	var carried []*x509.Certificate
	for _, p := range furthest(partialPaths(d.LastGood.Leaf, d.LastGood.Issuers), now) {
		carried = append(carried, p.cas...)
	}
	if len(carried) == 0 {
		return nil
	}
	i, _ := certfile.FindIssuer(last, carried)
	if !o.Pair.AwaitsIssuer() && (i < 0 || certfile.SelfIssued(carried[i]) || last != leaf && !certfile.InDate(carried[i], now)) {
		return nil
	}
	return fault.New(fault.LostIntermediate, "", "the chain lacks its issuer %q, and the last good one was whole", last.Issuer).
		Fix("deliver the full chain")
}

// LostHosts returns the hosts that a leaf covers, and neither this offer nor another.
func (o *Offer) LostHosts(leaf *x509.Certificate, d *Demands) (lost []string) {
	if leaf == nil || leaf == o.Pair.Leaf() || len(d.Hosts)+len(d.Adopted) == 0 {
		return nil
	}
	had := CoverageOf(leaf)
	if len(had.Without(o.Coverage)) == 0 {
		return nil
	}
	for _, host := range slices.Concat(d.Hosts, d.Adopted) {
		if had.Covers(host) && !o.Coverage.Covers(host) && !d.Covered(host) {
			lost = append(lost, host)
		}
	}
	return lost
}

func (o *Offer) lostName(d *Demands) *fault.Fault {
	const remedy = "issue it for that name, take the name out of the site, or set allow lost_name"
	if lost := o.LostHosts(d.LastGood.Leaf, d); len(lost) > 0 {
		return fault.New(fault.LostName, "", "the certificate does not cover %s, which the last good one did; it has %s", Abridge(lost), Abridge(o.Coverage)).
			Fix(remedy)
	}
	leaf := o.Pair.Leaf()
	if d.Role != status.RoleServer || IsOnlySPIFFE(leaf) {
		return nil
	}
	if len(o.Coverage) == 0 {
		return fault.New(fault.LostName, "", "the certificate has no subject alternative name that a client could match").
			Fix("issue it with one, or set allow lost_name")
	}
	for _, hosts := range d.Sites {
		if !slices.ContainsFunc(hosts, o.Coverage.Serves) && !slices.ContainsFunc(hosts, d.Covered) {
			return fault.New(fault.LostName, "", "the certificate does not cover %s; it has %s", Abridge(hosts), Abridge(o.Coverage)).Fix(remedy)
		}
	}
	return nil
}

// IsOnlySPIFFE reports whether a leaf is for clients that match no host name.
func IsOnlySPIFFE(leaf *x509.Certificate) bool {
	return len(leaf.DNSNames)+len(leaf.IPAddresses) == 0 && len(leaf.URIs) == 1 && leaf.URIs[0].Scheme == "spiffe"
}

func (o *Offer) untrusted(defect string, d *Demands) *fault.Fault {
	issuer, p := &o.Pair.Leaf().Issuer, o.Paths
	switch {
	case len(p.chains) > 0:
	case d.HasTrust:
		return fault.New(fault.Untrusted, "", "the chain from %q does not verify against the trust option: %s", issuer, p.failure).
			Fix("deliver the full chain from a trusted CA, add its root to the bundle, or set allow untrusted")
	case d.LastGood.Public:
		return fault.New(fault.Untrusted, "", "the chain from %q does not verify against the system's CAs, as the last one did: %s", issuer, p.failure).
			Fix("deliver the full chain from a public CA; for a private one, set trust or allow untrusted")
	case defect != "":
		return fault.New(fault.Untrusted, "", "the chain from %q would verify against no root: %s", issuer, defect).
			Fix("have it issued again, or set allow untrusted")
	}
	return nil
}

func (o *Offer) wrongKeyType(d *Demands) *fault.Fault {
	leaf, remedy := o.Pair.Leaf(), "issue it for another type of key, or change the site's protocols and ciphers"
	if key, ok := leaf.PublicKey.(*ecdsa.PublicKey); ok && key.Curve == elliptic.P224() {
		return fault.New(fault.WrongKeyType, "", "TLS cannot use its %s key", certfile.KeyType(leaf)).Fix("issue it for another type of key")
	}
	if d.KeyFits == nil {
		return nil
	}
	names := []string(o.Coverage)
	if slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, "*.") }) {
		names = slices.Concat(names, d.Hosts, d.Adopted)
	}
	for _, name := range names {
		if o.Coverage.Covers(name) && !d.KeyFits(name, leaf) {
			return fault.New(fault.WrongKeyType, "", "the protocols and ciphers of %s cannot use its %s key", name, certfile.KeyType(leaf)).Fix(remedy)
		}
	}
	return nil
}

func (o *Offer) noStaple(d *Demands) *fault.Fault {
	if leaf := o.Pair.Leaf(); o.OCSP.Staple != nil || !MustStaple(leaf) || d.Stapling == nil || !d.Stapling(leaf) {
		return nil
	}
	return fault.New(fault.NoStaple, "", "the certificate is Must-Staple, and has no staple").
		Fix("check that its OCSP responder answers; in a glob on a private CA, set trust")
}

// MustStaple reports whether a leaf has the TLS feature status_request (RFC 7633).
func MustStaple(leaf *x509.Certificate) bool {
	return slices.ContainsFunc(leaf.Extensions, func(e pkix.Extension) bool {
		return e.Id.Equal(asn1.ObjectIdentifier{1, 3, 6, 1, 5, 5, 7, 1, 24}) && bytes.Contains(e.Value, []byte{asn1.TagInteger, 1, 5})
	})
}
