package private

import (
	"crypto/rand"
	"crypto/x509"
	"errors"
	"fmt"
	"math/big"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"
	"golang.org/x/crypto/ocsp"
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

	guard  maintenanceGuard
	tested bool // loads are serial, and only they use it
}

// configCatcher is an issuer that only learns its config, which is the one way
// to Caddy's cache.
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

// cacheOf takes the active config as known if its options have been replaced.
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

// freshForever keeps CertMagic from asking a responder about our entries. It would
// post to the certificate's URL, with no timeout, on the goroutine that also renews.
var freshForever = &ocsp.Response{Status: ocsp.Good, ThisUpdate: time.Now(), NextUpdate: time.Now().AddDate(200, 0, 0)}

// NewEntryTemplate returns an entry with a hash that is its own.
func NewEntryTemplate() (entry certmagic.Certificate, err error) {
	hash, hashErr := field[string](&entry, "hash")
	response, responseErr := field[*ocsp.Response](&entry, "ocsp")
	if err := errors.Join(hashErr, responseErr); err != nil {
		return entry, err
	}
	*hash, *response = "certmount:"+rand.Text(), freshForever
	return entry, nil
}

// selfTest proves through public functions that the private fields still mean
// what this file takes them for. A field can keep its type and change its meaning.
func (c *Cache) selfTest(app *caddytls.TLS) error {
	if c.tested {
		return nil
	}
	const name = "self-test.certmount.invalid"
	entry, err := NewEntryTemplate()
	if err := errors.Join(err, MarkLoaded(app, entry.Hash())); err != nil {
		return err
	}
	// The leaf counts as expired, so maintenance passes over it.
	entry.Leaf = &x509.Certificate{SerialNumber: new(big.Int)}
	found := func() bool {
		return slices.ContainsFunc(c.AllMatchingCertificates(name), func(cert certmagic.Certificate) bool { return cert.Leaf == entry.Leaf })
	}
	slot := Slot{entry.Hash(), []string{name}}
	if !c.Try(10*time.Second, c.Swap(Slot{}, slot, entry)...) {
		return errors.New("the certificate cache stays locked")
	}
	added := found() && app.HasCertificateForSubject(name)
	removed := c.Try(10*time.Second, c.Swap(slot, Slot{}, entry)...) && !found()
	switch {
	case !added:
		return errUnsupported("it does not find a certificate that was put in its cache")
	case !removed:
		return errUnsupported("it still finds a certificate that was taken out of its cache")
	}
	c.tested = true
	return nil
}

// Leaves returns the certificates that have exactly this name, in the order in
// which CertMagic tries them. It returns none rather than wait for the lock.
func (c *Cache) Leaves(name string) (leaves []*x509.Certificate) {
	if !c.mu.TryRLock() {
		return nil
	}
	defer c.mu.RUnlock()
	for _, key := range (*c.index)[name] {
		leaves = append(leaves, (*c.entries)[key].Leaf)
	}
	return leaves
}

// Try runs steps under the cache's lock, and reports whether it got that in time.
// It never queues for the lock, since a queued writer blocks every handshake.
func (c *Cache) Try(timeout time.Duration, steps ...func()) bool {
	for start := time.Now(); !c.mu.TryLock(); {
		switch elapsed := time.Since(start); {
		case elapsed >= timeout:
			return false
		case elapsed < time.Millisecond:
			runtime.Gosched()
		default:
			time.Sleep(100 * time.Microsecond)
		}
	}
	defer c.mu.Unlock()
	for _, step := range steps {
		step()
	}
	return true
}

// A Slot is where an entry is filed. The zero slot stands for no entry.
type Slot struct {
	Key   string
	Names []string
}

// Swap returns the steps that replace one entry by another. Each is short, since
// handshakes wait for it, and for each name they see either the old or the new entry.
func (c *Cache) Swap(old, next Slot, entry certmagic.Certificate) (steps []func()) {
	const namesPerStep = 256
	entry.Names = next.Names
	for names := range slices.Chunk(next.Names, namesPerStep) {
		steps = append(steps, func() {
			(*c.entries)[next.Key] = entry
			for _, name := range names {
				// The first entry that fits is served, so the new one takes the old one's place.
				if at := slices.Index((*c.index)[name], old.Key); at >= 0 {
					(*c.index)[name][at] = next.Key
				} else {
					(*c.index)[name] = append((*c.index)[name], next.Key)
				}
			}
		})
	}
	for names := range slices.Chunk(old.Names, namesPerStep) {
		steps = append(steps, func() {
			for _, name := range names {
				(*c.index)[name] = slices.DeleteFunc((*c.index)[name], func(key string) bool { return key == old.Key })
				if len((*c.index)[name]) == 0 {
					delete(*c.index, name)
				}
			}
		})
	}
	return append(steps, func() { delete(*c.entries, old.Key) })
}

// SetMounted says how many entries are ours, and so do not count against the capacity.
func (c *Cache) SetMounted(entries int) {
	if c.guard.mounted.Swap(int64(entries)) != int64(entries) {
		c.guard.refresh()
	}
}
