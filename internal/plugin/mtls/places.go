package mtls

import (
	"crypto/tls"
	"crypto/x509"
	"net"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

// This file finds the checks of the active config that take the place of a retired check. Verifiers
// are matched by server name, handlers by route, and transports by upstream address.

// successors remembers its answers during one sweep.
type successors struct {
	active *servers
	// byClient has the verifiers for a server name and the addresses of a connection.
	byClient map[clientKey][]*Check
}

type clientKey struct {
	old           *caddyhttp.Server
	name          string
	local, remote string
}

func newSuccessors() *successors { return &successors{byClient: make(map[clientKey][]*Check)} }

// of returns the checks that take the place of a hold's retired check. All of them must accept the
// peer. It returns nothing if no module takes that place.
func (s *successors) of(h *hold, socket *socket) []*Check {
	old, c := h.check, h.conn
	if s.active == nil {
		s.active = activeServers()
	}
	switch {
	case old.kind == Handler:
		return s.active.handlersFor(old)
	case old.kind == Transport && socket != nil:
		return s.active.transportFor(h.addedBy, socket.upstream, c.chain)
	case old.policy == nil:
		return nil
	}
	hello, key := &tls.ClientHelloInfo{ServerName: c.serverName}, clientKey{old: old.server, name: c.serverName}
	if socket != nil {
		hello.Conn = private.WithAddresses{Local: socket.local, Remote: socket.remote}
		key.local = socket.local.String()
		key.remote, _, _ = net.SplitHostPort(socket.remote.String())
	}
	if _, known := s.byClient[key]; !known {
		s.byClient[key] = s.active.verifiersFor(old, hello)
	}
	return s.byClient[key]
}

func activeServers() *servers { return scope.Value[servers](scope.CommitActiveConfig()) }

// verifiersFor returns the verifiers of the connection policy that a client would get now.
func (s *servers) verifiersFor(old *Check, hello *tls.ClientHelloInfo) []*Check {
	server := s.serverAt(old.server)
	if server == nil {
		return nil
	}
	i := slices.IndexFunc(server.TLSConnPolicies, func(p *caddytls.ConnectionPolicy) bool { return private.Matches(p, hello) })
	if i < 0 {
		return nil
	}
	return s.byPolicy[server.TLSConnPolicies[i]]
}

// handlersFor returns the handlers that are on the same route as old.
func (s *servers) handlersFor(old *Check) []*Check {
	route, ok := old.route()
	if !ok {
		return nil
	}
	all := s.routes().handlers[route]
	if here := onServer(all, s.serverAt(old.server)); len(here) > 0 {
		return here
	}
	// The route may have moved to another address. But if the old config had an equal route at that
	// address already, that is a different route.
	before := scope.Value[servers](old.config)
	return slices.DeleteFunc(slices.Clone(all), func(c *Check) bool {
		return len(onServer(before.routes().handlers[route], before.serverAt(c.server))) > 0
	})
}

func onServer(checks []*Check, server *caddyhttp.Server) []*Check {
	return slices.DeleteFunc(slices.Clone(checks), func(c *Check) bool { return c.server != server })
}

// transportFor returns the check of the transport that dials an upstream's address. If there are
// several, it prefers transports on the same route as old, and then a transport that accepts the
// peer.
func (s *servers) transportFor(old *Check, to upstream, chain []*x509.Certificate) []*Check {
	route, _ := old.route()
	var all, onRoute []*Check
	for _, c := range s.checks {
		proxy, isProxy := c.module.(*reverseproxy.Handler)
		if c.kind != Transport || !isProxy {
			continue
		}
		own, _ := c.route()
		dials := slices.ContainsFunc(proxy.Upstreams, func(u *reverseproxy.Upstream) bool { return u.Dial == to.address })
		switch {
		case own == route && (dials || proxy.DynamicUpstreams != nil):
			onRoute = append(onRoute, c)
		case dials:
			all = append(all, c)
		}
	}
	if here := onServer(onRoute, s.serverAt(old.server)); len(here) > 0 {
		all = here
	} else if len(onRoute) > 0 {
		all = onRoute
	}
	if len(all) == 0 {
		return nil
	}
	for _, c := range all {
		if j, err := c.current(""); err == nil {
			if _, err := j.check(chain, to.host, time.Now()); err == nil {
				return []*Check{c}
			}
		}
	}
	return all[:1]
}

// serverAt returns the server that listens where old did, or nil. The address may be spelled
// another way.
func (s *servers) serverAt(old *caddyhttp.Server) (found *caddyhttp.Server) {
	if old == nil {
		return nil
	}
	for server := range s.followed {
		for _, address := range server.Listen {
			if slices.Contains(old.Listen, address) {
				return server
			}
			if slices.ContainsFunc(old.Listen, func(other string) bool { return overlap(address, other) }) {
				found = server
			}
		}
	}
	return found
}

// overlap reports whether two listen addresses have the same port, and either the same host or a
// wildcard host.
func overlap(a, b string) bool {
	one, errOne := caddy.ParseNetworkAddress(a)
	other, errOther := caddy.ParseNetworkAddress(b)
	if errOne != nil || errOther != nil {
		return false
	}
	if one.IsUnixNetwork() || one.StartPort != other.StartPort {
		return false
	}
	isAny := func(host string) bool { return host == "" || net.ParseIP(host).IsUnspecified() }
	return one.Host == other.Host || isAny(one.Host) || isAny(other.Host)
}
