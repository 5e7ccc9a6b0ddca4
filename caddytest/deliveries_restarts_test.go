package caddytest

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func (b *batch) stopAndStart() { b.restart(b.Stop) }
func (b *batch) killAndStart() { b.restart(b.Kill) }

func (b *batch) restart(end func()) {
	b.awaitStored()
	end()
	b.Start(b.config)
	args := []string{"certmount", "check", "--json", b.Dir + "/marker"}
	for _, s := range b.cases {
		for _, m := range s.slots {
			if m.onDisk != nil {
				args = append(args, m.dir)
			}
		}
	}
	output, _ := b.Run(args...) // some of the files have faults
	b.checked = make(map[string]Status)
	for _, status := range ParseStatuses(output) {
		b.checked[status.Path] = status
	}
}

// deliverMarker returns the directory of a mount that belongs to no case.
func (b *batch) deliverMarker(cert *pki.Cert) string {
	cert.Secret().Publish(b.Dir + "/marker")
	return b.Dir + "/marker"
}

// awaitStored returns when storage has all that has changed. Values are written in
// the order of their changes, so it waits for one more. It does so twice, since that
// value may have been in the queue already.
func (b *batch) awaitStored() {
	for range 2 {
		cert := Issuer.Leaf(pki.Names("marker.test"))
		b.deliverMarker(cert)
		awaitStoredChain(b.Caddy, cert)
	}
}

func awaitStoredChain(c *Caddy, leaf *pki.Cert) {
	Eventually(c.T, "the chain of serial "+serialOf(leaf)+" is stored", func() bool {
		return slices.ContainsFunc(pki.Must(filepath.Glob(c.Data+"/caddy/certmount/v1/chain/*.pem")), func(path string) bool {
			text, _ := os.ReadFile(path) // the next try reads it again
			return bytes.Contains(text, pki.Bundle(leaf))
		})
	})
}

// judgeRestart is judge, and also compares the verdicts with those before a restart.
func (s *scenario) judgeRestart(statuses, checked map[string]Status, counts map[string]int) (faults []string) {
	before, holders, coverChanges := make(map[*slot]slot), make(map[*drawnHost]*delivery), false
	survives := func(d *delivery) bool {
		return d == nil || d == d.slot.served && (d == d.slot.onDisk || d.slot.site.persist && d.slot.status.Serving)
	}
	for _, h := range s.hosts {
		// At each start, Caddy decides anew which hosts it manages. It leaves out those that a
		// listed mount names, or last did, and takes up one that had no certificate.
		named := func(m *slot) bool { return !m.site.glob && (m.onDisk.covers(h) || m.lastGood.covers(h)) }
		if h.site.managed() && (!h.connected || h.seen == nil && slices.ContainsFunc(s.slots, named)) {
			h.connected, coverChanges = false, true
		}
		h.connected = h.connected && survives(h.seen)
		if h.connected && h.site.glob && h.seen != nil && h.seen.slot.site.glob && h.seen.slot.status.Serving {
			holders[h] = h.seen
		}
	}
	for _, m := range s.slots {
		before[m], coverChanges = *m, coverChanges || !survives(m.served)
		if m.site.glob { // a tenant's last good chain is not stored
			m.lastGood, m.verified = nil, false
		}
	}
	faults = s.judge(statuses, counts)

	for _, m := range s.slots {
		was, check := before[m], checked[m.dir]
		if m.onDisk == nil {
			continue
		}
		// A certificate that comes or goes may cover a host for another.
		excused := coverChanges && (was.status.Reason == "lost_name" || m.status.Reason == "lost_name")
		if !m.site.glob && !excused {
			counts["reasons across a restart"]++
			if m.status.Reason != was.status.Reason {
				faults = append(faults, fmt.Sprintf("the reason of %s was %q, and is %q", m.dir, was.status.Reason, m.status.Reason))
			}
			if m.site.persist && was.status.Serving && m.served != was.served {
				faults = append(faults, fmt.Sprintf("%s has persist and served %v, and now %v", m.dir, was.served, m.served))
			}
		}
		var picked *delivery
		if check.Served != nil {
			picked = s.deliveries[check.Served.Serial]
		}
		// check knows nothing of storage, or of the other tenants.
		if picked != m.served && (!m.site.persist || m.served != m.lastGood) && m.status.Reason != "name_conflict" {
			faults = append(faults, fmt.Sprintf("check picks %v in %s, and Caddy %v", picked, m.dir, m.served))
		}
	}
	for h, holder := range holders {
		counts["tenants' names across a restart"]++
		if h.seen == holder {
			continue
		}
		// What a tenant's last good chain had held back is a newcomer.
		if h.seen == nil || before[h.seen.slot].status.Reason == "" || before[h.seen.slot].status.Reason == "name_conflict" {
			faults = append(faults, fmt.Sprintf("%s had %v, and now %v", h.name, holder, h.seen))
		}
	}
	return faults
}
