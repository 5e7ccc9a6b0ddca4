package registry

import (
	"cmp"
	"crypto/sha256"
	"slices"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// history remembers what was reported for each row. To bound memory, recent replaces older when it is
// full.
type history struct{ recent, older map[status.Row]*reported }

// maxRecent limits the rows in history.recent.
const maxRecent = 2048

type delivery struct {
	change status.Change
	from   uint64 // the entry's id
	report func(status.Change)
}

// route reports a change through the active scope if that scope uses the entry, and otherwise through
// the first scope that uses the entry.
func (r *Registry) route(e *entry, change status.Change) {
	r.reporting.Lock()
	defer r.reporting.Unlock()
	r.mu.Lock()
	ref := cmp.Or(e.referenceOf(r.active), e.references[0])
	onlyHeld := e.closed.Load() && e.holds > 0
	r.mu.Unlock()
	if onlyHeld && change.Kind != status.Removed {
		return
	}
	d := delivery{change, e.id, ref.report}
	if s := ref.scope; s.eager || s.IsCommitted() {
		r.history.deliver(d)
	} else {
		s.held = append(s.held, d)
	}
}

func (h *history) deliver(d delivery) {
	if !h.isRepeat(d) {
		d.report(d.change)
	}
}

// A situation is the digest of a row's files, and the decision that was made about them.
type situation struct {
	digest [sha256.Size]byte
	state  status.State
	reason fault.Reason
	served string
}

func situationOf(c status.Change) situation {
	s := situation{digest: c.Digest, state: c.Status.State, reason: c.Status.Reason}
	if c.Status.Served != nil {
		s.served = c.Status.Served.SHA256
	}
	return s
}

// reported is what has been reported about a row's latest situation.
type reported struct {
	situation situation
	lines     []line
}

type line struct {
	kind    status.Kind
	warning string
	from    uint64
}

// isRepeat reports whether another source has reported the same change. Two
// sources follow one directory if their options differ, or during a reload.
func (h *history) isRepeat(d delivery) bool {
	row, now := d.change.Status.Row(), situationOf(d.change)
	last := h.recent[row]
	if last == nil {
		last = h.older[row]
	}
	if last == nil || last.situation != now {
		last = &reported{situation: now}
	}
	if h.recent == nil || len(h.recent) >= maxRecent {
		h.recent, h.older = make(map[status.Row]*reported), h.recent
	}
	h.recent[row] = last

	for _, l := range last.lines {
		if l.kind == d.change.Kind && l.warning == d.change.Warning {
			return l.from != d.from
		}
	}
	last.lines = append(last.lines, line{d.change.Kind, d.change.Warning, d.from})
	return false
}

// withoutSuperseded keeps the changes that belong to each row's last situation. Earlier situations ended
// while the config was loading, and were never in force.
func withoutSuperseded(held []delivery) []delivery {
	last := make(map[status.Row]situation)
	for _, d := range held {
		last[d.change.Status.Row()] = situationOf(d.change)
	}
	return slices.DeleteFunc(held, func(d delivery) bool { return last[d.change.Status.Row()] != situationOf(d.change) })
}
