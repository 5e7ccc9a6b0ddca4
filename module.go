// Package certmount makes Caddy follow mounted certificate directories. New
// files are served within milliseconds and with no config reload; broken ones
// are reported, and the last good content stays.
//
//	example.com {
//		tls_mount /etc/tls
//	}
//
// [Loader] serves certificates. [Verifier] and [Handler] check clients against
// a mounted CA bundle, at each handshake and at each request. [Transport] does
// the same for upstreams, and presents a mounted client certificate to them.
//
// Each module opens its mounts through the config that it belongs to. Mounts
// are shared between configs, so the last good content outlives a reload.
package certmount

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/reload"
)

func init() {
	caddy.RegisterModule(Loader{})
	caddy.RegisterModule(Verifier{})
	caddy.RegisterModule(Handler{})
	caddy.RegisterModule(Transport{})
	caddy.RegisterModule(adminAPI{})
}

// configs are the live Caddy configs that have mounts, oldest first: the one
// that runs, and during a load its successor. The lock guards their fields too,
// and is never held while calling a mount.
var configs struct {
	sync.Mutex
	live []*config
}

// A config is what this plugin's modules share within one Caddy config.
type config struct {
	events *caddyevents.App // there is one for each config, so it identifies it
	logger *zap.Logger

	members int
	started bool
	onStart []func()
	onClose []func()

	uses       map[sourceKey]*use
	byIdentity map[sourceKey]reload.Source
	cache      *cache // nil without a Loader
}

// join returns the config of a module, which must leave it in Cleanup.
func join(ctx caddy.Context) (*config, error) {
	app, err := ctx.App("events")
	if err != nil {
		return nil, err
	}
	events := app.(*caddyevents.App)

	configs.Lock()
	defer configs.Unlock()
	for _, c := range configs.live {
		if c.events == events {
			c.members++
			return c, nil
		}
	}
	c := &config{
		events: events, logger: ctx.Logger(logName{}), members: 1,
		uses: make(map[sourceKey]*use), byIdentity: make(map[sourceKey]reload.Source),
	}
	if err := events.On("started", c); err != nil {
		return nil, fmt.Errorf("waiting for the config to start: %w", err)
	}
	if err := registerMetrics(ctx); err != nil {
		return nil, err
	}
	configs.live = append(configs.live, c)
	return c, nil
}

// Handle hears that the config has started, which one that fails to load or is
// only validated never does.
func (c *config) Handle(context.Context, caddy.Event) error {
	configs.Lock()
	c.started = true
	hooks := c.onStart
	c.onStart = nil
	configs.Unlock()
	for _, hook := range hooks {
		hook()
	}
	return nil
}

// afterStart and atClose add hooks while the config is being provisioned.
func (c *config) afterStart(hook func()) {
	configs.Lock()
	defer configs.Unlock()
	c.onStart = append(c.onStart, hook)
}

func (c *config) atClose(hook func()) {
	configs.Lock()
	defer configs.Unlock()
	c.onClose = append(c.onClose, hook)
}

// leave closes the config with its last module. It does nothing for a module
// that never joined.
func (c *config) leave() {
	if c == nil {
		return
	}
	configs.Lock()
	if c.members--; c.members > 0 {
		configs.Unlock()
		return
	}
	configs.live = slices.DeleteFunc(configs.live, func(other *config) bool { return other == c })
	configs.Unlock()

	for _, hook := range slices.Backward(c.onClose) {
		hook()
	}
	closed := c.releaseSources()
	if c.started {
		reportRemovals(closed)
	}
}

// activeConfig returns the config that is serving, or nil if that has no mounts.
func activeConfig() *config {
	configs.Lock()
	defer configs.Unlock()
	for _, c := range slices.Backward(configs.live) {
		if c.started {
			return c
		}
	}
	return nil
}

// activeStatuses is the one value that the admin API and the metrics render.
func activeStatuses() []reload.Status { return statusesOf(activeConfig().sources()...) }

// Interface guard
var _ caddyevents.Handler = (*config)(nil)
