package mtls

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"
	"weak"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// idleGrace lets the last response reach a client before its connection is closed.
const idleGrace = 250 * time.Millisecond

// conns has the open connections of the process whose peer has a certificate.
//
// Neither a verifier nor an HTTP server is given both a connection and its verdict.
// But all are given the same slice of certificates, which so identifies it. When
// that slice is collected the connection is gone, also one that was hijacked.
var conns sync.Map // from a connID to a *conn

type connID = weak.Pointer[*x509.Certificate]

// A conn is a connection to a client or an upstream.
type conn struct {
	id         connID
	chain      []*x509.Certificate // a copy, since the original identifies it
	serverName string

	mu    sync.Mutex
	holds []*hold
	// socket is nil until the server or the transport has said which it is.
	socket *socket
	// requests counts those of a client that are in flight.
	requests int
	// refusal is why it must end. lapsed is set if it may only finish its requests.
	refusal error
	lapsed  bool
}

// A socket is the means to end a connection. It must not refer to its TLS state.
type socket struct {
	close         func()
	local, remote net.Addr
	// retire is set for an upstream, whose pool knows when it is idle.
	retire func()
}

// A hold ties a connection to a check that must go on accepting its peer. Once it is
// added, only the sweep uses its other fields.
type hold struct {
	conn *conn
	// strict is set if a date ends the connection too.
	strict bool
	// streams counts the requests that it is for, or is zero for the whole
	// connection. It and addedBy are guarded by the connection's lock.
	streams int
	addedBy *Check

	check             *Check
	verifier          *trust.Verifier
	acceptedAt, until time.Time
}

// connOf returns the connection that has a TLS state, or nil if its peer has no certificate.
func connOf(state *tls.ConnectionState) *conn {
	if state == nil || len(state.PeerCertificates) == 0 {
		return nil
	}
	id := weak.Make(&state.PeerCertificates[0])
	c, known := conns.Load(id)
	if !known {
		c, known = conns.LoadOrStore(id, &conn{id: id, chain: slices.Clone(state.PeerCertificates), serverName: state.ServerName})
	}
	if !known {
		runtime.AddCleanup(&state.PeerCertificates[0], func(id connID) { conns.Delete(id) }, id)
	}
	return c.(*conn)
}

// hold records that a verifier has just accepted the peer.
func (c *conn) hold(check *Check, v *trust.Verifier, until time.Time, streams int) *hold {
	c.mu.Lock()
	defer c.mu.Unlock()
	if i := slices.IndexFunc(c.holds, func(h *hold) bool { return h.addedBy == check }); i >= 0 {
		c.holds[i].streams += streams
		return c.holds[i]
	}
	h := &hold{conn: c, strict: streams > 0, streams: streams, addedBy: check, check: check, verifier: v, acceptedAt: time.Now(), until: until}
	c.holds = append(c.holds, h)
	// A sweep may have passed since the verdict.
	if check.retired.Load() || check.verifier.Load() != v || check.handle.Source.Current() != v.Trust() {
		until = h.acceptedAt
	}
	sweeper.wakeAt(until)
	return h
}

// release ends one of the requests that a hold is for.
func (h *hold) release() {
	c := h.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	h.streams--
	if h.streams == 0 {
		c.holds = slices.DeleteFunc(c.holds, func(other *hold) bool { return other == h })
	}
}

// attach gives the connection its socket, unless it has one.
func (c *conn) attach(newSocket func() *socket) {
	if c != nil {
		c.change(func() {
			if c.socket == nil {
				c.socket = newSocket()
			}
		})
	}
}

// forget is for a connection that is known to be closed.
func (c *conn) forget() {
	if c != nil {
		conns.Delete(c.id)
	}
}

func (c *conn) end(refusal error) { c.change(func() { c.refusal = refusal }) }
func (c *conn) lapse()            { c.change(func() { c.lapsed = true }) }

// change applies f, and closes the connection if it is then due.
func (c *conn) change(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
	switch s := c.socket; {
	case s == nil:
	case c.refusal != nil:
		panics.Go(s.close)
	case c.lapsed && s.retire != nil:
		panics.Go(s.retire)
	case c.lapsed && c.requests == 0:
		time.AfterFunc(idleGrace, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			if c.requests == 0 {
				panics.Go(s.close)
			}
		})
	}
}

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
	return nil
}

func (c *conn) finishRequest() { c.change(func() { c.requests-- }) }

// closeAfter has HTTP/1 close the connection after a response, and HTTP/2 take no more requests.
func closeAfter(w http.ResponseWriter, r *http.Request) {
	if r.ProtoMajor < 3 && r.Header.Get("Upgrade") == "" {
		w.Header().Set("Connection", "close")
	}
}
