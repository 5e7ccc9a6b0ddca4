package mtls

import (
	"crypto/tls"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

// JoinRoute ties the check to the server that is loading its handler. With
// closeStreams, the requests of a client end when it is refused.
func (c *Check) JoinRoute(closeStreams bool) error {
	c.closeStreams = closeStreams
	if c.server == nil {
		return nil
	}
	return scope.Value[servers](c.config).followConnections(c.server)
}

// ServeHTTP passes on the requests of accepted clients.
func (c *Check) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	state := r.TLS
	// Early data of HTTP/3 comes before the client has proven its key.
	if state == nil || !state.HandshakeComplete {
		state = new(tls.ConnectionState)
	}
	v, until, err := c.admit(state)
	if err == nil && c.closeStreams {
		defer connOf(state).hold(c, v, until, 1).release()
	}
	if err == nil && r.ProtoMajor == 3 { // counted, so that a later refusal lets it finish
		return (&counter{next}).ServeHTTP(w, r)
	}
	if err == nil {
		return next.ServeHTTP(w, r)
	}
	// A client that has a new certificate needs a new connection to show it.
	if conn := connOf(state); conn != nil && trust.ReasonOf(err) != trust.WrongName {
		closeAfter(w, r)
		if r.ProtoMajor == 3 {
			conn.lapse()
		}
	}
	return caddyhttp.Error(http.StatusForbidden, err)
}
