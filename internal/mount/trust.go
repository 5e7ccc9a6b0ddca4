package mount

import (
	"cmp"
	"context"
	"crypto/sha256"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// patience is how long a change of the bundles waits for the lists to be read
// again, or the other way round, beyond the time to settle.
const patience = 300 * time.Millisecond

// TrustOptions configure a Trust.
type TrustOptions struct {
	Path, Bundle, CRL string
	MorePaths         []string
	// Literal is set if the paths are no globs, whatever their characters.
	Literal bool
	Timing
	// Optional lets the mount serve no CAs until its first good bundle.
	Optional bool
	// SystemRoots is set if the system's CAs are trusted beside the mount's.
	SystemRoots bool
	// Degraded lets the mount start with no CAs whatever its fault.
	Degraded bool
	// RequireCRL makes a fault of a list that is missing or overdue.
	RequireCRL bool
}

// MountKey returns the key of the mount.
func (o TrustOptions) MountKey() Key {
	return Key{status.RoleTrust, o.Path, o.Bundle, strings.Join(append([]string{o.CRL}, o.MorePaths...), "\x00")}
}

// A Trust is a mount of CAs and revocation lists.
type Trust struct {
	env         Env
	options     TrustOptions
	files       [parts]trustFiles
	served      atomic.Pointer[trust.Trust]
	subscribers subscribers[func(*trust.Trust)]
	// bundle is the absolute path of the bundle, or its glob.
	bundle atomic.Pointer[string]

	mu       sync.Mutex
	progress progress
	plan     layout.TrustPlan
	listsDue time.Time
	// system is what subscribers have last seen of the system's CAs.
	system *System
	// stored are lists that the next decision takes in, and recalled is set once storage has answered.
	stored   trust.Stored
	recalled bool
	// taught is set while subscribers have not seen what a handshake taught.
	taught bool
	// notes are warnings from the modules that use the mount.
	notes []*func() string
	// changes counts the reads that found new bundles or lists.
	changes uint64
	// pendingUntil is set while a change waits for the other part.
	pendingUntil time.Time
}

// NewTrust returns a mount that is yet to start. It inherits from old, which may
// be nil and otherwise has the same key.
func NewTrust(env Env, options TrustOptions, old *Trust) *Trust {
	m := &Trust{env: env, options: options, plan: layout.TrustPlan{Bundle: options.Bundle, CRL: options.CRL, MorePaths: options.MorePaths}}
	m.files[bundles].candidate.Bundles = []trust.BundleFile{{Fault: errUnread}}
	if old != nil {
		old.mu.Lock()
		if served := old.Current(); served != nil && (len(served.CAs) > 0 || options.Optional) {
			m.progress.inherit(&old.progress)
			m.plan, m.recalled = old.plan, old.recalled
			for p := range parts {
				m.files[p].candidate, m.files[p].lastRead = old.files[p].candidate, old.files[p].lastRead
			}
			m.served.Store(served)
		}
		old.mu.Unlock()
	}
	pool := watch.NewPool(int(parts))
	for p := range parts {
		f := &m.files[p]
		f.mount, f.part = m, p
		f.reader = reader[trustSelection]{owner: f, path: options.Path, timing: &m.options.Timing, digest: f.lastRead.digest}
		f.reader.task = env.Hub.NewTask(pool, &f.reader, options.Period(), nil)
	}
	return m
}

// Start reads the mount and begins to serve it. If there is nothing to serve it
// returns a *StartError, and can then be closed, or started degraded.
func (m *Trust) Start() error {
	m.files[bundles].reader.task.Start()
	m.files[lists].reader.task.Start()
	m.read(context.Background(), watch.Requested)
	m.mu.Lock()
	defer m.mu.Unlock()
	if d := m.decision(time.Now()); d.Serve == nil && !m.options.Degraded {
		return &StartError{Path: m.options.Path, Fault: d.Fault}
	}
	m.start()
	return nil
}

func (m *Trust) start() {
	m.progress.started = true
	m.decide()
	if m.progress.faulty() { // a mount with a fault watches more files
		m.files[bundles].reader.task.Poll()
		m.files[lists].reader.task.Poll()
	}
}

// Current returns the trust that is served. It takes no lock.
func (m *Trust) Current() *trust.Trust { return m.served.Load() }

// Subscribe calls f with the trust of now, and then with each replacement. f
// must be quick, and must not call the mount, but for Current.
func (m *Trust) Subscribe(f func(*trust.Trust)) (cancel func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f(m.Current())
	return m.subscribers.add(f)
}

// Check implements registry.Source.
func (m *Trust) Check(ctx context.Context, path string, cause watch.Cause) {
	if !m.options.MountKey().Status().Matches(path) {
		return
	}
	m.read(ctx, cause)
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.pendingUntil.IsZero() && ctx.Err() == nil {
		m.decide()
	}
}

func (m *Trust) read(ctx context.Context, cause watch.Cause) {
	watch.Check(ctx, cause, m.files[bundles].reader.task, m.files[lists].reader.task)
}

// Statuses implements registry.Source.
func (m *Trust) Statuses() []status.Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	return []status.Status{m.describe()}
}

// Probe implements registry.Source.
func (m *Trust) Probe() []status.Status { return m.Statuses() }

// Close implements registry.Source.
func (m *Trust) Close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.progress.closed = true
	for p := range parts {
		m.files[p].reader.task.Close()
	}
}

// Panicked makes a fault of a panic in any work for the mount.
func (m *Trust) Panicked(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.env.reportAll(m.progress.recordPanic(err, m.Current() != nil), m.describe)
}

// awaitOther has the lists read again after a change of the bundles, or the
// other way round. So one update of both is one rotation, and a new CA is not
// trusted ahead of its list.
func (m *Trust) awaitOther(changed part) {
	m.changes++
	if m.pendingUntil.IsZero() {
		m.pendingUntil = time.Now().Add(m.options.Settle + patience)
	}
	m.files[bundles+lists-changed].reader.task.Wake()
}

// decideTogether decides unless a change is still waiting for the other part.
// Parsing always ends, so only reading is given a limit.
func (m *Trust) decideTogether() {
	for _, p := range []part{bundles, lists} {
		f := &m.files[p]
		if m.pendingUntil.IsZero() || f.seen == m.changes || f.hanging {
			continue
		}
		if f.parsing {
			return
		}
		if time.Now().Before(m.pendingUntil) {
			m.files[bundles+lists-p].reader.task.WakeAt(m.pendingUntil)
			return
		}
	}
	m.decide()
}

// candidate joins the parts. One that hangs counts as a file with that fault.
func (m *Trust) candidate() trust.Candidate {
	c := trust.Candidate{Bundles: m.files[bundles].candidate.Bundles, Lists: m.files[lists].candidate.Lists}
	if m.files[bundles].hanging {
		c.Bundles = []trust.BundleFile{{Fault: errHanging}}
	}
	if m.files[lists].hanging {
		f := *errHanging
		f.File = m.options.CRL
		c.Lists = append([]trust.ListFile{{Fault: &f, Required: true}}, c.Lists...)
	}
	return c
}

func (m *Trust) decision(now time.Time) trust.Decision {
	o, served, stored := m.options, m.Current(), m.stored
	if served == nil {
		stored = stored.With(m.earlier())
	}
	return trust.Decide(m.candidate(), served, stored, trust.Options{Path: o.Path, OptionalBundle: o.Optional, RequireCRL: o.RequireCRL}, now)
}

// decide makes a decision, publishes it and reports it. The caller holds the lock.
func (m *Trust) decide() {
	if !m.progress.started || m.progress.closed {
		return
	}
	now := time.Now()
	d := m.decision(now)
	m.pendingUntil, m.listsDue = time.Time{}, d.ListsDue
	if d.Serve != nil {
		m.stored = trust.Stored{}
	}
	m.bundle.Store(new(m.bundlePath()))
	old := m.served.Swap(d.Serve)
	if system := m.systemRoots(); d.Serve != old || system != m.system || m.taught {
		m.system, m.taught = system, false
		for _, subscriber := range m.subscribers.all() {
			(*subscriber)(d.Serve)
		}
	}
	m.files[bundles].reader.task.WakeAt(d.Next)

	outcome := policy.Outcome{State: status.Current}
	if d.Fault != nil {
		outcome.State, outcome.Fault = policy.StateOf(d.Fault, d.Serve != nil), d.Fault
	}
	outcome.Warnings, outcome.ExpiredWarning, outcome.Next = slices.Concat(d.Warnings, m.noted()), d.ExpiredWarning, d.Next
	a, b := m.files[bundles].lastRead, m.files[lists].lastRead
	m.progress.lastRead = readResult{
		digest:   sha256.Sum256(slices.Concat(a.digest[:], b.digest[:])),
		warnings: slices.Compact(slices.Concat(a.warnings, b.warnings)),
	}
	changes := m.progress.record(outcome, transition{replaced: d.Serve != old && !d.Serve.SameFiles(old), renewed: old != nil}, now)
	if len(changes) > 0 && changes[0].Kind == status.Rotated {
		changes[0].Added, changes[0].Removed = d.Serve.Beyond(old), old.Beyond(d.Serve)
	}
	m.env.reportAll(changes, m.describe)
}

// systemRoots returns nil unless the mount is used beside the system's CAs.
func (m *Trust) systemRoots() *System {
	if !m.options.SystemRoots {
		return nil
	}
	return SystemRoots()
}

func (m *Trust) describe() status.Status {
	m.progress.watchErr = cmp.Or(m.files[bundles].watchErr, m.files[lists].watchErr)
	s := m.progress.status(m.options.MountKey())
	if served := m.Current(); served != nil {
		s.Served, s.ListsDue = trust.Summarize(served.CAs, served.CRLs()), m.listsDue
		now := time.Now()
		s.Serving = len(served.CAs) == 0 && m.options.Optional || !now.Before(s.Served.NotBefore) && !now.After(s.Served.NotAfter)
	}
	c := trust.Candidate{Bundles: m.files[bundles].candidate.Bundles, Lists: m.files[lists].candidate.Lists}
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

// HasBundleInFirstPath reports whether any trusted CA came from the first path.
func (m *Trust) HasBundleInFirstPath() bool {
	served := m.Current()
	return served != nil && slices.ContainsFunc(served.BundleFiles(), func(name string) bool {
		return !filepath.IsAbs(name) || name == m.options.Path || filepath.Dir(name) == filepath.Dir(m.options.Bundle)
	})
}
