package mount

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// MaxDirectories bounds the entries of one glob.
const MaxDirectories = 250_000

const noMatch = "no directory matches yet"

// globConfig is what a glob needs of its source.
type globConfig struct {
	env         *Env
	key         Key
	timing      *Timing
	removeAfter time.Duration
	// onlyHosts makes the glob ignore a match unless the * in the pattern stands for a host name.
	onlyHosts bool
	// newMember returns a mount that inherits from old, which may be nil.
	newMember func(path string, pool *watch.Pool, place globPlace, old member) member
}

// A glob has one listing for each directory in which a wildcard is matched, and one mount for each
// match. A listing reads only names, so an entry that hangs does not delay other entries.
type glob struct {
	globConfig
	pool  *watch.Pool
	limit int
	root  *listing
	// found counts the mounts whose path has held something to serve.
	found atomic.Int64
	// troubled holds the members with a fault, so that a probe need not visit the healthy members.
	troubled sync.Map

	mu      sync.Mutex // also guards the listings' entries
	mounts  map[string]member
	crowded bool
	failing map[*listing]error // the listings whose directory cannot be read
	since   time.Time          // when a listing last began or ceased to fail
	// The glob's tasks run once it is reading, and its mounts serve once it has started.
	reading, started, closed bool
}

// newGlob inherits from old, which may be nil.
func newGlob(config globConfig, old *glob) *glob {
	g := &glob{
		globConfig: config, pool: watch.NewPool(max(2, runtime.GOMAXPROCS(0))), limit: MaxDirectories,
		mounts: make(map[string]member), failing: make(map[*listing]error), since: time.Now(),
	}
	var inherited *listing
	if old != nil {
		old.mu.Lock()
		defer old.mu.Unlock()
		inherited = old.root
	}
	g.root = g.newListing(nil, split(config.key.Path), inherited)
	return g
}

// read starts the tasks, and returns when each directory has been read.
func (g *glob) read() error {
	g.mu.Lock()
	g.reading = true
	g.root.start()
	g.mu.Unlock()

	g.relist(context.Background())
	g.mu.Lock()
	crowded := g.crowded
	g.mu.Unlock()
	if crowded {
		return g.errCrowded()
	}
	g.checkMounts(context.Background(), "", watch.Requested)
	return nil
}

func (g *glob) start() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.started = true
	// Start in path order, so that a name which several mounts want always goes to the same mount.
	for _, path := range slices.Sorted(maps.Keys(g.mounts)) {
		g.mounts[path].start()
	}
	found := int(g.found.Load())
	if found == 0 && len(g.failing) == 0 {
		g.warn(noMatch)
	}
	g.env.Report(status.Change{Kind: status.Following, Status: g.row(), Directories: found})
}

func (g *glob) check(ctx context.Context, path string, cause watch.Cause) {
	if path == g.key.Path {
		path = ""
	}
	if path == "" || g.member(path) == nil {
		g.relist(ctx)
	}
	g.checkMounts(ctx, path, cause)
}

// relist runs all listings, a level at a time.
func (g *glob) relist(ctx context.Context) {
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

// checkMounts reads the mount at path, or every mount if path is "".
func (g *glob) checkMounts(ctx context.Context, path string, cause watch.Cause) {
	var tasks []*watch.Task
	if path == "" {
		for _, m := range g.all() {
			tasks = append(tasks, m.tasks()...)
		}
	} else if m := g.member(path); m != nil {
		tasks = m.tasks()
	}
	watch.Check(ctx, cause, tasks...)
}

func (g *glob) all() []member {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.AppendSeq(make([]member, 0, len(g.mounts)), maps.Values(g.mounts))
}

func (g *glob) member(path string) member {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.mounts[path]
}

func (g *glob) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	g.root.close()
	for _, m := range g.mounts {
		m.close()
	}
}

// row returns the status of the glob as a whole. The caller holds the glob's lock, as for the methods
// below.
func (g *glob) row() status.Status {
	s := g.key.Status()
	s.Glob, s.State, s.Serving, s.Since, s.Warnings = s.Path, status.Current, true, g.since.UTC(), []string{}
	if g.crowded {
		s.Warnings = append(s.Warnings, g.errCrowded().Error())
	}
	if ignored := slices.Sorted(maps.Keys(g.root.ignored)); len(ignored) > 0 {
		s.Warnings = append(s.Warnings, fault.Printable(ignoredWarning(ignored...)))
	}
	if len(g.failing) == 0 {
		if g.found.Load() == 0 {
			s.Warnings = append(s.Warnings, noMatch)
		}
		return s
	}

	first := slices.MinFunc(slices.Collect(maps.Values(g.failing)), func(a, b error) int { return cmp.Compare(a.Error(), b.Error()) })
	f := fault.New(fault.Unreadable, "", "cannot be listed: %v", first).Fix("let Caddy's user list the directory, or check the file system")
	switch {
	case errors.Is(first, fs.ErrNotExist):
		f.Reason, f.Remedy = fault.Missing, "check the path, and that its volume is mounted"
	case errors.Is(first, panics.ErrPanic):
		f = panicFault(first)
	}
	s.State, s.Reason, s.Error = status.Stale, f.Reason, f.Message(g.key.Path)
	if g.found.Load() == 0 {
		s.State, s.Serving = status.Failed, false
	}
	return s
}

// setError records a listing's error. A nil error means that the listing succeeded.
func (g *glob) setError(l *listing, err error) {
	_, failed := g.failing[l]
	g.failing[l] = err
	if err == nil {
		delete(g.failing, l)
	}
	if failed == (err != nil) {
		return
	}
	g.since = time.Now()
	if err != nil && len(g.failing) == 1 {
		g.warn("cannot list the directories, so the known ones stay: " + err.Error())
	}
}

func (g *glob) warn(warning string) {
	if !g.closed {
		g.env.Report(status.Change{Kind: status.Warned, Status: g.row(), Warning: fault.Printable(warning)})
	}
}

func (g *glob) errCrowded() error {
	return fmt.Errorf("%s matches more than %d directories; split them over several globs", fault.Printable(g.key.Path), g.limit)
}

func ignoredWarning(names ...string) string {
	return "ignoring " + policy.Abridge(names) + ", since with per_host the * must stand for a host name in lower-case ASCII"
}
