package site

import (
	"cmp"
	"crypto/tls"
	"maps"
	"net"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
)

// A server finds its site for a server name, as Caddy does for a request's host. It does
// not change once it runs.
type server struct {
	index *index
	// http is nil for the stand-in that looks only in Caddy's cache.
	http   *caddyhttp.Server
	byHost map[string]*site // "" is the site with no host
	// patterns are the hosts with a wildcard that is not just the first label.
	patterns []string
	// policies has the first connection policy for each server name, or is nil if
	// all of them can use any key.
	policies map[string]orderedPolicy
	// announce is set if a handler is subscribed to CertMagic's event for each handshake.
	announce bool
}

// allSites is what is known of the sites of all servers together.
type allSites struct {
	servers []*server
	// hosts has the host of every site, with whether any of its sites has no mount.
	hosts    map[string]bool
	patterns []string
	// hostsUnder has the exact hosts by the wildcard that covers them.
	hostsUnder map[string][]string
	// hostsOf has the hosts of each site that a source is in.
	hostsOf map[*Source][][]string
	// restricted is set if some connection policy rules out a type of key.
	restricted bool
}

func (x *index) indexSites() *allSites {
	all := &allSites{hosts: make(map[string]bool), hostsUnder: make(map[string][]string), hostsOf: make(map[*Source][][]string)}
	app := x.http
	if app == nil {
		module, _ := x.ctx.AppIfConfigured("http")
		app, _ = module.(*caddyhttp.App)
	}
	if app == nil {
		return all
	}
	for _, name := range slices.Sorted(maps.Keys(app.Servers)) {
		httpServer := app.Servers[name]
		if len(httpServer.TLSConnPolicies) == 0 {
			continue
		}
		s := x.hooked[httpServer]
		if s == nil {
			s = x.indexRoutes(httpServer)
		}
		all.add(s)
	}
	return all
}

func (all *allSites) add(s *server) {
	all.servers, all.patterns = append(all.servers, s), append(all.patterns, s.patterns...)
	all.restricted = all.restricted || s.policies != nil
	for host, site := range s.byHost {
		mountless, known := all.hosts[host]
		if wildcard := policy.Wildcard(host); !known && wildcard != "" && wildcard != host {
			all.hostsUnder[wildcard] = append(all.hostsUnder[wildcard], host)
		}
		if host != "" {
			all.hosts[host] = mountless || len(site.sources) == 0
		}
	}
	for _, route := range s.http.Routes {
		for _, source := range mountsOf(route) {
			all.hostsOf[source] = append(all.hostsOf[source], hostsOf(route))
		}
	}
}

// hasHost reports whether a name matches the host of any site.
func (all *allSites) hasHost(name string) bool {
	_, exact := all.hosts[name]
	_, wildcard := all.hosts[policy.Wildcard(name)]
	return exact || wildcard || slices.ContainsFunc(all.patterns, func(pattern string) bool { return policy.Matches(pattern, name) })
}

// hostsCoveredBy returns the hosts that one of the names is, or is a wildcard for.
func (all *allSites) hostsCoveredBy(names []string) (hosts []string) {
	for _, name := range names {
		if _, isHost := all.hosts[name]; isHost {
			hosts = append(hosts, name)
		}
		hosts = append(hosts, all.hostsUnder[name]...)
	}
	return hosts
}

func (x *index) indexRoutes(httpServer *caddyhttp.Server) *server {
	s := &server{index: x, http: httpServer, byHost: make(map[string]*site)}
	for _, route := range httpServer.Routes {
		sources := mountsOf(route)
		for _, host := range hostsOf(route) {
			if s.byHost[host] == nil {
				s.byHost[host] = &site{index: x}
				if strings.Contains(strings.TrimPrefix(host, "*."), "*") {
					s.patterns = append(s.patterns, host)
				}
			}
			s.byHost[host].add(sources...)
		}
	}
	s.indexPolicies(httpServer.TLSConnPolicies)
	return s
}

func mountsOf(route caddyhttp.Route) (mounts []*Source) {
	for _, handler := range route.Handlers {
		switch handler := handler.(type) {
		case *Handler:
			mounts = append(mounts, handler.sources...)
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

// sitesFor appends the sites with a host that matches a name, the closest first.
func (s *server) sitesFor(sites []*site, name string) []*site {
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

// lookup is sitesFor followed by the site with no host.
func (s *server) lookup(sites []*site, name string) []*site {
	sites = s.sitesFor(sites, name)
	if hostless := s.byHost[""]; hostless != nil {
		sites = append(sites, hostless)
	}
	return sites
}

// closest returns the site that a name belongs to, or nil.
func (s *server) closest(name string) *site { return cmp.Or(s.lookup(nil, name)...) }

// nameOf returns the name that a client asks for. If it sends none, that is the first of
// Caddy's substitutes that a site has.
func (s *server) nameOf(hello *tls.ClientHelloInfo, p *caddytls.ConnectionPolicy) string {
	if hello.ServerName != "" {
		return strings.ToLower(hello.ServerName)
	}
	var ip string
	if hello.Conn != nil {
		ip, _, _ = net.SplitHostPort(hello.Conn.LocalAddr().String())
	}
	for _, substitute := range []string{ip, p.DefaultSNI, p.FallbackSNI} {
		if name := policy.Normal(substitute); len(s.sitesFor(nil, name)) > 0 {
			return name
		}
	}
	return policy.Normal(cmp.Or(p.DefaultSNI, ip))
}
