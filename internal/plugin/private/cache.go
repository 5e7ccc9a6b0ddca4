package private

import (
	"crypto/tls"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"
)

const (
	keyPrefix = "certmount:"
	// readWait outlasts any writer that is making progress.
	readWait = 20 * time.Millisecond
)

// lastCache is Caddy's present cache, which outlives configs.
var lastCache atomic.Pointer[Cache]

// A Cache is CertMagic's certificate cache.
//
// CertMagic files an entry under the hash of its chain. So two users of one
// chain share an entry, and Caddy evicts by hash whenever a config ends, even
// one that failed to load. Our entries have keys of their own, which nothing
// else can share or evict.
type Cache struct {
	*certmagic.Cache
	mu      *sync.RWMutex
	entries *map[string]certmagic.Certificate
	index   *map[string][]string // from a name to the keys of its entries

	filed atomic.Int64 // our entries

	guard  maintenanceGuard
	tested bool // loads are serial, and only they use it
}

// configCatcher is a dummy issuer that records the CertMagic config that Caddy gives it. That config
// is the only way to reach Caddy's cache.
type configCatcher struct {
	certmagic.Issuer
	config *certmagic.Config
}

func (c *configCatcher) SetConfig(config *certmagic.Config) { c.config = config }

// OpenCache returns the cache of a TLS app that is loading.
func OpenCache(app *caddytls.TLS) (*Cache, error) {
	c, err := cacheOf(app, ActiveConfigID())
	if err != nil {
		return nil, err
	}
	return c, c.selfTest(app)
}

// cacheOf returns the cache that app uses. During a load, pass the ID of the running config as known.
// The cache's options then belong to the new config, so they must not be recorded as the running
// config's.
func cacheOf(app *caddytls.TLS, known <-chan struct{}) (*Cache, error) {
	catcher, c := new(configCatcher), new(Cache)
	if err := (&caddytls.AutomationPolicy{Issuers: []certmagic.Issuer{catcher}}).Provision(app); err != nil {
		return nil, fmt.Errorf("reaching the certificate cache: %w", err)
	}
	if catcher.config == nil {
		return nil, errUnsupported("it gives issuers no config")
	}
	if err := c.bind(catcher.config); err != nil {
		return nil, err
	}
	if last := lastCache.Load(); last != nil && last.Cache == c.Cache {
		c = last
	} else {
		c.guard.active = known
		lastCache.Store(c)
	}
	c.guard.refresh()
	return c, nil
}

func (c *Cache) bind(config *certmagic.Config) error {
	shared, err := field[*certmagic.Cache](config, "certCache")
	if err != nil {
		return err
	}
	c.Cache = *shared
	return errors.Join(
		bind(&c.mu, c.Cache, "mu"),
		bind(&c.entries, c.Cache, "cache"),
		bind(&c.index, c.Cache, "cacheIndex"),
		bind(&c.guard.optionsMu, c.Cache, "optionsMu"),
		bind(&c.guard.options, c.Cache, "options"),
	)
}

// selfTest proves through public functions that the private fields still mean
// what this file takes them for. A field can keep its type and change its meaning.
func (c *Cache) selfTest(app *caddytls.TLS) error {
	if c.tested {
		return nil
	}
	const name = "self-test.certmount.invalid"
	entrySet, err := c.NewEntrySet(app)
	if err != nil {
		return err
	}
	found := func() bool {
		return slices.ContainsFunc(c.AllMatchingCertificates(name), func(cert certmagic.Certificate) bool { return cert.Leaf == noLeaf })
	}
	if !c.Try(10*time.Second, entrySet.Replace(name, []EntrySpec{{}})) {
		return errors.New("the certificate cache stays locked")
	}
	added := found() && app.HasCertificateForSubject(name)
	removed := c.Try(10*time.Second, entrySet.Replace(name, nil)) && !found()
	switch {
	case !added:
		return errUnsupported("it does not find a certificate that was put in its cache")
	case !removed:
		return errUnsupported("it still finds a certificate that was taken out of its cache")
	}
	c.tested = true
	return nil
}

// An Entry is a certificate in the cache.
type Entry struct {
	tls.Certificate
	// Mounted is set if the certificate came from a mount.
	Mounted bool
}

// Entries returns the first few entries for exactly this name, in the order in which CertMagic tries
// them. It returns nothing if the cache stays locked for readWait.
func (c *Cache) Entries(name string) (entries []Entry) {
	if c == nil || !acquire(c.mu.TryRLock, readWait) {
		return nil
	}
	defer c.mu.RUnlock()
	keys := (*c.index)[name]
	for _, key := range keys[:min(len(keys), 16)] {
		// An entry that only reserves a name has no chain.
		if cert := (*c.entries)[key].Certificate; len(cert.Certificate) > 0 {
			entries = append(entries, Entry{cert, strings.HasPrefix(key, keyPrefix)})
		}
	}
	return entries
}

// HasOthers reports whether the cache has any certificate that is not ours.
func (c *Cache) HasOthers() bool {
	if !acquire(c.mu.TryRLock, readWait) {
		return true
	}
	defer c.mu.RUnlock()
	return int64(len(*c.entries)) > c.filed.Load()
}

// Try runs steps under the cache's write lock. It runs nothing and returns false if it cannot get the
// lock in time.
func (c *Cache) Try(timeout time.Duration, steps ...func()) bool {
	if !acquire(c.mu.TryLock, timeout) {
		return false
	}
	defer c.mu.Unlock()
	for _, step := range steps {
		step()
	}
	return true
}

// acquire calls try until it gets the lock or times out. It never queues for the lock, since a queued
// writer blocks every handshake.
func acquire(try func() bool, timeout time.Duration) bool {
	if try() {
		return true
	}
	for start := time.Now(); !try(); {
		switch elapsed := time.Since(start); {
		case elapsed >= timeout:
			return false
		case elapsed < time.Millisecond:
			runtime.Gosched()
		default:
			time.Sleep(100 * time.Microsecond)
		}
	}
	return true
}

// RefreshCapacity keeps our entries from counting against the cache's capacity.
func (c *Cache) RefreshCapacity() {
	if filed := c.filed.Load(); c.guard.mounted.Swap(filed) != filed {
		c.guard.refresh()
	}
}
