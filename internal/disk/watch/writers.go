package watch

import "time"

// maxWrite is how long a file counts as unfinished while its writer keeps it open.
const maxWrite = 10 * time.Second

// An action is what an event says that a writer has done. Only Linux tells.
type action uint8

const (
	other action = iota
	created
	modified
	// finished means that the writer has closed the file, or that the name has another file now.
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

// OpenUntil returns until when a file that the task follows counts as being written, if its
// writer does not close it before then. It returns the zero time if there is no such writer.
func (t *Task) OpenUntil(name string, isEmpty bool) (until time.Time) {
	e := &t.hub.events
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, in := range t.followed {
		if w, ok := in.dir.writes[name]; ok && in.name == name && (w.hasModified || isEmpty) && time.Since(w.began) < maxWrite {
			until = w.began.Add(maxWrite)
		}
	}
	return until
}
