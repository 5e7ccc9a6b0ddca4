package mtls

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"

	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// clients has the TCP connections of the followed servers, from a net.Conn to a *client.
var clients sync.Map

type client struct {
	tls *tls.Conn
	// asked is set while a sweep is waiting for the TLS state. attached is set once that state is
	// known.
	asked, attached atomic.Bool
	conn            atomic.Pointer[conn]
}

// servers are the HTTP servers and the checks of one config.
type servers struct {
	followed map[*caddyhttp.Server]*followedServer
	checks   []*Check
	rows     map[status.Row]bool
	// byPolicy has the verifiers of each connection policy.
	byPolicy map[*caddytls.ConnectionPolicy][]*Check

	indexRoutes sync.Once
	routeIndex  routeIndex
}

// A followedServer tells us of its connections.
type followedServer struct {
	// open counts the server's connections. While there are any, the server's modules may still be
	// called.
	open atomic.Int64
	// hasSockets is set once followConnections has run, and countsRequests once followRequests has.
	hasSockets, countsRequests bool
	slots                      policySlots
}

func (s *servers) add(c *Check) {
	if s.rows == nil {
		s.rows, s.byPolicy = make(map[status.Row]bool), make(map[*caddytls.ConnectionPolicy][]*Check)
	}
	s.checks, s.rows[c.row] = append(s.checks, c), true
}

type connKey struct{}

// follow counts the TCP connections of a server that is being provisioned, and lets hangUp work in it.
func (s *servers) follow(server *caddyhttp.Server) *followedServer {
	if f := s.followed[server]; f != nil {
		return f
	}
	if s.followed == nil {
		s.followed = make(map[*caddyhttp.Server]*followedServer)
	}
	f := new(followedServer)
	s.followed[server] = f
	server.RegisterConnState(func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			f.open.Add(1)
		case http.StateClosed, http.StateHijacked:
			f.open.Add(-1)
		}
	})
	server.RegisterConnContext(func(ctx context.Context, conn net.Conn) context.Context {
		return context.WithValue(ctx, connKey{}, conn)
	})
	return f
}

// hangUp closes a client's TCP connection, for a transport, which cannot write a response header.
func hangUp(r *http.Request) {
	if conn, ok := r.Context().Value(connKey{}).(net.Conn); ok {
		_ = conn.Close() // the client may have closed it
	}
}

// followConnections is follow, and also has the server tell us its clients' sockets.
func (s *servers) followConnections(server *caddyhttp.Server) error {
	f := s.follow(server)
	if f.hasSockets || len(server.TLSConnPolicies) == 0 {
		return nil
	}
	f.hasSockets = true
	server.RegisterConnState(noteState)
	return private.OnQUICConnection(server, func(q *quic.Conn) {
		f.open.Add(1)
		context.AfterFunc(q.Context(), func() { f.open.Add(-1) })
		panics.Go(func() { attachQUIC(q, upstream{}, nil) })
	})
}

// followRequests is followConnections, and also counts the server's requests. The server's routes
// must be compiled.
func (s *servers) followRequests(server *caddyhttp.Server) error {
	f := s.follow(server)
	if err := s.followConnections(server); err != nil || f.countsRequests {
		return err
	}
	f.countsRequests = true
	isStrict := hasStrictSNI(server)
	return private.WrapRoutes(server, func(next caddyhttp.Handler) caddyhttp.Handler { return &counter{next, isStrict} })
}

func noteState(netConn net.Conn, state http.ConnState) {
	if state == http.StateNew {
		if tlsConn := private.TLSConn(netConn); tlsConn != nil {
			clients.Store(netConn, &client{tls: tlsConn})
		}
		return
	}
	value, known := clients.Load(netConn)
	if !known {
		return
	}
	c := value.(*client)
	if !c.attached.Load() { // the handshake is over by now
		c.attach()
	}
	if state == http.StateClosed || state == http.StateHijacked {
		clients.Delete(netConn)
	}
	if state == http.StateClosed {
		c.conn.Load().forget()
	}
}

// attach gives the client's conn its socket. It blocks while a handshake is under way.
func (c *client) attach() {
	state := c.tls.ConnectionState()
	if state.HandshakeComplete || len(state.PeerCertificates) > 0 {
		c.conn.Store(connOf(&state))
		c.conn.Load().attach(func() *socket { return socketOf(c.tls, upstream{}, nil) })
		c.attached.Store(true)
	}
}

// attachNewClients attaches the clients that have finished the handshake and sent no request yet.
func attachNewClients() {
	for _, value := range clients.Range {
		if c := value.(*client); !c.attached.Load() && !c.asked.Swap(true) {
			panics.Go(func() {
				defer c.asked.Store(false)
				c.attach()
			})
		}
	}
}

func socketOf(tlsConn *tls.Conn, to upstream, retire func()) *socket {
	raw := tlsConn.NetConn()
	return &socket{
		close:    func() { _ = raw.Close() }, // the peer may have closed it
		isClosed: func() bool { return private.IsClosed(raw) },
		local:    raw.LocalAddr(), remote: raw.RemoteAddr(), upstream: to, retire: retire,
	}
}

// attachQUIC gives a QUIC connection's conn its socket. It returns when the handshake is over.
func attachQUIC(q *quic.Conn, to upstream, retire func()) {
	select {
	case <-q.HandshakeComplete():
	case <-q.Context().Done():
		return
	}
	c := connOf(new(q.ConnectionState().TLS))
	c.attach(func() *socket {
		context.AfterFunc(q.Context(), c.forget) // this socket does keep its TLS state alive
		return &socket{
			close:    func() { _ = q.CloseWithError(quic.ApplicationErrorCode(http3.ErrCodeNoError), "") },
			isClosed: func() bool { return q.Context().Err() != nil },
			local:    q.LocalAddr(), remote: q.RemoteAddr(), upstream: to, retire: retire,
		}
	})
}

// hasStrictSNI reports whether a server refuses a request for another host than its connection's.
func hasStrictSNI(server *caddyhttp.Server) bool {
	return server.StrictSNIHost != nil && *server.StrictSNIHost
}
