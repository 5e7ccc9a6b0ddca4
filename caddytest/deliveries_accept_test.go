package caddytest

import (
	"encoding/json"
	"net/http"
	"net/url"
	"slices"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func (b *batch) acceptAll() {
	for _, s := range b.cases {
		for _, m := range s.mounted() {
			s.accept(b.Caddy, m)
		}
	}
}

func (b *batch) acceptAllAndReload() {
	b.acceptAll()
	b.reload()
}

// accept tells Caddy that a mount's files are meant, and checks the answer.
func (s *scenario) accept(c *Caddy, m *slot) {
	code, body := c.Call(http.MethodPost, "/certmount/accept?path="+url.QueryEscape(m.dir), "")
	s.note("  accept %s: %d", m.dir, code)
	if m.onDisk.unusable {
		if code != http.StatusConflict {
			s.fail("%v is unusable, and accept answers %d %s", m.onDisk, code, body)
		}
		return
	}
	switch code {
	case http.StatusOK:
		s.batch.counts["accepts that took effect"]++
		var answer struct{ Accepted []string }
		pki.Check(json.Unmarshal([]byte(body), &answer))
		if !slices.Contains(answer.Accepted, serialOf(m.onDisk.leaf)) {
			s.fail("%s has %v, and accept names %q", m.dir, m.onDisk, answer.Accepted)
		}
		m.forgetAll()
	case http.StatusConflict:
		if m.lastGood != nil && m.lastGood != m.onDisk {
			s.fail("%s has the last good %v to forget, and accept answers %d %s", m.dir, m.lastGood, code, body)
		} else if m.served != nil && m.served != m.onDisk {
			s.fail("%v is held back, and accept answers %d %s", m.onDisk, code, body)
		}
	default:
		s.fail("accept answers %d %s", code, body)
	}
	s.judgeForgotten(m)
}

// judgeForgotten checks, as soon as accept has answered, that the mount's older keys are out of service.
func (s *scenario) judgeForgotten(m *slot) {
	isOlder := func(d *delivery) bool { return d != nil && d.slot == m && d != m.onDisk }
	for _, h := range s.hosts {
		if !isOlder(h.last.got) {
			continue
		}
		s.batch.counts["handshakes for an older pair after accept"]++
		if v := s.visit(s.port, h); isOlder(v.got) {
			s.fail("%v is accepted, and %s still gets %v", m.onDisk, h.name, v)
		}
	}
}
