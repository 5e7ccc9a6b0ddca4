package site

import (
	"cmp"
	"crypto/tls"
	"net"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
)

// serverSites finds a server's site by server name, as Caddy does by a request's
// host. It does not change once the server runs.
type serverSites struct {
	index  *index
	listen []string
	byHost map[string]*site // "" is the site with no host
	// patterns are the hosts with a wildcard that is not just the first label.
	patterns []string
	// routes are those with hosts and mounts.
	routes []routeMounts
	// policies has the first connection policy for each server name, or is nil if
	// all of them can use any key.
	policies map[string]orderedPolicy
	// announce is set if a handler is subscribed to CertMagic's event for each handshake.
	announce bool
}

type routeMounts struct {
	hosts  []string
	mounts []*Source
}

func (x *index) indexRoutes(server *caddyhttp.Server) *serverSites {
	s := &serverSites{index: x, listen: server.Listen, byHost: make(map[string]*site)}
	for _, route := range server.Routes {
		mounts, hosts := mountsOf(route), hostsOf(route)
		if len(mounts) > 0 && !slices.Contains(hosts, "") {
			s.routes = append(s.routes, routeMounts{hosts, mounts})
		}
		for _, host := range hosts {
			if s.byHost[host] == nil {
				s.byHost[host] = &site{index: x}
				if strings.Contains(strings.TrimPrefix(host, "*."), "*") {
					s.patterns = append(s.patterns, host)
				}
			}
			s.byHost[host].add(mounts)
		}
	}
	s.indexPolicies(server.TLSConnPolicies)
	return s
}

func mountsOf(route caddyhttp.Route) (mounts []*Source) {
	for _, handler := range route.Handlers {
		switch handler := handler.(type) {
		case *Handler:
			mounts = append(mounts, handler.mounts...)
		case *caddyhttp.Subroute:
			for _, inner := range handler.Routes {
				mounts = append(mounts, mountsOf(inner)...)
			}
		}
	}
	return mounts
}

// hostsOf includes "" if the route matches any host.
func hostsOf(route caddyhttp.Route) (hosts []string) {
	for _, set := range route.MatcherSets {
		matched := []string{""}
		for _, matcher := range set {
			if matcher, ok := matcher.(*caddyhttp.MatchHost); ok {
				matched = resolve.Hosts(*matcher)
			}
		}
		hosts = append(hosts, matched...)
	}
	if len(route.MatcherSets) == 0 {
		return []string{""}
	}
	return hosts
}

// sitesFor lists the sites with a host that matches a name, the closest first.
func (s *serverSites) sitesFor(sites []*site, name string) []*site {
	for _, host := range []string{name, policy.Wildcard(name)} {
		if found := s.byHost[host]; found != nil && host != "" {
			sites = append(sites, found)
		}
	}
	for _, pattern := range s.patterns {
		if policy.Matches(pattern, name) {
			sites = append(sites, s.byHost[pattern])
		}
	}
	return sites
}

// closest returns the site that a name belongs to, or nil.
func (s *serverSites) closest(name string) *site {
	return cmp.Or(append(s.sitesFor(nil, name), s.byHost[""])...)
}

// lookup is sitesFor followed by the site with no host. For a client that sends no
// name, it takes the first of Caddy's substitutes that a site has, and returns that.
func (s *serverSites) lookup(sites []*site, hello *tls.ClientHelloInfo, p *caddytls.ConnectionPolicy) ([]*site, string) {
	name := strings.ToLower(hello.ServerName)
	if sites = s.sitesFor(sites, name); name == "" {
		var ip string
		if hello.Conn != nil {
			ip, _, _ = net.SplitHostPort(hello.Conn.LocalAddr().String())
		}
		name = policy.Normal(cmp.Or(p.DefaultSNI, ip))
		for _, substitute := range []string{policy.Normal(ip), policy.Normal(p.DefaultSNI), policy.Normal(p.FallbackSNI)} {
			if sites = s.sitesFor(sites, substitute); len(sites) > 0 {
				name = substitute
				break
			}
		}
	}
	if hostless := s.byHost[""]; hostless != nil {
		sites = append(sites, hostless)
	}
	return sites, name
}
