package certmount

import (
	"crypto/x509"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
)

// Verifier checks each handshake's client chain, dates, usage and revocation
// against the mounted trust of that moment. Use it instead of `ca`, in the
// mode `require` (the default) or `request`. In the other two modes Go first
// checks against a pool that never changes.
type Verifier struct {
	TrustMount
}

// CaddyModule returns the Caddy module information.
func (Verifier) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "tls.client_auth.verifier.mount",
		New: func() caddy.Module { return new(Verifier) },
	}
}

// Provision fails unless the mount has a usable bundle.
func (v *Verifier) Provision(ctx caddy.Context) error {
	return v.open(ctx, false)
}

// VerifyClientCertificate implements caddytls.ClientCertificateVerifier.
func (v *Verifier) VerifyClientCertificate(chain [][]byte, _ [][]*x509.Certificate) error {
	trust, err := v.current()
	if err != nil {
		return err
	}
	return trust.VerifyClient(chain, time.Now())
}

// Cleanup stops following the mount.
func (v *Verifier) Cleanup() error {
	v.handle.Close()
	return nil
}

// Handler checks each request's client certificate against the mounted trust
// of that moment, and answers 403 if it is absent or refused. So removing a
// CA, a revocation or an expiry also reaches connections that are already open.
type Handler struct {
	TrustMount
}

// CaddyModule returns the Caddy module information.
func (Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.handlers.tls_mount_verify",
		New: func() caddy.Module { return new(Handler) },
	}
}

// Provision fails unless the mount has a usable bundle.
func (h *Handler) Provision(ctx caddy.Context) error {
	return h.open(ctx, false)
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	chain := make([][]byte, 0, 4)
	// Early data of HTTP/3 comes before the client has proven its key.
	if r.TLS != nil && r.TLS.HandshakeComplete {
		for _, cert := range r.TLS.PeerCertificates {
			chain = append(chain, cert.Raw)
		}
	}
	trust, err := h.current()
	if err != nil {
		w.Header().Set("Connection", "close")
		return caddyhttp.Error(http.StatusForbidden, err)
	}
	if err := trust.VerifyClient(chain, time.Now()); err != nil {
		return caddyhttp.Error(http.StatusForbidden, err)
	}
	return next.ServeHTTP(w, r)
}

// Cleanup stops following the mount.
func (h *Handler) Cleanup() error {
	h.handle.Close()
	return nil
}

// Interface guards
var (
	_ caddytls.ClientCertificateVerifier = (*Verifier)(nil)
	_ caddy.Provisioner                  = (*Verifier)(nil)
	_ caddy.CleanerUpper                 = (*Verifier)(nil)
	_ caddyhttp.MiddlewareHandler        = (*Handler)(nil)
	_ caddy.Provisioner                  = (*Handler)(nil)
	_ caddy.CleanerUpper                 = (*Handler)(nil)
)
