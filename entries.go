package certmount

import (
	"strconv"
	"sync"

	"github.com/caddyserver/certmagic"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
	"github.com/certmount/caddy-certmount/internal/mount"
)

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
