package mount

import (
	"errors"
	"io/fs"
	"time"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

const noMatch = "no directory matches yet"

// Statuses implements registry.Source. The glob has a row of its own if it has
// something to say.
func (g *Glob) Statuses() []status.Status {
	var statuses []status.Status
	for _, m := range g.all() {
		statuses = append(statuses, m.Statuses()...)
	}
	if row := g.lockedRow(); row.State != status.Current || len(row.Warnings) > 0 {
		return append(statuses, row)
	}
	return statuses
}

// Probe implements registry.Source.
func (g *Glob) Probe() (statuses []status.Status) {
	for m := range g.troubled.Range {
		statuses = append(statuses, m.(*Pair).Statuses()...)
	}
	return append(statuses, g.lockedRow())
}

func (g *Glob) lockedRow() status.Status {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.row()
}

// row describes the glob as a whole. Like the methods below, it is called with
// the lock held.
func (g *Glob) row() status.Status {
	s := g.source.options.MountKey().Status()
	s.Glob, s.State, s.Since, s.Warnings = s.Path, status.Current, g.since.UTC(), []string{}
	if g.crowded {
		s.Warnings = append(s.Warnings, g.errCrowded().Error())
	}
	var first error
	for _, err := range g.failing {
		if first == nil || err.Error() < first.Error() {
			first = err
		}
	}
	if first == nil {
		if g.found.Load() == 0 {
			s.Warnings = append(s.Warnings, noMatch)
		}
		return s
	}

	f := fault.New(fault.Unreadable, "", "cannot be listed: %v", first).Fix("let Caddy's user list the directory, or check the file system")
	if errors.Is(first, fs.ErrNotExist) {
		f.Reason, f.Remedy = fault.Missing, "check the path, and that its volume is mounted"
	}
	s.State, s.Reason, s.Error = status.Stale, f.Reason, f.Message(g.source.options.Path)
	if g.names.isEmpty() {
		s.State = status.Failed
	}
	return s
}

// setError records how a listing went.
func (g *Glob) setError(l *listing, err error) {
	_, failed := g.failing[l]
	g.failing[l] = err
	if err == nil {
		delete(g.failing, l)
	}
	if failed == (err != nil) {
		return
	}
	g.since = time.Now()
	if err != nil && len(g.failing) == 1 {
		g.warn("cannot list the directories, so the known ones stay: " + err.Error())
	}
}

func (g *Glob) warn(warning string) {
	if !g.closed {
		g.source.env.Report(status.Change{Kind: status.Warned, Status: g.row(), Warning: fault.Printable(warning)})
	}
}
