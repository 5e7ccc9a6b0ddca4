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
	var err error
	for _, check := range c.inCharge() {
		var v verdict
		if v, err = check.admit(state); err != nil {
			break
		}
		if c.closeStreams {
			defer connOf(state).hold(check, v, 1).release()
		}
	}
	if err == nil && r.ProtoMajor == 3 { // count the request, so that it can finish if the connection lapses
		return (&counter{next: next}).ServeHTTP(w, r)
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

// inCharge returns the checks that verify a request. That is c itself, unless a new config has
// handlers on the same route, since an HTTP/2 connection can outlive its config.
func (c *Check) inCharge() []*Check {
	if c.retired.Load() {
		if next := activeServers().handlersFor(c); len(next) > 0 {
			return next
		}
	}
	return []*Check{c}
}
