package mount

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

const (
	// MaxDirectories bounds the entries of one glob.
	MaxDirectories = 250_000
	// largeFiles is many times the size of a usual chain and its key.
	largeFiles = 64 << 10
)

// A Glob has one listing for each directory in which a wildcard is matched, and
// one mount for each match. A listing reads only names, so an entry that hangs
// holds up no other.
type Glob struct {
	group *Group
	limit int
	root  *listing
	// large lets one mount at a time parse large files, so that however many there
	// are, they leave the other cores free. No mount with small files takes it.
	large sync.Mutex
	// found counts the mounts whose path leads to a directory.
	found atomic.Int64
	// troubled has the mounts with a fault, which are all that a probe describes.
	troubled sync.Map
	contests contests
	// storedHolders is nil unless the glob is starting.
	storedHolders atomic.Pointer[map[string]string]

	mu              sync.Mutex // also guards the listings' entries
	mounts          map[string]*Pair
	crowded         bool
	failing         map[*listing]error // the listings that cannot be listed
	since           time.Time          // when that last began or ended
	running         bool               // its tasks run
	started, closed bool
}

// NewGlob returns a glob that is yet to start. It inherits from old, which may be
// nil and otherwise has the same key.
func NewGlob(env Env, options PairOptions, old *Glob) *Glob {
	g := &Glob{limit: MaxDirectories, mounts: make(map[string]*Pair), failing: make(map[*listing]error), since: time.Now()}
	g.group = newGroup(env, options, g, max(2, runtime.GOMAXPROCS(0)), old.Group())
	var inherited *listing
	if old != nil {
		old.mu.Lock()
		defer old.mu.Unlock()
		inherited = old.root
	}
	g.root = g.newListing(nil, split(options.Path), inherited)
	return g
}

// Start returns when each directory has been read. It fails only if there are
// too many. Contested names go to their holders, which are as Holders gave them.
func (g *Glob) Start(holders map[string]string) error {
	g.run()
	g.relist(context.Background())
	g.mu.Lock()
	crowded := g.crowded
	g.mu.Unlock()
	if crowded {
		return g.errCrowded()
	}
	g.checkMounts(context.Background(), "", watch.Requested)

	g.mu.Lock()
	defer g.mu.Unlock()
	g.started = true
	g.storedHolders.Store(&holders)
	defer g.storedHolders.Store(nil)
	for _, name := range slices.Sorted(maps.Keys(holders)) {
		if m := g.mounts[holders[name]]; m != nil {
			m.StartDegraded()
			g.group.env.Table.putFirst(name, m)
		}
	}
	// In path order, so that every start gives a new contest the same end.
	for _, path := range slices.Sorted(maps.Keys(g.mounts)) {
		g.mounts[path].StartDegraded()
	}
	found := int(g.found.Load())
	if found == 0 && len(g.failing) == 0 {
		g.warn(noMatch)
	}
	g.group.env.Report(status.Change{Kind: status.Following, Status: g.row(), Directories: found})
	return nil
}

// run starts the tasks of the listings and mounts that the glob has inherited.
func (g *Glob) run() {
	g.group.followTrust(func() { panics.Go(func() { g.checkMounts(context.Background(), "", watch.Polled) }) })
	g.mu.Lock()
	defer g.mu.Unlock()
	g.running = true
	g.root.start()
}

// Check implements registry.Source.
func (g *Glob) Check(ctx context.Context, path string, cause watch.Cause) {
	if path == g.group.options.Path {
		path = ""
	}
	if path == "" || !g.checkMounts(ctx, path, cause) {
		g.relist(ctx)
		g.checkMounts(ctx, path, cause)
	}
}

// relist runs all listings, a level at a time.
func (g *Glob) relist(ctx context.Context) {
	for level := []*listing{g.root}; len(level) > 0; {
		tasks := make([]*watch.Task, len(level))
		for i, l := range level {
			tasks[i] = l.task
		}
		watch.Check(ctx, watch.Requested, tasks...)

		var below []*listing
		g.mu.Lock()
		for _, l := range level {
			below = append(below, l.children()...)
		}
		g.mu.Unlock()
		level = below
	}
}

// checkMounts reads the mount with a path, or with "" all. It returns whether there is any.
func (g *Glob) checkMounts(ctx context.Context, path string, cause watch.Cause) bool {
	var tasks []*watch.Task
	for _, m := range g.all() {
		if path == "" || path == m.Path() {
			tasks = append(tasks, m.reader.task)
		}
	}
	watch.Check(ctx, cause, tasks...)
	return len(tasks) > 0
}

func (g *Glob) all() []*Pair {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.AppendSeq(make([]*Pair, 0, len(g.mounts)), maps.Values(g.mounts))
}

// Subscribe is as for one mount, and begins with the present ones. Of those
// that share a name, the one that came to serve it first comes first.
func (g *Glob) Subscribe(f func(*Pair)) (cancel func()) {
	cancel = g.OnChange(f)
	mounts := g.all()
	slices.SortFunc(mounts, func(a, b *Pair) int { return cmp.Compare(a.Path(), b.Path()) })
	for _, m := range mounts {
		for holder := range g.holders(m) {
			holder.replay(f)
		}
		m.replay(f)
	}
	return cancel
}

// OnChange is Subscribe without the present mounts.
func (g *Glob) OnChange(f func(*Pair)) (cancel func()) { return g.group.subscribers.add(f) }

// Has reports whether a path is that of one of the mounts.
func (g *Glob) Has(path string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.mounts[path] != nil
}

// holders yields the other mounts that are first in line for a mount's names.
func (g *Glob) holders(m *Pair) iter.Seq[*Pair] {
	return func(yield func(*Pair) bool) {
		for _, served := range m.Current().All() {
			for _, name := range served.Coverage {
				if holder := g.holder(name); holder != nil && holder != m && !yield(holder) {
					return
				}
			}
		}
	}
}

// holder returns the mount that has served a name the longest, or nil.
func (g *Glob) holder(name string) *Pair {
	for _, served := range g.group.env.Table.Lookup(name) {
		if served.Mount.group == g.group && served.Standing == Works {
			return served.Mount
		}
	}
	return nil
}

// Group returns that of the glob, which may be nil.
func (g *Glob) Group() *Group {
	if g == nil {
		return nil
	}
	return g.group
}

// SetUse tells the mounts of their config's sites.
func (g *Glob) SetUse(use Use) { g.group.setUse(use, g.all()...) }

// Close implements registry.Source.
func (g *Glob) Close() {
	g.group.unfollowTrust()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	g.root.close()
	for _, m := range g.mounts {
		m.Close()
	}
}

func (g *Glob) errCrowded() error {
	return fmt.Errorf("%s matches more than %d directories; split them over several globs", fault.Printable(g.group.options.Path), g.limit)
}
