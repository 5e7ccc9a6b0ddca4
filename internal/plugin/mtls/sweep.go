package mtls

import (
	"slices"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// maxSleep bounds the wait for a date, since timers stand still while a machine sleeps.
const maxSleep = time.Minute

// sweeper verifies the open connections again when trust changes, when a config is
// replaced, and at the next date of any of them.
var sweeper sweeps

type sweeps struct {
	mu    sync.Mutex
	timer *time.Timer
	due   time.Time // zero while no sweep is

	running sync.Mutex
}

// wakeAt has a sweep run no later than at a time, unless that is zero.
func (s *sweeps) wakeAt(at time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if at.IsZero() || !s.due.IsZero() && !at.Before(s.due) {
		return
	}
	if s.timer == nil {
		s.timer = panics.AfterFunc(maxSleep, s.run)
	}
	s.due = at
	s.timer.Reset(min(time.Until(at), maxSleep))
}

func (s *sweeps) wake() { s.wakeAt(time.Now()) }

func (s *sweeps) isDue() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.due.IsZero() && !time.Now().Before(s.due)
}

func (s *sweeps) run() {
	s.running.Lock()
	defer s.running.Unlock()
	s.mu.Lock()
	s.due = time.Time{}
	s.mu.Unlock()

	// Verifying thousands of peers takes seconds, so the doubtful ones go first.
	var others []*hold
	attachNewClients()
	successors := newSuccessors()
	for _, value := range conns.Range {
		for _, h := range value.(*conn).openHolds(successors) {
			switch v := h.check.currentOrLast(); {
			case !h.until.IsZero() && !time.Now().Before(h.until), v != h.verifier && v.MayRefuse(h.conn.chain):
				s.wakeAt(h.verify())
			case v != h.verifier:
				others = append(others, h)
			default:
				s.wakeAt(h.until)
			}
		}
	}
	for _, h := range others {
		s.wakeAt(h.verify())
		if s.isDue() { // the rest stay behind any that have turned doubtful
			return
		}
	}
}

// openHolds returns those of a connection that has not been ended, each with a
// check of the active config if it has one.
func (c *conn) openHolds(successors *successors) []*hold {
	c.mu.Lock()
	holds, socket, ended := slices.Clone(c.holds), c.socket, c.refusal != nil
	c.mu.Unlock()
	if ended {
		return nil
	}
	var added []*hold
	for _, h := range holds {
		if !h.check.retired.Load() {
			continue
		}
		next := successors.of(h.check, c, socket)
		if len(next) == 0 {
			if _, err := h.check.trust(); err != nil && h.check.policy != nil {
				c.lapse() // no revocation can reach it any more
			}
			continue
		}
		h.check = next[0]
		for _, check := range next[1:] { // a policy with several verifiers
			if !slices.ContainsFunc(slices.Concat(holds, added), func(other *hold) bool { return other.check == check }) {
				added = append(added, &hold{conn: c, check: check, acceptedAt: h.acceptedAt})
			}
		}
	}
	if len(added) > 0 {
		c.change(func() { c.holds = append(c.holds, added...) })
	}
	return append(holds, added...)
}

// verify ends or lapses the connection if its peer is refused. It returns when to ask again.
func (h *hold) verify() time.Time {
	c, now := h.conn, time.Now()
	h.verifier = h.check.currentOrLast()
	refusal := panics.Try(func() (err error) {
		h.until, err = h.verifier.AcceptedUntil(c.chain, now)
		switch {
		case err == nil:
			h.acceptedAt = now
		case !h.strict && h.verifier.IsOnlyLate(c.chain, h.acceptedAt, now):
			c.lapse()
			return nil
		}
		return err
	})
	if refusal != nil {
		c.end(h.check.refused(refusal, c.chain, c.serverName))
	}
	return h.until
}
