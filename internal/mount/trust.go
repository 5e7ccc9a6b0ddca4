package mount

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
	"github.com/certmount/caddy-certmount/internal/layout"
	"github.com/certmount/caddy-certmount/internal/policy"
	"github.com/certmount/caddy-certmount/internal/snapshot"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/trust"
	"github.com/certmount/caddy-certmount/internal/watch"
)

// TrustOptions configure a Trust.
type TrustOptions struct {
	Path, Bundle, CRL string
	Timing
	// Optional lets the mount serve no CAs until its first good bundle.
	Optional bool
}

// MountKey returns the key of the mount.
func (o TrustOptions) MountKey() Key { return Key{status.RoleTrust, o.Path, o.Bundle, o.CRL} }

// A Trust is a mount of CAs and revocation lists.
type Trust struct {
	env         Env
	options     TrustOptions
	reader      reader[layout.TrustSelection]
	served      atomic.Pointer[trust.Trust]
	subscribers subscribers[func(*trust.Trust)]

	state
	plan      layout.TrustPlan // only the reader changes it
	candidate policy.TrustCandidate
}

// NewTrust returns a mount that is yet to start. It inherits from old, which may
// be nil and otherwise has the same key.
func NewTrust(env Env, options TrustOptions, old *Trust) *Trust {
	m := &Trust{
		env: env, options: options,
		plan:      layout.TrustPlan{Bundle: options.Bundle, CRL: options.CRL},
		candidate: policy.TrustCandidate{BundleFault: errUnread},
	}
	if old != nil {
		old.mu.Lock()
		if served := old.Current(); len(served.CAs) > 0 || options.Optional {
			m.inherit(&old.state)
			m.plan, m.candidate = old.plan, old.candidate
			m.served.Store(served)
		}
		old.mu.Unlock()
	}
	m.reader = reader[layout.TrustSelection]{owner: m, path: options.Path, timing: &m.options.Timing, digest: m.lastRead.digest}
	m.mu.Lock() // a poll may come before the task is assigned
	defer m.mu.Unlock()
	m.reader.task = env.Hub.NewTask(watch.NewPool(1), &m.reader, options.Period(), nil)
	return m
}

// Start reads the mount and begins to serve it. If there is nothing to serve it
// returns a *StartError, and can then be closed or begun.
func (m *Trust) Start() error {
	watch.Check(context.Background(), watch.Requested, m.reader.task)
	m.mu.Lock()
	d := m.decision(time.Now())
	m.mu.Unlock()
	if d.Serve == nil {
		return &StartError{Path: m.options.Path, Fault: d.Fault}
	}
	m.Begin()
	return nil
}

// Begin lets the mount decide and report, whether or not it has CAs to serve.
func (m *Trust) Begin() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.started = true
	if m.decide(); m.faulty() {
		m.reader.task.Poll() // a mount with a fault watches more files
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
	if m.options.MountKey().Status().Matches(path) {
		watch.Check(ctx, cause, m.reader.task)
	}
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
	m.closed = true
	m.reader.task.Close()
}

func (m *Trust) poll(now time.Time) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.due(now) {
		m.decide()
	}
	m.reader.task.WakeAt(m.outcome.Next)
	return m.faulty()
}

func (m *Trust) selectFiles(s *snapshot.Snapshot) layout.TrustSelection {
	m.mu.Lock()
	plan := m.plan
	m.mu.Unlock()
	return plan.Read(s)
}

func (m *Trust) update(selection layout.TrustSelection, snap *snapshot.Snapshot, result readResult) bool {
	c := m.candidate
	if result.changed {
		bundle, crl := selection.Files(snap)
		c = policy.TrustCandidate{BundleFile: selection.Plan.Bundle, CRLFile: crl.Name}
		c.Bundle, c.BundleFault = certfile.ParseBundle(bundle)
		c.CRLs, c.CRLRepairs, c.CRLFault = trust.ParseCRLs(crl)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.candidate, m.plan, m.lastRead, m.hanging = c, selection.Plan, result, false
	m.decide()
	return m.faulty()
}

func (m *Trust) stalled() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hanging = true
	m.decide()
}

func (m *Trust) decision(now time.Time) policy.Decision[trust.Trust] {
	if m.hanging {
		return policy.Reject(m.Current(), errHanging)
	}
	o := m.options
	return policy.DecideTrust(m.candidate, m.Current(), policy.TrustInputs{Path: o.Path, Optional: o.Optional, CRLRequired: o.CRL != ""}, now)
}

// decide makes a decision, publishes it and reports it. The caller holds the lock.
func (m *Trust) decide() {
	if !m.started || m.closed {
		return
	}
	now := time.Now()
	d := m.decision(now)
	old := m.served.Swap(d.Serve)
	if d.Serve != old {
		for _, subscriber := range m.subscribers.all() {
			(*subscriber)(d.Serve)
		}
	}
	m.reader.task.WakeAt(d.Next)
	m.env.reportAll(m.record(d.Outcome, transition{replaced: d.Serve != old, renewed: old != nil}, now), m.describe)
}

func (m *Trust) describe() status.Status {
	s, c := m.status(m.options.MountKey()), m.candidate
	if served := m.Current(); served != nil {
		s.Served = status.SummarizeTrust(served.CAs, trust.Newest(served.CRLs))
	}
	if c.Bundle != nil {
		s.OnDisk = status.SummarizeTrust(c.Bundle.CAs, c.CRLs)
	}
	if m.plan.Bundle != "" {
		s.Files = append(s.Files, fault.Printable(m.plan.Bundle))
	}
	if len(c.CRLs) > 0 {
		s.Files = append(s.Files, fault.Printable(c.CRLFile))
	}
	return s
}
