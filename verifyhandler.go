package certmount

import (
	"context"
	"crypto/x509"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/streams"
)

// Handler checks each request's client certificate against the mounted trust
// of that moment, and answers 403 if it is absent or refused. So removing a
// CA, a revocation or an expiry also reaches connections that are already open.
type Handler struct {
	TrustMount
	PeerRules

	// When a client is revoked, distrusted or expires, end its requests in
	// flight, gRPC streams and WebSockets within a second.
	CloseStreams bool `json:"close_streams,omitempty"`

	check   *peerCheck
	streams *streams.Set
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
	if h.check, err = openPeerCheck(ctx, &h.TrustMount, h.PeerRules, nil); err != nil {
		return err
	}
	if h.CloseStreams {
		trackConnections(ctx)
		h.streams = streams.NewSet(h.check.current)
	}
	return nil
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	verifier, err := h.check.current()
	if err != nil {
		w.Header().Set("Connection", "close")
		return caddyhttp.Error(http.StatusForbidden, err)
	}
	var chain []*x509.Certificate
	// Early data of HTTP/3 comes before the client has proven its key.
	if r.TLS != nil && r.TLS.HandshakeComplete {
		chain = r.TLS.PeerCertificates
	}
	until, err := verifier.AcceptedUntil(chain, time.Now())
	if err != nil {
		return caddyhttp.Error(http.StatusForbidden, h.check.counted(err))
	}
	if h.streams == nil {
		return next.ServeHTTP(w, r)
	}

	stream := &streams.Stream{Chain: chain, Verifier: verifier, Until: until}
	return h.serveUntilRefused(stream, w, r, next)
}

func (h *Handler) serveUntilRefused(stream *streams.Stream, w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	var cut *cutWriter
	conn := connectionOf(r)
	if conn == nil {
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		cut = &cutWriter{ResponseWriter: w, cancel: cancel}
		w, r = cut, r.WithContext(ctx)
	}
	stream.End = func(refusal error) {
		if _ = h.check.counted(refusal); cut != nil {
			cut.interrupt()
			return
		}
		// All streams of a connection are one client's, and none survives its end.
		go conn.Close()
	}
	h.streams.Add(stream)
	defer h.streams.Remove(stream)
	err := next.ServeHTTP(w, r)
	if cut != nil && cut.ended.Load() {
		panic(http.ErrAbortHandler) // a reset keeps the client from taking a part for the whole
	}
	return err
}

// Cleanup stops following the mount.
func (h *Handler) Cleanup() error {
	h.check.close()
	return nil
}

// Interface guards
var (
	_ caddyhttp.MiddlewareHandler = (*Handler)(nil)
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddy.CleanerUpper          = (*Handler)(nil)
)
