package admin

import (
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
)

// ReadyHandler answers a readiness probe by the rule of `caddy certmount status
// --probe`: 503 if a configured server mount has no real, valid certificate, or
// a glob cannot be listed and has none; otherwise 200. It reveals no path or name.
type ReadyHandler struct{}

// CaddyModule returns the Caddy module information.
func (ReadyHandler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.handlers.tls_mount_ready",
		New: func() caddy.Module { return new(ReadyHandler) },
	}
}

func (ReadyHandler) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	code, now := http.StatusServiceUnavailable, time.Now()
	if awaitFirstConfig(r.Context()) == nil {
		scope.CommitActiveConfig()
		// While Caddy stops, no config is active and the list is empty.
		if !slices.ContainsFunc(registry.Probe(scope.Sources()...), func(s status.Status) bool { return !s.Ready(now) }) && private.ActiveConfigID() != nil {
			code = http.StatusOK
		}
	}
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.WriteHeader(code)
	_, err := io.WriteString(w, http.StatusText(code)+"\n")
	return err
}

// Interface guard
var _ caddyhttp.MiddlewareHandler = ReadyHandler{}
