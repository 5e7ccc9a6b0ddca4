package mtls

import (
	"context"
	"crypto/x509"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// CloseStreams has the requests of a client end when it is refused.
func (c *Check) CloseStreams(ctx caddy.Context) {
	trackConnections(ctx)
	c.streams = newStreamSet(c.current)
}

// ServeHTTP passes on the requests of accepted clients.
func (c *Check) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	verifier, err := c.current()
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
		return caddyhttp.Error(http.StatusForbidden, c.counted(err))
	}
	if c.streams == nil {
		return next.ServeHTTP(w, r)
	}

	return c.serveUntilRefused(&stream{Chain: chain, Verifier: verifier, Until: until}, w, r, next)
}

func (c *Check) serveUntilRefused(stream *stream, w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	var cut *cutWriter
	conn := connectionOf(r)
	if conn == nil {
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		cut = &cutWriter{ResponseWriter: w, cancel: cancel}
		w, r = cut, r.WithContext(ctx)
	}
	stream.End = func(refusal error) {
		_ = c.counted(refusal)
		if cut != nil {
			cut.interrupt()
			return
		}
		// All streams of a connection are one client's, and none survives its end.
		go conn.Close()
	}
	c.streams.Add(stream)
	defer c.streams.Remove(stream)
	err := next.ServeHTTP(w, r)
	if cut != nil && cut.ended.Load() {
		panic(http.ErrAbortHandler) // a reset keeps the client from taking a part for the whole
	}
	return err
}
