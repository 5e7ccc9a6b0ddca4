package private

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"reflect"
	"slices"
	"syscall"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
)

// WrapRoutes puts a middleware ahead of a server's routes, which must be compiled.
func WrapRoutes(server *caddyhttp.Server, wrap caddyhttp.Middleware) error {
	chain, err := field[caddyhttp.Handler](server, "primaryHandlerChain")
	if err != nil || *chain == nil {
		return cmp.Or(err, errUnsupported("it compiles a server's routes later"))
	}
	*chain = wrap(*chain)
	return nil
}

// OnQUICConnection calls f for each HTTP/3 connection of a server that has not
// started. Caddy keeps an HTTP/3 server that is there already.
func OnQUICConnection(server *caddyhttp.Server, f func(*quic.Conn)) error {
	h3, err := field[*http3.Server](server, "h3server")
	for i, address := range server.Listen {
		protocols := server.Protocols
		if i < len(server.ListenProtocols) && server.ListenProtocols[i] != nil {
			protocols = server.ListenProtocols[i]
		}
		if parsed, _ := caddy.ParseNetworkAddress(address); err != nil || parsed.IsUnixNetwork() || !slices.Contains(protocols, "h3") {
			continue
		}
		*h3 = &http3.Server{
			Handler: server, MaxHeaderBytes: server.MaxHeaderBytes,
			IdleTimeout: cmp.Or(time.Duration(server.IdleTimeout), 5*time.Minute), // Caddy sets its default later
			ConnContext: func(ctx context.Context, conn *quic.Conn) context.Context {
				f(conn)
				return ctx
			},
		}
	}
	return err
}

// TLSConn returns the TLS connection that a server's connection is or wraps, or nil.
func TLSConn(conn net.Conn) *tls.Conn {
	tlsConn, _ := unwrap[*tls.Conn](conn)
	return tlsConn
}

// IsClosed reports whether this process has closed a connection, as far as that can be told.
func IsClosed(conn net.Conn) bool {
	socket, ok := unwrap[syscall.Conn](conn)
	if !ok {
		return false
	}
	raw, err := socket.SyscallConn()
	return err != nil || raw.Control(func(uintptr) {}) != nil
}

// unwrap looks for a C through the wrappers of Caddy and its modules, which embed a net.Conn.
func unwrap[C any](conn net.Conn) (found C, ok bool) {
	for value := reflect.ValueOf(conn); value.IsValid() && value.CanInterface(); {
		if found, ok = value.Interface().(C); ok {
			return found, true
		}
		switch value.Kind() {
		case reflect.Pointer, reflect.Interface:
			value = value.Elem()
		case reflect.Struct:
			value = value.FieldByName("Conn")
		default:
			return found, false
		}
	}
	return found, false
}

// Matchers returns where a provisioned policy keeps its matchers.
func Matchers(policy *caddytls.ConnectionPolicy) (*[]caddytls.ConnectionMatcher, error) {
	return field[[]caddytls.ConnectionMatcher](policy, "matchers")
}

// An Observer is a matcher of ours that matches every handshake.
type Observer struct{ caddytls.ConnectionMatcher }

// OwnMatchers returns the matchers of a provisioned policy, without any [Observer].
func OwnMatchers(policy *caddytls.ConnectionPolicy) []caddytls.ConnectionMatcher {
	matchers, err := Matchers(policy)
	if err != nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(*matchers), func(m caddytls.ConnectionMatcher) bool {
		_, ok := m.(Observer)
		return ok
	})
}

// Matches reports whether a policy matches a simulated handshake, which has only a server name and
// perhaps addresses. Any matcher that may need more counts as not matching.
func Matches(policy *caddytls.ConnectionPolicy, hello *tls.ClientHelloInfo) bool {
	return !slices.ContainsFunc(OwnMatchers(policy), func(m caddytls.ConnectionMatcher) bool {
		switch m.(type) {
		case *caddytls.MatchServerName, *caddytls.MatchServerNameRE:
			return !m.Match(hello)
		case *caddytls.MatchRemoteIP, *caddytls.MatchLocalIP:
			return hello.Conn == nil || !m.Match(hello)
		}
		return true
	})
}

// PolicyFor returns the policy that Caddy would give to a real handshake, or nil.
func PolicyFor(policies caddytls.ConnectionPolicies, hello *tls.ClientHelloInfo) *caddytls.ConnectionPolicy {
	for _, policy := range policies {
		if matchers, err := Matchers(policy); err == nil && !slices.ContainsFunc(*matchers, func(m caddytls.ConnectionMatcher) bool { return !m.Match(hello) }) {
			return policy
		}
	}
	return nil
}

// WithAddresses is a connection that reports the given addresses, for matchers to examine.
type WithAddresses struct {
	net.Conn
	Local, Remote net.Addr
}

// LocalAddr implements net.Conn.
func (a WithAddresses) LocalAddr() net.Addr { return a.Local }

// RemoteAddr implements net.Conn.
func (a WithAddresses) RemoteAddr() net.Addr { return a.Remote }
