// Package site ties the sites of a config to their mounts, and picks the
// certificate of a handshake.
package site

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

// TagPrefix begins the tags by which a Caddyfile's sites name their mounts.
const TagPrefix = "certmount:"

// A Source is a server mount or a glob that a config has opened.
type Source struct {
	Pairs
	Tags []string
	// inSite is set if a handler names it.
	inSite bool
}

// Pairs is what a mount and a glob have in common.
type Pairs interface {
	Subscribe(func(*mount.Pair)) (cancel func())
	Group() *mount.Group
	SetUse(mount.Use)
}

// Equal reports whether two configs have the same source.
func (s *Source) Equal(other *Source) bool {
	return s.Pairs == other.Pairs && s.inSite == other.inSite && slices.Equal(s.Tags, other.Tags)
}

func (s *Source) isGlob() bool { return s.Group().Options().Glob }

// KeepsToItsSite reports whether a pair stays out of Caddy's cache, where it could
// take the handshakes of other sites and keep them from automatic HTTPS.
func (s *Source) KeepsToItsSite(served *mount.Served) bool {
	return s.inSite && s.isGlob() && (!served.Verified || served.Standing == mount.Broken)
}

// An index knows how one config uses its server mounts. It changes only until the
// config is committed.
type index struct {
	config  *scope.Config
	sources []*Source
	tls     *caddytls.TLS
	cache   *private.Cache
	byTag   map[string][]*Source
	// all is the sources as one site, for the names that are found in Caddy's cache.
	all     *site
	servers map[*caddyhttp.Server]*serverSites
	// order has the place of each group in each of its sites.
	order map[membership]int
	// verified has the paths of certificates in Caddy's cache, by a weak pointer to their leaf.
	verified sync.Map
}

type membership struct {
	site  *site
	group *mount.Group
}

// Register makes the server mounts of a config known to its sites.
func Register(ctx caddy.Context, config *scope.Config, sources []*Source, app *caddytls.TLS, cache *private.Cache) error {
	x := scope.Value[index](config)
	x.config, x.sources, x.tls, x.cache = config, sources, app, cache
	x.byTag, x.servers, x.order = make(map[string][]*Source), make(map[*caddyhttp.Server]*serverSites), make(map[membership]int)
	x.all = &site{index: x}
	x.all.add(sources)
	for _, m := range sources {
		for _, tag := range m.Tags {
			x.byTag[tag] = append(x.byTag[tag], m)
			m.inSite = m.inSite || strings.HasPrefix(tag, TagPrefix)
		}
	}
	if config.First {
		awaitReadiness(sources)
	}
	config.OnCommit(func() { x.tellMounts(ctx) })
	return x.findSiteGlobs(ctx)
}

var handlerJSON = regexp.MustCompile(`\{[^{}]*"handler"\s*:\s*"tls_mount"[^{}]*\}`)

// findSiteGlobs is for JSON that names a glob by a tag of its own. Automatic HTTPS
// looks in the cache before any handler is provisioned, so their text is searched.
func (x *index) findSiteGlobs(ctx caddy.Context) error {
	if !slices.ContainsFunc(x.sources, func(m *Source) bool { return m.isGlob() && !m.inSite && len(m.Tags) > 0 }) {
		return nil
	}
	raw, err := private.RawApp(ctx, "http")
	for _, text := range handlerJSON.FindAll(raw, -1) {
		var h Handler
		_ = json.Unmarshal(text, &h) // Caddy reports the error
		for _, tag := range h.Tags {
			for _, m := range x.byTag[tag] {
				m.inSite = true
			}
		}
	}
	return err
}
