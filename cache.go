package certmount

import (
	"context"
	"crypto/x509"
	"errors"
	"math/big"
	"slices"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/plugin/site"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

const (
	// inlineWait is how long a rotation tries for the cache's lock itself.
	inlineWait = 20 * time.Millisecond
	// lockedAfter is how long the cache may lag before that is a fault.
	lockedAfter = time.Second
)

// A feed keeps an entry in CertMagic's cache for each pair of a source. A config
// takes over the feeds of the last, so a reload does no work for a path that stays.
type feed struct {
	source *site.Source
	cache  *private.Cache
	// entryTemplate has the source's tags, and a hash by which a config knows the
	// entries as loaded. No entry is filed under that hash.
	entryTemplate certmagic.Certificate
	unsubscribe   func()
	slots         map[*mount.Pair][]private.Slot // nil once closed; guarded by the writer's lock
}

// feeds are those of one config, in its order.
type feeds []*feed

// start has automatic HTTPS leave the names of the sources alone.
//
// Where two certificates fit a handshake, the first in the cache is served. So
// the active feeds are taken over only up to the first difference, and the rest
// are added anew in the order of this config.
func (own *feeds) start(sources []*site.Source, active feeds, cache *private.Cache, app *caddytls.TLS) error {
	for i, source := range sources {
		if i < len(active) && active[i].cache == cache && active[i].source.Equal(source) {
			*own = append(*own, active[i])
		} else {
			template, err := private.NewEntryTemplate()
			if err != nil {
				return err
			}
			template.Tags = source.Tags
			f := &feed{source: source, cache: cache, entryTemplate: template, slots: make(map[*mount.Pair][]private.Slot)}
			f.unsubscribe = source.Subscribe(f.update)
			*own, active = append(*own, f), nil
		}
		if err := private.MarkLoaded(app, (*own)[i].entryTemplate.Hash()); err != nil {
			return err
		}
	}
	// Automatic HTTPS is about to look in the cache.
	writer.Lock()
	defer writer.Unlock()
	if !writer.drain(lockedAfter) {
		return errors.New(mount.ErrCacheLocked.Message("load_mounts"))
	}
	return nil
}

// reserve keeps automatic HTTPS from the names of mounts that have worked before and
// are broken now, by an entry with no certificate that lasts while the config loads.
func reserve(config *scope.Config, sources []*site.Source, cache *private.Cache, app *caddytls.TLS) error {
	var names []string
	for _, source := range sources {
		if m, ok := source.Pairs.(*mount.Pair); ok {
			names = append(names, m.Reserved()...)
		}
	}
	if len(names) == 0 {
		return nil
	}
	entry, err := private.NewEntryTemplate()
	entry.Leaf = &x509.Certificate{SerialNumber: new(big.Int)} // it counts as expired, so maintenance passes over it
	writer.Lock()
	defer writer.Unlock()
	writer.lastKey++
	slices.Sort(names)
	slot := private.NewSlot(writer.lastKey, 9, slices.Compact(names))
	writer.queue(cache, nil, cache.Swap(private.Slot{}, slot, entry))
	release := sync.OnceFunc(func() {
		writer.Lock()
		defer writer.Unlock()
		writer.queue(cache, nil, cache.Swap(slot, private.Slot{}, entry))
	})
	context.AfterFunc(config.Running, panics.Logged(release))
	config.AfterCommit(func(context.Context) { release() })
	return errors.Join(err, private.MarkLoaded(app, entry.Hash()))
}

// stop takes the entries out of the cache, but for those that the next config has taken over.
func (own *feeds) stop(next feeds) {
	for i, f := range *own {
		if i < len(next) && next[i] == f {
			continue
		}
		f.unsubscribe()
		writer.Lock()
		for m := range f.slots {
			f.put(m, nil)
		}
		f.slots = nil
		writer.Unlock()
	}
}

func (f *feed) update(m *mount.Pair) {
	writer.Lock()
	defer writer.Unlock()
	if f.slots != nil {
		f.put(m, m.Current())
	}
}

// put is called with the writer's lock held. A nil pair removes the mount's entries.
func (f *feed) put(m *mount.Pair, served *mount.Served) {
	old, pairs := f.slots[m], slices.DeleteFunc(served.All(), f.source.KeepsToItsSite)
	var next []private.Slot
	var steps []func()
	// The first takes its predecessor's place last, when the rest have the names that it drops.
	for i, pair := range slices.Backward(pairs) {
		writer.lastKey++
		entry, slot, replaced := f.entryTemplate, private.NewSlot(writer.lastKey, site.Rank(pair), site.CachedNames(f.cache, pair)), private.Slot{}
		entry.Certificate = *pair.Certificate()
		if i == 0 && len(old) > 0 {
			replaced, old = old[len(old)-1], old[:len(old)-1]
		}
		next, steps = append(next, slot), append(steps, f.cache.Swap(replaced, slot, entry)...)
	}
	for _, slot := range old {
		steps = append(steps, f.cache.Swap(slot, private.Slot{}, f.entryTemplate)...)
	}
	writer.entries += len(next) - len(f.slots[m])
	f.slots[m] = next
	if len(next) == 0 {
		delete(f.slots, m)
	}
	f.cache.SetMounted(writer.entries)
	writer.queue(f.cache, m, steps)
}

// writer makes all changes to the cache, in order.
var writer cacheWriter

type cacheWriter struct {
	sync.Mutex
	entries, lastKey int
	backlog          []step
	// behind is set while a goroutine works the backlog off.
	behind bool
}

type step struct {
	cache *private.Cache
	mount *mount.Pair
	run   func()
}

// queue runs steps now if it can, and otherwise in the background. The mount may be nil.
func (w *cacheWriter) queue(cache *private.Cache, m *mount.Pair, steps []func()) {
	for _, run := range steps {
		w.backlog = append(w.backlog, step{cache, m, run})
	}
	if !w.behind && !w.drain(inlineWait) {
		w.behind = true
		panics.Go(w.catchUp)
	}
}

// drain reports whether it got the cache's lock for each step.
func (w *cacheWriter) drain(timeout time.Duration) bool {
	for i, s := range w.backlog {
		if !s.cache.Try(timeout, s.run) {
			w.backlog = w.backlog[i:]
			return false
		}
	}
	w.backlog = nil
	return true
}

// catchUp also tells the mounts whose entries wait for long.
func (w *cacheWriter) catchUp() {
	late := make(map[*mount.Pair]bool)
	for start, behind := time.Now(), true; behind; {
		time.Sleep(inlineWait)
		w.Lock()
		behind = !w.drain(time.Millisecond)
		w.behind = behind
		waiting := w.backlog
		w.Unlock()
		for _, s := range waiting {
			if s.mount != nil && !late[s.mount] && time.Since(start) > lockedAfter {
				late[s.mount] = true
				s.mount.SetCacheLocked(true)
			}
		}
	}
	for m := range late {
		m.SetCacheLocked(false)
	}
}
