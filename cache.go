package certmount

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

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

const (
	// lockTimeout is how long a swap tries for CertMagic's lock.
	lockTimeout = time.Second
	// namesPerStep bounds the work under that lock, which handshakes wait for.
	namesPerStep = 256
)

var errCacheLocked = fault.New(fault.CacheLocked, "", "Caddy's certificate cache stays locked, so the new pair cannot be served yet").
	Fix("check that Caddy's storage answers, and restart Caddy if this lasts")

// sharedCache is Caddy's present cache, which outlives configs.
var sharedCache atomic.Pointer[cache]

// A cache writes to CertMagic's certificate cache.
//
// CertMagic files an entry under the hash of its chain. So two users of one
// chain share an entry, and Caddy evicts by hash whenever a config ends, even
// one that failed to load. Our entries have keys of their own, which nothing
// else can share or evict.
type cache struct {
	cacheFields
	guard  maintenanceGuard
	serial atomic.Uint64
	tested bool // loads are serial, and only they use it

	writeMu sync.Mutex
	// backlog has the steps that could not get the lock, and must not be dropped.
	backlog []func()
	stuck   bool // the last try for the lock timed out
}

// configCatcher is an issuer that only learns its config, which is the one way
// to Caddy's cache.
type configCatcher struct {
	certmagic.Issuer
	config *certmagic.Config
}

func (c *configCatcher) SetConfig(config *certmagic.Config) { c.config = config }

// openCache returns the cache of a TLS app that is either running or loading.
func openCache(app *caddytls.TLS, loading bool) (*cache, error) {
	catcher, c := new(configCatcher), new(cache)
	if err := (&caddytls.AutomationPolicy{Issuers: []certmagic.Issuer{catcher}}).Provision(app); err != nil {
		return nil, fmt.Errorf("reaching the certificate cache: %w", err)
	}
	if catcher.config == nil {
		return nil, errUnsupported("it gives issuers no config")
	}
	if err := c.bind(catcher.config); err != nil {
		return nil, err
	}
	if known := sharedCache.Load(); known != nil && known.Cache == c.Cache {
		c = known
	} else {
		if c.guard.cache = &c.cacheFields; loading {
			c.guard.active = activeConfigID()
		}
		sharedCache.Store(c)
	}
	c.guard.refresh()
	return c, nil
}

// freshForever keeps CertMagic from asking a responder about our entries. It would
// post to the certificate's URL, with no timeout, on the goroutine that also renews.
var freshForever = &ocsp.Response{Status: ocsp.Good, ThisUpdate: time.Now(), NextUpdate: time.Now().AddDate(200, 0, 0)}

// newBlank returns an entry with a hash that is its own.
func newBlank() (blank certmagic.Certificate) {
	_ = errors.Join(setHash(&blank, "certmount:"+rand.Text()), setOCSP(&blank, freshForever)) // selfTest has checked the fields
	return blank
}

// selfTest proves through public functions that the private fields still mean
// what this file takes them for. A field can keep its type and change its meaning.
func (c *cache) selfTest(app *caddytls.TLS) error {
	if c.tested {
		return nil
	}
	const name = "self-test.certmount.invalid"
	var entry certmagic.Certificate
	if err := errors.Join(setHash(&entry, name), setOCSP(&entry, nil), markLoaded(app, name)); err != nil {
		return err
	}
	found := func() bool {
		return slices.ContainsFunc(c.AllMatchingCertificates(name), func(cert certmagic.Certificate) bool { return cert.Leaf == entry.Leaf })
	}
	// The leaf counts as expired, so maintenance passes over it.
	entry.Names, entry.Leaf = []string{name}, &x509.Certificate{SerialNumber: new(big.Int)}
	test := slot{"certmount:" + name, entry.Names}
	if !c.swap(slot{}, test, &entry) {
		return errors.New(errCacheLocked.Message("load_mounts"))
	}
	added := found() && app.HasCertificateForSubject(name)
	if c.swap(test, slot{}, nil); !added {
		return errUnsupported("it does not find a certificate that was put in its cache")
	}
	if found() {
		return errUnsupported("it still finds a certificate that was taken out of its cache")
	}
	c.tested = true
	return nil
}

// leaves returns the certificates that have exactly this name, in the order in
// which CertMagic tries them. It returns none rather than wait for the lock.
func (c *cache) leaves(name string) (leaves []*x509.Certificate) {
	if !c.mu.TryRLock() {
		return nil
	}
	defer c.mu.RUnlock()
	for _, key := range (*c.index)[name] {
		leaves = append(leaves, (*c.entries)[key].Leaf)
	}
	return leaves
}

// tryLock never queues for the lock, since a queued writer blocks every handshake.
func (f *cacheFields) tryLock(timeout time.Duration) bool {
	for start := time.Now(); !f.mu.TryLock(); {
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

// write runs a step under CertMagic's lock, and reports whether it could. If it
// could not and the step is required, it is run as soon as the lock can be had.
func (c *cache) write(step func(), required bool) bool {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	timeout := lockTimeout
	if c.stuck {
		timeout = time.Millisecond
	}
	if c.stuck = !c.tryLock(timeout); c.stuck {
		if required {
			if c.backlog = append(c.backlog, step); len(c.backlog) == 1 {
				go c.clearBacklog()
			}
		}
		return false
	}
	defer c.mu.Unlock()
	for _, earlier := range c.backlog {
		earlier()
	}
	c.backlog = nil
	step()
	return true
}

func (c *cache) clearBacklog() {
	for !c.write(func() {}, false) {
		time.Sleep(lockTimeout)
	}
}

func (c *cache) count(entries int) {
	if entries != 0 {
		c.guard.mounted.Add(int64(entries))
		c.guard.refresh()
	}
}

// A slot is where an entry is filed. The zero slot stands for no entry.
type slot struct {
	key   string
	names []string
}

// swap replaces one entry by another. For each name, a handshake sees either the
// old or the new one. It changes nothing and returns false if it cannot begin.
func (c *cache) swap(old, next slot, entry *certmagic.Certificate) bool {
	total := len(next.names) + len(old.names)
	for from := 0; from < total; from += namesPerStep {
		begun := from > 0 || next.key == ""
		if !c.write(func() { c.swapStep(old, next, entry, from, min(from+namesPerStep, total)) }, begun) && !begun {
			return false
		}
	}
	return true
}

// swapStep handles a range of the new entry's names followed by the old one's.
func (c *cache) swapStep(old, next slot, entry *certmagic.Certificate, from, to int) {
	entries, index := *c.entries, *c.index
	if from == 0 && next.key != "" {
		entries[next.key] = *entry
	}
	for i := from; i < to; i++ {
		if i >= len(next.names) {
			name := old.names[i-len(next.names)]
			if index[name] = slices.DeleteFunc(index[name], func(key string) bool { return key == old.key }); len(index[name]) == 0 {
				delete(index, name)
			}
			continue
		}
		// The first entry that fits is served, so the new one takes the old one's place.
		name := next.names[i]
		if at := slices.Index(index[name], old.key); at >= 0 {
			index[name][at] = next.key
		} else {
			index[name] = append(index[name], next.key)
		}
	}
	if to == len(next.names)+len(old.names) {
		delete(entries, old.key)
	}
}
