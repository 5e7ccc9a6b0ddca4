package mount

import (
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
)

// recheckPause is how long a listing waits for a mount to read its directory again, before removing it.
const recheckPause = 50 * time.Millisecond

// A listing follows the entries of one directory that match a wildcard.
type listing struct {
	glob   *glob
	parent *listing // nil for the glob's base
	pattern
	task *watch.Task

	entries map[string]*entry
	ignored map[string]bool // the matches that are not host names, with per_host
	round   uint32          // counts the times that the directory was listed
	volume  snapshot.Volume

	// dirty has a separate lock, because events arrive under the watcher's lock.
	dirtyMu sync.Mutex
	dirty   map[string]bool // whether each name's last event was a rename; "" asks for a full listing
}

// An entry leads to a mount or, if the pattern has more wildcards, to a listing.
type entry struct {
	mount     member
	below     *listing
	round     uint32 // the last round in which the entry was listed
	goneSince time.Time
}

// newListing inherits from old, which may be nil. The caller holds the glob's lock. So does the caller
// of reconcile and of the methods below it, except dropGone.
func (g *glob) newListing(parent *listing, p pattern, old *listing) *listing {
	l := &listing{glob: g, parent: parent, pattern: p, entries: make(map[string]*entry), ignored: make(map[string]bool)}
	// The base directory has a separate pool, so that a burst of reads cannot delay finding a new entry.
	pool := g.pool
	if parent == nil {
		pool = watch.NewPool(1)
	}
	l.task = g.env.Hub.NewTask(pool, l, g.timing.Period(), l.markDirty)
	if old != nil {
		l.volume = old.volume
		for name, e := range old.entries {
			l.add(name, *e)
		}
	}
	return l
}

func (l *listing) markDirty(event watch.Event) {
	if !event.Listed {
		event.Name = ""
	}
	l.dirtyMu.Lock()
	defer l.dirtyMu.Unlock()
	if l.dirty == nil {
		l.dirty = make(map[string]bool)
	}
	l.dirty[event.Name] = event.Renamed
}

// Stalled implements watch.Job.
func (l *listing) Stalled() { l.fail(fmt.Errorf("%s: it takes more than %v", l.base, watch.Timeout)) }

// Panicked implements watch.Job.
func (l *listing) Panicked(err error) { l.fail(err) }

func (l *listing) fail(err error) {
	l.glob.mu.Lock()
	defer l.glob.mu.Unlock()
	if l.entries != nil { // a closed listing must not be added to glob.failing
		l.glob.setError(l, err)
	}
}

// Run implements watch.Job. After an event for one name, it handles only that name and does not list the
// whole directory.
func (l *listing) Run(cause watch.Cause) bool {
	l.dirtyMu.Lock()
	dirty := l.dirty
	l.dirty = nil
	l.dirtyMu.Unlock()

	_, full := dirty[""]
	full = full || cause != watch.Notified
	var found snapshot.Listing
	if full {
		found = l.list()
	}
	l.glob.mu.Lock()
	defer l.glob.mu.Unlock()
	if l.glob.closed || l.entries == nil {
		return true
	}
	if full {
		l.reconcile(found)
	}
	for name, renamed := range dirty {
		if name == "" || l.entries[name] != nil || !l.matches(name) {
			continue
		}
		l.add(name, entry{})
		if e := l.entries[name]; renamed && e != nil && e.mount != nil {
			e.mount.tasks()[0].SetRenamed(name)
			wake(e.mount)
		}
	}
	return true
}

func (l *listing) list() snapshot.Listing {
	found := snapshot.List(l.task, l.base)
	if !l.glob.timing.PollOnly {
		_ = l.task.Follow(found.Targets) // the hub reports errors
	}
	// A missing subdirectory counts as deleted only if the base still exists. Otherwise the volume may
	// be lost.
	if l.parent != nil && found.Absent() {
		found.Err = snapshot.Probe(l.task, l.glob.root.base)
	}
	return found
}

// reconcile adds and drops entries to match what was found. If the listing failed, the entries stay as
// they are.
func (l *listing) reconcile(found snapshot.Listing) {
	if l.parent == nil {
		found.Err = l.volume.Check(found, l.base, l.matches)
	} else if found.Err == nil {
		found.Err = l.glob.failing[l.glob.root]
	}
	l.glob.setError(l, found.Err)
	if found.Err != nil {
		return
	}
	l.round++
	ignored := make(map[string]bool)
	for _, name := range found.Names {
		if l.ignored[name] {
			ignored[name] = true
		}
		if e := l.entries[name]; e != nil {
			e.round = l.round
		}
	}
	l.ignored = ignored
	now := time.Now()
	for name, e := range l.entries {
		if l.expired(e, now) {
			l.drop(name, e)
		}
	}
	for _, name := range found.Names {
		if l.entries[name] == nil && l.matches(name) {
			l.add(name, entry{})
		}
	}
}

// expired reports whether an entry has been gone for long enough to be dropped.
func (l *listing) expired(e *entry, now time.Time) bool {
	listed := e.round == l.round
	if e.below != nil {
		return !listed && len(e.below.entries) == 0
	}
	seen := e.mount.presence()
	switch {
	case seen.replaced: // wait for the start, or the new mount would get the previous owner's stored CAs
		return l.glob.started
	case listed && !seen.isAbsent():
		e.goneSince = time.Time{}
		return false
	case !seen.found:
		return !listed
	case e.goneSince.IsZero():
		e.goneSince = now
	}
	due := e.goneSince.Add(l.glob.removeAfter)
	switch {
	case now.Before(due):
		l.task.WakeAt(due)
	case listed && seen.absentAt.Before(due): // the path may have come back since the mount's last read
		wake(e.mount)
		l.task.WakeAt(now.Add(recheckPause))
	default:
		return e.mount.depart()
	}
	return false
}

func wake(m member) {
	for _, task := range m.tasks() {
		task.Wake()
	}
}

// add makes the mount or the listing for a name. It inherits from old, which is zero if there is nothing
// to inherit.
func (l *listing) add(name string, old entry) {
	g := l.glob
	if g.onlyHosts && !hostSyntax.MatchString(starOf(l.wildcard, name)) {
		if !l.ignored[name] {
			l.ignored[name] = true
			g.warn(ignoredWarning(name))
		}
		return
	}
	if len(g.mounts) >= g.limit {
		if !g.crowded {
			g.warn(g.errCrowded().Error())
		}
		g.crowded = true
		return
	}
	e := &entry{round: l.round, goneSince: old.goneSince}
	if hasWildcard(l.rest) {
		p := split(l.rest)
		p.base = filepath.Join(l.base, name, p.base)
		e.below = g.newListing(l, p, old.below)
		e.below.task.Wake()
	} else {
		e.mount = g.newMember(filepath.Join(l.base, name, l.rest), g.pool, globPlace{listing: l}, old.mount)
		g.mounts[e.mount.Path()] = e.mount
		if g.started {
			e.mount.start()
			wake(e.mount)
		}
	}
	l.entries[name] = e
	if g.reading {
		e.start()
	}
}

func (e *entry) start() {
	if e.below != nil {
		e.below.start()
		return
	}
	for _, task := range e.mount.tasks() {
		task.Start()
	}
}

func (l *listing) start() {
	l.task.Start()
	for _, e := range l.entries {
		e.start()
	}
}

func (l *listing) drop(name string, e *entry) {
	delete(l.entries, name)
	if e.below != nil {
		e.below.close()
		return
	}
	delete(l.glob.mounts, e.mount.Path())
	e.mount.remove()
	l.glob.crowded = false
}

// dropGone removes one of the listing's mounts at once, if the mount's path no longer exists. It takes
// the glob's lock.
func (l *listing) dropGone(m member) (dropped bool) {
	l.glob.mu.Lock()
	defer l.glob.mu.Unlock()
	below, _ := filepath.Rel(l.base, m.Path()) // the listing made the path
	name, _, _ := strings.Cut(filepath.ToSlash(below), "/")
	e := l.entries[name]
	if e == nil || e.mount != m {
		return false
	}
	// The listing may notice that a directory is gone before the mount does, so either is enough.
	if listed := e.round == l.round; listed && !m.presence().isAbsent() {
		return false
	}
	l.drop(name, e)
	l.task.Poll() // the entry may still be listed, or come back at any moment
	return true
}

func (l *listing) children() (below []*listing) {
	if hasWildcard(l.rest) {
		for _, e := range l.entries {
			below = append(below, e.below)
		}
	}
	return below
}

func (l *listing) close() {
	l.task.Close()
	delete(l.glob.failing, l)
	for _, child := range l.children() {
		child.close()
	}
	l.entries = nil
}
