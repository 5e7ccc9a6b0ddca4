package certmount

import (
	"errors"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/admin"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/plugin/site"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// Loader serves the certificates of mounted directories, and swaps them in
// memory when the files change. A bad update never displaces a good pair.
type Loader []Mount

// A Mount is a directory whose certificate is served. Its path may also be a
// glob, and then each directory that matches is served as it appears.
type Mount struct {
	PairMount

	// The host names that this mount serves. If a new certificate lacks one of these names, the
	// earlier certificate stays in use for that name. The Caddyfile adapter fills this in from the
	// site's addresses.
	Hosts []string `json:"hosts,omitempty"`

	// Tags to give the mount's certificates. `certificate_selection` in a connection policy can
	// select certificates by tag.
	Tags []string `json:"tags,omitempty"`

	// How long a directory that matched the glob must be gone before its certificate is no longer
	// served. Applies only if the path is a glob. Default: 1m.
	RemoveAfter caddy.Duration `json:"remove_after,omitempty"`

	// If true, a directory cannot take over a name that another directory already serves. Its
	// certificate is still served for its other names. Applies only if the path is a glob.
	// Default: false.
	ExclusiveNames bool `json:"exclusive_names,omitempty"`

	// If true, Caddy serves a self-signed certificate until the first real certificate arrives.
	// The self-signed certificate covers `names`, or `hosts` if `names` is not set. Replicas share
	// it through Caddy's storage. Cannot be used with a glob. Default: false.
	Bootstrap bool `json:"bootstrap,omitempty"`

	// If true, the last good certificate and its private key are saved in Caddy's storage, so that
	// Caddy can serve them if it restarts while the mounted files are broken. Requires `names` or
	// `hosts`, and cannot be used with a glob. Default: false.
	Persist bool `json:"persist,omitempty"`

	// Set by the Caddyfile adapter for sites that have the same `tls_mount`. Entries that have the
	// same value here, and differ only in `hosts` and `tags`, become one mount. They stay separate
	// if their directory holds several certificates for the hosts to choose from.
	Merge string `json:"merge,omitempty"`

	config *scope.Config
	handle *registry.Handle[*mount.Source]
}

// CaddyModule returns the Caddy module information.
func (Loader) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID: "tls.certificates.load_mounts",
		New: func() caddy.Module {
			// This is the plugin's first chance after a load has set the cache's options.
			private.GuardMaintenance()
			return new(Loader)
		},
	}
}

// Provision reads the mounts and puts their certificates in Caddy's cache.
func (l Loader) Provision(ctx caddy.Context) error {
	if len(l) == 0 {
		return nil
	}
	config, err := scope.Of(ctx)
	if err != nil {
		return err
	}
	module, err := ctx.App("tls")
	if err != nil {
		return err
	}
	app := module.(*caddytls.TLS)
	cache, err := private.OpenCache(app)
	if err := errors.Join(err, admin.RegisterMetrics(ctx)); err != nil {
		return err
	}
	stapling := site.Stapling(app)
	stapling.On = stapling.On && !config.Lenient // a config that is only checked asks no responder
	sources, err := l.open(ctx, config, stapling)
	if err != nil {
		return err
	}
	return site.Register(ctx, config, sources, app, cache)
}

// open opens the mounts in parallel, and gives up after a few errors.
func (l Loader) open(ctx caddy.Context, config *scope.Config, stapling policy.Stapling) ([]*site.Source, error) {
	const maxErrors = 10
	var (
		group  errgroup.Group
		failed atomic.Int32
	)
	mounts := l.merged()
	sources, errs, report := make([]*site.Source, len(mounts)), make([]error, len(mounts)), config.Reporter(ctx)
	group.SetLimit(4 * runtime.GOMAXPROCS(0))
	for i := 0; i < len(mounts) && failed.Load() < maxErrors; i++ {
		group.Go(func() error {
			mounts[i].config = config
			errs[i] = panics.Try(func() (err error) {
				sources[i], err = mounts[i].open(ctx, stapling, report)
				return err
			})
			if errs[i] != nil {
				failed.Add(1)
			}
			return nil
		})
	}
	_ = group.Wait() // the errors are in errs
	return sources, errors.Join(errs...)
}

func (m *Mount) open(ctx caddy.Context, stapling policy.Stapling, report func(status.Change)) (*site.Source, error) {
	o, err := resolve.Pair(m.options())
	if err := errors.Join(err, m.validate()); err != nil {
		return nil, err
	}
	o.Stapling = stapling
	if !o.Glob && (m.RemoveAfter != 0 || m.ExclusiveNames) {
		m.config.Warn("remove_after and exclusive_names have no effect outside a glob", zap.String("path", o.Path))
	}
	if m.handle, err = m.config.OpenSource(ctx, o, m.config.Keeper, report); err != nil {
		return nil, err
	}
	return &site.Source{Source: m.handle.Source, Tags: m.Tags}, nil
}

func (m *Mount) options() mount.PairOptions {
	o := m.PairMount.options(status.RoleServer)
	o.Hosts, o.Bootstrap, o.Persist = m.Hosts, m.Bootstrap, m.Persist
	if o.Trust != nil && o.Bootstrap {
		o.Trust.Optional = true
	}
	o.RemoveAfter, o.ExclusiveNames = time.Duration(m.RemoveAfter), m.ExclusiveNames
	return o
}

// LoadCertificates returns none. Caddy evicts what it was given when a later
// config load fails, so the mounts keep their own entries in the cache.
func (Loader) LoadCertificates() ([]caddytls.Certificate, error) { return nil, nil }

// Cleanup takes the certificates out of the cache.
func (l Loader) Cleanup() error {
	if len(l) > 0 && l[0].config != nil {
		site.Unregister(l[0].config)
	}
	for _, m := range l {
		m.handle.Close()
	}
	return nil
}

// Interface guards
var (
	_ caddytls.CertificateLoader = Loader(nil)
	_ caddy.Provisioner          = Loader(nil)
	_ caddy.CleanerUpper         = Loader(nil)
)
