package certmount

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/keep"
	"github.com/certmount/caddy-certmount/internal/reload"
	"github.com/certmount/caddy-certmount/internal/snapshot"
)

// Loader serves the certificates of mounted directories, and swaps them in
// memory when the files change. A bad update never displaces a good pair.
type Loader []Mount

// A Mount is a directory whose certificate is served. Its path may also be a
// glob, and then each directory that matches is served as it appears.
type Mount struct {
	PairMount

	// Tags for `certificate_selection` in a connection policy.
	Tags []string `json:"tags,omitempty"`

	// For a glob: how long a directory must be gone before its certificate is
	// dropped. Default: 1m.
	RemoveAfter caddy.Duration `json:"remove_after,omitempty"`

	// For a glob: hold back a certificate that would add a name which another
	// directory serves.
	ExclusiveNames bool `json:"exclusive_names,omitempty"`

	// Serve a self-signed certificate for `names` until the first real one
	// arrives. Replicas share it through Caddy's storage.
	Bootstrap bool `json:"bootstrap,omitempty"`

	// Keep the last good pair, private key included, in Caddy's storage, so
	// that Caddy can start while the mount is broken. Needs `names`.
	Persist bool `json:"persist,omitempty"`

	config *config
}

// pairs is a mount or a glob of them.
type pairs interface {
	Subscribe(func(path string, pair *certfile.Pair)) (cancel func())
}

// CaddyModule returns the Caddy module information.
func (Loader) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "tls.certificates.load_mounts",
		New: func() caddy.Module { return new(Loader) },
	}
}

// Provision reads the mounts and puts their certificates in Caddy's cache.
func (l Loader) Provision(ctx caddy.Context) (err error) {
	if len(l) == 0 {
		return nil
	}
	for i := range l {
		if l[i].config, err = join(ctx); err != nil {
			return err
		}
	}
	c := l[0].config
	if c.cache, err = openCache(ctx, c.logger); err != nil {
		return err
	}

	sources, errs := make([]pairs, len(l)), make([]error, len(l))
	var group errgroup.Group
	group.SetLimit(4 * runtime.GOMAXPROCS(0))
	for i, m := range l {
		group.Go(func() error {
			sources[i], errs[i] = m.open(ctx)
			return errs[i]
		})
	}
	if group.Wait() != nil {
		const shown = 10
		errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
		return errors.Join(errs[:min(shown, len(errs))]...)
	}

	c.afterStart(c.cache.start)
	// Where two certificates fit a handshake, the first in the config is served.
	for i, source := range sources {
		shelf := c.cache.shelf(l[i].Tags)
		c.atClose(shelf.clear)
		c.atClose(source.Subscribe(shelf.put))
	}
	return nil
}

// LoadCertificates returns none. Caddy evicts what it was given when a later
// config load fails, so the mounts keep their own entries in the cache.
func (Loader) LoadCertificates() ([]caddytls.Certificate, error) { return nil, nil }

// Cleanup takes the certificates out of the cache.
func (l Loader) Cleanup() error {
	for _, m := range l {
		m.config.leave()
	}
	return nil
}

// validate checks the options against each other, given the expanded path.
func (m Mount) validate(path string) error {
	stores, glob := m.Bootstrap || m.Persist, snapshot.IsGlob(path)
	switch {
	case stores && glob:
		return errors.New("bootstrap and persist do not apply to a glob")
	case stores && len(m.Names) == 0:
		return errors.New("bootstrap and persist need names")
	case m.RemoveAfter < 0:
		return errors.New("remove_after must be positive")
	case glob && slices.ContainsFunc(m.Tags, isPin):
		return errors.New("a site cannot be pinned to a glob; write the wildcard in the Caddyfile, outside any placeholder")
	}
	_, err := snapshot.ParsePattern(path)
	return err
}

func (m Mount) open(ctx caddy.Context) (pairs, error) {
	o, err := m.resolve(reload.RoleServer)
	if err != nil {
		return nil, err
	}
	if err := m.validate(o.Path); err != nil {
		return nil, fmt.Errorf("%s: %w", o.Path, err)
	}
	if snapshot.IsGlob(o.Path) {
		o.RemoveAfter, o.ExclusiveNames = cmp.Or(time.Duration(m.RemoveAfter), defaultRemoveAfter), m.ExclusiveNames
		return m.openGlob(ctx, o)
	}
	if m.RemoveAfter != 0 || m.ExclusiveNames {
		m.config.logger.Warn("remove_after and exclusive_names have no effect outside a glob", zap.String("path", o.Path))
	}
	o.Bootstrap = m.Bootstrap
	return m.openPair(ctx, o)
}

func (m Mount) openGlob(ctx caddy.Context, o reload.PairOptions) (pairs, error) {
	return open(ctx, m.config, keyOf(o), keyOf(o.PairIdentity), func(env reload.Env, old *reload.Glob) (*reload.Glob, error) {
		glob, err := reload.NewGlob(env, o, old)
		if err != nil {
			return nil, err
		}
		if _, err := started(glob); err != nil {
			return nil, err
		}
		m.config.logger.Info("following a glob", zap.String("path", o.Path), zap.Int("directories", glob.Len()))
		return glob, nil
	})
}

func (m Mount) openPair(ctx caddy.Context, o reload.PairOptions) (pairs, error) {
	var stores keep.Stores
	warn := func(err error) { m.config.logger.Warn("storage", zap.String("path", o.Path), zap.Error(err)) }
	key := keyOf(o)
	if m.Persist {
		stores.LastGood, key = keep.New(ctx.Storage(), keep.Persist, o.PairIdentity, warn), key+" persist"
	}
	if m.Bootstrap {
		stores.StandIn = keep.New(ctx.Storage(), keep.Bootstrap, o.PairIdentity, warn)
	}
	mount, err := open(ctx, m.config, key, keyOf(o.PairIdentity), func(env reload.Env, old *reload.Pair) (*reload.Pair, error) {
		mount := reload.NewPair(env, o, old)
		err := stores.Start(ctx, mount)
		if err != nil {
			mount.Close()
		}
		return mount, err
	})
	if err == nil && stores != (keep.Stores{}) {
		m.config.afterStart(func() { stores.Follow(ctx, mount) })
	}
	return mount, err
}

// Interface guards
var (
	_ caddytls.CertificateLoader = Loader(nil)
	_ caddy.Provisioner          = Loader(nil)
	_ caddy.CleanerUpper         = Loader(nil)
)
