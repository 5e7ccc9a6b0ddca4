package mtls

import (
	"errors"
	"net/http"
	"strings"
	"unicode"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// A counter counts the requests of clients, and passes on those whose connection has
// not been ended. It is one small frame, since each HTTP/2 request starts on a new
// stack, and growing that costs more than all else here.
type counter struct{ next caddyhttp.Handler }

func (h *counter) ServeHTTP(w http.ResponseWriter, r *http.Request) error {
	if r.TLS != nil && !isASCII(r.TLS.ServerName) {
		closeAfter(w, r)
		return caddyhttp.Error(http.StatusMisdirectedRequest, errNonASCIIName)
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

// errNonASCIIName is for a name that strict_sni_host could take for another host's,
// while the handshake did not get that host's connection policy.
var errNonASCIIName = errors.New("the TLS server name is not ASCII")

var errExpired = errors.New("the client's certificate, or a CRL that it needs, has expired since the handshake")

func isASCII(name string) bool {
	return !strings.ContainsFunc(name, func(r rune) bool { return r > unicode.MaxASCII })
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
