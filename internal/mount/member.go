package mount

import (
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/status"
)

// membership is a mount's standing in its glob.
type membership struct {
	// found is set once the path has led to a directory. Until then the mount
	// is only an entry that matches, such as a README, and is not reported.
	found bool
	// arrived is set if that was after the glob had started.
	arrived bool
	// listing is polled when the directory goes or comes back.
	listing *watch.Task
}

// add returns a new mount, which inherits from old if that is not nil. Like
// remove, it is called with the glob's lock held.
func (g *Glob) add(path string, old *Pair, listing *watch.Task) *Pair {
	m := g.group.newPair(path, old)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.member.listing, g.mounts[path] = listing, m
	if m.member.found {
		g.found.Add(1)
	}
	return m
}

// remove takes a mount out of service for good.
func (g *Glob) remove(m *Pair) {
	delete(g.mounts, m.Path())
	m.Close()
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.member.found {
		return
	}
	last := m.describe()
	g.found.Add(-1)
	g.contests.set(m, nil)
	g.troubled.Delete(m)
	m.served.Store(nil)
	m.awaitsStaple.Store(nil)
	m.setWorks(false, false)
	m.tell()
	g.group.env.Report(status.Change{Kind: status.Removed, Status: last})
}

func (m *Pair) isFound() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.member.found
}

// notePresence is called with the mount's lock held. It hides a match that has
// nothing to serve, such as a key or a CA's file, unless it has served a pair:
// then it may be half written.
func (m *Pair) notePresence(present bool) {
	g := m.group.glob
	if g == nil || m.state.closed {
		return
	}
	hidden := m.candidate.NoLeaf && m.Current() == nil
	switch {
	case hidden && m.member.found:
		m.member.found = false
		g.found.Add(-1)
		g.troubled.Delete(m)
	case !hidden && present && !m.member.found:
		m.member.found = true
		g.found.Add(1)
	}
	var absentAt *time.Time
	if hidden || !present {
		absentAt = new(time.Now())
	}
	before := m.absentAt.Swap(absentAt)
	// One that is gone may have stayed for a host, which another has brought since.
	if (before != nil && m.Current() != nil || (before == nil) != (absentAt == nil)) && m.member.listing != nil {
		m.member.listing.Poll()
	}
}
