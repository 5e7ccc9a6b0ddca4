package private

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"

	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// A maintenanceGuard keeps CertMagic's maintenance away from a half-built TLS app.
//
// Each load points the cache's callback at the new TLS app before that app can
// answer, and leaves it there if the load fails. A maintenance pass then panics
// while it holds the cache's read lock, which blocks every later writer. The
// guard puts its own callback in place, which asks the app that is running.
type maintenanceGuard struct {
	optionsMu *sync.RWMutex
	options   *certmagic.CacheOptions
	mounted   atomic.Int64 // our entries in the cache

	mu     sync.Mutex
	active <-chan struct{} // identifies the config that running belongs to
	// running and latest are the options of the active config and of the last load.
	running, latest certmagic.CacheOptions
}

// refresh records the cache options that a config load has set, and puts the guard's callback back in
// place. It recognizes new options by their logger, since each load has a different logger.
func (g *maintenanceGuard) refresh() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.optionsMu.Lock()
	defer g.optionsMu.Unlock()
	if g.options.Logger != g.latest.Logger {
		g.latest = *g.options
	}
	if active := ActiveConfigID(); active != g.active {
		g.active, g.running = active, g.latest
	}
	g.options.GetConfigForCert = g.configFor
	// Our entries must not count against the capacity. CertMagic treats the cache as full at 90%, so each
	// entry adds 10/9.
	g.options.Capacity = max(g.running.Capacity, g.latest.Capacity) + int(g.mounted.Load()*10+8)/9
}

var errNoTLSApp = errors.New("the TLS app is still loading, or has failed to")

func (g *maintenanceGuard) configFor(cert certmagic.Certificate) (config *certmagic.Config, err error) {
	g.refresh()
	g.mu.Lock()
	ask := g.running.GetConfigForCert
	// The guard may have been created after the active config loaded, and then g.running is empty.
	if ask == nil && activeTLSApp() != nil {
		ask = g.latest.GetConfigForCert
	}
	g.mu.Unlock()
	if ask == nil {
		return nil, errNoTLSApp
	}
	defer func() {
		if recover() != nil {
			err = errNoTLSApp
		}
	}()
	return ask(cert)
}

func activeTLSApp() *caddytls.TLS {
	module, _ := caddy.ActiveContext().AppIfConfigured("tls")
	app, _ := module.(*caddytls.TLS)
	return app
}

// ActiveConfigID changes whenever a load succeeds. It is nil while no config runs.
func ActiveConfigID() <-chan struct{} {
	if ctx := caddy.ActiveContext(); ctx.Context != nil {
		return ctx.Done()
	}
	return nil
}

// GuardMaintenance takes over the options that a load has set. Caddy has no hook
// at that moment, so it is called whenever the plugin gets control.
func GuardMaintenance() {
	if c := lastCache.Load(); c != nil {
		c.guard.refresh()
	}
}

// ActiveCache returns the cache of the running config, or nil.
func ActiveCache() (c *Cache) {
	if app := activeTLSApp(); app != nil {
		c, _ = cacheOf(app, nil) // an error is left to the loader, which a config may not have
	}
	return c
}

// GuardLoad is called at the start of a load. It learns the options of the running
// config, and puts its callback back if the load fails.
func GuardLoad(ctx context.Context) {
	if ActiveCache() != nil {
		context.AfterFunc(ctx, panics.Logged(GuardMaintenance))
	}
}
