package certmount

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/status"
)

// mounts holds the running mounts of the process.
var mounts = registry.New(watch.NewHub(reportLostEvents))

// scopes has the configs that use this plugin. Each config has its own events
// app, which therefore identifies it.
var scopes = struct {
	sync.Mutex
	byApp map[*caddyevents.App]*scope
}{byApp: make(map[*caddyevents.App]*scope)}

// A scope is what this plugin's modules share within one Caddy config.
type scope struct {
	*registry.Scope
	events *caddyevents.App
	logger *zap.Logger
	// first is set if no config ran before, so that there is none to disturb.
	first bool

	// sites is nil without a Loader. It changes only while the config is loading.
	sites *siteIndex

	// running ends when the config stops or fails to load.
	running context.Context
	stop    context.CancelFunc
	work    sync.WaitGroup
}

// scopeOf returns the scope of the config that a module is being provisioned in.
func scopeOf(ctx caddy.Context) (*scope, error) {
	app, err := ctx.App("events")
	if err != nil {
		return nil, err
	}
	events := app.(*caddyevents.App)
	scopes.Lock()
	defer scopes.Unlock()
	if s := scopes.byApp[events]; s != nil {
		return s, nil
	}

	s := &scope{events: events, logger: ctx.Logger(logName{}), first: activeConfigID() == nil}
	s.Scope = mounts.NewScope(s.first)
	s.running, s.stop = context.WithCancel(ctx)
	if err := errors.Join(events.On("started", s), events.On("stopping", s), registerMetrics(ctx)); err != nil {
		return nil, fmt.Errorf("joining the config: %w", err)
	}
	scopes.byApp[events] = s
	context.AfterFunc(ctx, func() {
		scopes.Lock()
		defer scopes.Unlock()
		delete(scopes.byApp, events)
	})
	return s, nil
}

// Handle follows the config's start and stop.
func (s *scope) Handle(_ context.Context, event caddy.Event) error {
	if event.Name() == "stopping" {
		activeScope()
		// Caddy cleans the storage module up next, so its users must have ended.
		s.stop()
		s.work.Wait()
		return nil
	}
	// A load can still fail after "started", and Caddy has no later signal.
	go func() {
		for activeScope() != s && sleep(s.running, time.Millisecond) {
			continue
		}
	}()
	return nil
}

// activeScope commits the config that Caddy is running. It returns its scope, or
// nil if it has no mounts.
func activeScope() *scope {
	scopes.Lock()
	defer scopes.Unlock()
	ctx := caddy.ActiveContext()
	if ctx.Context == nil { // Caddy is starting or stopping
		return nil
	}
	s := scopes.byApp[eventsOf(ctx)]
	if s == nil {
		mounts.Commit(nil)
	} else {
		mounts.Commit(s.Scope)
	}
	if cache := sharedCache.Load(); cache != nil {
		cache.guard.refresh()
	}
	return s
}

// eventsOf returns the events app of a config that has started, or nil.
func eventsOf(ctx caddy.Context) *caddyevents.App {
	module, _ := ctx.AppIfConfigured("events")
	app, _ := module.(*caddyevents.App)
	return app
}

// activeConfigID changes whenever a load succeeds. It is nil while no config runs.
func activeConfigID() <-chan struct{} {
	if ctx := caddy.ActiveContext(); ctx.Context != nil {
		return ctx.Done()
	}
	return nil
}

// activeStatuses is the one value that the admin API and the metrics render.
func activeStatuses() []status.Status {
	s := activeScope()
	return s.withSiteWarnings(registry.Statuses(mounts.Sources()...))
}

// probeStatuses leaves out the healthy mounts of globs, and does no work for them.
func probeStatuses() []status.Status {
	s := activeScope()
	return s.withSiteWarnings(registry.Probe(mounts.Sources()...))
}

// awaitCommit reports whether the load succeeds.
func (s *scope) awaitCommit() bool {
	select {
	case <-s.Committed():
	case <-s.running.Done():
	}
	return s.IsCommitted()
}

// afterCommit runs work in the background if the load succeeds. The config's
// stop ends its context and waits for it.
func (s *scope) afterCommit(work func(context.Context)) {
	s.work.Go(func() {
		if s.awaitCommit() {
			work(s.running)
		}
	})
}

// warn logs nothing for a reload that fails.
func (s *scope) warn(message string, fields ...zap.Field) {
	if s.first || s.IsCommitted() {
		s.logger.Warn(message, fields...)
	} else {
		s.afterCommit(func(context.Context) { s.logger.Warn(message, fields...) })
	}
}

// sleep reports whether ctx is still live after d.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Interface guard
var _ caddyevents.Handler = (*scope)(nil)
