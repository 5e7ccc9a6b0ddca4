package mount

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A TrustState is what a trust mount serves at one moment. It is immutable.
type TrustState struct {
	Mount *Trust
	// ForPeers is the trust that peers are verified against. It is nil while the mount has nothing to
	// serve.
	ForPeers *trust.Trust
	// Noted is ForPeers plus the CRL signers that peers have presented. It is for status and storage.
	Noted *trust.Trust
	// System is nil unless the system's CAs are trusted too.
	System *System
	// Peers and Deny are the patterns of peers_file and deny_file. Each is nil without its option.
	Peers, Deny *trust.Patterns
	// Bundle is the absolute path, or glob, of the bundle.
	Bundle string
	// Removed is set in the final state of a per_host mount whose host was deleted.
	Removed bool
}

// SameVerdicts reports whether two states accept and refuse the same peers.
func (s *TrustState) SameVerdicts(other *TrustState) bool {
	return s.ForPeers == other.ForPeers && s.System == other.System && s.Peers == other.Peers && s.Deny == other.Deny
}

// A Trust is a mount of CAs and CRLs.
type Trust struct {
	source *TrustSource
	path   string
	files  [parts]trustFiles
	state  atomic.Pointer[TrustState] // never nil
	notes  notes

	mu       sync.Mutex
	progress progress
	place    globPlace
	plan     layout.TrustPlan
	// last is the latest decision that was published.
	last   trust.Decision
	memory trustMemory
	// changes counts the reads that found new bundles or CRLs.
	changes uint64
	// pendingUntil is set while a change of the bundles waits for the CRLs to be read again, or the
	// other way round.
	pendingUntil time.Time
}

func (s *TrustSource) newTrust(path string, pool *watch.Pool, place globPlace, old *Trust) *Trust {
	o := &s.options
	m := &Trust{source: s, path: path, place: place, plan: layout.TrustPlan{Bundle: o.Bundle, CRL: o.CRL, MorePaths: o.MorePaths}}
	m.plan.IsFile = o.PerHost && o.Bundle == ""
	if o.sharesDirectory() {
		m.plan.OwnList = m.Host() + ".crl"
	}
	m.files[bundles].candidate.Bundles = []trust.BundleFile{{Fault: errUnread}}
	m.state.Store(&TrustState{Mount: m})
	if old != nil {
		m.inherit(old)
	}
	for p := range parts {
		f := &m.files[p]
		f.mount, f.part = m, p
		f.reader = reader[trustSelection]{owner: f, path: path, timing: &o.Timing, digest: f.lastRead.digest}
		f.reader.task = s.env.Hub.NewTask(pool, &f.reader, o.Period(), nil)
	}
	if o.PerHost {
		s.hosts.Store(m.Host(), m)
	}
	return m
}

func (m *Trust) inherit(old *Trust) {
	old.mu.Lock()
	defer old.mu.Unlock()
	state := *old.State()
	if state.Noted == nil || len(state.Noted.CAs) == 0 && !m.source.options.Optional {
		return
	}
	m.progress.inherit(&old.progress)
	m.place.setFound(m, old.place.found)
	m.plan, m.memory, m.place.entry = old.plan, old.memory, old.place.entry
	m.notes.lastRefusal.Store(old.notes.lastRefusal.Load())
	for p := range parts {
		m.files[p].candidate, m.files[p].lastRead = old.files[p].candidate, old.files[p].lastRead
	}
	state.Mount = m
	m.state.Store(&state)
}

// Path returns the mount's directory or file.
func (m *Trust) Path() string { return m.path }

// Source returns the configured path that the mount belongs to.
func (m *Trust) Source() *TrustSource { return m.source }

// State returns what the mount serves. It takes no lock.
func (m *Trust) State() *TrustState { return m.state.Load() }

// Unusable returns a *StartError if the mount would have nothing to serve.
func (m *Trust) Unusable() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if d := m.decision(m.candidate(), m.State().Noted, trust.News{Stored: m.memory.stored}, time.Now()); d.Serve == nil {
		return &StartError{Path: m.path, Fault: d.Fault}
	}
	return nil
}

// Panicked reports a panic in any work for the mount as a fault of the mount.
func (m *Trust) Panicked(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.source.env.reportAll(m.progress.recordPanic(err, m.State().Noted != nil), m.describe)
}

func (m *Trust) describe() status.Status {
	o := &m.source.options
	m.progress.watchErr = cmp.Or(m.files[bundles].watchErr, m.files[lists].watchErr)
	s := m.progress.status(Key{Role: status.RoleTrust, Path: m.path, File: o.Bundle})
	s.Glob, s.LastRefusal = m.place.glob(), m.notes.lastRefusal.Load()
	if err := m.memory.trouble; err != nil { // the keeper has logged it
		s.Warnings = append(s.Warnings, "the CRLs may not survive a restart, since storage fails: "+fault.BriefError(err))
	}
	if served := m.State().Noted; served != nil {
		s.Served, s.ListsDue = trust.Summarize(served.CAs, served.CRLs()), m.last.ListsDue
		for i, ca := range served.CAs {
			s.Served.CAs[i].KeptUntil = served.KeptUntil(ca, o.KeepRemovedCAs).UTC()
		}
		now := time.Now()
		inDate := !now.Before(s.Served.NotBefore) && !now.After(s.Served.NotAfter)
		awaitsFirstBundle := len(served.CAs) == 0 && o.Optional
		s.Serving = !m.last.LocksOut && (inDate || awaitsFirstBundle)
	}
	if o.PeersFile != "" {
		s.PeerPatterns = new(m.State().Peers.Len())
	}
	if o.DenyFile != "" {
		s.DenyPatterns = new(m.State().Deny.Len())
	}
	c := m.onDisk()
	if cas, crls := c.Content(); len(cas) > 0 {
		s.OnDisk = trust.Summarize(cas, crls)
	}
	for _, file := range c.Bundles {
		if file.Name != "" && !file.Foreign {
			s.Files = append(s.Files, fault.Printable(file.Name))
		}
	}
	for _, file := range c.Lists {
		if len(file.Lists) > 0 && !slices.Contains(s.Files, fault.Printable(file.Name)) {
			s.Files = append(s.Files, fault.Printable(file.Name))
		}
	}
	return s
}

// replay calls a subscriber with the present state. The lock keeps that call in order with later
// changes.
func (m *Trust) replay(f func(old, next *TrustState)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f(&TrustState{Mount: m}, m.State())
}

// Check reads the files. It then decides at once, even if changed bundles are still waiting for the CRLs
// to be read again, or the other way round.
func (m *Trust) Check(ctx context.Context, cause watch.Cause) {
	watch.Check(ctx, cause, m.tasks()...)
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.pendingUntil.IsZero() && ctx.Err() == nil {
		m.decide()
	}
}

// The methods below implement member.

// Status describes the mount.
func (m *Trust) Status() (status.Status, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.progress.started || !m.place.isShown() {
		return status.Status{}, false
	}
	m.refresh(time.Now())
	return m.describe(), true
}

func (m *Trust) tasks() []*watch.Task {
	return []*watch.Task{m.files[bundles].reader.task, m.files[lists].reader.task}
}

func (m *Trust) start() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.progress.started, m.place.arrived = true, !m.place.isShown()
	if m.place.replaced {
		m.place.listing.task.Poll()
	}
	m.decide()
	if m.progress.faulty() || !m.place.isShown() { // a mount with a fault watches more files
		for _, task := range m.tasks() {
			task.Poll()
		}
	}
}

func (m *Trust) presence() presence {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.place.presence
}

func (*Trust) depart() bool { return true }

func (m *Trust) remove() {
	m.source.hosts.CompareAndDelete(m.Host(), m)
	m.close()
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.place.found {
		return
	}
	last := m.describe()
	m.place.setFound(m, false)
	m.tell(&TrustState{Mount: m, Removed: true})
	m.source.env.Report(status.Change{Kind: status.Removed, Status: last})
}

func (m *Trust) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.progress.closed = true
	for _, task := range m.tasks() {
		task.Close()
	}
}
