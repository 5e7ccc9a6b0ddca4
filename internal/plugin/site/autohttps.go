package site

import (
	"cmp"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/certmagic"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
)

// leaveUnmanaged turns automatic HTTPS off for hosts that belong to a mount. Caddy does that by itself
// only if a pair in its cache covers the host. On a site without a glob, this applies to all hosts of
// the site's mounts. On a site with a glob, it applies to the hosts that the site already serves.
func (s *server) leaveUnmanaged(app *caddyhttp.App) (err error) {
	if auto := s.http.AutoHTTPS; auto != nil && auto.IgnoreLoadedCerts {
		return nil
	}
	leave := func(host string) { err = cmp.Or(err, private.LeaveUnmanaged(app, host)) }
	seen := make(map[*Source]bool)
	for host, site := range s.byHost {
		if site.hasGlob {
			if site.servesAtLoad(host) {
				leave(host)
			}
			continue
		}
		for _, source := range site.sources {
			if seen[source] {
				continue
			}
			seen[source] = true
			for _, host := range source.Options().Hosts {
				if own := s.closest(host); own == nil || !own.hasGlob {
					leave(host)
				}
			}
		}
	}
	return err
}

// servesAtLoad reports whether the newest pair of one of the site's mounts covers a host. A pair does
// not count if it may lose to a certificate that Caddy already has, so Caddy keeps renewing that
// certificate.
func (s *site) servesAtLoad(host string) bool {
	return slices.ContainsFunc(s.candidates(host, keyLimits{}, false), func(c candidate) bool {
		mayGiveWay := c.isLastResort() || c.needsVouching()
		return !mayGiveWay || !s.index.hasOwn(host) && !s.index.hasOwn(policy.Wildcard(host))
	})
}

// hasAutoHTTPS reports whether Caddy obtains a certificate for a host that has none as the config loads.
func (x *index) hasAutoHTTPS(host string) bool {
	return x.isOnDemand(host) || !slices.ContainsFunc(x.sites().servers, func(s *server) bool {
		a := s.http.AutoHTTPS
		isOff := a != nil && (a.Disabled || a.DisableCerts || slices.Contains(a.Skip, host) || slices.Contains(a.SkipCerts, host))
		return isOff && s.byHost[host] != nil
	})
}

// isOnDemand reports whether a handshake for a host may obtain its certificate.
func (x *index) isOnDemand(host string) bool {
	if x.tls == nil || x.tls.Automation == nil {
		return false
	}
	for _, p := range x.tls.Automation.Policies {
		if len(p.Subjects()) == 0 || slices.ContainsFunc(p.Subjects(), func(subject string) bool { return certmagic.MatchWildcard(host, subject) }) {
			return p.OnDemand || len(p.Managers) > 0
		}
	}
	return false
}

// adoptedAtLoad returns the hosts that depend on a mount although their sites have no tls_mount. Caddy
// obtains no certificate for them, because the mount's newest pair covers them. Hosts in before, from
// the previous config, are kept unless automatic HTTPS can take them over.
func (x *index) adoptedAtLoad(state *mount.State, before []string) []string {
	hosts := slices.DeleteFunc(slices.Clone(before), x.hasAutoHTTPS)
	if state.Newest != nil && !x.keepsToItsSite(state, state.Newest) {
		hosts = append(hosts, slices.DeleteFunc(x.sites().hostsCoveredBy(state.Newest.Names), x.isOnDemand)...)
	}
	return x.mountless(hosts)
}

// adoptedSince adds the hosts that a mount has come to cover, and that Caddy never manages.
func (x *index) adoptedSince(state *mount.State, adopted []string) []string {
	if state.Newest == nil || x.keepsToItsSite(state, state.Main()) {
		return adopted
	}
	covered := x.mountless(x.sites().hostsCoveredBy(state.FiledNames()))
	return x.mountless(append(slices.DeleteFunc(covered, x.hasAutoHTTPS), adopted...))
}

// mountless sorts hosts, and keeps those that have a site with no mount.
func (x *index) mountless(hosts []string) []string {
	hosts = slices.DeleteFunc(hosts, func(host string) bool { return !x.sites().hosts[host] })
	slices.Sort(hosts)
	return slices.Compact(hosts)
}
