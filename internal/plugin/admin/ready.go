package admin

import (
	"io"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/plugin/site"
)

// ReadyHandler answers a readiness probe with 200 or 503, and reveals no path or
// name. It fails until each server mount of the first config has worked, and after
// that only while none works and Caddy has no other certificate.
type ReadyHandler struct {
	// Look only at the mounts that have any of these tags.
	Tags []string `json:"tags,omitempty"`

	probe *site.Probe
}

// CaddyModule returns the Caddy module information.
func (ReadyHandler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.handlers.tls_mount_ready",
		New: func() caddy.Module { return new(ReadyHandler) },
	}
}

// Provision fails for a tag that no mount has.
func (h *ReadyHandler) Provision(ctx caddy.Context) error {
	config, err := scope.Of(ctx)
	if err == nil {
		h.probe, err = site.NewProbe(config, h.Tags)
	}
	return err
}

func (h *ReadyHandler) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	code := http.StatusServiceUnavailable
	if awaitFirstConfig(r.Context()) == nil {
		scope.CommitActiveConfig()
		if h.probe.Ready() {
			code = http.StatusOK
		}
	}
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.WriteHeader(code)
	_, err := io.WriteString(w, http.StatusText(code)+"\n")
	return err
}

// Interface guards
var (
	_ caddyhttp.MiddlewareHandler = (*ReadyHandler)(nil)
	_ caddy.Provisioner           = (*ReadyHandler)(nil)
)
