package mtls

import (
	"crypto/tls"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

// successors finds, during one sweep, the checks of the active config that take over
// the connections of retired ones. So a reload's rules reach them, and nothing else does.
type successors struct {
	active *servers
	// byClient remembers the verifiers for a server name and an address.
	byClient map[[3]string][]*Check
}

func newSuccessors() *successors { return &successors{byClient: make(map[[3]string][]*Check)} }

// of returns none if the active config has no such check. The retired one then
// goes on for as long as any config follows its mount.
func (s *successors) of(old *Check, c *conn, socket *socket) []*Check {
	if s.active == nil {
		s.active = scope.Value[servers](scope.CommitActiveConfig())
	}
	if old.policy == nil {
		return s.ofModule(old, c)
	}
	hello := &tls.ClientHelloInfo{ServerName: c.serverName}
	key := [3]string{strings.Join(old.server.Listen, " "), c.serverName}
	if socket != nil {
		hello.Conn = private.WithAddresses{Local: socket.local, Remote: socket.remote}
		key[2], _, _ = net.SplitHostPort(socket.remote.String())
	}
	if _, known := s.byClient[key]; !known {
		s.byClient[key] = s.ofVerifier(old, hello)
	}
	return s.byClient[key]
}

// ofVerifier returns the verifiers of the policy that the client would get now.
func (s *successors) ofVerifier(old *Check, hello *tls.ClientHelloInfo) (checks []*Check) {
	for server := range s.active.followed {
		if !sharesAddress(server, old.server) {
			continue
		}
		if i := slices.IndexFunc(server.TLSConnPolicies, func(p *caddytls.ConnectionPolicy) bool { return private.Matches(p, hello) }); i >= 0 {
			return slices.DeleteFunc(slices.Clone(s.active.checks), func(c *Check) bool { return c.policy != server.TLSConnPolicies[i] })
		}
	}
	return nil
}

// ofModule is for a handler or a transport, which knows nothing of its route. It goes
// by its path, and by its place among those of its kind that have that path.
func (s *successors) ofModule(old *Check, c *conn) []*Check {
	alike := func(checks []*Check, anyPath bool) []*Check {
		return slices.DeleteFunc(slices.Clone(checks), func(other *Check) bool {
			return other.kind != old.kind || !anyPath && other.row.Path != old.row.Path || !sharesAddress(other.server, old.server)
		})
	}
	last := scope.Value[servers](old.config).checks
	before, now := alike(last, false), alike(s.active.checks, false)
	if len(now) == 0 && len(alike(last, true)) == len(alike(s.active.checks, true)) {
		// Its path has changed, if a new one stands in its place.
		next := alike(s.active.checks, true)[slices.Index(alike(last, true), old)]
		if !slices.ContainsFunc(last, func(other *Check) bool { return other.kind == old.kind && other.row == next.row }) {
			return []*Check{next}
		}
	}
	for i, next := range now {
		// One that is unchanged may have moved.
		if next.options == old.options && (len(now) != len(before) || before[i] == old || before[i].options != old.options) {
			return now[i : i+1]
		}
	}
	if len(now) == len(before) {
		return now[slices.Index(before, old):][:1]
	}
	// Which it is cannot be told, so one that accepts the peer has the benefit of the doubt.
	at := slices.IndexFunc(now, func(next *Check) bool {
		_, err := next.currentOrLast().AcceptedUntil(c.chain, time.Now())
		return err == nil
	})
	return now[max(0, at):min(len(now), max(0, at)+1)]
}

func sharesAddress(a, b *caddyhttp.Server) bool {
	return a == b || a != nil && b != nil && slices.ContainsFunc(a.Listen, func(address string) bool { return slices.Contains(b.Listen, address) })
}
