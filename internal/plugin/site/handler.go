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

	sources []*Source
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
		h.sources = append(h.sources, x.byTag[tag]...)
	}
	server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	if !ok || len(server.TLSConnPolicies) == 0 || x.hooked == nil {
		return nil
	}
	if len(h.OwnPolicy) > 0 {
		if i := slices.IndexFunc(server.TLSConnPolicies, func(p *caddytls.ConnectionPolicy) bool { return len(p.MatchersRaw) == 0 }); i >= 0 {
			own := &caddytls.ConnectionPolicy{MatchersRaw: caddy.ModuleMap{"sni": caddyconfig.JSON(h.OwnPolicy, nil)}}
			server.TLSConnPolicies = slices.Insert(server.TLSConnPolicies, i, own)
		}
	}
	if _, hooked := x.hooked[server]; hooked {
		return nil
	}
	x.hooked[server] = nil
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
	if _, hooked := x.hooked[server]; !hooked {
		return errors.New("this matcher is for the tls_mount handler's own use")
	}
	sites := x.indexRoutes(server)
	x.hooked[server] = sites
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
	app, err := ctx.App("http")
	if err != nil {
		return err
	}
	x.http = app.(*caddyhttp.App)
	return sites.leaveUnmanaged(x.http)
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
