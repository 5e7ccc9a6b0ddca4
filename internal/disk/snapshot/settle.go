package snapshot

import (
	"path/filepath"
	"time"
)

// A Settler waits for files that are written in place to be quiet. It goes by
// when it saw each change, since a file server's clock may differ from ours.
type Settler struct {
	seen  map[string]sighting
	since time.Time // when the files were last quiet
	// pausedAt is set while a writer has a file open.
	pausedAt time.Time
}

// Pause says that a writer has a file open. The time until the next Wait does not count
// as time in which the files kept changing, since one slow write is not unstable.
func (t *Settler) Pause(now time.Time) {
	if t.pausedAt.IsZero() {
		t.pausedAt = now
	}
}

type sighting struct {
	metadata metadata
	at       time.Time
}

// Wait returns how much longer the files must stay as they are; the snapshot
// may be used if that is zero or gaveUp is set. After ten times quiet, and at
// least a second, it gives up on the restless files and marks them unstable,
// so that they are reported and hold up no others.
//
// With trustClock, as at start-up, a file's own times say how long it has
// been quiet.
func (t *Settler) Wait(s *Snapshot, quiet time.Duration, now time.Time, trustClock bool) (wait time.Duration, gaveUp bool) {
	if s.Atomic() {
		*t = Settler{}
		return 0, false
	}
	if t.seen == nil {
		t.since = now
	} else if !t.pausedAt.IsZero() {
		t.since = t.since.Add(now.Sub(t.pausedAt))
	}
	t.pausedAt = time.Time{}
	gaveUp = now.Sub(t.since) >= max(10*quiet, time.Second)
	seen := make(map[string]sighting, len(s.records))
	for _, m := range s.records {
		last, ok := t.seen[m.path]
		if !ok || last.metadata != m.metadata {
			last = sighting{m.metadata, now}
			if changed := time.Unix(0, m.metadata.changed); trustClock && changed.Before(now) {
				last.at = changed
			}
		}
		seen[m.path] = last
		wait = max(wait, quiet-now.Sub(last.at))
	}
	if wait == 0 {
		*t = Settler{}
		return 0, false
	}
	t.seen = seen
	for i, f := range s.files {
		if gaveUp && now.Sub(seen[f.record.path].at) < quiet {
			s.files[i].unsettle()
		}
	}
	return wait, gaveUp
}

// OpenUntil returns until when to wait for a writer that has changed one of the files and
// not closed it. It returns the zero time if file events show none.
func (s *Snapshot) OpenUntil() (until time.Time) {
	if s.task == nil || s.Atomic() {
		return until
	}
	for _, f := range s.files {
		at := f.resolved
		if open := s.task.OpenUntil(filepath.Base(at.path), at.metadata.size == 0); open.After(until) {
			until = open
		}
	}
	return until
}
