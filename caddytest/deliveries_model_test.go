package caddytest

import (
	"slices"
	"strings"
)

// This file follows each mount's history, to say what its clients may expect.

// A slot is the directory of a mount or of a tenant.
type slot struct {
	site  *drawnSite
	dir   string
	names []string // those of a sound delivery
	// status and served are as Caddy last told them, and before is the status of the step before.
	status, before Status
	onDisk, served *delivery
	// newest is the last delivery that had no fault, and lastGood the last that also
	// had no doubt. stored is the pair that persist has to have in storage.
	newest, lastGood, stored *delivery
	// lostDoubt is set if the last restart ended a doubted pair that was no longer on disk.
	lostDoubt bool
	// history has all deliveries, and remembered the good ones that the process may
	// still have. Both start with the oldest.
	history, remembered []*delivery
}

// maxEarlierPairs is how many a mount keeps beside its newest pair.
const maxEarlierPairs = 4

func (d *delivery) hasFault() bool {
	return d.unusable || !slices.ContainsFunc(d.leaf.DNSNames, d.coversAddress) || !d.verifies(d.ownRoots())
}

func (d *delivery) hasDoubt() bool { return !d.hasFault() && !d.verifies(d.clientRoots()) }

func (d *delivery) isNewerThan(other *delivery) bool { return other == nil || d.number > other.number }

// coversAddress is covers, except that only the same wildcard covers a wildcard.
func (d *delivery) coversAddress(address string) bool {
	return d.covers(strings.ReplaceAll(address, "*", unlistedLabel))
}

// hostsCovered counts the addresses of its own site that the delivery covers.
func (d *delivery) hostsCovered() (n int) {
	for _, address := range d.slot.site.addresses {
		if d.coversAddress(address) {
			n++
		}
	}
	return n
}

func (d *delivery) sharesNameWith(other *delivery) bool {
	return slices.ContainsFunc(d.leaf.DNSNames, func(name string) bool {
		return slices.ContainsFunc(other.leaf.DNSNames, func(otherName string) bool { return strings.EqualFold(name, otherName) })
	}) || slices.ContainsFunc(d.leaf.DNSNames, other.covers) || slices.ContainsFunc(other.leaf.DNSNames, d.covers)
}

// observe takes in the statuses after a step, and brings each history up to date.
func (s *scenario) observe(statuses map[string]Status) {
	s.glob = statuses[s.globPattern()]
	for _, m := range s.mounted() {
		m.before, m.status = m.status, statuses[m.dir]
		m.served = s.servedIn(m.status)
		if now := describeStatus(m.status); now != describeStatus(m.before) {
			s.note("      %s is %s", m.dir, now)
		}
		// A pair that was served before its start date becomes good with no delivery.
		if m.served != nil && m.served != m.onDisk && m.served.isNewerThan(m.newest) {
			m.consider(m.served)
		}
		m.consider(m.onDisk)
		// When the stored pair expires, an earlier pair that is still served takes its place.
		if m.stored != nil && m.stored.hasFault() {
			m.stored = nil
			if m.served != nil && m.served.wasGood && !m.served.hasFault() {
				m.stored = m.served
			}
		}
	}
}

func (s *scenario) servedIn(status Status) *delivery {
	if status.Served == nil {
		return nil
	}
	return s.deliveries[status.Served.Serial]
}

// consider records that the mount has the delivery now.
func (m *slot) consider(d *delivery) {
	if d.hasFault() {
		return
	}
	m.newest = d
	if !d.verifies(d.clientRoots()) {
		return
	}
	m.lastGood, d.wasGood = d, true
	if !slices.Contains(m.remembered, d) {
		m.remembered = append(m.remembered, d)
	}
	if !m.site.persist || m.stored == d {
		return
	}
	if m.stored == nil || m.stored.hasFault() || d.hostsCovered() >= m.stored.hostsCovered() {
		m.stored = d
	}
}

// forgetAll is what accept does.
func (m *slot) forgetAll() { m.newest, m.lastGood, m.stored, m.remembered = nil, nil, nil, nil }

// forgetUnstored is what a restart does.
func (m *slot) forgetUnstored() {
	m.newest, m.remembered = m.stored, nil
	if m.stored != nil {
		m.remembered = []*delivery{m.stored}
		if m.onDisk.hasFault() { // the stored pair is then the newest again
			m.lastGood = m.stored
		}
	}
	if m.site.glob { // a tenant's last good chain is not stored
		m.lastGood = nil
	}
}

// noteLoad records that Caddy has decided anew which hosts it manages. It gives up a
// host that a mount's newest pair covers, whether or not that pair works.
func (s *scenario) noteLoad() {
	for _, h := range s.hosts {
		covers := func(m *slot) bool { return m.onDisk.coversAddress(h.address) || m.served.coversAddress(h.address) }
		if h.site.managed() && h.last.got == nil && slices.ContainsFunc(s.slots, covers) {
			h.connected = false
		}
	}
}

// owed reports whether the client that connected to a host at the last step must connect again.
func (h *drawnHost) owed() bool {
	if !h.connected {
		return false
	}
	old := h.last.got
	if old == nil {
		return h.site.managed()
	}
	return old.worksFor(h, old.clientRoots()) && old.slot.mustKeep(old) && !old.slot.hasGivenUp(h, old)
}

// mustKeep reports whether the mount still has to have a good pair, or one that can take its place.
func (m *slot) mustKeep(d *delivery) bool {
	at := slices.Index(m.remembered, d)
	if at < 0 {
		return false
	}
	rivals := m.remembered[at+1:]
	if !m.site.glob && d.hostsCovered() == 0 { // such a pair is dropped first
		rivals = slices.Delete(slices.Clone(m.remembered), at, at+1)
	}
	count := len(rivals)
	if slices.Contains(rivals, m.newest) {
		count--
	}
	return count < maxEarlierPairs
}

// hasGivenUp reports whether the mount has dropped a tenant's name in a way that
// looks meant. No rule guards such a name, since it is no site's host.
func (m *slot) hasGivenUp(h *drawnHost, old *delivery) bool {
	if !h.site.glob || m.newest.covers(h.name) || m.newest.hasDoubt() {
		return false
	}
	return !m.site.glob || m.newest.sharesNameWith(old)
}
