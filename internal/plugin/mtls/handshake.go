package mtls

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// JoinPolicy ties the check to the connection policy that is loading its verifier.
func (c *Check) JoinPolicy() error {
	c.policy = policyInProvisioning(c.server)
	perHost := c.handle.Source.Options().PerHost
	switch {
	case perHost && c.policy == nil:
		return fmt.Errorf("%s: per_host works only in Caddy's HTTP server", c.row.Path)
	case perHost && !hasStrictSNI(c.server):
		return fmt.Errorf("%s: per_host cannot be combined with strict_sni_host insecure_off, which would let one host's client reach another", c.row.Path)
	case c.policy == nil:
		c.logWarnings()
		return nil
	}
	config, s := c.policy.TLSConfig, scope.Value[servers](c.config)
	if config.ClientCAs != nil {
		return fmt.Errorf("%s: a trust_pool beside the verifier would refuse the clients of any CA that is added; remove it, and put its CAs in the mount", c.row.Path)
	}
	// In these modes Go would first verify against the system's CAs.
	switch config.ClientAuth {
	case tls.RequireAndVerifyClientCert:
		config.ClientAuth = tls.RequireAnyClientCert
	case tls.VerifyClientCertIfGiven:
		config.ClientAuth = tls.RequestClientCert
	}
	c.hook(config, len(c.policy.ClientAuthentication.VerifiersRaw) > 1)
	if err := s.followRequests(c.server); err != nil {
		return err
	}
	s.byPolicy[c.policy] = append(s.byPolicy[c.policy], c)
	// A policy has only one list of CA names. The list comes from the policy's first verifier, and
	// cannot differ by host.
	if perHost || len(s.byPolicy[c.policy]) > 1 {
		return nil
	}
	c.namesCAs = true
	c.logWarnings()
	return c.nameCAs(&s.follow(c.server).slots)
}

// policyInProvisioning returns the policy whose verifiers are being loaded, or
// nil. Caddy builds a policy's TLS config first, and clears VerifiersRaw last.
func policyInProvisioning(server *caddyhttp.Server) (found *caddytls.ConnectionPolicy) {
	if server == nil {
		return nil
	}
	for _, policy := range server.TLSConnPolicies { // take the last match, since a policy's copy comes before it
		if auth := policy.ClientAuthentication; policy.TLSConfig != nil && auth != nil && len(auth.VerifiersRaw) > 0 {
			found = policy
		}
	}
	return found
}

// hook verifies ahead of Caddy's own callback, which is not given the connection,
// and in some releases passes verifiers no certificates.
func (c *Check) hook(config *tls.Config, hasOthers bool) {
	next := config.VerifyConnection
	verify := func(state tls.ConnectionState) error {
		if len(state.PeerCertificates) > 0 { // the mode says whether a client needs any
			v, err := c.admitConnection(&state)
			if err == nil && hasOthers {
				state.VerifiedChains, err = v.judge.Verify(state.PeerCertificates, time.Now())
			}
			if err != nil {
				return err
			}
		}
		if next == nil {
			return nil
		}
		return next(state)
	}
	// Over QUIC, nothing above this call would recover from a panic.
	config.VerifyConnection = func(state tls.ConnectionState) error {
		return panics.Try(func() error { return verify(state) })
	}
}

// VerifyClient checks the chain of a handshake, unless the hook has.
func (c *Check) VerifyClient(chain [][]byte) error {
	if c.policy != nil {
		return nil
	}
	certs, err := x509.ParseCertificates(slices.Concat(chain...))
	if err == nil {
		_, err = c.admit(&tls.ConnectionState{PeerCertificates: certs})
	}
	return err
}
