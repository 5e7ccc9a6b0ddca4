package certmount

import (
	"crypto/x509"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/plugin/admin"
	"github.com/certmount/caddy-certmount/internal/plugin/mtls"
)

// Verifier checks the client certificate of each handshake against the CAs and CRLs that are
// mounted at that moment: its chain, validity period, key usage, revocation and names. It lists
// the mounted CAs in the certificate request, and closes the connections of a client that is later
// revoked or no longer trusted. Use it instead of `ca`.
type Verifier struct {
	TrustMount
	PeerRules

	// If true, each host has its own CAs. The path must then contain one `*`, which stands for the
	// host, as in `/etc/cas/*.pem`. If the path matches directories, also set `bundle`. Default:
	// false.
	PerHost bool `json:"per_host,omitempty"`

	check *mtls.Check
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
	o := v.options()
	o.PerHost = v.PerHost
	if v.check, err = openCheck(ctx, mtls.Verifier, o, v.PeerRules); err != nil {
		return err
	}
	return v.check.JoinPolicy()
}

func openCheck(ctx caddy.Context, kind mtls.Kind, o mount.TrustOptions, r PeerRules) (*mtls.Check, error) {
	if err := admin.RegisterMetrics(ctx); err != nil {
		return nil, err
	}
	return mtls.Open(ctx, kind, o, mtls.Rules(r))
}

// VerifyClientCertificate implements caddytls.ClientCertificateVerifier.
func (v *Verifier) VerifyClientCertificate(chain [][]byte, _ [][]*x509.Certificate) error {
	return v.check.VerifyClient(chain)
}

// Cleanup stops following the mount.
func (v *Verifier) Cleanup() error {
	v.check.Close()
	return nil
}

// Interface guards
var (
	_ caddytls.ClientCertificateVerifier = (*Verifier)(nil)
	_ caddy.Provisioner                  = (*Verifier)(nil)
	_ caddy.CleanerUpper                 = (*Verifier)(nil)
)
