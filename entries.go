package certmount

import (
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/certmagic"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// cacheEntries keeps one entry in the cache for each mount of a configured path.
// Configs share it, so a reload does no work for a path that stays.
type cacheEntries struct {
	cache *cache
	// blank is the template of the entries. It has the path's tags, and a hash by
	// which a config knows them as loaded. No entry is filed under that hash.
	blank       certmagic.Certificate
	users       atomic.Int32
	unsubscribe func()

	closing sync.RWMutex // held for reading by each put
	closed  bool
	mu      sync.Mutex
	slots   map[*mount.Pair]slot
}

// newEntries puts what the pairs serve into the cache, and keeps it up to date.
// Even with a fault it returns entries, which must be released.
func newEntries(c *cache, from pairs, tags []string) (*cacheEntries, *fault.Fault) {
	e := &cacheEntries{cache: c, blank: newBlank(), slots: make(map[*mount.Pair]slot)}
	e.blank.Tags = tags
	e.users.Store(1)
	var f *fault.Fault
	e.unsubscribe, f = from.Subscribe(e.put)
	return e, f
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
		entry.Certificate, entry.Names = *served.Certificate(), served.Names()
		// The key is new each time, or CertMagic could attach the old pair's staple.
		next = slot{"certmount:" + strconv.FormatUint(e.cache.serial.Add(1), 36), entry.Names}
	}
	e.mu.Lock()
	old := e.slots[m]
	e.mu.Unlock()
	if !e.cache.swap(old, next, &entry) {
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

// release takes the entries out of the cache when their last config has ended.
func (e *cacheEntries) release() {
	if e.users.Add(-1) > 0 {
		return
	}
	e.unsubscribe()
	e.closing.Lock()
	defer e.closing.Unlock()
	for _, old := range e.slots {
		e.cache.swap(old, slot{}, nil)
	}
	e.cache.count(-len(e.slots))
	e.closed, e.slots = true, nil
}
