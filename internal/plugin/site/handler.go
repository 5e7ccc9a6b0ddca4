package site

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

// Handler ties a site to its mounts, so that a handshake for one of the
// site's hosts is given their certificates. It does nothing to requests. The
// Caddyfile's tls_mount writes it.
//
// The site is the server's top-level route that has the handler.
type Handler struct {
	// The tags of the site's mounts, in order of preference.
	Tags []string `json:"tags,omitempty"`

	// Hosts that get a connection policy with default options, ahead of the one
	// that matches any host. The Caddyfile cannot give one to a site that also has
	// an HTTP address.
	OwnPolicy []string `json:"own_policy,omitempty"`

	mounts []*Source
}

// CaddyModule returns the Caddy module information.
func (Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.handlers.tls_mount",
		New: func() caddy.Module { return new(Handler) },
	}
}

// Provision runs after the mounts are open, and before the server's connection
// policies are built.
func (h *Handler) Provision(ctx caddy.Context) error {
	config, err := scope.Of(ctx)
	if err != nil {
		return err
	}
	x := scope.Value[index](config)
	for _, tag := range h.Tags {
		// The admin API may have removed a mount, and the site then does without it.
		h.mounts = append(h.mounts, x.byTag[tag]...)
	}
	server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	if !ok || len(server.TLSConnPolicies) == 0 || x.servers == nil {
		return nil
	}
	if len(h.OwnPolicy) > 0 {
		if i := slices.IndexFunc(server.TLSConnPolicies, func(p *caddytls.ConnectionPolicy) bool { return len(p.MatchersRaw) == 0 }); i >= 0 {
			own := &caddytls.ConnectionPolicy{MatchersRaw: caddy.ModuleMap{"sni": caddyconfig.JSON(h.OwnPolicy, nil)}}
			server.TLSConnPolicies = slices.Insert(server.TLSConnPolicies, i, own)
		}
	}
	if _, hooked := x.servers[server]; hooked {
		return nil
	}
	x.servers[server] = nil
	hook := &caddytls.ConnectionPolicy{Drop: true, MatchersRaw: caddy.ModuleMap{Hook{}.CaddyModule().ID.Name(): json.RawMessage("{}")}}
	server.TLSConnPolicies = append(server.TLSConnPolicies, hook)
	return nil
}

func (Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	return next.ServeHTTP(w, r)
}

// Hook is for the plugin's own use, and matches no handshake. As the matcher of
// a server's last connection policy, it is provisioned after the others are built
// and before any is in use, which is the one moment at which they can be changed.
type Hook struct{}

// CaddyModule returns the Caddy module information.
func (Hook) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "tls.handshake_match.tls_mount_hook",
		New: func() caddy.Module { return new(Hook) },
	}
}

// Match implements caddytls.ConnectionMatcher.
func (Hook) Match(*tls.ClientHelloInfo) bool { return false }

// Provision puts the sites' mounts ahead of each policy's own lookup.
func (Hook) Provision(ctx caddy.Context) error {
	config, err := scope.Of(ctx)
	if err != nil {
		return err
	}
	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	x := scope.Value[index](config)
	if _, hooked := x.servers[server]; !hooked {
		return errors.New("this matcher is for the tls_mount handler's own use")
	}
	sites := x.indexRoutes(server)
	x.servers[server] = sites
	sites.announce = slices.ContainsFunc(config.Events.Subscriptions, func(sub *caddyevents.Subscription) bool {
		return len(sub.Events) == 0 || slices.Contains(sub.Events, "") || slices.Contains(sub.Events, "tls_get_certificate")
	})

	for _, policy := range server.TLSConnPolicies {
		if policy.TLSConfig == nil {
			continue
		}
		if selection := policy.CertSelection; selection != nil && isMarker(selection) {
			policy.CertSelection = nil
		}
		policy.TLSConfig.GetCertificate = sites.wrap(policy, policy.TLSConfig.GetCertificate)
	}
	return errors.Join(sites.leaveUnmanaged(ctx), sites.keepManaged(ctx, server))
}

// keepManaged undoes automatic HTTPS where it gives up a certificate of the last
// config for a pair that does not work.
func (s *serverSites) keepManaged(ctx caddy.Context, server *caddyhttp.Server) error {
	app, err := ctx.App("http")
	auto := server.AutoHTTPS
	for host, own := range s.byHost {
		if err != nil || len(own.mounts) > 0 || auto == nil || auto.Disabled || auto.DisableCerts {
			continue
		}
		x := own.index
		shared := slices.Collect(x.shared(host))
		if len(shared) == 0 || slices.ContainsFunc(shared, func(served *mount.Served) bool { return served.Standing != mount.Broken }) ||
			slices.Contains(auto.Skip, host) || slices.Contains(auto.SkipCerts, host) || !x.cache.Manages(host) {
			continue
		}
		// It is too late for the policy that Caddy makes for an internal name.
		if p := automationPolicy(x.tls, host); certmagic.SubjectQualifiesForPublicCert(host) || p != nil && slices.Contains(p.Subjects(), host) {
			err = private.KeepManaged(app.(*caddyhttp.App), host)
		}
	}
	return err
}

// leaveUnmanaged keeps automatic HTTPS from the hosts that their own site's glob
// serves. It has not seen those pairs that are not in the cache.
func (s *serverSites) leaveUnmanaged(ctx caddy.Context) error {
	app, err := ctx.App("http")
	for host, own := range s.byHost {
		if err != nil || !own.hasGlob {
			continue
		}
		served, givesWay := own.choose(host, func(*tls.Certificate) bool { return true })
		if served != nil && (!givesWay || len(own.index.cached(host)) == 0) {
			err = private.LeaveUnmanaged(app.(*caddyhttp.App), host)
		}
	}
	return err
}

func isMarker(p *caddytls.CustomCertSelectionPolicy) bool {
	return len(p.AnyTag) > 0 && !slices.ContainsFunc(p.AnyTag, func(tag string) bool { return !strings.HasPrefix(tag, TagPrefix) })
}

// Interface guards
var (
	_ caddyhttp.MiddlewareHandler = Handler{}
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddytls.ConnectionMatcher  = Hook{}
	_ caddy.Provisioner           = Hook{}
)
