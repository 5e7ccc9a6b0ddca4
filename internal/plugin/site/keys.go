package site

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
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

// keyLimits are the types of key that a connection policy cannot use.
type keyLimits struct{ noRSA, noECDSA bool }

func (k keyLimits) fits(key x509.PublicKeyAlgorithm) bool {
	if key == x509.RSA {
		return !k.noRSA
	}
	return !k.noECDSA // the ECDSA suites take Ed25519 too
}

// limitsOf looks at the suites of TLS 1.2, each of which is for one type of key.
// TLS 1.3 can use any.
func limitsOf(p *caddytls.ConnectionPolicy) keyLimits {
	if p.ProtocolMax != "tls1.2" || len(p.CipherSuites) == 0 {
		return keyLimits{}
	}
	lacks := func(key string) bool {
		return !slices.ContainsFunc(p.CipherSuites, func(suite string) bool { return strings.Contains(suite, key) })
	}
	return keyLimits{noRSA: lacks("_RSA_"), noECDSA: lacks("_ECDSA_")}
}

// An orderedPolicy is a connection policy's place in its server, and its limits.
type orderedPolicy struct {
	place int
	keyLimits
}

// indexPolicies records the key limits for each server name. It skips policies that match on more than
// the server name, since they do not apply to every client.
func (s *server) indexPolicies(policies caddytls.ConnectionPolicies) {
	if !slices.ContainsFunc(policies, func(p *caddytls.ConnectionPolicy) bool { return limitsOf(p) != keyLimits{} }) {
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
			s.policies[name] = orderedPolicy{place, limitsOf(p)}
		}
	}
}

// limitsFor returns the key limits of the first connection policy that matches a name.
func (s *server) limitsFor(name string) keyLimits {
	first := orderedPolicy{place: math.MaxInt}
	for _, pattern := range []string{name, policy.Wildcard(name), ""} {
		if p, ok := s.policies[pattern]; ok && p.place < first.place {
			first = p
		}
	}
	return first.keyLimits
}

// limitsFor returns the limits that any server has for a name.
func (all *allSites) limitsFor(name string) (limits keyLimits) {
	for _, s := range all.servers {
		if s.policies != nil && s.closest(name) != nil {
			own := s.limitsFor(name)
			limits = keyLimits{limits.noRSA || own.noRSA, limits.noECDSA || own.noECDSA}
		}
	}
	return limits
}

// supports reports whether a client and a policy can use a certificate's key.
func supports(p *caddytls.ConnectionPolicy, hello *tls.ClientHelloInfo, cert *tls.Certificate) bool {
	anyName := *hello
	anyName.ServerName = ""
	if anyName.SupportsCertificate(cert) == nil {
		return true
	}
	// In TLS 1.2, SupportsCertificate refuses an ECDSA key whose curve the policy leaves
	// out of the key exchange. A handshake does not.
	if _, isECDSA := cert.PrivateKey.(*ecdsa.PrivateKey); !isECDSA || limitsOf(p).noECDSA {
		return false
	}
	client := tls.ClientHelloInfo{
		CipherSuites: hello.CipherSuites, SupportedCurves: hello.SupportedCurves, SupportedPoints: hello.SupportedPoints,
		SignatureSchemes: hello.SignatureSchemes, SupportedVersions: []uint16{tls.VersionTLS12},
	}
	return client.SupportsCertificate(cert) == nil
}

func keyTypeOf(cert *tls.Certificate) x509.PublicKeyAlgorithm {
	signer, ok := cert.PrivateKey.(crypto.Signer)
	if !ok {
		return x509.UnknownPublicKeyAlgorithm
	}
	switch signer.Public().(type) {
	case *rsa.PublicKey:
		return x509.RSA
	case *ecdsa.PublicKey:
		return x509.ECDSA
	}
	return x509.Ed25519
}
