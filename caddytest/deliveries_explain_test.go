package caddytest

import (
	"fmt"
	"time"
)

// judgeExplanations holds what explain says of each host against real handshakes.
func (s *scenario) judgeExplanations(c *Caddy, counts map[string]int) (faults []string) {
	addr := "127.0.0.1:" + s.port
	for _, h := range s.hosts {
		e, shown := explained(c, h.name, s.port), serialShown(addr, h.name)
		// A managed certificate may have arrived between the two.
		for before := ""; shown != e.serial() && shown != before; {
			before, e, shown = shown, explained(c, h.name, s.port), serialShown(addr, h.name)
		}
		d := s.deliveries[shown]
		switch {
		case shown == "none" && e.Works, shown != "none" && shown != e.serial():
			faults = append(faults, fmt.Sprintf("%s gets serial %s, and explain says %s, works %t", h.name, shown, e.serial(), e.Works))
		case shown == "none":
			counts["explained with no handshake"]++
		case d == nil:
			counts["explained as managed"]++
			if _, err := Handshake(addr, TLS(h.name, nil)); (err == nil) != e.Works {
				faults = append(faults, fmt.Sprintf("a client of %s gets %v, and explain says works %t: %s", h.name, err, e.Works, e.Error))
			}
		case d != d.slot.served: // the oracle's clients trust what suits the mount's present pair
			counts["explained as a mount's earlier pair"]++
		default:
			counts["explained as a mount's"]++
			// Whether a mount may refuse a pair that the oracle's client takes is for judge to say.
			if works := d.worksFor(h, d.clientRoots()); works != e.Works && (e.Works || d.slot.status.Serving) {
				faults = append(faults, fmt.Sprintf("%v works for %s: %t, and explain says %t: %s", d, h.name, works, e.Works, e.Error))
			}
		}
	}
	s.judged = time.Now()
	return faults
}
