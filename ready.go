package certmount

import (
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/status"
)

// readyHandler answers a readiness probe by the rule of `caddy certmount status
// --probe`: 503 if a configured server mount has no real, valid certificate, or
// a glob cannot be listed and has none; otherwise 200. It reveals no path or name.
type readyHandler struct{}

// CaddyModule returns the Caddy module information.
func (readyHandler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.handlers.tls_mount_ready",
		New: func() caddy.Module { return new(readyHandler) },
	}
}

// parseReady sets up the handler from Caddyfile tokens. Syntax:
//
//	tls_mount_ready [<matcher>]
func parseReady(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	if h.Next(); h.NextArg() || h.NextBlock(0) {
		return nil, h.ArgErr()
	}
	return readyHandler{}, nil
}

func (readyHandler) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	code, now := http.StatusServiceUnavailable, time.Now()
	if awaitFirstConfig(r.Context()) == nil {
		activeScope()
		// While Caddy stops, no config is active and the list is empty.
		if !slices.ContainsFunc(registry.Probe(mounts.Sources()...), func(s status.Status) bool { return !s.Ready(now) }) && activeConfigID() != nil {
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
var _ caddyhttp.MiddlewareHandler = readyHandler{}
