package policy

import (
	"cmp"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"slices"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Rules are the options of a mount that affect which pairs it serves.
type Rules struct {
	Role  status.Role
	Allow []fault.Reason
	// HasTrust is set if chains are verified against the trust option, and not the system's CAs.
	HasTrust bool
	// Names must be covered by every pair. Hosts are the names that the mount is meant to serve.
	Names, Hosts Coverage
	Stapling     Stapling
}

// Allows reports whether the allow option turns a reason off.
func (r Rules) Allows(reason fault.Reason) bool { return slices.Contains(r.Allow, reason) }

// An Entry is a pair together with what [Check] has found out about it. It is immutable.
type Entry struct {
	Pair  *certfile.Pair
	Names Coverage
	// CommonName is set if the leaf has no DNS names. Caddy then looks the certificate up by its
	// common name, although clients ignore the common name.
	CommonName string
	// LeafHash is the SHA-256 of the leaf. It is equal for pairs that share a leaf.
	LeafHash [sha256.Size]byte
	KeyType  x509.PublicKeyAlgorithm
	// OnlySPIFFE is set if the leaf has a SPIFFE ID and no host name or IP address. SPIFFE clients
	// do not check host names.
	OnlySPIFFE bool
	// Bootstrap is set for the self-signed pair of the bootstrap option.
	Bootstrap bool
	// Unrelated is set for an earlier pair that shares no name with the newest.
	Unrelated bool
	// usesOCSP is set if the leaf names a responder or is Must-Staple.
	usesOCSP bool
	// OCSP is nil until the responder has answered.
	OCSP *OCSP

	// Faults are what is wrong with the pair by itself, the gravest first.
	Faults []*fault.Fault
	// Doubt is a difference from the last good chain that may be a mistake or may be intended,
	// such as a lost intermediate. A pair with only a doubt becomes the newest, but earlier pairs
	// are kept and preferred.
	Doubt *fault.Fault
	// Verified is set if the chain verifies. InDate is set if the leaf and the CAs on its path are
	// all within their validity periods.
	Verified, InDate bool
	// NotBefore is the leaf's. NotAfter is when the first certificate on the path expires.
	NotBefore, NotAfter time.Time
	// Next is the next time at which Check may give another result for the same files, or zero.
	Next time.Time

	paths *Paths
}

// OCSP is what a responder has said about a certificate. The zero value means no response.
type OCSP struct {
	// Staple is an unexpired response that says "good", or nil.
	Staple []byte
	// Revoked holds until a later response says "good".
	Revoked bool

	ThisUpdate, Expires time.Time
}

// A Chain is the last good chain of a mount: the newest chain that had no fault and no doubt. The
// zero value means that there has been none.
type Chain struct {
	// Pair has no key if it came from storage.
	Pair *certfile.Pair
	// Public is set if the chain verified against the system's CAs.
	Public bool
}

// NewEntry returns an entry that is yet to be checked.
func NewEntry(pair *certfile.Pair) *Entry {
	leaf := pair.Leaf()
	e := &Entry{
		Pair: pair, Names: CoverageOf(leaf), LeafHash: sha256.Sum256(leaf.Raw), KeyType: leaf.PublicKeyAlgorithm,
		OnlySPIFFE: isOnlySPIFFE(leaf), NotBefore: leaf.NotBefore, usesOCSP: len(leaf.OCSPServer) > 0 || mustStaple(leaf),
	}
	if name := leaf.Subject.CommonName; len(leaf.DNSNames) == 0 && IsHostName(name) {
		e.CommonName = strings.ToLower(name)
	}
	return e
}

func isOnlySPIFFE(leaf *x509.Certificate) bool {
	return len(leaf.DNSNames)+len(leaf.IPAddresses) == 0 && len(leaf.URIs) == 1 && leaf.URIs[0].Scheme == "spiffe"
}

// Sound reports whether the entry, which may be nil, has no fault and no doubt.
func (e *Entry) Sound() bool { return e != nil && e.Problem() == nil }

// Fault returns the gravest fault, or nil.
func (e *Entry) Fault() *fault.Fault {
	if len(e.Faults) == 0 {
		return nil
	}
	return e.Faults[0]
}

// Problem returns the gravest fault, or else the doubt, or nil.
func (e *Entry) Problem() *fault.Fault { return cmp.Or(e.Fault(), e.Doubt) }

// HasNoFaultBut reports whether every fault has one of these reasons.
func (e *Entry) HasNoFaultBut(reasons ...fault.Reason) bool {
	return !slices.ContainsFunc(e.Faults, func(f *fault.Fault) bool { return !slices.Contains(reasons, f.Reason) })
}

// Response returns the OCSP response, or the zero value if there is none.
func (e *Entry) Response() OCSP {
	if e.OCSP == nil {
		return OCSP{}
	}
	return *e.OCSP
}

// IsFiledUnder reports whether Caddy finds the pair by exactly this name.
func (e *Entry) IsFiledUnder(name string) bool {
	return e.Names.Has(name) || name != "" && name == e.CommonName
}

// Certificate returns the pair with its staple.
func (e *Entry) Certificate() *tls.Certificate {
	if e.OCSP == nil || e.OCSP.Staple == nil {
		return &e.Pair.TLS
	}
	cert := e.Pair.TLS
	cert.OCSPStaple = e.OCSP.Staple
	return &cert
}

// Summary describes the pair.
func (e *Entry) Summary() *status.Summary {
	s := certfile.SummarizePair(e.Pair)
	s.NotAfter = e.NotAfter
	return s
}

// sameAs reports whether two entries would be ranked and served the same way. Either may be nil.
func (e *Entry) sameAs(other *Entry) bool {
	if e == nil || other == nil {
		return e == other
	}
	sameChecks := e.Verified == other.Verified && e.InDate == other.InDate
	sameProblems := slices.EqualFunc(e.Faults, other.Faults, sameReason) && sameReason(e.Doubt, other.Doubt)
	sameContent := e.Pair == other.Pair && e.OCSP == other.OCSP
	return sameChecks && sameProblems && sameContent
}

func sameReason(a, b *fault.Fault) bool {
	if a == nil || b == nil {
		return a == b
	}
	return a.Reason == b.Reason
}
