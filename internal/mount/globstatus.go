package mount

import (
	"errors"
	"io/fs"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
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
	if row := g.lockedRow(); row.Reason != "" || len(row.Warnings) > 0 {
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
	s := g.group.options.MountKey().Status()
	s.Glob, s.State, s.Serving, s.Since, s.Warnings = s.Path, status.Current, true, g.since.UTC(), []string{}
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
		if f := g.unservedHosts(); f != nil {
			s.Serving, s.Reason, s.Error = false, f.Reason, f.Message(s.Path)
		}
		return s
	}

	f := fault.New(fault.Unreadable, "", "cannot be listed: %v", first).Fix("let Caddy's user list the directory, or check the file system")
	if errors.Is(first, fs.ErrNotExist) {
		f.Reason, f.Remedy = fault.Missing, "check the path, and that its volume is mounted"
	}
	s.State, s.Reason, s.Error = status.Stale, f.Reason, f.Message(g.group.options.Path)
	if g.found.Load() == 0 {
		s.State, s.Serving = status.Failed, false
	}
	return s
}

// unservedHosts returns the fault of a glob whose site has a host with no certificate.
func (g *Glob) unservedHosts() *fault.Fault {
	use := g.group.use.Load()
	unserved := slices.DeleteFunc(slices.Concat(use.Sites...), func(host string) bool { return use.Covered(host, nil) })
	if len(unserved) == 0 || slices.Contains(g.group.options.Allow, fault.LostName) {
		return nil
	}
	return fault.New(fault.LostName, "", "no certificate that works covers %s", policy.Abridge(unserved)).
		Fix("deliver one, take the name out of the site, or set allow lost_name")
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
		g.group.env.Report(status.Change{Kind: status.Warned, Status: g.row(), Warning: fault.Printable(warning)})
	}
}
