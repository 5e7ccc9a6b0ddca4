package caddytest

// judgeExplanations holds what explain says of each host against the host's last handshake.
// It asks only after a change, and once for the hosts of a site that get the same certificate.
func (s *scenario) judgeExplanations(c *Caddy) {
	var asked *drawnHost
	for _, h := range s.hosts {
		if !h.changed || asked != nil && asked.endedLike(h) {
			continue
		}
		asked = h
		v, e := h.last, explained(c, h.name, s.port)
		// A managed certificate may have arrived between the two.
		for before := ""; v.serial() != e.serial() && v.serial() != before; {
			before, e, v = v.serial(), explained(c, h.name, s.port), s.visit(s.port, h)
		}
		s.batch.counts["explanations"]++
		if v.err == nil && v.serial() != e.serial() {
			s.fail("%s gets %v, and explain says serial %s", h.name, v, e.serial())
		} else if err := v.verify(v.got.clientRoots()); (err == nil) != e.Works {
			s.fail("a client of %s gets %v with the error %v, and explain says works %t: %s", h.name, v, err, e.Works, e.Error)
		}
	}
}

func (h *drawnHost) endedLike(other *drawnHost) bool {
	return h.site == other.site && h.last.serial() == other.last.serial() && h.connected == other.connected
}
