package caddytest

import (
	"fmt"
	"slices"
	"strings"
)

// green is what `caddy certmount status` asks of each row.
func green(status Status) bool { return status.Serving && status.State != "stale" }

func describeStatus(status Status) string {
	serial := "none"
	if status.Served != nil {
		serial = status.Served.Serial
	}
	return fmt.Sprintf("%s with serial %s, serving %t: %s %s %q", status.State, serial, status.Serving, status.Reason, status.Error, status.Warnings)
}

// judgeMounts holds each mount's status against what clients make of its files.
func (s *scenario) judgeMounts() {
	for _, m := range s.mounted() {
		switch d := m.onDisk; {
		case d.hasFault():
			s.batch.counts["files with a fault"]++
			if m.status.Reason == "" {
				s.fail("clients refuse %v, and its mount gives no reason", d)
			}
		case d.hasDoubt():
			s.batch.counts["files with a doubt"]++
			if green(m.status) {
				s.fail("the clients of %v refuse %v, and its mount is green", m.lastGood, d)
			}
		default:
			s.batch.counts["sound files"]++
			if !s.mayObject(m) {
				s.fail("%v is sound, and its mount is %s (%s)", d, m.status.State, m.status.Reason)
			}
		}
	}
}

// mayObject reports whether the status of a mount with sound files is green, or
// has a reason that the sites bear out.
func (s *scenario) mayObject(m *slot) bool {
	d := m.onDisk
	switch m.status.Reason {
	case "":
		return green(m.status) && m.served == d
	case "lost_name":
		unrelated := func(old *delivery) bool { return m.site.glob && !d.sharesNameWith(old) }
		return slices.ContainsFunc(m.remembered, unrelated) || slices.ContainsFunc(s.hosts, m.lacksHost)
	case "wrong_key_type":
		if m.status.State == "stale" && slices.ContainsFunc(s.batch.catchAlls, d.keyMisfits) {
			return true
		}
		return d.keyMisfits(m.site) || slices.ContainsFunc(s.hosts, func(h *drawnHost) bool { return d.covers(h.name) && d.keyMisfits(h.site) })
	case "name_conflict":
		return m.site.exclusive
	}
	return false
}

// lacksHost reports whether the files miss a host of the mount's own site, or
// another site's host that an older delivery to the mount covered.
func (m *slot) lacksHost(h *drawnHost) bool {
	if h.site.glob || m.onDisk.covers(h.name) {
		return false
	}
	return h.site == m.site || slices.ContainsFunc(m.history, func(d *delivery) bool { return d.covers(h.name) })
}

// judgeHosts sends a client to each host.
func (s *scenario) judgeHosts() {
	for _, h := range s.hosts {
		v := s.visit(s.port, h)
		isGreen, owed := s.greenFor(h, v.got), h.owed() && !s.hasNoKeyForAll(h)
		err := h.verdict(v, owed)
		if err != nil && h.site.managed() && (isGreen || owed) {
			v = s.visitUntilConnected(s.port, h, func(v sighting) bool { return h.verdict(v, owed) == nil })
			if err = h.verdict(v, owed); err != nil {
				s.noteLog(h.address)
			}
		}
		if h.changed = v.String() != h.last.String() || h.connected != (err == nil); h.changed {
			s.note("      %s gets %v: %v", h.name, v, err)
		}
		if isGreen {
			s.batch.counts["handshakes under a green status"]++
			if err != nil {
				s.fail("status is green, and a client of %s fails with %v: %v", h.name, v, err)
			}
		}
		if owed && !h.isTakenBack(v) {
			s.batch.counts["handshakes after one that worked"]++
			if err != nil {
				s.fail("%s had %v, which still works, and a client fails with %v: %v", h.name, h.last, v, err)
			}
		}
		s.judgeChoice(h, v)
		h.last, h.connected = v, err == nil
	}
}

// verdict returns the error of the host's client. A tenant's own CA counts for no
// other site, and for no name that a neighbour has verified.
func (h *drawnHost) verdict(v sighting, owed bool) error {
	if v.got == nil || !v.got.slot.site.glob {
		return v.verify(v.got.clientRoots())
	}
	old := h.last.got
	neighbourIsVerified := owed && old != nil && old.slot != v.got.slot && old.verifies(old.knownRoots())
	if !h.site.glob || neighbourIsVerified {
		return v.verify(v.got.knownRoots())
	}
	return v.verify(v.got.clientRoots())
}

// hasNoKeyForAll reports whether a host lives on another site's mount, which has changed to a
// key that the host cannot use, while a site of the batch cannot use the old key. Both get
// that mount's pairs from Caddy's one cache, which can favour only one of them.
func (s *scenario) hasNoKeyForAll(h *drawnHost) bool {
	old := h.last.got
	if old == nil || old.slot.site == h.site {
		return false
	}
	return old.slot.newest.keyMisfits(h.site) && slices.ContainsFunc(s.batch.catchAlls, old.keyMisfits)
}

// isTakenBack reports whether a site with listed mounts, which lived on another
// site's pair, now has a pair of its own for the host. It serves that, as stock Caddy does.
func (h *drawnHost) isTakenBack(v sighting) bool {
	if h.site.glob || h.last.got == nil || h.last.got.slot.site == h.site {
		return false
	}
	return v.got.covers(h.name) && v.got.slot.site == h.site
}

// judgeChoice checks that nothing stands in the way of files that work for a host of their site.
func (s *scenario) judgeChoice(h *drawnHost, v sighting) {
	for _, m := range h.site.slots {
		d := m.onDisk
		if d == nil || !d.worksFor(h, d.ownRoots()) {
			continue
		}
		s.batch.counts["handshakes for files that work"]++
		if err := v.verify(v.got.ownRoots()); err != nil {
			s.fail("%v works for %s, and a client fails with %v: %v", d, h.name, v, err)
		} else if v.got != nil && v.got != d && v.got.slot == m && !d.hasDoubt() {
			s.fail("%v is sound and works for %s, which gets its mount's older %v", d, h.name, v)
		}
	}
}

// greenFor asks no more mounts than it must, since a whole case is seldom green.
func (s *scenario) greenFor(h *drawnHost, got *delivery) bool {
	troubled := func(m *slot) bool { return m.onDisk != nil && !green(m.status) }
	switch {
	case h.site.managed():
		return !slices.ContainsFunc(s.slots, troubled) && (s.glob.Path == "" || green(s.glob))
	case h.site.glob && got != nil && troubled(got.slot):
		return false
	case h.site.glob:
		return slices.ContainsFunc(h.site.slots, func(m *slot) bool { return m.served.covers(h.name) && green(m.status) })
	}
	return !slices.ContainsFunc(h.site.slots, troubled)
}

// fail records a broken promise. The case ends after the step.
func (s *scenario) fail(format string, args ...any) {
	s.failures = append(s.failures, s.shorten(fmt.Sprintf(format, args...)))
}

// note adds a line to the story that a failure prints.
func (s *scenario) note(format string, args ...any) {
	fmt.Fprintln(&s.story, s.shorten(fmt.Sprintf(format, args...)))
}

// noteLog adds the lines of Caddy's log that name a host, to show why it has no managed certificate.
func (s *scenario) noteLog(host string) {
	for line := range strings.Lines(s.batch.Log()) {
		if strings.Contains(line, host) {
			s.note("      %s", strings.TrimSpace(line))
		}
	}
}

func (s *scenario) shorten(text string) string {
	return strings.ReplaceAll(strings.ReplaceAll(text, s.dir+"/", ""), s.domain, "")
}
