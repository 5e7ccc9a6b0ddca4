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

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// largeFiles is many times the size of a usual chain and its key.
const largeFiles = 64 << 10

// A Group is the mounts of one glob. They share options, workers, subscribers
// and an index of names.
type Group struct {
	shared *shared
	names  nameIndex
	// large lets one mount at a time parse large files, so that however many there
	// are, they leave the other cores free. No mount with small files takes it.
	large sync.Mutex

	mu     sync.Mutex
	mounts map[string]*Pair
	// troubled are the mounts with a fault, which are all that a probe describes.
	troubled map[*Pair]bool
	// found counts the mounts that are directories.
	found atomic.Int64
}

// membership is a mount's standing in its group.
type membership struct {
	// found is set once the path has led to a directory. Until then the mount
	// is only an entry that matches, such as a README, and is not reported.
	found bool
	// arrived is set if that was after the group had started.
	arrived bool
	// hasTwin is set while another mount offers one of its names.
	hasTwin  bool
	troubled bool
	// absentAt is the time of the last read, if the path led to no directory.
	absentAt atomic.Pointer[time.Time]
	// listing is polled when that changes.
	listing *watch.Task
}

// NewGroup returns a group with no mounts.
func NewGroup(env Env, options PairOptions) *Group {
	g := &Group{names: nameIndex{owners: make(map[string][]*Pair)}, mounts: make(map[string]*Pair), troubled: make(map[*Pair]bool)}
	g.shared = &shared{env: env, options: options, files: options.pairConfig(true), pool: watch.NewPool(max(2, runtime.GOMAXPROCS(0))), group: g}
	g.shared.followTrust(func() { go g.Check(context.Background(), "", watch.Requested) })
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
	if m.listing = listing; m.found {
		g.found.Add(1)
	}
	inherited, _ := m.nameChanges(nil, m.served.Load())
	g.names.add(m, inherited, nil)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.mounts[path] = m
	return m
}

// Found reports whether the mount's path has ever led to a directory.
func (m *Pair) Found() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.found
}

// AbsentAt returns the time of the last read if that found no directory, or else
// nil. It takes no lock.
func (m *Pair) AbsentAt() *time.Time { return m.absentAt.Load() }

// Wake has the mount read its files.
func (m *Pair) Wake() { m.reader.task.Wake() }

func (m *Pair) setFound(found bool) {
	if found == m.found || m.closed {
		return
	}
	if m.found = found; found {
		m.group.found.Add(1)
	} else {
		m.setTroubled(false)
		m.group.found.Add(-1)
	}
}

func (m *Pair) setPresent(present bool) {
	m.setFound(m.found || present)
	var absentAt *time.Time
	if !present {
		absentAt = new(time.Now())
	}
	if wasAbsent := m.absentAt.Swap(absentAt) != nil; wasAbsent == present && m.listing != nil {
		m.listing.Poll()
	}
}

func (m *Pair) setTroubled(troubled bool) {
	if g := m.group; g != nil && troubled != m.troubled {
		g.mu.Lock()
		defer g.mu.Unlock()
		if m.troubled, g.troubled[m] = troubled, true; !troubled {
			delete(g.troubled, m)
		}
	}
}

// Len returns the number of mounts that are directories.
func (g *Group) Len() int { return int(g.found.Load()) }

// Serves reports whether any mount has a pair to serve.
func (g *Group) Serves() bool {
	g.names.mu.RLock()
	defer g.names.mu.RUnlock()
	return len(g.names.owners) > 0
}

// Offering appends what is served by the mounts that have exactly this name.
func (g *Group) Offering(list []*Served, name string) []*Served {
	for _, m := range g.names.lookup(name) {
		list = m.Offering(list, name)
	}
	return list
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
	if m.setTroubled(false); m.found {
		g.found.Add(-1)
	}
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
// contested name to the same mount.
func (g *Group) Begin() {
	for _, m := range g.sorted() {
		m.Begin()
	}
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
func (g *Group) Statuses() []status.Status { return statusesOf(g.all()) }

// Troubled describes the mounts that have a fault, and does no work for the others.
func (g *Group) Troubled() []status.Status {
	g.mu.Lock()
	mounts := slices.Collect(maps.Keys(g.troubled))
	g.mu.Unlock()
	return statusesOf(mounts)
}

func statusesOf(mounts []*Pair) []status.Status {
	statuses := make([]status.Status, 0, len(mounts))
	for _, m := range mounts {
		statuses = append(statuses, m.Statuses()...)
	}
	return statuses
}

// Close closes each mount.
func (g *Group) Close() {
	g.shared.unfollowTrust()
	for _, m := range g.all() {
		m.Close()
	}
}
