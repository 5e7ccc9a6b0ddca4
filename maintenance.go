package certmount

import (
	"errors"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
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
	*cacheFields

	guardMu sync.Mutex
	active  <-chan struct{} // identifies the config that running belongs to
	// running and latest are the options of the active config and of the last load.
	running, latest certmagic.CacheOptions
}

// activeConfigID changes whenever a load succeeds. It is nil while no config runs.
func activeConfigID() <-chan struct{} {
	if ctx := caddy.ActiveContext(); ctx.Context != nil {
		return ctx.Done()
	}
	return nil
}

// refresh takes over the options that a load has set, if any. It returns the
// logger of the last load's options, which is new for each load.
func (g *maintenanceGuard) refresh() *zap.Logger {
	g.guardMu.Lock()
	defer g.guardMu.Unlock()
	g.optionsMu.Lock()
	defer g.optionsMu.Unlock()
	if g.options.Logger != g.latest.Logger {
		g.latest = *g.options
	}
	if active := activeConfigID(); active != g.active {
		g.active, g.running = active, g.latest
	}
	g.options.GetConfigForCert = g.configFor
	g.options.Capacity = max(g.running.Capacity, g.latest.Capacity)
	return g.latest.Logger
}

var errNoTLSApp = errors.New("the TLS app is still loading, or has failed to")

func (g *maintenanceGuard) configFor(cert certmagic.Certificate) (config *certmagic.Config, err error) {
	g.refresh()
	g.guardMu.Lock()
	ask := g.running.GetConfigForCert
	if ask == nil && g.active != nil { // the guard is younger than the active config
		ask = g.latest.GetConfigForCert
	}
	g.guardMu.Unlock()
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

// awaitLoad takes over the options of a load that is just beginning. Caddy has
// no hook at the moment that it sets them, so the cache stays locked until
// then, which is usually within a millisecond.
func (g *maintenanceGuard) awaitLoad(ctx caddy.Context) {
	before, unlock := g.refresh(), func() {}
	if g.tryLock(maxLoadPause) {
		unlock = sync.OnceFunc(g.mu.Unlock)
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
