package mtls

import (
	"errors"
	"net"
	"net/http"
	"strings"
	"unicode"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// A counter counts the requests in flight on each client's connection, and refuses requests on a
// connection that has been ended. ServeHTTP keeps its stack frame small: each HTTP/2 request starts
// on a new stack, and growing that stack costs more than everything else here.
type counter struct {
	next      caddyhttp.Handler
	strictSNI bool
}

func (h *counter) ServeHTTP(w http.ResponseWriter, r *http.Request) error {
	if r.TLS != nil && !isPlainName(r.TLS.ServerName, h.strictSNI) {
		closeAfter(w, r)
		return caddyhttp.Error(http.StatusMisdirectedRequest, errServerName)
	}
	c := connOf(r.TLS)
	if c != nil {
		defer c.finishRequest()
		if err := c.beginRequest(w, r); err != nil {
			return err
		}
	}
	return h.next.ServeHTTP(w, r)
}

// errServerName is for a name that strict_sni_host could take for another host's,
// while the handshake did not get that host's connection policy.
var errServerName = errors.New("the TLS server name is not a plain ASCII host name")

var errExpired = errors.New("the client's certificate, or a CRL that it needs, has expired since the handshake")

// isPlainName reports whether a server name is ASCII. With strict, the name must also be a host
// name or an IP address, since Caddy's host matcher ignores brackets and empty labels.
func isPlainName(name string, strict bool) bool {
	isOdd := strings.HasPrefix(name, ".") || strings.Contains(name, "..")
	for _, b := range []byte(name) {
		switch {
		case b > unicode.MaxASCII:
			return false
		case 'a' <= b && b <= 'z', 'A' <= b && b <= 'Z', '0' <= b && b <= '9', b == '.', b == '-', b == '_':
		default:
			isOdd = true
		}
	}
	return !strict || !isOdd || net.ParseIP(name) != nil
}

func (c *conn) beginRequest(w http.ResponseWriter, r *http.Request) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.requests++
	if c.refusal != nil || c.lapsed {
		closeAfter(w, r)
	}
	if c.refusal != nil {
		return caddyhttp.Error(http.StatusForbidden, c.refusal)
	}
	// HTTP/3 cannot be told to take no more requests. This status has a client try on a new connection.
	if c.expired && r.ProtoMajor == 3 {
		return caddyhttp.Error(http.StatusMisdirectedRequest, errExpired)
	}
	return nil
}

func (c *conn) finishRequest() { c.change(func() { c.requests-- }) }

// closeAfter has HTTP/1 close the connection after a response, and HTTP/2 take no more requests.
func closeAfter(w http.ResponseWriter, r *http.Request) {
	if r.ProtoMajor < 3 && r.Header.Get("Upgrade") == "" {
		w.Header().Set("Connection", "close")
	}
}
