package mtls

import (
	"crypto/tls"
	"crypto/x509"
	"net"
	"runtime"
	"slices"
	"sync"
	"time"
	"weak"

	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// idleGrace lets the last response reach a client before its connection is closed.
const idleGrace = 250 * time.Millisecond

// conns has the open connections of the process whose peer has a certificate.
//
// A verifier is not told its connection, and an HTTP server is not told the verdict. But both are
// given the same slice of peer certificates, so that slice identifies the connection. When the
// slice is garbage collected, the connection is gone, even if it was hijacked.
var conns sync.Map // from a connID to a *conn

type connID = weak.Pointer[*x509.Certificate]

// A conn is a connection to a client or an upstream.
type conn struct {
	id         connID
	chain      []*x509.Certificate // a copy, so that the original can be garbage collected
	serverName string

	mu    sync.Mutex
	holds []*hold
	// socket is nil until the server or the transport has reported the connection's socket.
	socket *socket
	// requests counts a client's requests that are in flight.
	requests int
	// refusal is why the connection must close at once. lapsed is set if the connection may finish
	// its requests first.
	refusal error
	lapsed  bool
	// expired is set if the connection has lapsed because a certificate or a CRL has expired.
	expired bool
}

// A socket is the means to close a connection. It must not refer to the connection's TLS state, or
// that state would never be garbage collected.
type socket struct {
	close         func()
	isClosed      func() bool
	local, remote net.Addr
	// These are set only for an upstream, whose pool knows when it is idle.
	upstream upstream
	retire   func()
}

// An upstream is what a connection was made to.
type upstream struct {
	// address is as the config has it. host is the name that its certificate must have.
	address, host string
}

// host returns the name that an upstream's certificate must have. It is "" for a client.
func (c *conn) host() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.socket == nil {
		return ""
	}
	return c.socket.upstream.host
}

// A hold ties a connection to a check that must go on accepting the connection's peer. Once a hold
// is added, only the sweep uses its check, verdict and acceptedAt.
type hold struct {
	conn *conn
	// strict is set if the expiry of a certificate or a CRL also closes the connection at once.
	strict bool
	// streams counts the requests that the hold is for. It is zero if the hold is for the whole
	// connection. The connection's lock guards streams and addedBy.
	streams int
	addedBy *Check

	check *Check
	verdict
	acceptedAt time.Time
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
func (c *conn) hold(check *Check, v verdict, streams int) *hold {
	c.mu.Lock()
	defer c.mu.Unlock()
	if i := slices.IndexFunc(c.holds, func(h *hold) bool { return h.addedBy == check }); i >= 0 {
		c.holds[i].streams += streams
		return c.holds[i]
	}
	h := &hold{conn: c, strict: streams > 0, streams: streams, addedBy: check, check: check, verdict: v, acceptedAt: time.Now()}
	c.holds = append(c.holds, h)
	// The trust or the config may have changed since the verdict, and that sweep has missed this
	// hold.
	if now, _ := check.current(c.serverName); now != v.judge || check.retired.Load() {
		sweeper.wake()
	} else {
		sweeper.wakeAt(v.until)
	}
	return h
}

// release ends one of the requests that a hold is for.
func (h *hold) release() {
	c := h.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	h.streams--
	if h.streams == 0 {
		c.holds = slices.DeleteFunc(c.holds, func(other *hold) bool { return other.addedBy == h.addedBy })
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

// forget drops a connection that is known to be closed.
func (c *conn) forget() {
	if c != nil {
		conns.Delete(c.id)
	}
}

func (c *conn) end(refusal error) { c.change(func() { c.refusal = refusal }) }
func (c *conn) lapse()            { c.change(func() { c.lapsed = true }) }
func (c *conn) expire()           { c.change(func() { c.lapsed, c.expired = true, true }) }

// change applies f. It then closes the connection if it is refused, or has lapsed and is idle.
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
