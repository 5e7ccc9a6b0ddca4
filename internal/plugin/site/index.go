// Package site ties the sites of a config to their mounts, and picks the certificate
// of a handshake.
//
// Start with [server.pick], which handshakes, explain and status all go through. The
// order of a name's pairs is in choose.go. feed.go keeps Caddy's cache in that order, and
// findings.go works out what a mount's status needs to say about its sites.
package site

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

// TagPrefix begins the tags by which a Caddyfile's sites name their mounts.
const TagPrefix = "certmount:"

// A Source is a server mount or a glob, as one config uses it.
type Source struct {
	*mount.Source
	Tags []string
	// inSite is set if a site's tls_mount handler refers to the source.
	inSite bool
	// place is its place among all sources of the config.
	place int
}

// An index knows how one config uses its server mounts. It does not change once all
// modules are provisioned.
type index struct {
	config  *scope.Config
	ctx     caddy.Context
	tls     *caddytls.TLS
	cache   *private.Cache
	sources map[*mount.Source]*Source
	byTag   map[string][]*Source
	// all is a pseudo-site that holds every source. It is used for names that are found through Caddy's
	// cache.
	all *site
	// order has the place of each source in each of its sites, except the pseudo-site.
	order map[membership]int
	// hooked has the servers with a tls_mount handler. Hook fills in the value.
	hooked map[*caddyhttp.Server]*server
	http   *caddyhttp.App
	// sites returns the combined index of all servers. Call it only after every server is provisioned.
	sites func() *allSites

	feed    feed
	auditor auditor
	// verified caches the verification paths of Caddy's own certificates. Its keys are weak pointers to
	// their leaves.
	verified sync.Map
}

type membership struct {
	site   *site
	source *mount.Source
}

func (x *index) init(ctx caddy.Context, app *caddytls.TLS, cache *private.Cache) {
	x.ctx, x.tls, x.cache, x.all = ctx, app, cache, &site{index: x}
	x.sources, x.byTag = make(map[*mount.Source]*Source), make(map[string][]*Source)
	x.order, x.hooked = make(map[membership]int), make(map[*caddyhttp.Server]*server)
	x.sites = sync.OnceValue(x.indexSites)
}

// Register makes the server mounts of a config known to its sites, and puts their pairs in
// Caddy's cache. [Unregister] must follow, also if it fails.
func Register(ctx caddy.Context, config *scope.Config, sources []*Source, app *caddytls.TLS, cache *private.Cache) error {
	x := scope.Value[index](config)
	x.init(ctx, app, cache)
	x.config = config
	for _, source := range sources {
		x.add(source)
	}
	if err := x.findSiteGlobs(); err != nil {
		return err
	}
	// A pair with a doubt loses to another mount's pair for the same name. So where a mount has such a
	// rival, wait for its stored chain before serving.
	config.Keeper.Recall(ctx, x.hasRival)

	x.auditor.init(x, scope.Value[index](scope.CommitActiveConfig()), config.Reporter(ctx))
	config.OnCommit(x.feed.completeSites)
	config.OnCommit(x.auditor.begin)
	config.AfterCommit(x.auditor.run)
	config.AfterCommit(func(running context.Context) { x.keepStapled(running, ctx.Storage()) })
	return x.feed.start(x)
}

// Unregister takes the pairs of a config out of Caddy's cache.
func Unregister(config *scope.Config) { scope.Value[index](config).feed.stop() }

func (x *index) add(source *Source) {
	// Entries with equal options share one running source.
	shared := x.sources[source.Source]
	if shared == nil {
		shared, x.sources[source.Source], source.place = source, source, len(x.all.sources)
		x.all.sources, x.all.hasGlob = append(x.all.sources, source), x.all.hasGlob || source.Options().Glob
	} else {
		shared.Tags = slices.Concat(shared.Tags, source.Tags)
	}
	for _, tag := range source.Tags {
		x.byTag[tag] = append(x.byTag[tag], shared)
		shared.inSite = shared.inSite || strings.HasPrefix(tag, TagPrefix)
	}
}

// hasRival reports whether another mount of the config has any name of a mount's newest pair.
func (x *index) hasRival(state *mount.State) bool {
	isRival := func(c mount.Claim) bool { return c.Mount != state.Mount && x.all.has(c.Mount.Source()) }
	for _, name := range slices.Concat(state.Newest.Names, state.Options().Hosts) {
		if slices.ContainsFunc(scope.Table().Lookup(name), isRival) || slices.ContainsFunc(scope.Table().Lookup(policy.Wildcard(name)), isRival) {
			return true
		}
	}
	return false
}

// rawRoutes is the part of a server's or a subroute's JSON that leads to our handlers.
type rawRoutes struct {
	Routes []struct {
		Handle []struct {
			Handler string          `json:"handler"`
			Tags    json.RawMessage `json:"tags"`
			rawRoutes
		} `json:"handle"`
	} `json:"routes"`
}

// findSiteGlobs marks the globs that a JSON config ties to a site by a custom tag. Automatic HTTPS
// looks in the cache before any handler is provisioned, so the handlers are read from the raw JSON.
func (x *index) findSiteGlobs() error {
	if !slices.ContainsFunc(x.all.sources, func(s *Source) bool { return s.Options().Glob && !s.inSite && len(s.Tags) > 0 }) {
		return nil
	}
	apps, err := private.RawApps(x.ctx)
	var app struct {
		Servers map[string]rawRoutes `json:"servers"`
	}
	_ = json.Unmarshal(apps["http"], &app) // Caddy reports the error
	for _, routes := range app.Servers {
		x.markSiteSources(routes)
	}
	return err
}

func (x *index) markSiteSources(routes rawRoutes) {
	for _, route := range routes.Routes {
		for _, handler := range route.Handle {
			x.markSiteSources(handler.rawRoutes)
			var tags []string
			if handler.Handler != (Handler{}).CaddyModule().ID.Name() || json.Unmarshal(handler.Tags, &tags) != nil {
				continue
			}
			for _, tag := range tags {
				for _, source := range x.byTag[tag] {
					source.inSite = true
				}
			}
		}
	}
}
