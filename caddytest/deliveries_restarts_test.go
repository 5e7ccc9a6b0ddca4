package caddytest

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func (b *batch) stopAndStart() { b.restart(b.Stop) }
func (b *batch) killAndStart() { b.restart(b.Kill) }

func (b *batch) restart(end func()) {
	b.awaitStored()
	end()
	b.Start(b.config())
	for _, s := range b.cases {
		s.noteLoad()
		for _, h := range s.hosts {
			h.holder = nil
			if d := h.last.got; h.site.glob && h.connected && d != nil && d.slot.site == h.site && d == d.slot.onDisk {
				h.holder = d
			}
		}
		for _, m := range s.mounted() {
			m.lostDoubt = m.newest != nil && m.newest != m.onDisk && m.newest.hasDoubt()
			m.forgetUnstored()
		}
	}
}

// judgeRestart compares the verdicts with those before the restart, and with those of the command check.
func (b *batch) judgeRestart() {
	args := []string{"certmount", "check", "--json"}
	for _, s := range b.cases {
		for _, m := range s.mounted() {
			args = append(args, m.dir)
		}
	}
	output, _ := b.Run(args...) // some of the files have faults
	checked := byPath(ParseStatuses(output))
	for _, s := range b.cases {
		for _, m := range s.mounted() {
			s.judgeReasonAcrossRestart(m)
			// check knows nothing of storage, or of the other tenants.
			fromStorage := m.served != nil && m.served != m.onDisk && m.site.persist
			if picked := s.servedIn(checked[m.dir]); picked != m.served && !fromStorage && m.status.Reason != "name_conflict" {
				s.fail("check picks %v in %s, and Caddy %v", picked, m.dir, m.served)
			}
		}
		s.judgeHolders()
	}
}

func (s *scenario) judgeReasonAcrossRestart(m *slot) {
	// These two come and go with the earlier pairs, which a restart forgets.
	ofSites := []string{"lost_name", "wrong_key_type"}
	if m.site.glob || m.lostDoubt || slices.Contains(ofSites, m.before.Reason) || slices.Contains(ofSites, m.status.Reason) {
		return
	}
	s.batch.counts["reasons across a restart"]++
	if m.status.Reason != m.before.Reason {
		s.fail("the reason of %s was %q, and is %q", m.dir, m.before.Reason, m.status.Reason)
	}
}

func (s *scenario) judgeHolders() {
	for _, h := range s.hosts {
		if h.holder == nil {
			continue
		}
		s.batch.counts["tenants' names across a restart"]++
		got := h.last.got
		// Files that were held back or doubted are newcomers, since a tenant's history is not stored.
		isNewcomer := got != nil && !slices.Contains([]string{"", "name_conflict"}, got.slot.before.Reason)
		if got != h.holder && !isNewcomer {
			s.fail("%s had %v, and after the restart %v", h.name, h.holder, h.last)
		}
	}
}

func (b *batch) markerDir() string { return b.Dir + "/marker" }

// deliverMarker rotates a mount that belongs to no case.
func (b *batch) deliverMarker() *pki.Cert {
	cert := Issuer.Leaf(pki.Names("marker.test"))
	cert.Secret().Publish(b.markerDir())
	return cert
}

// awaitStored returns when storage has each listed mount's last good chain and persisted
// pair. The marker's chain, which changes last, stands for the holders of tenants' names.
func (b *batch) awaitStored() {
	awaitStoredChain(b.Caddy, b.deliverMarker())
	deadline := time.Now().Add(patience)
	await := func(s *scenario, purpose string, d *delivery, values *[]byte) {
		for d != nil && !bytes.Contains(*values, pki.Bundle(d.leaf)) {
			if *values = storedValues(b.Caddy, purpose); bytes.Contains(*values, pki.Bundle(d.leaf)) {
				return
			}
			if time.Now().After(deadline) {
				s.fail("%v is not in storage under %s", d, purpose)
				return
			}
			time.Sleep(10 * time.Millisecond)
		}
	}
	var chains, pairs []byte
	for _, s := range b.cases {
		for _, m := range s.mounted() {
			if !m.site.glob {
				await(s, "chain", m.lastGood, &chains)
				await(s, "persist", m.stored, &pairs)
			}
		}
	}
}

// storedValues joins all the values of one purpose in a Caddy's storage.
func storedValues(c *Caddy, purpose string) (values []byte) {
	for _, path := range pki.Must(filepath.Glob(c.Data + "/caddy/certmount/v1/" + purpose + "/*.pem")) {
		value, _ := os.ReadFile(path) // the next try reads it again
		values = append(values, value...)
	}
	return values
}

func awaitStoredChain(c *Caddy, leaf *pki.Cert) {
	Eventually(c.T, "the chain of serial "+serialOf(leaf)+" is stored", func() bool {
		return bytes.Contains(storedValues(c, "chain"), pki.Bundle(leaf))
	})
}
