package reload

import (
	"fmt"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/watch"
)

// A branch is one entry of a glob's base, with the mounts at or below it. The
// glob's lock guards it.
type branch struct {
	glob  *Glob
	name  string
	watch *watch.Watch
	callers

	tenants []*tenant
	timer   *time.Timer
	roused  bool // there was an event since the look began
	failing bool
}

type tenant struct {
	mount     *Pair
	goneSince time.Time
}

func (g *Glob) branch(name string) *branch {
	b := g.entries[name]
	if b == nil {
		b = &branch{glob: g, name: name}
		b.watch = g.env.Hub.Watch(g.lane, b, g.options.period(), nil)
		g.entries[name] = b
	}
	return b
}

func (b *branch) wake() { b.watch.Wake() }

// Stalled implements watch.Job.
func (b *branch) Stalled() {
	b.glob.mu.Lock()
	b.fail(fmt.Errorf("%s takes more than %v", b.name, watch.Timeout))
	b.glob.mu.Unlock()
	b.releaseAll()
}

// Look implements watch.Job.
func (b *branch) Look(woken bool) {
	g := b.glob
	if woken {
		b.admit()
		defer b.answer()
	}
	g.mu.Lock()
	idle := !woken && !b.roused && b.settled()
	b.roused = false
	g.mu.Unlock()
	if idle {
		return
	}

	listing := g.pattern.Branch(b.name)
	if !g.options.PollOnly {
		if added, _ := b.watch.Follow(listing.Points); added { // the hub reports errors
			defer b.wake()
		}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed || g.entries[b.name] != b {
		return
	}
	b.addNew(listing.Found)
	if listing.Err != nil {
		b.fail(listing.Err)
		return
	}
	b.failing = false
	b.dropGone(listing.Found)
	if listing.Gone && len(b.tenants) == 0 && !b.roused {
		delete(g.entries, b.name)
		b.close()
	}
}

// settled reports whether a poll can be spared: the branch's one directory is
// there, or its mount would have a fault.
func (b *branch) settled() bool {
	if len(b.tenants) != 1 || b.glob.pattern.Forks() || !b.tenants[0].goneSince.IsZero() {
		return false
	}
	m := b.tenants[0].mount
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.verdict.fault == nil
}

func (b *branch) fail(err error) {
	if !b.failing {
		b.glob.warnOfListing(err)
	}
	b.failing = true
}

func (b *branch) addNew(found []string) {
	g := b.glob
	known := make(map[string]bool, len(b.tenants))
	for _, t := range b.tenants {
		known[t.mount.label.path] = true
	}
	for _, path := range found {
		if known[path] || g.full(g.size) {
			continue
		}
		if m := b.add(path, nil).mount; g.started {
			m.mu.Lock()
			m.history.late = true
			m.mu.Unlock()
			m.wake()
		}
	}
}

func (b *branch) add(path string, old *Pair) *tenant {
	g := b.glob
	t := &tenant{mount: newPair(g.env, g.lane, g.feed, g.label(path), &pairReading{options: g.options, claims: g.claims}, old)}
	if inherited, _ := t.mount.Served(); inherited != nil {
		g.claims.assign(path, nil, inherited)
	}
	b.tenants = append(b.tenants, t)
	g.size++
	return t
}

func (b *branch) dropGone(found []string) {
	g, now := b.glob, time.Now()
	slices.Sort(found)
	var next time.Time
	b.tenants = slices.DeleteFunc(b.tenants, func(t *tenant) bool {
		if _, present := slices.BinarySearch(found, t.mount.label.path); present {
			t.goneSince = time.Time{}
			return false
		}
		if t.goneSince.IsZero() {
			t.goneSince = now
		}
		if due := t.goneSince.Add(g.options.RemoveAfter); now.Before(due) {
			next = certfile.Soonest(now, next, due)
			return false
		}
		g.drop(t.mount)
		return true
	})
	if b.timer != nil {
		b.timer.Stop()
	}
	if !next.IsZero() {
		b.timer = time.AfterFunc(next.Sub(now), b.wake)
	}
}

func (g *Glob) drop(m *Pair) {
	m.Close()
	served, _ := m.Served()
	g.claims.assign(m.label.path, served, nil)
	g.feed.publish(m.label.path, nil)
	g.size--
	for _, status := range m.Statuses() {
		g.env.Report(Change{Kind: Removed, Status: status})
	}
}

func (b *branch) close() {
	if b.timer != nil {
		b.timer.Stop()
	}
	b.watch.Close()
	b.releaseForGood()
	for _, t := range b.tenants {
		t.mount.Close()
	}
}
