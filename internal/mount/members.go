package mount

import (
	"context"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/status"
)

// A member is a [Mount] or a [Trust], as its source sees it.
type member interface {
	Path() string
	// Status returns false while the mount has nothing to show.
	Status() (status.Status, bool)

	tasks() []*watch.Task
	// start lets the mount serve and report.
	start()
	presence() presence
	// depart tells the mount that its path has been gone for long enough. It returns
	// true if the glob may remove the mount now.
	depart() bool
	// remove takes the mount out of service and clears its state. close leaves the last state readable.
	remove()
	close()
}

// members are the mounts of one configured path.
type members struct {
	// Exactly one of these is set.
	single member
	glob   *glob
}

func newMembers(config globConfig, isGlob bool, old members) members {
	if isGlob {
		return members{glob: newGlob(config, old.glob)}
	}
	// A config may list thousands of server mounts, so those share a pool as a glob's mounts do.
	pool := config.env.Hub.SharedPool()
	if config.key.Role != status.RoleServer {
		pool = watch.NewPool(2) // a trust mount has two tasks
	}
	return members{single: config.newMember(config.key.Path, pool, globPlace{}, old.single)}
}

func (s members) read() error {
	if s.glob != nil {
		return s.glob.read()
	}
	for _, task := range s.single.tasks() {
		task.Start()
	}
	watch.Check(context.Background(), watch.Requested, s.single.tasks()...)
	return nil
}

func (s members) start() {
	if s.glob != nil {
		s.glob.start()
	} else {
		s.single.start()
	}
}

func (s members) close() {
	if s.glob != nil {
		s.glob.close()
	} else {
		s.single.close()
	}
}

func (s members) all() []member {
	if s.glob != nil {
		return s.glob.all()
	}
	return []member{s.single}
}

func (s members) troubled() (troubled []member) {
	if s.glob == nil {
		return s.all()
	}
	for m := range s.glob.troubled.Range {
		troubled = append(troubled, m.(member))
	}
	return troubled
}

// member returns nil if no mount has the path.
func (s members) member(path string) member {
	if s.glob != nil {
		return s.glob.member(path)
	}
	if s.single.Path() == path {
		return s.single
	}
	return nil
}

// Check implements registry.Source.
func (s members) Check(ctx context.Context, path string, cause watch.Cause) {
	switch {
	case s.glob != nil:
		s.glob.check(ctx, path, cause)
	case path == "" || path == s.single.Path():
		watch.Check(ctx, cause, s.single.tasks()...)
	}
}

// Statuses implements registry.Source. It adds a row for the glob itself if the glob has a fault or a
// warning.
func (s members) Statuses() []status.Status {
	statuses := statusesOf(s.all())
	if row, ok := s.GlobStatus(); ok && (row.Reason != "" || len(row.Warnings) > 0) {
		statuses = append(statuses, row)
	}
	return statuses
}

// Probe implements registry.Source.
func (s members) Probe() []status.Status {
	statuses := statusesOf(s.troubled())
	if row, ok := s.GlobStatus(); ok {
		statuses = append(statuses, row)
	}
	return statuses
}

// GlobStatus describes a glob as a whole. It returns false for a single mount.
func (s members) GlobStatus() (status.Status, bool) {
	if s.glob == nil {
		return status.Status{}, false
	}
	s.glob.mu.Lock()
	defer s.glob.mu.Unlock()
	return s.glob.row(), true
}

// IsEmpty reports whether this is a glob that can be listed and matches nothing.
func (s members) IsEmpty() bool {
	if s.glob == nil || s.glob.found.Load() > 0 {
		return false
	}
	s.glob.mu.Lock()
	defer s.glob.mu.Unlock()
	return len(s.glob.failing) == 0
}

func statusesOf(members []member) (statuses []status.Status) {
	for _, m := range members {
		if s, ok := m.Status(); ok {
			statuses = append(statuses, s)
		}
	}
	return statuses
}

func as[M member](members []member) []M {
	mounts := make([]M, len(members))
	for i, m := range members {
		mounts[i] = m.(M)
	}
	return mounts
}
