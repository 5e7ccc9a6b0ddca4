package mount

import (
	"cmp"
	"crypto/sha256"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status"
)

// patience is how long a change of the bundles waits for the CRLs to be read again, or the other way
// round. The settle time is added to it.
const patience = 300 * time.Millisecond

// awaitOther has the CRLs read again after a change of the bundles, or the other way round. An
// update of both then counts as one rotation, and a new CA is not trusted before its CRL is in
// force. The caller holds the mount's lock, as for all methods in this file but republish.
func (m *Trust) awaitOther(changed part) {
	m.changes++
	if m.pendingUntil.IsZero() {
		m.pendingUntil = time.Now().Add(m.source.options.Settle + patience)
	}
	m.files[changed.other()].reader.task.Wake()
}

// decideTogether decides, unless a change is still waiting for the other part. It waits for a read
// only until pendingUntil, since a read may hang. It waits for parsing without a limit.
func (m *Trust) decideTogether() {
	for p := range parts {
		f := &m.files[p]
		if m.pendingUntil.IsZero() || f.seen == m.changes || f.hanging {
			continue
		}
		if f.parsing {
			return
		}
		if time.Now().Before(m.pendingUntil) {
			m.files[p.other()].reader.task.WakeAt(m.pendingUntil)
			return
		}
	}
	m.decide()
}

// onDisk returns the bundles and the CRLs as they were last parsed.
func (m *Trust) onDisk() trust.Candidate {
	c := m.files[bundles].candidate
	c.Lists = m.files[lists].candidate.Lists
	return c
}

// candidate is onDisk, except that a part whose read hangs appears as a file with that fault.
func (m *Trust) candidate() trust.Candidate {
	c := m.onDisk()
	if m.files[bundles].hanging {
		c.Bundles = make([]trust.BundleFile, 1+len(m.plan.MorePaths))
		for i := range c.Bundles {
			c.Bundles[i] = trust.BundleFile{Path: i, Fault: errHanging}
		}
	}
	if m.files[lists].hanging {
		c.Lists = append([]trust.ListFile{{Fault: errHanging.In(m.plan.CRL), Required: true}}, c.Lists...)
	}
	return c
}

func (m *Trust) decision(c trust.Candidate, served *trust.Trust, news trust.News, now time.Time) trust.Decision {
	o := &m.source.options
	options := trust.Options{Path: m.path, OptionalBundle: o.Optional, RequireCRL: o.RequireCRL, KeepRemovedCAs: o.KeepRemovedCAs}
	return trust.Decide(c, served, news, options, now)
}

// decide applies the rules to the files, and publishes and reports the result.
func (m *Trust) decide() {
	if !m.progress.started || m.progress.closed || !m.place.isShown() {
		return
	}
	now := time.Now()
	news := trust.News{Stored: m.memory.stored, Presented: m.notes.take()}
	m.publish(m.decision(m.candidate(), m.State().Noted, news, now), now)
}

func (m *Trust) publish(d trust.Decision, now time.Time) {
	m.pendingUntil, m.last = time.Time{}, d
	old := m.State()
	next := &TrustState{Mount: m, ForPeers: old.ForPeers, Noted: d.Serve, System: m.systemRoots(), Bundle: m.plan.FirstBundle(m.path)}
	own, common := m.onDisk().Patterns, m.source.common.current()
	next.Peers, next.Deny = cmp.Or(own.Peers.InForce, common.Peers.InForce), cmp.Or(own.Deny.InForce, common.Deny.InForce)
	if d.Serve != nil {
		m.memory.stored = trust.Stored{}
	}
	if d.Serve != old.Noted {
		// Keep the old pointer if no verdict changes. Verifiers then keep their caches, and upstreams
		// their connections.
		if forPeers := d.Serve.ForPeers(); !forPeers.SameAs(old.ForPeers) {
			next.ForPeers = forPeers
		}
	}
	if *next != *old {
		m.tell(next)
	}
	m.files[bundles].reader.task.WakeAt(d.Next)
	m.place.setTroubled(m, d.Fault != nil)
	m.report(d, old, now)
}

// republish decides again after the patterns that all hosts share have changed. It takes the lock
// itself.
func (m *Trust) republish() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.decideTogether()
}

// tell makes a state visible to new handshakes, and then passes it to the subscribers.
func (m *Trust) tell(next *TrustState) {
	old := m.state.Swap(next)
	for _, subscriber := range m.source.subscribers.all() {
		(*subscriber)(old, next)
	}
}

func (m *Trust) report(d trust.Decision, before *TrustState, now time.Time) {
	old, own := before.Noted, m.onDisk().Patterns
	outcome := policy.Outcome{State: status.Current, Fault: d.Fault, Warnings: d.Warnings, ExpiredWarning: d.ExpiredWarning, Next: d.Next}
	if d.Fault != nil {
		outcome.State = policy.StateOf(d.Fault, d.Serve != nil)
	}
	a, b := m.files[bundles].lastRead, m.files[lists].lastRead
	m.progress.lastRead = readResult{
		digest:   sha256.Sum256(slices.Concat(a.digest[:], b.digest[:])),
		warnings: slices.Compact(slices.Concat(a.warnings, b.warnings)),
	}
	hasNewPeers := own.Peers.InForce != nil && own.Peers.InForce != before.Peers
	hasNewDenials := own.Deny.InForce != nil && own.Deny.InForce != before.Deny
	hasNewTrust := d.Serve != nil && d.Serve != old && d.Serve.Adds(old)
	hasNewPatterns := d.Serve != nil && (hasNewPeers || hasNewDenials)
	replaced := hasNewTrust || hasNewPatterns
	changes := m.progress.record(outcome, m.place.transition(replaced, old != nil), now)
	if len(changes) > 0 && changes[0].Kind == status.Rotated {
		changes[0].Added, changes[0].Removed = d.Serve.Beyond(old), old.Beyond(d.Serve)
	}
	m.source.env.reportAll(changes, m.describe)
}

// systemRoots returns the system's CAs if they are trusted along with the mount's CAs, and otherwise
// nil.
func (m *Trust) systemRoots() *System {
	if !m.source.options.SystemRoots {
		return nil
	}
	return SystemRoots()
}

// refresh decides again if a date has passed, a decision is pending, the system's CAs have changed, or
// peers have presented new CAs.
func (m *Trust) refresh(now time.Time) {
	state := m.State()
	isDue := m.progress.due(now) || !m.pendingUntil.IsZero()
	if isDue || state.System != m.systemRoots() || m.notes.hasNews(state.Noted) {
		m.decideTogether()
	}
}
