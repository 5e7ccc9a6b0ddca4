package caddytest

import (
	"bytes"
	"crypto/x509"
	"slices"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file says what the clients of a delivery trust. A nil delivery stands for
// a managed certificate, which comes from the system's root.

// knownRoots are those that Caddy knows of: the mount's trust, or the system's.
func (d *delivery) knownRoots() *x509.CertPool {
	if d != nil && d.slot.site.trust != nil {
		return d.slot.site.trust
	}
	return roots
}

// ownRoots are those of a client that expects this delivery. If that client
// refuses the chain, the delivery has a fault.
func (d *delivery) ownRoots() *x509.CertPool {
	if d == nil || d.slot.site.trust != nil || d.public {
		return d.knownRoots()
	}
	return d.anchorRoots(d.reach())
}

// clientRoots are those of a client that expects what the mount's last good chain
// was like. If only that client refuses the chain, the delivery has a doubt.
//
// Caddy cannot tell one private CA from another, so clients follow such a change.
func (d *delivery) clientRoots() *x509.CertPool {
	if d == nil || d.slot.site.trust != nil || d.public {
		return d.knownRoots()
	}
	last := d.slot.lastGood
	switch {
	case last == nil || d.wasGood:
	case last.public:
		return roots
	case last.leaf.Parent == d.leaf.Parent:
		return d.anchorRoots(max(d.reach(), last.reach()))
	}
	return d.ownRoots()
}

// anchor returns the CA above so many of the leaf's intermediates. Caddy can know
// nothing of that CA, so a copy with no limits of its own stands in for it.
func (d *delivery) anchor(intermediates int) *pki.Cert {
	ca := d.leaf.Parent
	if ca == nil {
		return d.leaf
	}
	for range intermediates {
		ca = ca.Parent
	}
	return pki.NewCA(ca.Subject.CommonName, pki.Key(ca.Key))
}

// anchorRoots returns the same pool each time, so that verifies can remember its results.
func (d *delivery) anchorRoots(intermediates int) *x509.CertPool {
	if d.anchors[intermediates] == nil {
		d.anchors[intermediates] = pki.Pool(d.anchor(intermediates))
	}
	return d.anchors[intermediates]
}

// reach counts the leaf's intermediates that are delivered, up to the first gap.
// Above the leaf's issuer, an intermediate that is out of date is a gap.
func (d *delivery) reach() (n int) {
	now := time.Now()
	for child := d.leaf; child.Parent != nil && child.Parent.Parent != nil; child = child.Parent {
		links := func(ca *pki.Cert) bool {
			inDate := now.After(ca.NotBefore) && now.Before(ca.NotAfter)
			return namesAsIssuer(child, ca) && (inDate || child == d.leaf)
		}
		if !slices.ContainsFunc(d.cas, links) {
			break
		}
		n++
	}
	return n
}

// namesAsIssuer follows a link as clients do: by name, and by key ID if there is one.
func namesAsIssuer(child, ca *pki.Cert) bool {
	if !bytes.Equal(child.RawIssuer, ca.RawSubject) {
		return false
	}
	return len(child.AuthorityKeyId) == 0 || bytes.Equal(child.AuthorityKeyId, ca.SubjectKeyId)
}

// leadsToSystemRoot reports whether the chain would verify against the system's
// root, dates and extended key usages aside.
func (d *delivery) leadsToSystemRoot() bool {
	timeless := func(cert *pki.Cert) *x509.Certificate {
		copied := *cert.Certificate
		copied.NotBefore, copied.NotAfter = Root.NotBefore, Root.NotAfter
		return &copied
	}
	options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}}
	for _, ca := range d.cas {
		options.Intermediates.AddCert(timeless(ca))
	}
	_, err := timeless(d.leaf).Verify(options)
	return err == nil
}
