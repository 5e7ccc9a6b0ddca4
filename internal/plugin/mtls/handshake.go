package mtls

import (
	"crypto/tls"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
)

// JoinPolicy ties the check to the connection policy that is loading its verifier.
func (c *Check) JoinPolicy(ctx caddy.Context) error {
	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	policy := policyInProvisioning(server)
	if policy != nil {
		c.hook(policy.TLSConfig)
	}
	return c.nameCAs(server, policy)
}

// policyInProvisioning returns the policy whose verifiers are being loaded, or
// nil. Caddy builds a policy's TLS config first, and clears VerifiersRaw last.
func policyInProvisioning(server *caddyhttp.Server) (found *caddytls.ConnectionPolicy) {
	if server == nil {
		return nil
	}
	for _, policy := range server.TLSConnPolicies { // its spare copies come before it
		if auth := policy.ClientAuthentication; policy.TLSConfig != nil && auth != nil && len(auth.VerifiersRaw) > 0 {
			found = policy
		}
	}
	return found
}

// hook verifies ahead of Caddy's own callback, which in some releases passes
// verifiers no certificates, or calls them for a client that has none.
func (c *Check) hook(config *tls.Config) {
	next := config.VerifyConnection
	c.hooked = next != nil
	if !c.hooked {
		return
	}
	config.VerifyConnection = func(state tls.ConnectionState) error {
		if len(state.PeerCertificates) == 0 {
			return next(state)
		}
		verifier, err := c.current()
		if err != nil {
			return err
		}
		if _, err := verifier.AcceptedUntil(state.PeerCertificates, time.Now()); err != nil {
			return c.counted(err)
		}
		return next(state)
	}
}

// VerifyClient checks the chain of a handshake.
func (c *Check) VerifyClient(chain [][]byte) error {
	if len(chain) == 0 && c.hooked {
		return nil // the mode says whether a client needs a certificate
	}
	verifier, err := c.current()
	if err != nil {
		return err
	}
	return c.counted(verifier.VerifyClient(chain, time.Now()))
}
