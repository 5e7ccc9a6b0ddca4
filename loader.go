package certmount

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"golang.org/x/sync/errgroup"

	"github.com/certmount/caddy-certmount/internal/discover"
)

// Loader serves the certificates of mounted directories, and swaps them in
// memory when the files change. A bad update never displaces a good pair.
type Loader []Mount

// A Mount is a directory whose certificate is served. Its path may also be a
// glob, and then each directory that matches is served as it appears.
type Mount struct {
	PairMount

	// The names that are served from this mount. A certificate that would drop one
	// of them is held back. The Caddyfile fills it from the site's addresses.
	Hosts []string `json:"hosts,omitempty"`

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

	source *source
}

// CaddyModule returns the Caddy module information.
func (Loader) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID: "tls.certificates.load_mounts",
		New: func() caddy.Module {
			// This is the plugin's first chance after a load has set the cache's options.
			if cache := sharedCache.Load(); cache != nil {
				cache.guard.refresh()
			}
			return new(Loader)
		},
	}
}

// Provision reads the mounts and puts their certificates in Caddy's cache.
func (l Loader) Provision(ctx caddy.Context) error {
	if len(l) == 0 {
		return nil
	}
	s, err := scopeOf(ctx)
	if err != nil {
		return err
	}
	module, err := ctx.App("tls")
	if err != nil {
		return err
	}
	app := module.(*caddytls.TLS)
	cache, err := openCache(app, true)
	if err != nil {
		return err
	}
	if err := cache.selfTest(app); err != nil {
		return err
	}
	if err := l.open(ctx, s); err != nil {
		return err
	}

	sources := l.sources()
	if err := feed(sources, cache, app); err != nil {
		return err
	}
	s.sites = newSiteIndex(sources, cache)
	s.afterCommit(func(context.Context) { s.logAllSiteWarnings() })
	s.afterCommit(cache.guard.watch)
	s.afterCommit(func(running context.Context) {
		keepStapled(running, sources, ctx.Storage(), s.logger, app.DisableOCSPStapling)
	})
	return nil
}

// sources returns those that were opened.
func (l Loader) sources() (sources []*source) {
	for _, m := range l {
		if m.source != nil {
			sources = append(sources, m.source)
		}
	}
	return sources
}

// open opens the mounts in parallel, and gives up after a few errors.
func (l Loader) open(ctx caddy.Context, s *scope) error {
	const maxErrors = 10
	var (
		group  errgroup.Group
		failed atomic.Int32
	)
	defer mounts.Flush()
	errs, report := make([]error, len(l)), s.reporter(ctx)
	group.SetLimit(4 * runtime.GOMAXPROCS(0))
	for i := 0; i < len(l) && failed.Load() < maxErrors; i++ {
		group.Go(func() error {
			if errs[i] = l[i].open(ctx, s, report); errs[i] != nil {
				failed.Add(1)
			}
			return nil
		})
	}
	_ = group.Wait() // the errors are in errs
	return errors.Join(errs...)
}

// LoadCertificates returns none. Caddy evicts what it was given when a later
// config load fails, so the mounts keep their own entries in the cache.
func (Loader) LoadCertificates() ([]caddytls.Certificate, error) { return nil, nil }

// Cleanup takes the certificates out of the cache.
func (l Loader) Cleanup() error {
	for _, source := range l.sources() {
		source.close()
	}
	return nil
}

// validate checks the options against each other, given the expanded path.
func (m Mount) validate(path string) error {
	stores, glob := m.Bootstrap || m.Persist, discover.IsGlob(path)
	switch {
	case stores && glob:
		return errors.New("bootstrap and persist do not apply to a glob")
	case stores && len(m.Names) == 0:
		return errors.New("bootstrap and persist need names")
	case m.RemoveAfter < 0:
		return errors.New("remove_after must be positive")
	}
	return discover.Validate(path)
}

// Interface guards
var (
	_ caddytls.CertificateLoader = Loader(nil)
	_ caddy.Provisioner          = Loader(nil)
	_ caddy.CleanerUpper         = Loader(nil)
)
