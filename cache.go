package certmount

import (
	"crypto/rand"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
	"github.com/certmount/caddy-certmount/internal/mount"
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

// newBlank returns the template of one config's entries. They all give its hash,
// by which Caddy knows them as loaded and keeps automatic HTTPS away from their
// names. No entry is filed under that hash.
func newBlank(app *caddytls.TLS) (blank certmagic.Certificate, err error) {
	hash := "certmount:" + rand.Text()
	return blank, errors.Join(setHash(&blank, hash), markLoaded(app, hash))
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
func (c *cache) swap(old, next slot, entry certmagic.Certificate) bool {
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
func (c *cache) swapStep(old, next slot, entry certmagic.Certificate, from, to int) {
	entries, index := *c.entries, *c.index
	if from == 0 && next.key != "" {
		entries[next.key] = entry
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

// cacheEntries keeps one entry for each mount of a configured path.
type cacheEntries struct {
	cache *cache
	blank certmagic.Certificate // with the path's tags

	closing sync.RWMutex // held for reading by each put
	closed  bool
	mu      sync.Mutex
	slots   map[*mount.Pair]slot
}

// put is a mount.Subscriber.
func (e *cacheEntries) put(m *mount.Pair, served *mount.Served) *fault.Fault {
	e.closing.RLock()
	defer e.closing.RUnlock()
	if e.closed {
		return nil
	}
	entry, next := e.blank, slot{}
	if served != nil {
		entry.Certificate, entry.Names = *served.Certificate(), certfile.Names(served.Pair.Leaf())
		// The key is new each time, or CertMagic could attach the old pair's staple.
		next = slot{"certmount:" + strconv.FormatUint(e.cache.serial.Add(1), 36), entry.Names}
	}
	e.mu.Lock()
	old := e.slots[m]
	e.mu.Unlock()
	if !e.cache.swap(old, next, entry) {
		return errCacheLocked
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	before := len(e.slots)
	if e.slots[m] = next; served == nil {
		delete(e.slots, m)
	}
	e.cache.count(len(e.slots) - before)
	return nil
}

func (e *cacheEntries) close() {
	e.closing.Lock()
	defer e.closing.Unlock()
	for _, old := range e.slots {
		e.cache.swap(old, slot{}, e.blank)
	}
	e.cache.count(-len(e.slots))
	e.closed, e.slots = true, nil
}
