package reload

import (
	"cmp"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"sync"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
	"github.com/certmount/caddy-certmount/internal/snapshot"
	"github.com/certmount/caddy-certmount/internal/watch"
)

// MaxDirectories bounds the directories of one glob.
const MaxDirectories = 250_000

// A Glob keeps a mount running for each directory that matches a pattern.
//
// Its own job lists the pattern's base. Each entry there is a branch with a
// job of its own, so an event costs work for one entry, and an entry that
// hangs holds up no other.
type Glob struct {
	env     Env
	options *PairOptions
	pattern snapshot.Pattern
	limit   int
	lane    *watch.Lane
	feed    *feed[certfile.Pair]
	claims  *claims
	watch   *watch.Watch
	callers

	// Events arrive under the hub's lock, so they have a lock of their own.
	newsMu sync.Mutex
	news   map[string]struct{} // entries with events; "" asks for a full listing

	mu      sync.Mutex
	entries map[string]*branch
	size    int
	crowded bool
	trouble string // the last warning about the glob as a whole
	started bool
	closed  bool
}

// NewGlob returns a glob that is yet to start. It takes over from old, which
// may be nil and otherwise has the same identity.
func NewGlob(env Env, options PairOptions, old *Glob) (*Glob, error) {
	pattern, err := snapshot.ParsePattern(options.Path)
	if err != nil {
		return nil, err
	}
	g := &Glob{
		env: env, options: &options, pattern: pattern, limit: MaxDirectories,
		lane:    watch.NewLane(max(4, 2*runtime.GOMAXPROCS(0))),
		feed:    newFeed[certfile.Pair](),
		claims:  &claims{exclusive: options.ExclusiveNames, owners: make(map[string][]owner)},
		entries: make(map[string]*branch),
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.watch = env.Hub.Watch(watch.NewLane(1), (*globJob)(g), options.period(), g.hear)
	if old != nil {
		old.mu.Lock()
		defer old.mu.Unlock()
		for name, b := range old.entries {
			for _, t := range b.tenants {
				g.branch(name).add(t.mount.label.path, t.mount).goneSince = t.goneSince
			}
		}
	}
	return g, nil
}

// Start reads the directories in parallel, and judges them in path order.
func (g *Glob) Start() error {
	g.discover()
	g.mu.Lock()
	mounts, crowded := g.mounts(), g.crowded
	g.started = true
	g.mu.Unlock()
	if crowded {
		return g.errCrowded()
	}

	checkAll(mounts)
	slices.SortFunc(mounts, func(a, b *Pair) int { return cmp.Compare(a.label.path, b.label.path) })
	for _, m := range mounts {
		m.mu.Lock()
		m.begin()
		m.mu.Unlock()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.size == 0 && g.trouble == "" {
		g.warn("no directory matches yet")
	}
	return nil
}

func (g *Glob) errCrowded() error {
	return fmt.Errorf("%s matches more than %d directories; split them over several globs", fault.Printable(g.options.Path), g.limit)
}

func (g *Glob) discover() {
	checkAll([]*Glob{g})
	g.mu.Lock()
	branches := slices.Collect(maps.Values(g.entries))
	g.mu.Unlock()
	checkAll(branches)
}

func (g *Glob) wake() {
	g.hear("")
	g.watch.Wake()
}

func (g *Glob) hear(name string) {
	g.newsMu.Lock()
	defer g.newsMu.Unlock()
	if g.news == nil {
		g.news = make(map[string]struct{})
	}
	g.news[name] = struct{}{}
}

type globJob Glob

func (j *globJob) Stalled() {
	g := (*Glob)(j)
	g.mu.Lock()
	g.warnOfListing(fmt.Errorf("it takes more than %v", watch.Timeout))
	g.mu.Unlock()
	g.releaseAll()
}

func (j *globJob) Look(woken bool) {
	g := (*Glob)(j)
	g.newsMu.Lock()
	news := g.news
	g.news = nil
	_, everything := news[""]
	if everything {
		g.admit()
	}
	g.newsMu.Unlock()
	defer g.answer()

	if everything || !woken {
		g.resync()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for name := range news {
		if name != "" && g.pattern.Admits(name) {
			g.rouse(name)
		}
	}
}

func (g *Glob) resync() {
	listing := g.pattern.Branches()
	if !g.options.PollOnly {
		if added, _ := g.watch.Follow(listing.Points); added { // the hub reports errors
			g.watch.Poll()
		}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if listing.Err != nil {
		g.warnOfListing(listing.Err)
		return
	}
	if !g.crowded || g.size < g.limit && len(listing.Found) <= g.limit {
		g.crowded, g.trouble = false, ""
	}
	// A branch that has gone finds that out by its own poll.
	for _, name := range listing.Found {
		if g.entries[name] == nil {
			g.rouse(name)
		}
	}
}

// rouse has the branch of an entry look. The caller holds g.mu.
func (g *Glob) rouse(name string) {
	if g.closed || g.entries[name] == nil && g.full(len(g.entries)) {
		return
	}
	b := g.branch(name)
	b.roused = true
	if g.started { // until then, discover wakes them all
		b.wake()
	}
}

func (g *Glob) full(count int) bool {
	if count < g.limit {
		return false
	}
	g.crowded = true
	g.warn(g.errCrowded().Error())
	return true
}

func (g *Glob) warnOfListing(err error) {
	g.warn("cannot list the directories, so the known ones stay: " + err.Error())
}

func (g *Glob) warn(warning string) {
	if warning != g.trouble && !g.closed {
		g.trouble = warning
		g.env.Report(Change{Kind: Warned, Status: g.label(g.options.Path).status(), Warning: fault.Printable(warning)})
	}
}

func (g *Glob) label(path string) label {
	return label{path: path, file: g.options.Certificate, glob: g.options.Path, role: g.options.Role}
}

func (g *Glob) mounts() []*Pair {
	mounts := make([]*Pair, 0, g.size)
	for _, b := range g.entries {
		for _, t := range b.tenants {
			mounts = append(mounts, t.mount)
		}
	}
	return mounts
}

func (g *Glob) running() []*Pair {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.mounts()
}

// Len returns the number of directories.
func (g *Glob) Len() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.size
}

// Subscribe is as for a mount. A nil pair says that a directory was dropped.
func (g *Glob) Subscribe(f func(path string, pair *certfile.Pair)) (cancel func()) {
	return g.feed.subscribe(f)
}

// Check implements Source.
func (g *Glob) Check(path string) {
	wanted := func() []*Pair {
		return slices.DeleteFunc(g.running(), func(m *Pair) bool { return !m.label.status().Matches(path) })
	}
	if path == "" || path == g.options.Path || len(wanted()) == 0 {
		g.discover()
	}
	checkAll(wanted())
}

// Statuses implements Source.
func (g *Glob) Statuses() []Status {
	mounts := g.running()
	statuses := make([]Status, 0, len(mounts))
	for _, m := range mounts {
		statuses = append(statuses, m.Statuses()...)
	}
	return statuses
}

// Close implements Source.
func (g *Glob) Close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	g.watch.Close()
	g.releaseForGood()
	for _, b := range g.entries {
		b.close()
	}
}
