package certmount

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/staple"
)

// A cache is one config's share of CertMagic's certificate cache.
//
// CertMagic files an entry under the hash of its chain. So two users of one
// chain share an entry, and Caddy evicts by hash whenever a config ends, even
// one that failed to load. Our entries are filed under keys of their own, which
// nothing else can share or evict, and are swapped under the cache's own lock.
type cache struct {
	cacheFields
	logger *zap.Logger
	// blank has the hash that all our entries give, by which Caddy knows them
	// as loaded. It is the key of none.
	blank   certmagic.Certificate
	serial  atomic.Uint64
	own     certmagic.CacheOptions // as this config set them
	stapler *staple.Queue          // nil if stapling is off

	warnedOfCapacity bool // guarded by mu
}

// configCatcher is an issuer that only learns its config, which is the one way
// to Caddy's cache.
type configCatcher struct {
	certmagic.Issuer
	config *certmagic.Config
}

func (c *configCatcher) SetConfig(config *certmagic.Config) { c.config = config }

// guard belongs to Caddy's present cache, which outlives configs.
var guard atomic.Pointer[maintenanceGuard]

// guardCache finds the cache of a TLS app, and guards its maintenance.
func guardCache(app *caddytls.TLS, loading bool) (*cacheFields, error) {
	catcher, fields := new(configCatcher), new(cacheFields)
	if err := (&caddytls.AutomationPolicy{Issuers: []certmagic.Issuer{catcher}}).Provision(app); err != nil {
		return nil, fmt.Errorf("reaching the certificate cache: %w", err)
	}
	if catcher.config == nil {
		return nil, errors.New("this release of Caddy is not supported: it gives issuers no config; upgrade certmount")
	}
	if err := fields.bind(app, catcher.config); err != nil {
		return nil, err
	}
	if g := guard.Load(); g == nil || g.mu != fields.mu {
		g = &maintenanceGuard{cacheFields: fields}
		if loading {
			g.active = activeConfigID()
		}
		guard.Store(g)
	}
	guard.Load().refresh()
	return fields, nil
}

// tryLock never queues for the lock, since a queued writer blocks every handshake.
func (f *cacheFields) tryLock(patience time.Duration) bool {
	for deadline := time.Now().Add(patience); !f.mu.TryLock(); time.Sleep(50 * time.Microsecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// openCache must be called while the TLS app is being provisioned.
func openCache(ctx caddy.Context, logger *zap.Logger) (*cache, error) {
	module, err := ctx.App("tls")
	if err != nil {
		return nil, err
	}
	app := module.(*caddytls.TLS)
	fields, err := guardCache(app, true)
	if err != nil {
		return nil, err
	}
	c := &cache{cacheFields: *fields, logger: logger}
	if err := setHash(&c.blank, "certmount:"+rand.Text()); err != nil {
		return nil, err
	}
	(*c.loaded)[c.blank.Hash()] = ""
	c.optionsMu.RLock()
	c.own = *c.options
	c.optionsMu.RUnlock()
	if !app.DisableOCSPStapling {
		c.stapler = staple.NewQueue(ctx, ctx.Storage(), logger)
	}
	return c, nil
}

func (c *cache) start() {
	if c.stapler != nil {
		c.stapler.Start()
	}
}

// A shelf holds the entries of one configured path: one for each directory.
type shelf struct {
	cache *cache
	tags  []string
	keys  map[string]string // by path; guarded by the cache's lock
}

func (c *cache) shelf(tags []string) *shelf {
	return &shelf{cache: c, tags: tags, keys: make(map[string]string, 1)}
}

// put swaps the entry of a directory for a pair, or with nil for none. No
// handshake sees both entries, or neither.
func (s *shelf) put(path string, pair *certfile.Pair) {
	c := s.cache
	if pair == nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.swap(s.keys[path], "", certmagic.Certificate{})
		delete(s.keys, path)
		return
	}

	entry, key := c.blank, c.blank.Hash()+":"+strconv.FormatUint(c.serial.Add(1), 36)
	entry.Certificate, entry.Names, entry.Tags = pair.TLS, certfile.Names(pair.Leaf()), s.tags
	wantsStaple := c.stapler != nil && len(pair.Leaf().OCSPServer) > 0
	c.mu.Lock()
	if wantsStaple {
		entry.OCSPStaple = c.stapleOfTwin(entry)
	}
	c.swap(s.keys[path], key, entry)
	s.keys[path] = key
	size := len(*c.entries)
	crowded := !c.warnedOfCapacity && c.own.Capacity > 0 && size >= c.own.Capacity-c.own.Capacity/10
	c.warnedOfCapacity = c.warnedOfCapacity || crowded
	c.mu.Unlock()

	if crowded {
		c.logger.Warn("the certificate cache is nearly full; mounts are never evicted, but managed certificates will be: raise apps.tls.cache.capacity",
			zap.Int("entries", size), zap.Int("capacity", c.own.Capacity))
	}
	if wantsStaple {
		c.stapler.Add(staple.Job{
			Certificate: pair.TLS,
			Wanted:      func() bool { return c.has(key) },
			Done:        func(stapled certmagic.Certificate) { c.attach(key, stapled) },
		})
	}
}

func (s *shelf) clear() {
	c := s.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, key := range s.keys {
		c.swap(key, "", certmagic.Certificate{})
	}
	clear(s.keys)
}

// swap replaces the entry under oldKey; either key may be empty. The new entry
// takes the old one's place among those for a name, since the first that fits
// is served. The caller holds the lock.
func (c *cache) swap(oldKey, key string, entry certmagic.Certificate) {
	entries, index := *c.entries, *c.index
	for _, name := range entry.Names {
		if i := slices.Index(index[name], oldKey); i >= 0 {
			index[name][i] = key
		} else {
			index[name] = append(index[name], key)
		}
	}
	for _, name := range entries[oldKey].Names {
		if i := slices.Index(index[name], oldKey); i >= 0 {
			index[name] = slices.Delete(index[name], i, i+1)
		}
		if len(index[name]) == 0 {
			delete(index, name)
		}
	}
	delete(entries, oldKey)
	if key != "" {
		entries[key] = entry
	}
}

// stapleOfTwin carries a staple over a config reload. The caller holds the lock.
func (c *cache) stapleOfTwin(entry certmagic.Certificate) []byte {
	for _, key := range (*c.index)[entry.Names[0]] {
		if twin := (*c.entries)[key]; twin.OCSPStaple != nil && bytes.Equal(twin.Leaf.Raw, entry.Leaf.Raw) {
			return twin.OCSPStaple
		}
	}
	return nil
}

func (c *cache) has(key string) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	_, ok := (*c.entries)[key]
	return ok
}

// attach takes over a stapled copy whole, so that CertMagic's maintenance
// knows when to refresh the staple.
func (c *cache) attach(key string, stapled certmagic.Certificate) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if entry, ok := (*c.entries)[key]; ok && setHash(&stapled, entry.Hash()) == nil {
		stapled.Names, stapled.Tags = entry.Names, entry.Tags
		(*c.entries)[key] = stapled
	}
}
