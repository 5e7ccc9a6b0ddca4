package certmount

import (
	"crypto/tls"
	"crypto/x509"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
)

// Verifier checks each handshake's client chain, dates, usage, revocation and
// names against the mounted trust of that moment, and names the mounted CAs in
// the certificate request. Use it instead of `ca`, in the mode `require` (the
// default) or `request`. In the other two modes Go first checks against a pool
// that never changes.
type Verifier struct {
	TrustMount
	PeerRules

	check *peerCheck
	// hooked is set if the verifier sees each handshake of its policy by itself.
	hooked bool
}

// CaddyModule returns the Caddy module information.
func (Verifier) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "tls.client_auth.verifier.mount",
		New: func() caddy.Module { return new(Verifier) },
	}
}

// Provision fails unless the mount has a usable bundle.
func (v *Verifier) Provision(ctx caddy.Context) (err error) {
	if v.check, err = openPeerCheck(ctx, &v.TrustMount, v.PeerRules, nil); err != nil {
		return err
	}
	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	policy := policyInProvisioning(server)
	if policy != nil {
		v.hook(policy.TLSConfig)
	}
	return nameCAs(ctx, v.check, server, policy)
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
func (v *Verifier) hook(config *tls.Config) {
	next := config.VerifyConnection
	if v.hooked = next != nil; !v.hooked {
		return
	}
	config.VerifyConnection = func(state tls.ConnectionState) error {
		if len(state.PeerCertificates) == 0 {
			return next(state)
		}
		verifier, err := v.check.current()
		if err != nil {
			return err
		}
		if _, err := verifier.AcceptedUntil(state.PeerCertificates, time.Now()); err != nil {
			return v.check.counted(err)
		}
		return next(state)
	}
}

// VerifyClientCertificate implements caddytls.ClientCertificateVerifier.
func (v *Verifier) VerifyClientCertificate(chain [][]byte, _ [][]*x509.Certificate) error {
	if len(chain) == 0 && v.hooked {
		return nil // the mode says whether a client needs a certificate
	}
	verifier, err := v.check.current()
	if err != nil {
		return err
	}
	return v.check.counted(verifier.VerifyClient(chain, time.Now()))
}

// Cleanup stops following the mount.
func (v *Verifier) Cleanup() error {
	v.check.close()
	return nil
}

// Interface guards
var (
	_ caddytls.ClientCertificateVerifier = (*Verifier)(nil)
	_ caddy.Provisioner                  = (*Verifier)(nil)
	_ caddy.CleanerUpper                 = (*Verifier)(nil)
)
