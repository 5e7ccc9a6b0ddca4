// Package registry tracks which Caddy configs use which mounts.
//
// A config opens its mounts in a [Scope], and gets a [Handle] for each mount. Handles with equal options
// share one running mount, which is closed with its last handle. So the last good content survives a
// reload, and a failed load stops no running mount.
//
// Start with [Registry.NewScope], then [Scope.OpenSource] and [Registry.Commit].
package registry

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/status"
)

// A Source is a configured path: one mount, or a glob of them.
type Source interface {
	// Check reads the mounts that match a path, or all mounts if path is "", and waits for them.
	Check(ctx context.Context, path string, cause watch.Cause)
	Statuses() []status.Status
	// Probe is Statuses without the healthy mounts of a glob.
	Probe() []status.Status
	Close()
}

// A Registry holds the running sources of a process. Its lock guards its
// scopes and entries, and is never held while a source is called.
type Registry struct {
	hub *watch.Hub
	// Table has the names of all server mounts in the registry.
	Table mount.Table

	mu      sync.Mutex
	entries map[mount.Key][]*entry
	active  *Scope
	lastID  uint64

	// reporting keeps reported changes in order. It guards history and each Scope.held.
	reporting sync.Mutex
	history   history
}

// New returns a registry with no sources.
func New(hub *watch.Hub) *Registry {
	return &Registry{hub: hub, entries: make(map[mount.Key][]*entry)}
}

// An entry is one source and the scopes that use it.
type entry struct {
	id      uint64
	options options

	opening sync.WaitGroup // done once source or err is set
	source  Source
	err     error
	// closed is set once no config uses the source. It still runs while it has any holds.
	closed atomic.Bool
	holds  int

	references []*reference
}

// A reference is all the handles that one scope has on an entry.
type reference struct {
	scope   *Scope
	handles int
	report  func(status.Change) // the report function of the scope's first handle
}

func (e *entry) referenceOf(s *Scope) *reference {
	if i := slices.IndexFunc(e.references, func(ref *reference) bool { return ref.scope == s }); i >= 0 {
		return e.references[i]
	}
	return nil
}

// A Scope is one config. It is loading until it is committed, and then active until another scope is
// committed. If the config fails to load, its scope is never committed.
type Scope struct {
	// Lenient lets a mount open even if it has nothing to serve, so that its status can say why.
	Lenient bool

	registry  *Registry
	committed chan struct{}
	// eager is set for a scope that reports while it is loading.
	eager bool
	held  []delivery
	// trusts are the trust sources that this scope has opened. activeTrusts returns the states of the
	// previous config's trust mounts.
	trusts       map[*mount.TrustSource]bool
	activeTrusts func() map[string][]*mount.TrustState
	// impatient is set once a recheck has timed out. Later rechecks in this load do not wait.
	impatient atomic.Bool
	// rows returns the status rows of the config that replaced this config.
	rows func() map[status.Row]bool
}

// NewScope returns a loading scope. Reports from its new mounts are held back until the scope is
// committed, unless eager is set.
func (r *Registry) NewScope(eager bool) *Scope {
	return &Scope{
		registry: r, committed: make(chan struct{}), eager: eager, rows: sync.OnceValue(r.rows),
		trusts: make(map[*mount.TrustSource]bool), activeTrusts: sync.OnceValue(r.activeTrusts),
	}
}

// Committed is closed when the scope becomes the active one.
func (s *Scope) Committed() <-chan struct{} { return s.committed }

// IsCommitted reports whether the scope has ever become the active scope.
func (s *Scope) IsCommitted() bool {
	select {
	case <-s.committed:
		return true
	default:
		return false
	}
}

// Commit makes s the active scope. s is nil for a config with no mounts.
func (r *Registry) Commit(s *Scope) {
	r.mu.Lock()
	r.active = s
	r.mu.Unlock()
	if s == nil || s.IsCommitted() {
		return
	}
	r.reporting.Lock()
	defer r.reporting.Unlock()
	close(s.committed)
	s.activeTrusts = nil // it would keep the last config's CRLs in memory
	for _, d := range withoutSuperseded(s.held) {
		r.history.deliver(d)
	}
	s.held = nil
}

// activeSource returns a source of the active scope with the key of o, or nil. If there are several, it
// prefers the source that shares the most names or hosts with o, since names and hosts can determine
// which pair in a directory is served. The caller holds the lock.
func (r *Registry) activeSource(o options) (source Source) {
	best := -1
	for _, e := range r.entries[o.MountKey()] {
		if e.source == nil || e.referenceOf(r.active) == nil {
			continue
		}
		if shared := sharedNames(e.options, o); shared > best {
			source, best = e.source, shared
		}
	}
	return source
}

func sharedNames(a, b options) (count int) {
	old, next := pairOptions(a), pairOptions(b)
	for _, name := range slices.Concat(next.Names, next.Hosts) {
		if old.Names.Has(name) || old.Hosts.Has(name) {
			count++
		}
	}
	return count
}

// Sources returns the sources of the active scope.
func (r *Registry) Sources() []Source {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.sourcesOf(r.active)
}

// Sources returns the sources that the scope has opened.
func (s *Scope) Sources() []Source {
	s.registry.mu.Lock()
	defer s.registry.mu.Unlock()
	return s.registry.sourcesOf(s)
}

func (r *Registry) sourcesOf(s *Scope) (sources []Source) {
	for _, entries := range r.entries {
		for _, e := range entries {
			if e.source != nil && e.referenceOf(s) != nil {
				sources = append(sources, e.source)
			}
		}
	}
	return sources
}

// Statuses returns one status for each row of the sources, in order.
func Statuses(sources ...Source) (statuses []status.Status) {
	for _, source := range sources {
		statuses = append(statuses, source.Statuses()...)
	}
	return status.Fold(statuses)
}

func (r *Registry) rows() map[status.Row]bool {
	rows := make(map[status.Row]bool)
	for _, s := range Statuses(r.Sources()...) {
		rows[s.Row()] = true
	}
	return rows
}
