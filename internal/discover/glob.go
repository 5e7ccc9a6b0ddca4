// Package discover finds out which mounts of a glob exist, and keeps one
// running for each.
package discover

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// MaxDirectories bounds the entries of one glob.
const MaxDirectories = 250_000

// A Glob has one listing for each directory in which a wildcard is matched, and
// one mount for each match. A listing reads only names, so an entry that hangs
// holds up no other.
type Glob struct {
	*mount.Group
	env     mount.Env
	options mount.PairOptions
	limit   int
	root    *listing

	mu              sync.Mutex // also guards the listings' entries
	size            int
	crowded         bool
	failing         map[*listing]error // the listings that cannot be listed
	since           time.Time          // when that last began or ended
	started, closed bool
}

// New returns a glob that is yet to start. It inherits from old, which may be
// nil and otherwise has the same key.
func New(env mount.Env, options mount.PairOptions, old *Glob) *Glob {
	g := &Glob{
		Group: mount.NewGroup(env, options), env: env, options: options, limit: MaxDirectories,
		failing: make(map[*listing]error), since: time.Now(),
	}
	g.mu.Lock()
	defer g.mu.Unlock()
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
// too many.
func (g *Glob) Start() error {
	g.relist(context.Background())
	g.mu.Lock()
	crowded := g.crowded
	g.mu.Unlock()
	if crowded {
		return g.errCrowded()
	}
	g.Group.Check(context.Background(), "", watch.Requested)

	g.mu.Lock()
	defer g.mu.Unlock()
	g.started = true
	if g.Begin(); g.Len() == 0 && len(g.failing) == 0 {
		g.warn(noMatch)
	}
	g.env.Report(status.Change{Kind: status.Following, Status: g.row(), Directories: g.Len()})
	return nil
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

// Check implements registry.Source.
func (g *Glob) Check(ctx context.Context, path string, cause watch.Cause) {
	if path == g.options.Path {
		path = ""
	}
	if path == "" || !g.Group.Check(ctx, path, cause) {
		g.relist(ctx)
		g.Group.Check(ctx, path, cause)
	}
}

// Close implements registry.Source.
func (g *Glob) Close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	g.root.close()
	g.Group.Close()
}

func (g *Glob) errCrowded() error {
	return fmt.Errorf("%s matches more than %d directories; split them over several globs", fault.Printable(g.options.Path), g.limit)
}
