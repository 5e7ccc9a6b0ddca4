package certmount

import (
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/plugin/mtls"
)

// Handler checks each request's client certificate against the mounted trust
// of that moment, and answers 403 if it is absent or refused. It is for rules by
// route, and for checking dates at each request.
type Handler struct {
	TrustMount
	PeerRules

	// When this handler would refuse a client, also for a date, end the connection
	// that has its requests in flight, gRPC streams and WebSockets, within a second.
	CloseStreams bool `json:"close_streams,omitempty"`

	check *mtls.Check
}

// CaddyModule returns the Caddy module information.
func (Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.handlers.tls_mount_verify",
		New: func() caddy.Module { return new(Handler) },
	}
}

// Provision fails unless the mount has a usable bundle.
func (h *Handler) Provision(ctx caddy.Context) (err error) {
	if h.check, err = openCheck(ctx, mtls.Handler, h.TrustMount, h.PeerRules); err != nil {
		return err
	}
	return h.check.JoinRoute(h.CloseStreams)
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	return h.check.ServeHTTP(w, r, next)
}

// Cleanup stops following the mount.
func (h *Handler) Cleanup() error {
	h.check.Close()
	return nil
}

// Interface guards
var (
	_ caddyhttp.MiddlewareHandler = (*Handler)(nil)
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddy.CleanerUpper          = (*Handler)(nil)
)
