package mount

import (
	"sync"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/status"
)

// A Source is one configured path of pairs: a single mount, or a glob of them.
type Source struct {
	members
	env         Env
	options     *PairOptions
	layout      *layout.PairConfig
	subscribers subscribers[func(old, next *State)]
	roots       roots
	// large lets only one mount at a time parse large files, so that such mounts use at most one core
	// between them. Mounts with small files never take this lock.
	large sync.Mutex
}

// NewSource returns a source that does nothing until Read. It inherits from old, which
// may be nil and otherwise has the same key. Nobody may change the options afterwards.
func NewSource(env Env, options *PairOptions, old *Source) *Source {
	s := &Source{env: env, options: options, layout: options.layout()}
	if options.Role != status.RoleServer {
		s.env.Table = nil
	}
	var inherited members
	if old != nil {
		inherited = old.members
	}
	newMount := func(path string, pool *watch.Pool, place globPlace, old member) member {
		predecessor, _ := old.(*Mount)
		return s.newMount(path, pool, place, predecessor)
	}
	config := globConfig{env: &s.env, key: options.MountKey(), timing: &s.options.Timing, removeAfter: options.RemoveAfter, newMember: newMount}
	s.members = newMembers(config, options.Glob, inherited)
	return s
}

// Read starts the work of the source, and returns when it has read its files. Nothing is
// served or reported until Start. It fails only if a glob has too many matches.
func (s *Source) Read() error {
	s.followTrust()
	return s.read()
}

// Start begins to serve, even if there is nothing to serve yet. For a glob, holders maps each
// contested name to the path of the mount that gets it.
func (s *Source) Start(holders map[string]string) {
	held := make(map[string][]string)
	for name, path := range holders {
		held[path] = append(held[path], name)
	}
	for path, names := range held {
		if m := s.Mount(path); m != nil {
			m.claimFirst(names)
		}
	}
	s.start()
}

// Options returns the source's options. The caller must not change them.
func (s *Source) Options() *PairOptions { return s.options }

// Mount returns the mount that has a path, or nil.
func (s *Source) Mount(path string) *Mount {
	m, _ := s.member(path).(*Mount)
	return m
}

// Single returns the one mount of a source, or nil for a glob.
func (s *Source) Single() *Mount {
	m, _ := s.single.(*Mount)
	return m
}

// Mounts returns all mounts of the source, unsorted.
func (s *Source) Mounts() []*Mount { return as[*Mount](s.all()) }

// Troubled is Mounts without the healthy mounts of a glob.
func (s *Source) Troubled() []*Mount { return as[*Mount](s.troubled()) }

// OnChange calls f with a mount's old and new state whenever its pairs have changed. f must
// be quick, and is called under the mount's lock. The old state is never nil.
func (s *Source) OnChange(f func(old, next *State)) (cancel func()) { return s.subscribers.add(f) }

// Subscribe is OnChange, but first calls f with the present state of each mount.
func (s *Source) Subscribe(f func(old, next *State)) (cancel func()) {
	cancel = s.OnChange(f)
	for _, m := range s.Mounts() {
		m.replay(f)
	}
	return cancel
}

// Close implements registry.Source. The mounts keep their last state.
func (s *Source) Close() {
	s.unfollowTrust()
	s.close()
}
