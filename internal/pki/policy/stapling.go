package policy

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"slices"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// Stapling holds the OCSP stapling settings of Caddy's config. The zero value turns stapling off.
type Stapling struct {
	On bool
	// Policies are Caddy's automation policies. The first policy that matches a leaf applies.
	Policies []StaplingPolicy
}

// A StaplingPolicy is the part of an automation policy that is about OCSP.
type StaplingPolicy struct {
	// Subjects may have wildcards. A policy without subjects matches every leaf.
	Subjects []string
	Off      bool
	// Overrides replaces a responder's URL, or with "" turns that responder off.
	Overrides map[string]string
}

// Responder returns the URL of a leaf's OCSP responder, or "" if there is none, and whether
// stapling is on for the leaf.
func (s Stapling) Responder(e *Entry) (address string, on bool) {
	if !s.On || !e.usesOCSP {
		return "", false
	}
	leaf := e.Pair.Leaf()
	address = cmp.Or(leaf.OCSPServer...)
	i := slices.IndexFunc(s.Policies, func(p StaplingPolicy) bool { return p.isFor(leaf) })
	if i < 0 {
		return address, true
	}
	if s.Policies[i].Off {
		return "", false
	}
	if override, ok := s.Policies[i].Overrides[address]; ok {
		return override, override != ""
	}
	return address, true
}

func (p StaplingPolicy) isFor(leaf *x509.Certificate) bool {
	for _, name := range certfile.Names(leaf) {
		if slices.ContainsFunc(p.Subjects, func(subject string) bool { return Matches(subject, name) }) {
			return true
		}
	}
	return len(p.Subjects) == 0
}

// mustStaple reports whether a leaf has the TLS feature status_request (RFC 7633).
func mustStaple(leaf *x509.Certificate) bool {
	return slices.ContainsFunc(leaf.Extensions, func(e pkix.Extension) bool {
		return e.Id.Equal(asn1.ObjectIdentifier{1, 3, 6, 1, 5, 5, 7, 1, 24}) && bytes.Contains(e.Value, []byte{asn1.TagInteger, 1, 5})
	})
}
