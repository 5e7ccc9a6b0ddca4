package certmount

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"
)

// maxLoadPause bounds how long the start of a config load keeps the cache locked.
const maxLoadPause = 250 * time.Millisecond

// A maintenanceGuard keeps CertMagic's maintenance away from a half-built TLS app.
//
// Each load points the cache's callback at the new TLS app before that app can
// answer, and leaves it there if the load fails. A maintenance pass then panics
// while it holds the cache's read lock, which blocks every later writer. The
// guard puts its own callback in place, which asks the app that is running.
type maintenanceGuard struct {
	cache   *cacheFields
	mounted atomic.Int64 // our entries in the cache

	mu     sync.Mutex
	active <-chan struct{} // identifies the config that running belongs to
	// running and latest are the options of the active config and of the last load.
	running, latest certmagic.CacheOptions
}

// refresh takes over the options that a load has set, if any. It returns the
// logger of the last load's options, which is new for each load.
func (g *maintenanceGuard) refresh() *zap.Logger {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.cache.optionsMu.Lock()
	defer g.cache.optionsMu.Unlock()
	if g.cache.options.Logger != g.latest.Logger {
		g.latest = *g.cache.options
	}
	if active := activeConfigID(); active != g.active {
		g.active, g.running = active, g.latest
	}
	g.cache.options.GetConfigForCert = g.configFor
	// Mounts must not count against the capacity, of which CertMagic takes nine
	// tenths for full.
	g.cache.options.Capacity = max(g.running.Capacity, g.latest.Capacity) + int(g.mounted.Load()*10+8)/9
	return g.latest.Logger
}

var errNoTLSApp = errors.New("the TLS app is still loading, or has failed to")

func (g *maintenanceGuard) configFor(cert certmagic.Certificate) (config *certmagic.Config, err error) {
	g.refresh()
	g.mu.Lock()
	ask := g.running.GetConfigForCert
	// The guard may be younger than the active config, and not know its app.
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

// guardLoad is called at the start of a load, unless that turns the admin endpoint off.
func guardLoad(ctx caddy.Context) {
	if app := activeTLSApp(); app != nil {
		// An error is left to the loader, which a config may not have.
		if cache, err := openCache(app, false); err == nil && activeScope() != nil {
			cache.guard.awaitLoad(ctx)
		}
	}
}

// watch stands in for guardLoad where there is no admin endpoint.
func (g *maintenanceGuard) watch(ctx context.Context) {
	for sleep(ctx, time.Second) {
		g.refresh()
	}
}

// awaitLoad takes over the options of a load that is just beginning. Caddy has
// no hook at the moment that it sets them, so the cache stays locked until
// then, which is usually within a millisecond.
func (g *maintenanceGuard) awaitLoad(ctx caddy.Context) {
	before, unlock := g.refresh(), func() {}
	if g.cache.tryLock(maxLoadPause) {
		unlock = sync.OnceFunc(g.cache.mu.Unlock)
	}
	go func() {
		defer unlock()
		deadline := time.Now().Add(maxLoadPause)
		for ended := false; g.refresh() == before && !ended; {
			time.Sleep(100 * time.Microsecond)
			if ended = ctx.Err() != nil || activeConfigID() == ctx.Done(); time.Now().After(deadline) {
				unlock()
			}
		}
	}()
}
