package mount

import (
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
)

func (m *Pair) poll(now time.Time) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.state.due(now) || m.member.hasDuplicate {
		m.decide()
	}
	m.reader.task.WakeAt(m.state.outcome.Next)
	return m.state.faulty()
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
		if m.source.glob != nil && snap.Size() > largeFiles {
			m.source.glob.large.Lock()
			defer m.source.glob.large.Unlock()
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
	m.candidate, m.plan, m.state.lastRead, m.state.hanging = candidate, plan, result, false
	m.notePresence(selection.Present)
	m.decide()
	return m.state.faulty()
}

func (m *Pair) stalled() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state.hanging = true
	m.notePresence(true)
	m.decide()
}

func (m *Pair) watched(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state.watchErr = err
}

// decide is the second half of a rotation: it decides, stores and tells. Like
// the methods below, it is called with the lock held.
func (m *Pair) decide() {
	if !m.state.started || !m.member.found || m.state.closed {
		return
	}
	g, now, old := m.source.glob, time.Now(), m.Current().pair()
	if m.source.options.ExclusiveNames {
		g.names.claims.Lock()
		defer g.names.claims.Unlock()
	}
	d := m.decision(now)
	if d.Serve != old {
		m.store(newServed(d.Serve))
		m.tell()
	}

	if d.State != status.Bootstrap {
		m.bootstrap = nil
	}
	if m.cacheLocked && d.Fault == nil {
		d.State, d.Fault = status.Stale, ErrCacheLocked
	}
	duplicate := m.duplicateWarning()
	m.member.hasDuplicate = duplicate != ""
	if duplicate != "" {
		d.Warnings = append(d.Warnings, duplicate)
	}
	m.reader.task.WakeAt(d.Next)
	if g != nil && (d.Fault != nil || d.ExpiredWarning != "") {
		g.troubled.Store(m, true)
	} else if g != nil {
		g.troubled.Delete(m)
	}
	t := transition{replaced: d.Serve != old, renewed: old != nil, inGlob: g != nil, arrived: m.member.arrived}
	m.source.env.reportAll(m.state.record(d.Outcome, t, now), m.describe)
}

// decision changes nothing.
func (m *Pair) decision(now time.Time) policy.Decision[certfile.Pair] {
	served, candidate := m.Current().pair(), m.candidate
	if m.bootstrap != nil {
		served = nil
	}
	if m.state.hanging {
		candidate = certfile.Parsed{Fault: m.stallFault()}
	}
	o := &m.source.options
	d := policy.Decide(candidate, served, policy.Inputs{
		Path: m.Path(), Role: o.Role, Names: o.Names, Hosts: o.Hosts, Allow: o.Allow,
		Roots: m.source.currentRoots(), SystemRoots: systemRoots, Verified: m.state.outcome.Verified,
		Revoked: served != nil && m.Current().OCSP.Revoked, Conflict: m.conflict(now),
	}, now)
	if d.Serve == nil && m.bootstrap != nil {
		d.Serve, d.State = m.bootstrap, status.Bootstrap
	}
	return d
}

// store gives the next handshake what is to be served, which is nil for nothing.
func (m *Pair) store(next *Served) {
	old := m.served.Swap(next)
	if m.source.glob != nil {
		m.source.glob.names.update(m, old, next)
	}
}

func (m *Pair) tell() {
	for _, subscriber := range m.source.subscribers.all() {
		(*subscriber)(m)
	}
}
