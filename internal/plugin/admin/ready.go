package admin

import (
	"io"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/plugin/site"
)

// ReadyHandler answers a readiness probe with 200 or 503. The response reveals no path or name.
//
// At startup it answers 503 until every server mount of the first config has worked. After that,
// it answers 503 only while no mount works and Caddy has no other certificate.
type ReadyHandler struct {
	// If set, only mounts that have at least one of these tags are considered. By default, all
	// server mounts are considered.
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

// Provision fails if no mount has one of the tags.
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
