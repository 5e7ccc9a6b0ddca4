// Package scope follows the life of one Caddy config: its start, its stop, and the logs and events
// of its mounts.
//
// Caddy provisions a new config while the old one still runs, and the load may yet fail. A config
// is "committed" once it is known to be the one that Caddy runs. Start with [Of] and
// [CommitActiveConfig].
package scope

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/mount/store"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// mounts holds the running mounts of the process.
var mounts = registry.New(watch.NewHub(reportLostEvents))

// configs has the configs that use this plugin. Each config has its own events
// app, which therefore identifies it.
var configs = struct {
	sync.Mutex
	byApp map[*caddyevents.App]*Config
}{byApp: make(map[*caddyevents.App]*Config)}

// A Config is what this plugin's modules share within one Caddy config.
type Config struct {
	*registry.Scope
	Events *caddyevents.App
	Logger *zap.Logger
	Keeper *store.Keeper
	// Running is canceled when the config stops or fails to load.
	Running context.Context
	// First is set if no config was running when this config began to load.
	First bool

	onCommit []func() // guarded by the lock of configs
	stop     context.CancelFunc
	work     sync.WaitGroup
	values   sync.Map // by type
}

// Value returns the config's single value of type T, which starts as the zero value. For a nil
// config it returns a new zero value.
func Value[T any](c *Config) *T {
	if c == nil {
		return new(T)
	}
	value, ok := c.values.Load(reflect.TypeFor[T]())
	if !ok {
		value, _ = c.values.LoadOrStore(reflect.TypeFor[T](), new(T))
	}
	return value.(*T)
}

// Of returns the config that a module is being provisioned in.
func Of(ctx caddy.Context) (*Config, error) {
	app, err := ctx.App("events")
	if err != nil {
		return nil, err
	}
	events := app.(*caddyevents.App)
	configs.Lock()
	defer configs.Unlock()
	if c := configs.byApp[events]; c != nil {
		return c, nil
	}

	c := &Config{Events: events, Logger: ctx.Logger(logName{}), First: private.ActiveConfigID() == nil}
	c.Scope = mounts.NewScope(c.First)
	c.Running, c.stop = context.WithCancel(ctx)
	if err := errors.Join(events.On("started", c), events.On("stopping", c)); err != nil {
		return nil, fmt.Errorf("joining the config: %w", err)
	}
	configs.byApp[events] = c
	storage := ctx.Storage()
	if inspected != nil {
		storage, c.Lenient = inspected, true
	}
	c.Keeper = store.NewKeeper(storage, func(path string, err error) {
		c.Warn("storage", zap.String("path", fault.Printable(path)), zap.Error(err))
	})
	c.Keeper.AtProcessStart = c.First && inspected == nil
	c.AfterCommit(func(running context.Context) { c.Keeper.Run(running, caddy.Exiting) })
	// Without an admin endpoint, the plugin is not told when a config without mounts is loaded. So
	// guard the cache's maintenance on a timer as well.
	c.AfterCommit(func(running context.Context) {
		for store.Sleep(running, time.Second) {
			private.GuardMaintenance()
		}
	})
	context.AfterFunc(ctx, func() {
		configs.Lock()
		defer configs.Unlock()
		delete(configs.byApp, events)
	})
	return c, nil
}

// Handle receives the config's "started" and "stopping" events.
func (c *Config) Handle(_ context.Context, event caddy.Event) error {
	if event.Name() == "stopping" {
		CommitActiveConfig()
		// Caddy cleans up the storage module next, so all work that uses storage must end first.
		c.stop()
		c.work.Wait()
		return nil
	}
	// A load can still fail after "started", and Caddy has no later signal. So poll until this
	// config is the active one.
	panics.Go(func() {
		for CommitActiveConfig() != c && store.Sleep(c.Running, time.Millisecond) {
			continue
		}
	})
	return nil
}

// CommitActiveConfig commits the config that Caddy is running, and returns it. It returns nil if
// that config has no mounts.
func CommitActiveConfig() *Config {
	configs.Lock()
	defer configs.Unlock()
	ctx := caddy.ActiveContext()
	if ctx.Context == nil { // Caddy is starting or stopping
		return nil
	}
	c := configs.byApp[eventsOf(ctx)]
	if c == nil {
		mounts.Commit(nil)
	} else {
		for _, f := range c.onCommit {
			_ = panics.Catch(f)
		}
		c.onCommit = nil
		mounts.Commit(c.Scope)
	}
	private.GuardMaintenance()
	return c
}

// eventsOf returns the events app of a config that has started, or nil.
func eventsOf(ctx caddy.Context) *caddyevents.App {
	module, _ := ctx.AppIfConfigured("events")
	app, _ := module.(*caddyevents.App)
	return app
}

// awaitCommit waits for the config's load to end, and reports whether it succeeded.
func (c *Config) awaitCommit() bool {
	select {
	case <-c.Committed():
	case <-c.Running.Done():
	}
	return c.IsCommitted()
}

// OnCommit runs f if the load succeeds, before anyone is shown the config's mounts.
func (c *Config) OnCommit(f func()) {
	configs.Lock()
	defer configs.Unlock()
	c.onCommit = append(c.onCommit, f)
}

// AfterCommit runs work in the background if the load succeeds. When the config stops, it cancels
// the context of work, and waits for work to return.
func (c *Config) AfterCommit(work func(context.Context)) {
	c.work.Go(func() {
		if c.awaitCommit() {
			_ = panics.Catch(func() { work(c.Running) })
		}
	})
}

// Warn logs a warning. During a reload, the warning is logged only if the load succeeds.
func (c *Config) Warn(message string, fields ...zap.Field) {
	if c.First || c.IsCommitted() {
		c.Logger.Warn(message, fields...)
	} else {
		c.AfterCommit(func(context.Context) { c.Logger.Warn(message, fields...) })
	}
}

// Successor returns the config that keeps running when c is cleaned up: the next config, or the
// previous config if c failed to load. It returns nil if that config has no mounts.
func (c *Config) Successor() *Config {
	if active := CommitActiveConfig(); active != c {
		return active
	}
	return nil
}

// Sources returns the sources of the active config.
func Sources() []registry.Source { return mounts.Sources() }

// Table returns the process's table of the names that server mounts serve.
func Table() *mount.Table { return &mounts.Table }
