package site

import (
	"cmp"
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
)

// A site is the mounts of a route, in order. It may have none.
type site struct{ mounts []*Source }

// serverSites finds a server's site by server name, as Caddy does by a request's
// host. It does not change once the server runs.
type serverSites struct {
	byHost map[string]*site // "" is the site with no host
	// patterns are the hosts with a wildcard that is not just the first label.
	patterns []string
	// announce is set if a handler is subscribed to CertMagic's event for each handshake.
	announce bool
}

func (s *serverSites) index(routes caddyhttp.RouteList) {
	s.byHost = make(map[string]*site)
	for _, route := range routes {
		mounts := mountsOf(route)
		for _, host := range hostsOf(route) {
			if s.byHost[host] == nil {
				if s.byHost[host] = new(site); strings.Contains(strings.TrimPrefix(host, "*."), "*") {
					s.patterns = append(s.patterns, host)
				}
			}
			s.byHost[host].mounts = append(s.byHost[host].mounts, mounts...)
		}
	}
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
		if slices.EqualFunc(strings.Split(pattern, "."), strings.Split(name, "."), func(a, b string) bool { return a == "*" || a == b }) {
			sites = append(sites, s.byHost[pattern])
		}
	}
	return sites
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
		name = strings.ToLower(cmp.Or(p.DefaultSNI, ip))
		for _, substitute := range []string{ip, strings.ToLower(p.DefaultSNI), strings.ToLower(p.FallbackSNI)} {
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

type getCertificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)

// wrap puts the mounts of a handshake's site ahead of Caddy's own lookup.
func (s *serverSites) wrap(p *caddytls.ConnectionPolicy, askCaddy getCertificate) getCertificate {
	return func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		sites, name := s.lookup(make([]*site, 0, 3), hello, p)
		if isChallenge := slices.Equal(hello.SupportedProtos, []string{"acme-tls/1"}); isChallenge || len(sites) == 0 {
			return askCaddy(hello)
		}

		own := sites[0]
		served := choose(own.covering(name), hello)
		// A policy with a selection belongs to a site that has `tls <cert> <key>` too.
		if served == nil && !slices.ContainsFunc(own.mounts, (*Source).isGlob) && p.CertSelection == nil {
			served = choose(own.fixed(), hello)
		}
		if served != nil && !s.announce {
			return served.Certificate(), nil
		}

		cert, err := askCaddy(hello)
		if errors.Is(err, caddy.ErrEventAborted) || served == nil && err == nil && len(cert.Certificate) > 0 {
			return cert, err
		}
		// Caddy has none either, so the closest site with a mount is the default.
		for i := 0; served == nil && i < len(sites); i++ {
			served = cmp.Or(choose(sites[i].covering(name), hello), choose(sites[i].fixed(), hello))
		}
		if served == nil {
			return cert, err
		}
		return served.Certificate(), nil
	}
}

// covering lists what the site's mounts serve for a name: first by the exact
// name and then by a wildcard, each in the order of the config.
func (s *site) covering(name string) (list []*mount.Served) {
	for _, name := range []string{name, policy.Wildcard(name)} {
		for _, m := range s.mounts {
			list = m.AppendByName(list, name)
		}
	}
	return list
}

// fixed lists what the site serves outside its globs.
func (s *site) fixed() (list []*mount.Served) {
	for _, m := range s.mounts {
		if pair, ok := m.Pairs.(*mount.Pair); ok {
			list = append(list, pair.Current())
		}
	}
	return list
}

// choose returns the first that the client supports and that is valid, or else
// the first that it supports, or else the first. It returns nil for none.
func choose(list []*mount.Served, hello *tls.ClientHelloInfo) *mount.Served {
	if len(list) == 0 {
		return nil
	}
	if len(list) == 1 {
		return list[0]
	}
	anyName := *hello
	anyName.ServerName = ""
	var supported *mount.Served
	for _, served := range list {
		if anyName.SupportsCertificate(&served.Pair.TLS) != nil {
			continue
		}
		if certfile.InDate(served.Pair.Leaf(), time.Now()) {
			return served
		}
		supported = cmp.Or(supported, served)
	}
	return cmp.Or(supported, list[0])
}
