package snapshot

import (
	"path/filepath"
	"time"
)

// A Settler waits until files that are written in place have stopped changing. It measures from when it
// saw each change, not from the files' timestamps, since a file server's clock may differ from ours.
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

// Wait returns how much longer the files must stay unchanged. The snapshot may be used if wait is zero
// or gaveUp is set.
//
// Wait gives up after ten times the quiet period, or after a second if that is longer. It then marks the
// files that are still changing as unstable, so that they are reported and do not delay the other files.
//
// With trustClock, as at start-up, a file's timestamp says how long the file has been unchanged.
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

// OpenUntil returns the deadline for a writer that has changed one of the files and not yet closed it.
// It returns the zero time if file events show no such writer.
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
