package mount

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Mount follows the certificate and the key in one directory or file.
type Mount struct {
	source *Source
	reader reader[layout.PairSelection]
	// state is what the table and the subscribers have been given. It is never nil.
	state   atomic.Pointer[State]
	parsing atomic.Bool
	parsed  *parsedFiles // only the reader uses it

	mu       sync.Mutex
	progress progress
	place    globPlace
	plan     layout.PairPlan // only the reader changes it
	files    certfile.Parsed
	// pairs equals the pairs in state once the mount has started. Until then it is unpublished.
	pairs    policy.Pairs
	departed bool
	memory   memory
	// unannounced is the last decision made before the mount started. start reuses it, because a glob
	// starts its mounts serially and deciding again would use only one core.
	unannounced *policy.Outcome
}

func (s *Source) newMount(path string, pool *watch.Pool, place globPlace, old *Mount) *Mount {
	m := &Mount{source: s, place: place, plan: layout.PairPlan{PairConfig: s.layout}, files: certfile.Parsed{Fault: errUnread}}
	m.reader = reader[layout.PairSelection]{owner: m, path: path, timing: &s.options.Timing, quickPolls: true}
	m.reader.task = s.env.Hub.NewTask(pool, &m.reader, s.options.Period(), nil)
	m.state.Store(&State{Mount: m})
	if old != nil {
		m.inherit(old)
	}
	return m
}

func (m *Mount) inherit(old *Mount) {
	old.mu.Lock()
	defer old.mu.Unlock()
	o, main := m.source.options, old.pairs.Main()
	if main != nil && main.Bootstrap && !o.Bootstrap {
		return
	}
	wasPickedByName := main != nil && old.plan.Picked() != ""
	if wasPickedByName && len(m.plan.Names) > 0 && main.Names.Count(m.plan.Names) == 0 {
		return // the old mount served another site's pair from the same directory
	}
	m.progress.inherit(&old.progress)
	m.place.setFound(m, old.place.found)
	m.pairs, m.files, m.memory, m.departed = old.pairs.Inherit(o.Rules), old.files, old.memory, old.departed
	if isNew := m.pairs.Newest == nil && (main != nil || m.pairs.LastGood != old.pairs.LastGood); isNew {
		m.progress.history, m.memory = history{}, memory{} // no inherited pair covers the new names, so start afresh
	}
	m.plan = old.plan
	m.plan.PairConfig = m.source.layout
	if slices.Equal(old.plan.Names, m.plan.Names) { // otherwise the same files may give another pair
		m.reader.digest = m.progress.lastRead.digest
	}
	// The new mount takes over the old mount's claims, so that a reload moves no name to another mount.
	m.state.Store(&State{Mount: m, Pairs: m.pairs, Departed: m.departed})
	m.source.env.Table.file(old.State(), m.State())
}

// Path returns the mount's directory or file.
func (m *Mount) Path() string { return m.reader.path }

// Source returns the configured path that the mount belongs to.
func (m *Mount) Source() *Source { return m.source }

// State returns what the mount serves. It takes no lock.
func (m *Mount) State() *State { return m.state.Load() }

// Unusable returns a *StartError if the mount has nothing to serve.
func (m *Mount) Unusable() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pairs.Newest != nil {
		return nil
	}
	return &StartError{Path: m.Path(), Fault: policy.Unusable(m.currentFiles(time.Now()), m.source.options.Rules)}
}

// Status describes the mount, based only on its files and history. Package site adds what depends on
// sites and on other mounts.
func (m *Mount) Status() (status.Status, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.progress.started || !m.place.isShown() {
		return status.Status{}, false
	}
	m.refresh(time.Now())
	return m.describe(), true
}

func (m *Mount) describe() status.Status {
	o := m.source.options
	s := m.progress.status(Key{Role: o.Role, Path: m.Path(), File: cmp.Or(o.Certificate, m.plan.Picked())})
	s.Glob = m.place.glob()
	files := m.chooseLeaf(time.Now())
	if files.Certificate != "" {
		s.Files = status.Printable(append(slices.Compact([]string{files.Certificate, files.Key}), files.Chain...))
	}
	main := m.pairs.Main()
	if main != nil {
		s.Served, s.Serving = main.Summary(), main.Sound()
	}
	switch {
	case files.Pair == nil:
		s.OnDisk = certfile.Summarize(files.Leaf)
	case main != nil && main.Pair.Equal(files.Pair):
		s.OnDisk = s.Served
	default:
		s.OnDisk = certfile.SummarizePair(files.Pair)
	}
	return s
}

// Drop removes a tenant at once, if its directory is gone.
func (m *Mount) Drop() (dropped bool) {
	return m.place.listing != nil && m.place.listing.dropGone(m) // no lock is needed, since place.listing never changes
}

// replay calls a subscriber with the current state. The lock keeps that call in order with later
// changes.
func (m *Mount) replay(f func(old, next *State)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if state := m.State(); state.Newest != nil {
		f(&State{Mount: m}, state)
	}
}

// claimFirst starts the mount, and makes its claims on these names the earliest.
func (m *Mount) claimFirst(names []string) {
	m.start()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.source.env.Table.putFirst(m, names)
}

// The methods below implement member.

func (m *Mount) tasks() []*watch.Task { return []*watch.Task{m.reader.task} }

func (m *Mount) start() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.progress.started {
		return
	}
	m.progress.started, m.place.arrived = true, !m.place.isShown()
	if now := time.Now(); m.canAnnounce(now) {
		m.announce(*m.unannounced, now)
	} else {
		m.decide()
	}
	m.unannounced = nil
	if m.progress.faulty() || !m.place.isShown() {
		// The first read may not have finished, and a faulty mount watches more files.
		m.reader.task.Poll()
	}
}

// canAnnounce reports whether the last decision before the start still holds.
func (m *Mount) canAnnounce(now time.Time) bool {
	if m.unannounced == nil || m.progress.closed || !m.place.isShown() {
		return false
	}
	next := m.unannounced.Next
	return (next.IsZero() || now.Before(next)) && m.pairs.VerifiedUnder(m.source.currentRoots())
}

func (m *Mount) presence() presence {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.place.presence
}

func (m *Mount) depart() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.pairs.Main().Sound() || m.source.options.Allows(fault.LostName) || m.source.env.Table == nil {
		return true
	}
	if !m.departed {
		m.departed = true
		m.decide()
	}
	return false
}

func (m *Mount) remove() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.progress.closed = true
	m.reader.task.Close()
	if !m.place.found {
		return
	}
	last := m.describe()
	m.place.setFound(m, false)
	m.pairs = policy.Pairs{}
	m.publish(&State{Mount: m})
	m.source.env.Report(status.Change{Kind: status.Removed, Status: last})
}

func (m *Mount) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.progress.closed = true
	m.reader.task.Close()
	m.source.env.Table.replace(m.State(), &State{Mount: m})
}
