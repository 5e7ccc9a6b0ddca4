package registry

import (
	"crypto/sha256"
	"slices"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// queue holds changes until one goroutine delivers them, in order.
type queue struct {
	pending []delivery
	running bool
	// recent and older are two generations of what was reported. Only the
	// goroutine uses them.
	recent, older map[status.Row]*reported
}

// maxRecent bounds the rows in a generation.
const maxRecent = 2048

type delivery struct {
	change status.Change
	from   uint64 // the entry's id, or 0 for a flush
	report func(status.Change)
}

// route hands a change to the active scope if that uses the entry, and otherwise
// to the scope that does.
func (r *Registry) route(e *entry, change status.Change) {
	r.mu.Lock()
	defer r.mu.Unlock()
	ref := e.referenceOf(r.active)
	if ref == nil {
		ref = e.references[0]
	}
	d := delivery{change, e.id, ref.report}
	if s := ref.scope; s.eager || s.IsCommitted() {
		r.enqueue(d)
	} else {
		s.held = append(s.held, d)
	}
}

// enqueue is called with the lock held.
func (r *Registry) enqueue(deliveries ...delivery) {
	q := &r.queue
	if q.pending = append(q.pending, deliveries...); !q.running {
		q.running = true
		go r.drain()
	}
}

func (r *Registry) drain() {
	for q := &r.queue; ; {
		r.mu.Lock()
		batch := q.pending
		q.pending, q.running = nil, len(batch) > 0
		r.mu.Unlock()
		if len(batch) == 0 {
			return
		}
		for _, d := range batch {
			if d.from == 0 || !q.isRepeat(d) {
				d.report(d.change)
			}
		}
	}
}

// Flush returns when all changes so far have been delivered.
func (r *Registry) Flush() {
	done := make(chan struct{})
	r.mu.Lock()
	r.enqueue(delivery{report: func(status.Change) { close(done) }})
	r.mu.Unlock()
	<-done
}

// A situation is the files of a row, and what was made of them.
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

// reported is what has been said of a row's latest situation.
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
func (q *queue) isRepeat(d delivery) bool {
	row, now := d.change.Status.Row(), situationOf(d.change)
	last := q.recent[row]
	if last == nil {
		last = q.older[row]
	}
	if last == nil || last.situation != now {
		last = &reported{situation: now}
	}
	if q.recent == nil || len(q.recent) >= maxRecent {
		q.recent, q.older = make(map[status.Row]*reported), q.recent
	}
	q.recent[row] = last

	for _, l := range last.lines {
		if l.kind == d.change.Kind && l.warning == d.change.Warning {
			return l.from != d.from
		}
	}
	last.lines = append(last.lines, line{d.change.Kind, d.change.Warning, d.from})
	return false
}

// withoutSuperseded keeps the changes that belong to each row's last situation.
// The others passed while the config was loading, and were never in force.
func withoutSuperseded(held []delivery) []delivery {
	last := make(map[status.Row]situation)
	for _, d := range held {
		last[d.change.Status.Row()] = situationOf(d.change)
	}
	return slices.DeleteFunc(held, func(d delivery) bool { return last[d.change.Status.Row()] != situationOf(d.change) })
}
