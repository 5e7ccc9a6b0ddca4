package certmount

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/discover"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/store"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A source is a server mount or a glob that a config has opened.
type source struct {
	pairs
	options mount.PairOptions
	tags    []string

	handle  interface{ Close() }
	entries *cacheEntries
}

// pairs is what a mount and a glob have in common.
type pairs interface {
	Subscribe(mount.Subscriber) (cancel func(), first *fault.Fault)
	Offering(list []*mount.Served, name string) []*mount.Served
}

func (s *source) isGlob() bool {
	_, isGlob := s.pairs.(*discover.Glob)
	return isGlob
}

// feed keeps the certificates of the sources in the cache, and has automatic HTTPS
// leave their names alone.
//
// Where two certificates fit a handshake, the first in the cache is served. So
// the entries of the active config are taken over only up to the first difference,
// and the rest are added anew in the order of this config.
func feed(sources []*source, cache *cache, app *caddytls.TLS) error {
	var active []*source
	if s := activeScope(); s != nil && s.sites != nil && s.sites.cache == cache {
		active = s.sites.sources
	}
	for i, s := range sources {
		if i < len(active) && active[i].pairs == s.pairs && slices.Equal(active[i].tags, s.tags) {
			s.entries = active[i].entries
			s.entries.users.Add(1)
		} else {
			var f *fault.Fault
			active = nil
			if s.entries, f = newEntries(cache, s.pairs, s.tags); f != nil {
				return errors.New(f.Message(s.options.Path))
			}
		}
		if err := markLoaded(app, s.entries.blank.Hash()); err != nil {
			return err
		}
	}
	return nil
}

func (s *source) close() {
	if s.entries != nil {
		s.entries.release()
	}
	s.handle.Close()
}

func (m *Mount) open(ctx caddy.Context, s *scope, report func(status.Change)) error {
	o, err := m.resolve(status.RoleServer)
	if err != nil {
		return err
	}
	if err := m.validate(o.Path); err != nil {
		return fmt.Errorf("%s: %w", o.Path, err)
	}
	if o.Hosts = resolveHosts(m.Hosts); discover.IsGlob(o.Path) {
		o.RemoveAfter, o.ExclusiveNames = cmp.Or(time.Duration(m.RemoveAfter), defaultRemoveAfter), m.ExclusiveNames
		glob, err := s.OpenGlob(o, report)
		if err == nil {
			m.source = &source{pairs: glob.Source, options: o, tags: m.Tags, handle: glob}
		}
		return err
	}

	if m.RemoveAfter != 0 || m.ExclusiveNames {
		s.warn("remove_after and exclusive_names have no effect outside a glob", zap.String("path", o.Path))
	}
	o.Bootstrap, o.Persist = m.Bootstrap, m.Persist
	stores := store.New(ctx.Storage(), o, func(err error) { s.warn("storage", zap.String("path", o.Path), zap.Error(err)) })
	pair, err := s.OpenPair(ctx, o, stores, report)
	if err != nil {
		return err
	}
	m.source = &source{pairs: pair.Source, options: o, tags: m.Tags, handle: pair}
	if o.Bootstrap || o.Persist {
		s.afterCommit(func(running context.Context) { stores.Follow(running, pair.Source) })
	}
	return nil
}
