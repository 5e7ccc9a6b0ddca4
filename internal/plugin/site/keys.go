package site

import (
	"crypto/tls"
	"crypto/x509"
	"math"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
)

// An orderedPolicy is a connection policy's place in its server, and the keys that it can use.
type orderedPolicy struct {
	place      int
	rsa, ecdsa bool
}

// indexPolicies leaves out those that match by more than the server name, since
// they do not decide for every client.
func (s *serverSites) indexPolicies(policies caddytls.ConnectionPolicies) {
	if !slices.ContainsFunc(policies, func(p *caddytls.ConnectionPolicy) bool { return keysOf(p, 0) != keysOf(nil, 0) }) {
		return
	}
	s.policies = make(map[string]orderedPolicy)
	for place, p := range slices.Backward(policies) {
		matchers := private.OwnMatchers(p)
		if len(matchers) > 1 {
			continue
		}
		names := []string{""}
		if len(matchers) == 1 {
			byName, ok := matchers[0].(*caddytls.MatchServerName)
			if !ok {
				continue
			}
			names = resolve.Hosts(*byName)
		}
		for _, name := range names {
			s.policies[name] = keysOf(p, place)
		}
	}
}

// keysOf looks at the suites of TLS 1.2, each of which is for one type of key.
// TLS 1.3 can use any.
func keysOf(p *caddytls.ConnectionPolicy, place int) orderedPolicy {
	if p == nil || p.TLSConfig == nil || p.TLSConfig.MaxVersion == 0 || p.TLSConfig.MaxVersion >= tls.VersionTLS13 {
		return orderedPolicy{place, true, true}
	}
	keys := orderedPolicy{place: place}
	for _, suite := range p.TLSConfig.CipherSuites {
		name := tls.CipherSuiteName(suite)
		keys.rsa, keys.ecdsa = keys.rsa || strings.Contains(name, "_RSA_"), keys.ecdsa || strings.Contains(name, "_ECDSA_")
	}
	return keys
}

// keyFits reports whether the policy for a name can use a leaf's key.
func (s *serverSites) keyFits(name string, leaf *x509.Certificate) bool {
	first := keysOf(nil, math.MaxInt)
	for _, pattern := range []string{name, policy.Wildcard(name), ""} {
		if p, ok := s.policies[pattern]; ok && p.place < first.place {
			first = p
		}
	}
	if leaf.PublicKeyAlgorithm == x509.RSA {
		return first.rsa
	}
	return first.ecdsa // those suites take Ed25519 too
}
