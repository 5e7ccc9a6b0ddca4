package watch

import "time"

// maxWrite is how long a file counts as unfinished while its writer keeps it open.
const maxWrite = 10 * time.Second

// An action is what a writer did to a file, according to an event. Only Linux reports actions.
type action uint8

const (
	other action = iota
	created
	modified
	// finished means that the writer has closed the file, or that the file was deleted, renamed or
	// replaced.
	finished
)

// A write is a change of a file that its writer has not closed.
type write struct {
	began, last time.Time
	// hasModified is false while the name has only been created. It may then be a link,
	// which nobody is going to close.
	hasModified bool
}

// noteAction is called with the events' lock held.
func (d *directory) noteAction(name string, a action) {
	now := time.Now()
	switch w := d.writes[name]; {
	case a == finished:
		delete(d.writes, name)
	case a == other, !d.follows(name):
	default:
		if now.Sub(w.last) > maxWrite {
			w = write{began: now}
		}
		if d.writes == nil {
			d.writes = make(map[string]write)
		}
		d.writes[name] = write{began: w.began, last: now, hasModified: w.hasModified || a == modified}
	}
}

// OpenUntil returns the deadline for a writer that has not yet closed a file which the task follows.
// After the deadline, the file counts as finished. It returns the zero time if there is no such writer.
func (t *Task) OpenUntil(name string, isEmpty bool) (until time.Time) {
	e := &t.hub.events
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, in := range t.followed {
		w, ok := in.dir.writes[name]
		if !ok || in.name != name {
			continue
		}
		if hasWriter := w.hasModified || isEmpty; hasWriter && time.Since(w.began) < maxWrite {
			until = w.began.Add(maxWrite)
		}
	}
	return until
}
