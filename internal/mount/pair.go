package mount

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Pair is a mount of a certificate and its key.
type Pair struct {
	*shared
	reader  reader[layout.PairSelection]
	served  atomic.Pointer[Served]
	parsing atomic.Bool

	state
	plan      layout.PairPlan // only the reader changes it
	candidate certfile.Parsed
	bootstrap *certfile.Pair // served until there is a real pair
	membership
}

// shared is what all mounts of one configured path have in common.
type shared struct {
	env         Env
	options     PairOptions
	files       *layout.PairConfig
	pool        *watch.Pool
	subscribers subscribers[Subscriber]
	group       *Group // nil outside a glob
	roots
}

// NewPair returns a mount that is yet to start. It inherits from old, which may
// be nil and otherwise has the same key.
func NewPair(env Env, options PairOptions, old *Pair) *Pair {
	s := &shared{env: env, options: options, files: options.pairConfig(false), pool: watch.NewPool(1)}
	m := s.newPair(options.Path, old)
	s.followTrust(m.reader.task.Wake)
	return m
}

func (s *shared) newPair(path string, old *Pair) *Pair {
	o := &s.options
	m := &Pair{
		shared:    s,
		plan:      layout.PairPlan{PairConfig: s.files},
		candidate: certfile.Parsed{Fault: errUnread},
	}
	m.found = s.group == nil
	if old != nil {
		old.mu.Lock()
		if old.bootstrap == nil || o.Bootstrap {
			m.inherit(&old.state)
			m.plan, m.candidate, m.bootstrap, m.found = old.plan, old.candidate, old.bootstrap, old.found
			m.served.Store(old.served.Load())
			m.adoptConfig()
		}
		old.mu.Unlock()
	}
	m.reader = reader[layout.PairSelection]{owner: m, path: path, timing: &o.Timing, digest: m.lastRead.digest}
	m.mu.Lock() // a poll may come before the task is assigned
	defer m.mu.Unlock()
	m.reader.task = s.env.Hub.NewTask(s.pool, &m.reader, o.Period(), nil)
	return m
}

// Path returns the mount's directory or file.
func (m *Pair) Path() string { return m.reader.path }

// Start reads the mount and begins to serve it. If there is nothing to serve it
// returns a *StartError, and can then be closed, begun or started again.
func (m *Pair) Start() error {
	watch.Check(context.Background(), watch.Requested, m.reader.task)
	m.mu.Lock()
	d := m.decision(nil, time.Now())
	m.mu.Unlock()
	if d.Serve == nil {
		return &StartError{Path: m.Path(), Fault: d.Fault}
	}
	m.Begin()
	return nil
}

// Begin lets the mount decide and report, whether or not it has a pair to serve.
func (m *Pair) Begin() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.started, m.arrived = true, !m.found
	if m.decide(); m.faulty() || !m.found {
		// The first read may not have finished, and a faulty mount watches more files.
		m.reader.task.Poll()
	}
}

// Restore counts a pair as served by a mount that has not started.
func (m *Pair) Restore(pair *certfile.Pair) { m.served.Store(newServed(pair)) }

// Offer sets the bootstrap certificate, unless the mount has had a real one.
func (m *Pair) Offer(bootstrap *certfile.Pair) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.served.Load() == nil || m.bootstrap != nil {
		m.bootstrap = bootstrap
		m.decide()
	}
}

// Served returns the pair that is served, and whether it is a bootstrap certificate.
func (m *Pair) Served() (pair *certfile.Pair, bootstrap bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.served.Load().pair(), m.outcome.State == status.Bootstrap
}

// Check implements registry.Source.
func (m *Pair) Check(ctx context.Context, path string, cause watch.Cause) {
	if m.options.MountKey().Status().Matches(path) {
		watch.Check(ctx, cause, m.reader.task)
	}
}

// Statuses implements registry.Source.
func (m *Pair) Statuses() []status.Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.started || !m.found {
		return nil
	}
	return []status.Status{m.describe()}
}

// Probe implements registry.Source.
func (m *Pair) Probe() []status.Status { return m.Statuses() }

// Close implements registry.Source. The mount keeps its last pair.
func (m *Pair) Close() {
	if m.group == nil {
		m.unfollowTrust()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.closed = true
	m.reader.task.Close()
}

func (m *Pair) poll(now time.Time) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.due(now) || m.hasTwin {
		m.decide()
	}
	m.reader.task.WakeAt(m.outcome.Next)
	return m.faulty()
}

func (m *Pair) selectFiles(s *snapshot.Snapshot) layout.PairSelection {
	m.mu.Lock()
	plan := m.plan
	m.mu.Unlock()
	return plan.Read(s)
}

func (m *Pair) update(selection layout.PairSelection, snap *snapshot.Snapshot, result readResult) bool {
	candidate, plan := m.candidate, m.plan
	if result.changed {
		m.parsing.Store(true) // before the lock, so that a long wait is not blamed on the disk
		if m.group != nil && snap.Size() > largeFiles {
			m.group.large.Lock()
			defer m.group.large.Unlock()
		}
		candidate, plan = selection.Parse(snap)
		m.parsing.Store(false)
		m.awaitTrust(candidate.Pair)
	}
	if served := m.served.Load().pair(); served != nil && served.Equal(candidate.Pair) {
		candidate.Pair, candidate.Leaf = served, served.Leaf() // one copy in memory is enough
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	m.candidate, m.plan, m.lastRead, m.hanging = candidate, plan, result, false
	m.notePresence(selection)
	m.decide()
	return m.faulty()
}

func (m *Pair) stalled() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hanging = true
	m.setPresent(true)
	m.decide()
}

// decision changes nothing. With an obstacle it keeps what is served.
func (m *Pair) decision(obstacle *fault.Fault, now time.Time) policy.Decision[certfile.Pair] {
	served, bootstrap, candidate := m.served.Load().pair(), m.bootstrap, m.candidate
	if bootstrap != nil {
		if obstacle != nil {
			bootstrap = served
		}
		served = nil
	}
	if m.hanging {
		candidate = certfile.Parsed{Fault: m.stallFault()}
	}
	o := &m.options
	d := policy.Decide(candidate, served, policy.Inputs{
		Path: m.Path(), Role: o.Role, Names: o.Names, Hosts: o.Hosts, Allow: o.Allow,
		Roots: m.currentRoots(), SystemRoots: systemRoots, Verified: m.outcome.Verified,
		Revoked: served != nil && m.served.Load().OCSP.Revoked, Obstacle: obstacle,
	}, now)
	if d.Serve == nil && bootstrap != nil {
		d.Serve, d.State = bootstrap, status.Bootstrap
	}
	return d
}

// decide makes a decision, publishes it and reports it. The caller holds the lock.
func (m *Pair) decide() {
	if !m.started || !m.found || m.closed {
		return
	}
	now, old := time.Now(), m.served.Load().pair()
	d := m.decision(nil, now)
	if d.Serve != old {
		if obstacle := m.publish(newServed(d.Serve), now); obstacle != nil {
			if d = m.decision(obstacle, now); obstacle.Reason == fault.CacheLocked {
				d.Next = now.Add(retryPublish)
			}
		}
	}
	if d.State != status.Bootstrap {
		m.bootstrap = nil
	}
	twin := m.twinWarning()
	if m.hasTwin = twin != ""; m.hasTwin {
		d.Warnings = append(d.Warnings, twin)
	}
	m.reader.task.WakeAt(d.Next)
	m.setTroubled(d.Fault != nil || d.Lapse != "")

	t := transition{replaced: d.Serve != old, renewed: old != nil, inGlob: m.group != nil, arrived: m.arrived}
	m.env.reportAll(m.record(d.Outcome, t, now), m.describe)
}

func (m *Pair) key() Key {
	return Key{Role: m.options.Role, Path: m.Path(), File: cmp.Or(m.options.Certificate, m.plan.Picked())}
}

func (m *Pair) describe() status.Status {
	s, served := m.status(m.key()), m.served.Load().pair()
	if m.group != nil {
		s.Glob = fault.Printable(m.options.Path)
	}
	if m.candidate.Certificate != "" {
		s.Files = status.Printable(m.fileNames())
	}
	s.Served = certfile.SummarizePair(served)
	switch m.candidate.Pair {
	case nil:
		s.OnDisk = certfile.Summarize(m.candidate.Leaf)
	case served:
		s.OnDisk = s.Served
	default:
		s.OnDisk = certfile.SummarizePair(m.candidate.Pair)
	}
	return s
}
