package mount

import (
	"bytes"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

func (m *Pair) poll(now time.Time) bool {
	pollSystemRoots(now)
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.state.due(now) || len(m.lastNameWarnings) > 0 || m.rootsChanged() {
		m.refresh(now)
	}
	m.reader.task.WakeAt(m.state.outcome.Next)
	return m.state.faulty()
}

// refresh decides again if anything but the files has changed.
func (m *Pair) refresh(now time.Time) {
	if m.state.due(now) || m.rootsChanged() || !slices.Equal(m.lastNameWarnings, m.nameWarnings()) {
		m.decide()
	}
}

func (m *Pair) selectFiles(s *snapshot.Snapshot) layout.PairSelection {
	m.mu.Lock()
	plan := m.plan
	m.mu.Unlock()
	return plan.Read(s)
}

func (m *Pair) update(selection layout.PairSelection, snap *snapshot.Snapshot, result readResult) bool {
	m.mu.Lock()
	// A fault that is not in the content may pass while that stays the same.
	parse, plan := result.changed || m.candidate.Fault != nil && (!m.candidate.Fault.InContent() || snap.Size() == 0), m.plan
	m.mu.Unlock()
	var leaves []leafChoice
	if parse {
		leaves, plan = m.parse(selection, snap)
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	if parse {
		m.setCandidate(leaves[0])
		m.leaves = nil
		if len(leaves) > 1 {
			m.leaves = leaves
		}
	}
	m.plan, m.state.lastRead, m.state.hanging = plan, result, false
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

// Panicked makes a fault of a panic in any work for the mount.
func (m *Pair) Panicked(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.group.env.reportAll(m.state.recordPanic(err, m.Current() != nil), m.describe)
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
	now, old := time.Now(), m.Current().pair()
	d, changed := m.decideAndStore(now)
	m.lastNameWarnings = m.nameWarnings()
	if m.noteContest(d.Fault) || changed {
		m.tell()
	}

	if m.cacheLocked && d.Fault == nil {
		d.State, d.Fault = status.Stale, ErrCacheLocked
	}
	d.Warnings = append(d.Warnings, m.lastNameWarnings...)
	m.reader.task.WakeAt(d.Next)
	g := m.group.glob
	if g != nil && d.Fault != nil {
		g.troubled.Store(m, true)
	} else if g != nil {
		g.troubled.Delete(m)
	}
	t := transition{replaced: m.Current().pair() != old, renewed: old != nil, inGlob: g != nil, arrived: m.member.arrived}
	m.group.env.reportAll(m.state.record(d.Outcome, t, now), m.describe)
}

// decideAndStore also reports whether subscribers have anything new to see.
func (m *Pair) decideAndStore(now time.Time) (d policy.Decision, changed bool) {
	table, o := m.group.env.Table, &m.offers
	if o.candidate != nil && o.candidate != o.served &&
		(m.group.options.ExclusiveNames || o.served != nil && !slices.Equal(o.candidate.Coverage, o.served.Coverage)) {
		table.claims.Lock()
		defer table.claims.Unlock()
	}
	if m.beforeUse == nil && !m.group.use.Load().known {
		m.beforeUse = &checkpoint{served: o.served, retained: o.retained, lastGood: m.lastGood}
	}
	d = m.decision(now)
	retained, until := m.retain(d, now)
	d.Next = certfile.Soonest(now, d.Next, until)
	if d.State != status.Bootstrap {
		o.served, o.bootstrap = d.Serve, nil
	}
	changed = d.LastGood.Leaf != m.lastGood.Leaf || d.LastGood.Public != m.lastGood.Public || o.served != nil && d.Verdict.Works() && !m.works
	o.retained, m.lastGood, m.notAfter = retained, d.LastGood, d.Verdict.NotAfter
	m.setWorks(o.served != nil && d.Verdict.Works(), o.served != nil && (d.Verdict.Works() || d.Verdict.RevokedByResponder && d.Verdict.WorksBut(fault.Revoked)))

	var waiting *policy.Offer
	if d.AwaitsStaple && (m.group.glob == nil || o.candidate.Paths.Verified(now)) {
		waiting = o.candidate
	}
	changed = m.awaitsStaple.Swap(waiting) != waiting || changed
	if next := m.toServe(d, now); !slices.EqualFunc(next.All(), m.Current().All(), sameServed) {
		table.update(m.served.Swap(next), next, false)
		changed = true
	}
	return d, changed
}

// decision publishes nothing.
func (m *Pair) decision(now time.Time) policy.Decision {
	next := m.chooseLeaf(now)
	if m.rootsChanged() {
		roots := m.group.currentRoots()
		m.offers.edit(func(o *policy.Offer) *policy.Offer { return o.Under(roots) })
	}
	m.group.env.Table.stopWaiting(m)
	in := policy.Inputs{
		Path: m.Path(), Files: m.candidate, Candidate: m.offers.candidate, Served: m.offers.served,
		Names: m.group.options.Names, Demands: m.demands(), Conflict: m.conflict,
	}
	if m.state.hanging {
		in.Files, in.Candidate = certfile.Parsed{Fault: m.stallFault()}, nil
	}
	d := policy.Decide(in, now)
	d.Next = certfile.Soonest(now, d.Next, next)
	if in.Files.Pair == nil {
		d.Warnings = append(d.Warnings, in.Files.Repairs...)
	}
	if bootstrap := m.offers.bootstrap; d.Serve == nil && bootstrap != nil {
		d.Serve, d.State, d.Verdict.NotAfter = bootstrap, status.Bootstrap, bootstrap.Pair.Leaf().NotAfter
	}
	return d
}

func (m *Pair) demands() policy.Demands {
	o, use := &m.group.options, m.group.use.Load()
	d := policy.Demands{
		Role: o.Role, Allow: o.Allow, HasTrust: o.Trust != nil || o.SystemRoots, Hosts: o.Hosts,
		Covered: m.covered, KeyFits: use.KeyFits, Stapling: use.Stapling, LastGood: m.lastGood,
	}
	if m.group.glob == nil {
		d.Sites = use.Sites
	}
	if served := m.Current(); served != nil && (!use.KeepsTenants || served.Verified) {
		d.Adopted = use.Adopted
	}
	if !use.known && m.presumedHosts != nil {
		d.Adopted = m.presumedHosts
	}
	return d
}

// toServe returns what handshakes are to get, which is nil for nothing.
func (m *Pair) toServe(d policy.Decision, now time.Time) *Served {
	if d.Serve == nil {
		return nil
	}
	next := &Served{Offer: d.Serve, Mount: m, Verified: d.Verdict.Verified}
	if d.State == status.Bootstrap || !d.Verdict.WorksBut(fault.LostName) {
		next.Standing = Broken
	}
	for _, old := range m.offers.retained {
		next.Retained = append(next.Retained, &Served{Offer: old, Mount: m, Standing: Retained, Verified: old.Paths.Verified(now)})
	}
	return next
}

func sameServed(a, b *Served) bool {
	return a.Pair == b.Pair && a.Standing == b.Standing && a.Verified == b.Verified &&
		a.OCSP.ThisUpdate.Equal(b.OCSP.ThisUpdate) && bytes.Equal(a.OCSP.Staple, b.OCSP.Staple)
}

func (m *Pair) setWorks(works, ready bool) {
	if ready && !m.ready {
		m.group.countReady(1)
	} else if !ready && m.ready {
		m.group.countReady(-1)
	}
	m.works, m.ready = works, ready
}

func (m *Pair) tell() {
	for _, subscriber := range m.group.subscribers.all() {
		(*subscriber)(m)
	}
}
