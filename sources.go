package certmount

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/certmount/caddy-certmount/internal/reload"
	"github.com/certmount/caddy-certmount/internal/watch"
)

// recheckTimeout is how long a config load waits for a running mount to look
// at its files. One that hangs must not block the load.
const recheckTimeout = 2 * time.Second

var (
	hub = watch.NewHub(reportLostEvents)
	// pool holds the running mounts and globs. They keep nothing of any config.
	pool = caddy.NewUsagePool()
)

// A sourceKey spells out all that makes a source behave as it does. A source
// never changes: other options make another, which takes over from it.
type sourceKey string

func keyOf[Options any](options Options) sourceKey { return sourceKey(fmt.Sprintf("%#v", options)) }

// A use is a config's one reference to a source, however many modules name it.
type use struct {
	ctx    caddy.Context // of the first such module, the origin of events
	open   func() (reload.Source, error)
	source reload.Source // nil until opened
}

type pooled struct{ reload.Source }

func (p pooled) Destruct() error {
	p.Close()
	return nil
}

// open returns the source for a key, and calls start if it is not running yet.
// start is given the active config's source of the same identity, or nil.
func open[S reload.Source](ctx caddy.Context, c *config, key, identity sourceKey, start func(env reload.Env, old S) (S, error)) (S, error) {
	active := activeConfig()
	configs.Lock()
	var old S
	if active != nil {
		old, _ = active.byIdentity[identity].(S)
	}
	u := c.uses[key]
	if u == nil {
		u = &use{ctx: ctx}
		u.open = sync.OnceValues(func() (reload.Source, error) {
			return loadOrStart(key, func(env reload.Env) (reload.Source, error) { return start(env, old) })
		})
		c.uses[key] = u
	}
	configs.Unlock()

	source, err := u.open()
	if err != nil {
		return *new(S), err
	}
	configs.Lock()
	defer configs.Unlock()
	u.source, c.byIdentity[identity] = source, source
	return source.(S), nil
}

func loadOrStart(key sourceKey, start func(reload.Env) (reload.Source, error)) (reload.Source, error) {
	value, running, err := pool.LoadOrNew(key, func() (caddy.Destructor, error) {
		source, err := start(reload.Env{Hub: hub, Report: func(change reload.Change) { report(key, change) }})
		return pooled{source}, err
	})
	if err != nil {
		return nil, err
	}
	source := value.(pooled).Source
	if running { // people expect a reload to pick up what is on disk
		checked := make(chan struct{})
		go func() {
			defer close(checked)
			source.Check("")
		}()
		select {
		case <-checked:
		case <-time.After(recheckTimeout):
		}
	}
	return source, nil
}

// started returns a source that has started, and closes one that has not.
func started[S interface {
	reload.Source
	Start() error
}](source S) (S, error) {
	err := source.Start()
	if err != nil {
		source.Close()
	}
	return source, err
}

// sources lists what the config, which may be nil, has opened.
func (c *config) sources() []reload.Source {
	if c == nil {
		return nil
	}
	configs.Lock()
	defer configs.Unlock()
	sources := make([]reload.Source, 0, len(c.uses))
	for _, u := range c.uses {
		if u.source != nil {
			sources = append(sources, u.source)
		}
	}
	return sources
}

var errNotFollowed = errors.New("the config of this connection was replaced, and no config follows its mount any more")

// servedNow returns what the active config serves from the mount with an
// identity. A connection can outlive its own config, and must not keep its trust.
func servedNow[T any](identity sourceKey) (*T, error) {
	active := activeConfig()
	if active == nil {
		return nil, errNotFollowed
	}
	configs.Lock()
	mount, ok := active.byIdentity[identity].(*reload.Mount[T])
	configs.Unlock()
	if !ok {
		return nil, errNotFollowed
	}
	value, _ := mount.Served()
	return value, nil
}

// statusesOf returns one status for each mount, in order.
func statusesOf(sources ...reload.Source) []reload.Status {
	var statuses []reload.Status
	for _, source := range sources {
		statuses = append(statuses, source.Statuses()...)
	}
	return reload.Fold(statuses, time.Now())
}

// releaseSources returns those that no other config uses, which are now closed.
func (c *config) releaseSources() (closed []reload.Source) {
	for key, u := range c.uses {
		if u.source == nil {
			continue
		}
		if last, _ := pool.Delete(key); last { // Destruct cannot fail
			closed = append(closed, u.source)
		}
	}
	return closed
}
