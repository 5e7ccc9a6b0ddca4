package mtls

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"

	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// clients has the TCP connections of the followed servers, from a net.Conn to a *client.
var clients sync.Map

type client struct {
	tls *tls.Conn
	// asked is set once a sweep has asked for the TLS state, and attached once that is known.
	asked, attached atomic.Bool
	conn            atomic.Pointer[conn]
}

// servers are those of one config whose connections are followed.
type servers struct {
	// followed has them all, with whether their requests are counted.
	followed map[*caddyhttp.Server]bool
	// proxying has those whose requests tell their connection.
	proxying map[*caddyhttp.Server]bool
	checks   []*Check
}

type connKey struct{}

// allowHangUp lets hangUp work in the server that is being provisioned, if there is one.
func (s *servers) allowHangUp(ctx context.Context) {
	server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	if !ok || s.proxying[server] {
		return
	}
	if s.proxying == nil {
		s.proxying = make(map[*caddyhttp.Server]bool)
	}
	s.proxying[server] = true
	server.RegisterConnContext(func(ctx context.Context, conn net.Conn) context.Context {
		return context.WithValue(ctx, connKey{}, conn)
	})
}

// hangUp closes a client's TCP connection, for a transport, which cannot write a response header.
func hangUp(r *http.Request) {
	if conn, ok := r.Context().Value(connKey{}).(net.Conn); ok {
		_ = conn.Close() // the client may have closed it
	}
}

// followConnections has a server that is being provisioned tell us its sockets.
func (s *servers) followConnections(server *caddyhttp.Server) error {
	if _, known := s.followed[server]; known || len(server.TLSConnPolicies) == 0 {
		return nil
	}
	if s.followed == nil {
		s.followed = make(map[*caddyhttp.Server]bool)
	}
	s.followed[server] = false
	server.RegisterConnState(noteState)
	return private.OnQUICConnection(server, func(q *quic.Conn) { panics.Go(func() { attachQUIC(q, nil) }) })
}

// followRequests also counts its requests. Its routes must be compiled.
func (s *servers) followRequests(server *caddyhttp.Server) error {
	if err := s.followConnections(server); err != nil || s.followed[server] {
		return err
	}
	s.followed[server] = true
	return private.WrapRoutes(server, func(next caddyhttp.Handler) caddyhttp.Handler { return &counter{next} })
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

// attach waits for a handshake that is under way.
func (c *client) attach() {
	state := c.tls.ConnectionState()
	if state.HandshakeComplete || len(state.PeerCertificates) > 0 {
		c.conn.Store(connOf(&state))
		c.conn.Load().attach(func() *socket { return socketOf(c.tls, nil) })
		c.attached.Store(true)
	}
}

// attachNewClients is for those that have shaken hands, and sent nothing yet.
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

func socketOf(tlsConn *tls.Conn, retire func()) *socket {
	raw := tlsConn.NetConn()
	return &socket{func() { _ = raw.Close() }, raw.LocalAddr(), raw.RemoteAddr(), retire} // the peer may have closed it
}

// attachQUIC returns when the handshake is over.
func attachQUIC(q *quic.Conn, retire func()) {
	select {
	case <-q.HandshakeComplete():
	case <-q.Context().Done():
		return
	}
	c := connOf(new(q.ConnectionState().TLS))
	c.attach(func() *socket {
		context.AfterFunc(q.Context(), c.forget) // this socket does keep its TLS state alive
		return &socket{func() { _ = q.CloseWithError(quic.ApplicationErrorCode(http3.ErrCodeNoError), "") }, q.LocalAddr(), q.RemoteAddr(), retire}
	})
}
