package mtls

import (
	"slices"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// maxSleep bounds the wait for the next sweep, since timers stand still while a machine sleeps.
const maxSleep = time.Minute

// sweeper verifies the open connections again when trust changes, when a config is replaced, and
// when a verdict on any connection runs out.
var sweeper sweeps

type sweeps struct {
	mu    sync.Mutex
	timer *time.Timer
	due   time.Time // zero while no sweep is scheduled

	// retirees are the modules of replaced configs whose mounts are still followed.
	retirees []retiree

	running sync.Mutex
}

// wakeAt schedules a sweep for no later than at. It does nothing if at is zero.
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

	// Verifying thousands of peers takes seconds, so the peers that are likely to be refused go
	// first.
	var others []*hold
	inUse := make(map[*Check]bool)
	attachNewClients()
	successors := newSuccessors()
	for _, value := range conns.Range {
		c := value.(*conn)
		c.endOnPanic(func() {
			for _, h := range c.openHolds(successors) {
				inUse[h.check] = true
				switch j, err := h.check.current(c.serverName); {
				case err != nil, h.isDue(), j != h.judge && j.MayRefuse(c.chain):
					s.wakeAt(h.verify())
				case j != h.judge:
					others = append(others, h)
				default:
					s.wakeAt(h.until)
				}
			}
		})
	}
	s.releaseRetirees(inUse)
	for _, h := range others {
		h.conn.endOnPanic(func() { s.wakeAt(h.verify()) })
		if s.isDue() { // start again, so that peers that the new change may refuse go first
			return
		}
	}
}

// endOnPanic refuses a peer whose check panics.
func (c *conn) endOnPanic(check func()) {
	if err := panics.Catch(check); err != nil {
		c.end(err)
	}
}

// openHolds returns a connection's holds, or nil if the connection has been ended. It first moves
// each hold of a retired check to the checks that take that check's place, if there are any.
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
		if socket != nil && socket.isClosed() { // nothing reports when an upstream or hijacked connection closes
			c.forget()
			return nil
		}
		next := successors.of(h, socket)
		if len(next) == 0 {
			continue
		}
		h.check = next[0]
		for _, check := range next[1:] {
			if !slices.ContainsFunc(slices.Concat(holds, added), func(other *hold) bool { return other.check == check }) {
				added = append(added, &hold{conn: c, strict: h.strict, addedBy: h.addedBy, check: check, acceptedAt: h.acceptedAt})
			}
		}
	}
	if len(added) > 0 {
		c.change(func() { c.holds = append(c.holds, added...) })
	}
	return append(holds, added...)
}

func (h *hold) isDue() bool { return !h.until.IsZero() && !time.Now().Before(h.until) }

// verify ends or lapses the connection if its peer is refused. It returns when to ask again.
func (h *hold) verify() time.Time {
	c, now := h.conn, time.Now()
	j, err := h.check.current(c.serverName)
	h.verdict = verdict{judge: j}
	if err == nil {
		h.until, err = j.check(c.chain, c.host(), now)
	}
	mayFinishIfExpired := j != nil && !h.strict
	switch {
	case err == nil:
		h.acceptedAt = now
	case mayFinishIfExpired && trust.ReasonOf(err) != trust.WrongName && j.IsOnlyLate(c.chain, h.acceptedAt, now):
		c.expire()
	default:
		c.end(h.check.refused(err, c.chain, c.serverName))
	}
	return h.until
}
