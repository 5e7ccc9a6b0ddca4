package policy

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// An Offer is a pair, and what is known of it. It never changes.
type Offer struct {
	Pair     *certfile.Pair
	Coverage Coverage
	Paths    *Paths
	OCSP     OCSP
}

// OCSP is what a responder has said of a certificate. The zero value is nothing.
type OCSP struct {
	// Staple is an unexpired response that says "good", or nil.
	Staple []byte
	// Revoked holds until a later response says "good".
	Revoked bool

	ThisUpdate, Expires time.Time
}

// NewOffer verifies a pair.
func NewOffer(pair *certfile.Pair, roots *Roots) *Offer {
	return &Offer{Pair: pair, Coverage: CoverageOf(pair.Leaf()), Paths: roots.PathsOf(pair)}
}

// Under returns the offer, which may be nil, as it stands under these roots.
func (o *Offer) Under(roots *Roots) *Offer {
	if o == nil || o.Paths.From(roots) {
		return o
	}
	return &Offer{o.Pair, o.Coverage, roots.PathsOf(o.Pair), o.OCSP}
}

// LastGood is the public part of the last pair that worked. The zero value is none.
type LastGood struct {
	Leaf    *x509.Certificate
	Issuers []*x509.Certificate
	// Public is set if it verified against the system's CAs, for want of a trust option.
	Public bool
}

// Demands are what a mount's options and sites ask of its pairs.
type Demands struct {
	Role  status.Role
	Allow []fault.Reason
	// HasTrust is set if the roots are those of a trust option.
	HasTrust bool
	// Hosts and Adopted must not be lost, and of each of the Sites one host must be covered.
	Hosts, Adopted []string
	Sites          [][]string
	// Covered reports whether a host has a certificate that works from elsewhere.
	Covered func(host string) bool
	// KeyFits reports whether the site of a name can use a leaf's key, and
	// Stapling whether the leaf is to be stapled. Nil stands for yes, and for no.
	KeyFits  func(name string, leaf *x509.Certificate) bool
	Stapling func(leaf *x509.Certificate) bool
	LastGood LastGood
}

// ForName returns the demands of a handshake for one name.
func (d Demands) ForName(name string) *Demands {
	d.Hosts, d.Adopted, d.Sites, d.Covered = []string{name}, nil, [][]string{{name}}, func(string) bool { return false }
	if fits := d.KeyFits; fits != nil {
		d.KeyFits = func(other string, leaf *x509.Certificate) bool { return other != name || fits(name, leaf) }
	}
	return &d
}

// A Verdict says whether a pair works.
type Verdict struct {
	// Faults are all the reasons that are not allowed, the gravest first.
	Faults []*fault.Fault
	// Verified is set if the chain verifies, and InDate if all of its path is valid.
	Verified, InDate bool
	// RevokedByResponder tells an OCSP response from a list.
	RevokedByResponder bool
	// NotAfter is when the first certificate on the path expires.
	NotAfter time.Time
	// Next is when the verdict may change by the clock alone, or the zero time.
	Next time.Time
}

// Works reports whether the pair has no fault.
func (v Verdict) Works() bool { return len(v.Faults) == 0 }

// WorksBut reports whether the pair has no fault other than these.
func (v Verdict) WorksBut(reasons ...fault.Reason) bool {
	return !slices.ContainsFunc(v.Faults, func(f *fault.Fault) bool { return !slices.Contains(reasons, f.Reason) })
}

// Check is the one function that says whether a pair works, and why not.
func Check(o *Offer, d *Demands, now time.Time) Verdict {
	leaf := o.Pair.Leaf()
	path, defect := o.path(d.Role, now)
	v := Verdict{Verified: o.Paths.Verified(now), NotAfter: earliestEnd(leaf, path), RevokedByResponder: o.OCSP.Revoked}
	v.Next = certfile.NextDate(slices.Concat([]*x509.Certificate{leaf}, path, o.Pair.Issuers()), now)
	dated := firstOutOfDate(append([]*x509.Certificate{leaf}, path...), now)
	v.InDate = dated == nil

	var expired, early *fault.Fault
	if dated != nil && now.After(dated.NotAfter) {
		expired = fault.New(fault.Expired, "", "%s expired at %s", describe(dated, leaf), date(dated.NotAfter)).Fix("renew it")
	} else if dated != nil {
		early = fault.New(fault.NotYetValid, "", "%s is not valid before %s", describe(dated, leaf), date(dated.NotBefore)).
			Fix("wait, or check the clocks")
	}
	// The last two pass by waiting.
	for _, f := range []*fault.Fault{
		o.revoked(now), expired, temporary(leaf), wrongUsage(leaf, path, d.Role), o.lostIntermediate(path, defect, d, now), o.lostName(d),
		o.untrusted(defect, d), o.wrongKeyType(d), early, o.noStaple(d),
	} {
		if f != nil && !slices.Contains(d.Allow, f.Reason) {
			v.Faults = append(v.Faults, f)
		}
	}
	return v
}

// path returns the CAs on which a client will rely. If none verifies, they are the
// furthest that were delivered, a root above an intermediate aside, with their defect.
func (o *Offer) path(role status.Role, now time.Time) (cas []*x509.Certificate, defect string) {
	leaf, paths := o.Pair.Leaf(), furthest(o.Paths.partial, now)
	for i, p := range paths {
		if n := len(p.cas); n > 1 && certfile.SelfIssued(p.cas[n-1]) {
			paths[i].cas = p.cas[:n-1]
		}
	}
	for _, chain := range o.Paths.chains {
		paths = append(paths, partialPath{cas: chain})
	}
	rank := func(p partialPath) int {
		switch {
		case firstOutOfDate(p.cas, now) != nil:
			return 0
		case p.defect != "" || wrongUsage(leaf, p.cas, role) != nil:
			return 1
		case len(o.Paths.chains) > 0:
			return 2
		}
		return 2 + len(p.cas)
	}
	best := slices.MaxFunc(paths, func(a, b partialPath) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), earliestEnd(leaf, a.cas).Compare(earliestEnd(leaf, b.cas)))
	})
	return best.cas, best.defect
}

func earliestEnd(leaf *x509.Certificate, path []*x509.Certificate) time.Time {
	end := leaf.NotAfter
	for _, ca := range path {
		if ca.NotAfter.Before(end) {
			end = ca.NotAfter
		}
	}
	return end
}

func describe(cert, leaf *x509.Certificate) string {
	if cert == leaf {
		return "the certificate"
	}
	return fmt.Sprintf("its issuer %q", cert.Subject)
}
