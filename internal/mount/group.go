package mount

import (
	"cmp"
	"context"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/fault"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/watch"
)

// A Group is the mounts of one glob. They share options, workers, subscribers
// and an index of names.
type Group struct {
	shared *shared
	names  nameIndex

	mu     sync.Mutex
	mounts map[string]*Pair
}

// membership is a mount's standing in its group.
type membership struct {
	// found is set once the path has led to a directory. Until then the mount
	// is only an entry that matches, such as a README, and is not reported.
	found bool
	// arrived is set if that was after the group had started.
	arrived bool
	// hasTwin is set while another mount offers one of its names.
	hasTwin bool
	// absent is set if the path led to no directory at the last read.
	absent atomic.Bool
	// listing is polled when that changes.
	listing *watch.Task
}

// NewGroup returns a group with no mounts.
func NewGroup(env Env, options PairOptions) *Group {
	g := &Group{names: nameIndex{owners: make(map[string][]*Pair)}, mounts: make(map[string]*Pair)}
	g.shared = &shared{env: env, options: options, files: options.pairConfig(true), pool: watch.NewPool(2 * runtime.GOMAXPROCS(0)), group: g}
	return g
}

// Pool returns the group's workers.
func (g *Group) Pool() *watch.Pool { return g.shared.pool }

// Add returns a new mount, which inherits from old if that is not nil. It polls
// the listing when its directory goes or comes back.
func (g *Group) Add(path string, old *Pair, listing *watch.Task) *Pair {
	m := g.shared.newPair(path, old)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.listing = listing
	inherited, _ := m.nameChanges(nil, m.served.Load())
	g.names.add(m, inherited, nil)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.mounts[path] = m
	return m
}

// Arrive starts a mount that was added after the group had started.
func (m *Pair) Arrive() {
	m.Begin()
	m.reader.task.Wake()
}

// Found reports whether the mount's path has ever led to a directory.
func (m *Pair) Found() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.found
}

// Absent reports whether the last read found no directory. It takes no lock.
func (m *Pair) Absent() bool { return m.absent.Load() }

func (m *Pair) setPresent(present bool) {
	m.found = m.found || present
	if m.absent.Swap(!present) == present && m.listing != nil {
		m.listing.Poll()
	}
}

// Remove takes a mount out of service for good.
func (g *Group) Remove(m *Pair) {
	g.mu.Lock()
	delete(g.mounts, m.Path())
	g.mu.Unlock()
	m.Close()
	for _, s := range m.Statuses() {
		m.env.Report(status.Change{Kind: status.Removed, Status: s})
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	_ = m.publish(nil, time.Now()) // no subscriber refuses a removal
}

func (g *Group) all() []*Pair {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.AppendSeq(make([]*Pair, 0, len(g.mounts)), maps.Values(g.mounts))
}

func (g *Group) sorted() []*Pair {
	mounts := g.all()
	slices.SortFunc(mounts, func(a, b *Pair) int { return cmp.Compare(a.Path(), b.Path()) })
	return mounts
}

// Begin lets the mounts decide, in path order, so that every start gives a
// contested name to the same mount. It returns how many directories there are.
func (g *Group) Begin() (found int) {
	for _, m := range g.sorted() {
		if m.Begin(); m.Found() {
			found++
		}
	}
	return found
}

// Check reads the mount with a path, or with "" all. It returns whether there is any.
func (g *Group) Check(ctx context.Context, path string, cause watch.Cause) bool {
	var tasks []*watch.Task
	for _, m := range g.all() {
		if path == "" || path == m.Path() {
			tasks = append(tasks, m.reader.task)
		}
	}
	watch.Check(ctx, cause, tasks...)
	return len(tasks) > 0
}

// Subscribe is as for one mount, and replays in path order.
func (g *Group) Subscribe(f Subscriber) (cancel func(), first *fault.Fault) {
	cancel = g.shared.subscribers.add(f)
	for _, m := range g.sorted() {
		if first = m.replay(f); first != nil {
			break
		}
	}
	return cancel, first
}

// Statuses describes each mount.
func (g *Group) Statuses() []status.Status {
	mounts := g.all()
	statuses := make([]status.Status, 0, len(mounts))
	for _, m := range mounts {
		statuses = append(statuses, m.Statuses()...)
	}
	return statuses
}

// Close closes each mount.
func (g *Group) Close() {
	for _, m := range g.all() {
		m.Close()
	}
}
