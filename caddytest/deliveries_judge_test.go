package caddytest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"
)

// A drawnHost is a site's address, or a tenant's name.
type drawnHost struct {
	site *drawnSite
	// name is what a client asks for, also where the address is a wildcard.
	address, name string
	// seen is what the last client got. If it connected, seen is its reason to
	// expect the same of the next.
	seen      *delivery
	connected bool
}

// judge checks the three promises against Caddy's statuses and real clients.
func (s *scenario) judge(statuses map[string]Status, counts map[string]int) (faults []string) {
	for _, m := range s.slots {
		if m.onDisk == nil {
			continue
		}
		before, was := m.served, m.status
		if m.status, m.served = statuses[m.dir], nil; m.status.Served != nil {
			m.served = s.deliveries[m.status.Served.Serial]
		}
		if m.served != before || m.status.State != was.State || m.status.Error != was.Error || !slices.Equal(m.status.Warnings, was.Warnings) {
			s.note("      %s is %s with %v, serving %t: %s %s %q", m.dir, m.status.State, m.served, m.status.Serving, m.status.Reason, m.status.Error, m.status.Warnings)
		}
		if m.served != m.onDisk || !m.green() {
			counts["pairs held back or not green"]++
			if s.works(m.onDisk, m.onDisk.clientRoots()) && !s.mayHoldBack(m) {
				faults = append(faults, fmt.Sprintf("%v works, and its mount is %s (%s)", m.onDisk, m.status.State, m.status.Reason))
			}
		}
		if m.status.Serving {
			m.lastGood, m.verified = m.served, m.verified || m.served.verifies()
		}
		if m.served != before {
			m.history = append(m.history, m.served)
		}
	}
	for _, h := range s.hosts {
		if fault := s.judgeHost(h, counts); fault != "" {
			faults = append(faults, fault)
		}
	}
	return faults
}

func (s *scenario) judgeHost(h *drawnHost, counts map[string]int) (fault string) {
	last, green, owed := h.seen, s.green(h), h.connected && s.owed(h)
	rootsFor := func(d *delivery) *x509.CertPool {
		// A tenant's own CA counts for no other site, and for no name that a neighbour has verified.
		if d != nil && d.slot.site.glob && (!h.site.glob || owed && last.slot != d.slot && last.worksFor(h, last.knownRoots())) {
			return d.knownRoots()
		}
		return d.clientRoots()
	}
	got, err := s.connect(h, rootsFor)
	stillWorks := err != nil && owed && (last == nil || last.worksFor(h, last.clientRoots()))
	s.judged = time.Now()
	if err != nil && h.site.managed() && (green || stillWorks) {
		// Caddy obtains certificates in the background.
		for deadline := time.Now().Add(patience); err != nil && time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
			got, err = s.connect(h, rootsFor)
		}
	}
	if got != last || h.connected != (err == nil) {
		s.note("      %s gets %v: %v", h.name, got, err)
	}
	if h.connected = err == nil; green {
		counts["handshakes under a green status"]++
	}
	if owed {
		counts["handshakes after one that worked"]++
	}
	switch {
	case err == nil:
	case green:
		return fmt.Sprintf("status is green, and a client of %s fails with %v: %v", h.name, got, err)
	case stillWorks:
		return fmt.Sprintf("%s had %v, which still works, and a client fails with %v: %v", h.name, last, got, err)
	}
	return ""
}

func (d *delivery) String() string {
	if d == nil {
		return "no delivery"
	}
	return "serial " + serialOf(d.leaf)
}

// works reports whether a delivery works for all the hosts of its site that it
// names, and names one. A tenant's may be for any name.
func (s *scenario) works(d *delivery, roots *x509.CertPool) bool {
	hosts := slices.DeleteFunc(slices.Clone(s.hosts), func(h *drawnHost) bool { return h.site != d.slot.site || !d.covers(h) })
	if d.slot.site.glob && len(hosts) == 0 {
		name := strings.Replace(d.leaf.DNSNames[0], "*", "www", 1)
		hosts = append(hosts, &drawnHost{site: d.slot.site, name: name})
	}
	return len(hosts) > 0 && !slices.ContainsFunc(hosts, func(h *drawnHost) bool { return !d.worksFor(h, roots) })
}

// mayHoldBack has the manual's reasons against a pair that works.
func (s *scenario) mayHoldBack(m *slot) bool {
	measure := m.lastGood
	dropsHost := slices.ContainsFunc(s.hosts, func(h *drawnHost) bool {
		// Caddy leaves a host unmanaged because of any pair, whether or not that works.
		adopted := h.site.managed() && slices.ContainsFunc(m.history, func(d *delivery) bool { return d.covers(h) })
		return !m.onDisk.covers(h) && (adopted || h.site == m.site && !h.site.glob && measure.covers(h))
	})
	switch key, _ := m.onDisk.leaf.PublicKey.(*ecdsa.PublicKey); m.status.Reason {
	case "lost_name":
		return dropsHost
	case "lost_intermediate":
		return measure != nil && measure.leaf.Parent == m.onDisk.leaf.Parent && measure.reach() > m.onDisk.reach()
	case "expired", "not_yet_valid", "wrong_usage": // all of a public chain counts
		return m.onDisk.isFrom(Root) && !s.works(m.onDisk, m.onDisk.knownRoots())
	case "untrusted":
		return m.onDisk.falseLink && !s.works(m.onDisk, m.onDisk.knownRoots())
	case "wrong_key_type": // a managed site may live on it
		return slices.ContainsFunc(s.hosts, func(h *drawnHost) bool {
			return h.site.managed() && m.onDisk.covers(h) && !m.onDisk.worksFor(h, m.onDisk.clientRoots())
		})
	case "name_conflict":
		return strings.Contains(m.site.mounts[0], "exclusive_names")
	case "malformed": // P-224 works only over TLS 1.2, and with few clients but Go's
		return key != nil && key.Curve == elliptic.P224()
	}
	return false
}

// green is what `caddy certmount status` asks of each mount.
func (m *slot) green() bool {
	return m.status.State != "stale" && m.status.State != "failed" && m.status.Serving
}

// green asks no more mounts than it must, since a whole case is seldom green.
func (s *scenario) green(h *drawnHost) bool {
	covers := func(m *slot) bool { return m.served.covers(h) }
	troubled := func(m *slot) bool { return m.onDisk != nil && !m.green() }
	warns := func(m *slot) bool { return strings.Contains(strings.Join(m.status.Warnings, " "), h.address) }
	switch slots := h.site.slots; {
	case h.site.managed():
		return !slices.ContainsFunc(s.slots, troubled)
	case h.site.glob:
		return slices.ContainsFunc(slots, func(m *slot) bool { return covers(m) && m.green() })
	default:
		return !slices.ContainsFunc(slots, troubled) && (slices.ContainsFunc(slots, covers) || !slices.ContainsFunc(slots, warns))
	}
}

// owed reports whether a host that had a certificate must go on having one. A site's
// must, unless it has mounts and got another site's. A tenant's name must, unless its
// own tenant has given it up.
func (s *scenario) owed(h *drawnHost) bool {
	if !h.site.glob {
		return h.site.managed() || h.seen == nil || h.seen.slot.site == h.site
	}
	return h.seen != nil && h.seen.slot.site == h.site && h.seen.slot.served.covers(h)
}
