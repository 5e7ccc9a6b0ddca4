// Package site ties the sites of a config to their mounts, and picks the
// certificate of a handshake.
package site

import (
	"context"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
)

// TagPrefix begins the tags by which a Caddyfile's sites name their mounts.
const TagPrefix = "certmount:"

// A Source is a server mount or a glob that a config has opened.
type Source struct {
	Pairs
	Options mount.PairOptions
	Tags    []string
}

// Pairs is what a mount and a glob have in common.
type Pairs interface {
	Subscribe(func(*mount.Pair)) (cancel func())
	AppendByName(list []*mount.Served, name string) []*mount.Served
}

func (s *Source) isGlob() bool { return s.Options.Glob }

// An index knows how one config uses its server mounts. It changes only while the
// config is loading.
type index struct {
	cache         *private.Cache
	byTag, byHost map[string][]*Source
	byRow         map[status.Row][]*Source // a glob is under its pattern
	servers       map[*caddyhttp.Server]*serverSites
}

// Register makes the server mounts of a config known to its sites.
func Register(config *scope.Config, sources []*Source, cache *private.Cache) {
	x := scope.Value[index](config)
	*x = index{
		cache: cache, byTag: make(map[string][]*Source), byHost: make(map[string][]*Source),
		byRow: make(map[status.Row][]*Source), servers: make(map[*caddyhttp.Server]*serverSites),
	}
	for _, m := range sources {
		for _, tag := range m.Tags {
			x.byTag[tag] = append(x.byTag[tag], m)
		}
		for _, host := range m.Options.Hosts {
			x.byHost[host] = append(x.byHost[host], m)
		}
		row := m.Options.MountKey().Status().Row()
		x.byRow[row] = append(x.byRow[row], m)
	}
	config.Warnings = x.warnings
	// Globs are left out, so that a reload does no work for each tenant.
	config.AfterCommit(func(context.Context) {
		for _, mounts := range x.byRow {
			if pair, ok := mounts[0].Pairs.(*mount.Pair); ok {
				config.LogWarnings(pair.Statuses()[0])
			}
		}
	})
}
