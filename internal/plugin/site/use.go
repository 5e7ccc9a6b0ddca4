package site

import (
	"cmp"
	"crypto/x509"
	"iter"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
)

// tellMounts tells each mount how the config uses it. All apps are provisioned by then.
func (x *index) tellMounts(ctx caddy.Context) {
	x.indexOtherServers(ctx)
	sites, restricted := make(map[*mount.Group][][]string), false
	mountless, adopted := x.adoptedHosts()
	for _, server := range x.servers {
		restricted = restricted || server.policies != nil
		for _, route := range server.routes {
			for _, m := range route.mounts {
				sites[m.Group()] = append(sites[m.Group()], route.hosts)
			}
		}
	}
	// These are the same for all mounts, of which there may be thousands.
	use := mount.Use{Adopted: mountless, Warnings: x.warnings, Stapling: func(leaf *x509.Certificate) bool {
		_, on := responder(x.tls, leaf)
		return on && !x.config.Lenient
	}}
	for _, m := range x.all.mounts {
		g := m.Group()
		use.Sites, use.KeepsTenants, use.KeyFits = x.demandedHosts(m, sites[g]), m.inSite && m.isGlob(), nil
		use.Covered = func(host string, but *mount.Pair) bool { return x.covered(host, g, but) }
		for _, host := range adopted[g] {
			use.Sites = append(use.Sites, []string{host})
		}
		if restricted {
			use.KeyFits = func(name string, leaf *x509.Certificate) bool { return x.keyFits(m, name, leaf) }
		}
		m.SetUse(use)
	}
}

// indexOtherServers adds the servers that have TLS and no site with a mount.
func (x *index) indexOtherServers(ctx caddy.Context) {
	module, _ := ctx.AppIfConfigured("http")
	if app, ok := module.(*caddyhttp.App); ok {
		for _, server := range app.Servers {
			if x.servers[server] == nil && len(server.TLSConnPolicies) > 0 {
				x.servers[server] = x.indexRoutes(server)
			}
		}
	}
}

// demandedHosts returns, for each site of a mount, its hosts that are also the mount's.
func (x *index) demandedHosts(m *Source, sites [][]string) (demanded [][]string) {
	hosts := policy.Coverage(m.Group().Options().Hosts)
	if len(sites) == 0 {
		sites = [][]string{hosts}
	}
	for _, own := range sites {
		own = slices.DeleteFunc(slices.Clone(own), func(host string) bool {
			// A glob need not cover a wildcard, or what Caddy obtains at the first handshake.
			return !hosts.Has(host) || m.isGlob() && (strings.Contains(host, "*") || x.isOnDemand(host) || x.config.Lenient && x.isManaged(host))
		})
		if len(own) > 0 {
			demanded = append(demanded, own)
		}
	}
	return demanded
}

// isManaged stands in for the cache of a config that has not run.
func (x *index) isManaged(host string) bool {
	for server := range x.servers {
		if a := server.AutoHTTPS; a != nil && (a.Disabled || a.DisableCerts || slices.Contains(a.Skip, host) || slices.Contains(a.SkipCerts, host)) {
			return false
		}
	}
	return true
}

func (x *index) isOnDemand(host string) bool {
	p := automationPolicy(x.tls, host)
	return p != nil && (p.OnDemand || len(p.Managers) > 0)
}

// adoptedHosts returns the hosts of sites with no mount, and by group those that
// Caddy leaves unmanaged because of it.
func (x *index) adoptedHosts() (mountless []string, adopted map[*mount.Group][]string) {
	adopted = make(map[*mount.Group][]string)
	reserved := make(map[string]*mount.Group)
	for _, m := range x.all.mounts {
		if pair, ok := m.Pairs.(*mount.Pair); ok {
			for _, name := range pair.Reserved() {
				reserved[name] = m.Group()
			}
		}
	}
	for _, server := range x.servers {
		for host, s := range server.byHost {
			if host == "" || len(s.mounts) > 0 {
				continue
			}
			mountless = append(mountless, host)
			g := cmp.Or(reserved[host], reserved[policy.Wildcard(host)])
			for served := range x.shared(host) {
				g = served.Mount.Group()
				break
			}
			if g != nil {
				adopted[g] = append(adopted[g], host)
			}
		}
	}
	return mountless, adopted
}

// shared yields the config's pairs that cover a name and are in Caddy's cache.
func (x *index) shared(name string) iter.Seq[*mount.Served] {
	return func(yield func(*mount.Served) bool) {
		for _, name := range []string{name, policy.Wildcard(name)} {
			for _, served := range x.all.ranked(name) {
				if !x.sourceOf(served).KeepsToItsSite(served) && !yield(served) {
					return
				}
			}
		}
	}
}

func (x *index) sourceOf(served *mount.Served) *Source {
	return x.all.mounts[x.order[membership{x.all, served.Mount.Group()}]]
}

// covered reports whether every site that has a host and a group would serve the
// host a certificate that works, if one mount, which may be nil, were not there.
func (x *index) covered(host string, g *mount.Group, but *mount.Pair) bool {
	var leaving *mount.Served
	if but != nil {
		leaving = but.Current()
	}
	works := func(served *mount.Served) bool {
		// A tenant's word does not free a verified pair of a name.
		return served.Mount != but && (served.Standing == mount.Works || but == nil && served.Standing == mount.Retained) &&
			(leaving == nil || !leaving.Verified || !isDoubtful(served))
	}
	inCache := hasOwn(x.cache, host)
	for served := range x.shared(host) {
		if inCache = inCache || works(served); inCache {
			break
		}
	}
	found := false
	for _, server := range x.servers {
		s := server.closest(host)
		if s == nil || !s.has(g) {
			continue
		}
		found = slices.ContainsFunc(s.ranked(host), works) || slices.ContainsFunc(s.ranked(policy.Wildcard(host)), works)
		// Only a site with a glob turns to the cache.
		if !found && (!s.hasGlob || !inCache) {
			return false
		}
	}
	return found || inCache
}

// keyFits reports whether each server that would serve a mount's pair for a name can use its key.
func (x *index) keyFits(m *Source, name string, leaf *x509.Certificate) bool {
	for _, server := range x.servers {
		if s := server.closest(name); s != nil && (len(s.mounts) == 0 || s.has(m.Group())) && !server.keyFits(name, leaf) {
			return false
		}
	}
	return true
}
