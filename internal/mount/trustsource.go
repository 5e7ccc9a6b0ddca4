package mount

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/status"
)

// TrustOptions configure a Trust.
type TrustOptions struct {
	Path, Bundle, CRL string
	MorePaths         []string
	// Literal is set if the paths are not globs, even if they contain wildcard characters.
	Literal bool
	Timing
	// Optional lets the mount serve no CAs until its first good bundle.
	Optional bool
	// SystemRoots is set if the system's CAs are trusted along with the mount's CAs.
	SystemRoots bool
	// Degraded lets the mount start with no CAs, whatever fault it has.
	Degraded bool
	// RequireCRL reports a missing or expired CRL as a fault.
	RequireCRL bool
	// PeersFile and DenyFile name the files that list allowed and denied peers as patterns.
	PeersFile, DenyFile string
	KeepRemovedCAs      time.Duration
	// PerHost is set if the path is a glob, whose star stands for a host.
	PerHost bool
}

// MountKey returns the key of the mount.
func (o TrustOptions) MountKey() Key {
	return Key{status.RoleTrust, o.Path, o.Bundle, strings.Join(append([]string{o.CRL, o.PeersFile, o.DenyFile}, o.MorePaths...), "\x00")}
}

// A TrustSource is one configured path of CAs and CRLs. It is the counterpart of a [Source] of
// pairs.
type TrustSource struct {
	members
	env         Env
	options     TrustOptions
	subscribers subscribers[func(old, next *TrustState)]
	// hosts and common are for per_host. hosts maps a host name to its *Trust. common is nil unless
	// all hosts share a file of patterns.
	hosts  sync.Map
	common *commonPatterns
}

// NewTrustSource returns a source that does nothing until Read. It inherits from old,
// which may be nil and otherwise has the same key.
func NewTrustSource(env Env, options TrustOptions, old *TrustSource) *TrustSource {
	s := &TrustSource{env: env, options: options}
	var inherited members
	if old != nil {
		inherited = old.members
	}
	s.common = s.newCommonPatterns(old)
	newTrust := func(path string, pool *watch.Pool, place globPlace, old member) member {
		predecessor, _ := old.(*Trust)
		return s.newTrust(path, pool, place, predecessor)
	}
	config := globConfig{env: &s.env, key: options.MountKey(), timing: &s.options.Timing, newMember: newTrust, onlyHosts: true}
	s.members = newMembers(config, options.PerHost, inherited)
	return s
}

// Read starts the work of the source, and returns when it has read its files. Nothing is
// served or reported until Start.
func (s *TrustSource) Read() error { return errors.Join(s.common.start(), s.read()) }

// Start begins to serve, even if there is nothing to serve yet.
func (s *TrustSource) Start() { s.start() }

// Options returns the source's options. The caller must not change them.
func (s *TrustSource) Options() *TrustOptions { return &s.options }

// Single returns the one mount of a source, or nil for a glob.
func (s *TrustSource) Single() *Trust {
	m, _ := s.single.(*Trust)
	return m
}

// Mount returns the mount that has a path, or nil.
func (s *TrustSource) Mount(path string) *Trust {
	m, _ := s.member(path).(*Trust)
	return m
}

// Mounts returns all mounts of the source, in no particular order.
func (s *TrustSource) Mounts() []*Trust { return as[*Trust](s.all()) }

// Subscribe calls f with the present state of each mount, and then with each change. f must
// be quick, and is called under the mount's lock. The old state is never nil.
func (s *TrustSource) Subscribe(f func(old, next *TrustState)) (cancel func()) {
	cancel = s.subscribers.add(f)
	for _, m := range s.Mounts() {
		m.replay(f)
	}
	return cancel
}

// Check implements registry.Source.
func (s *TrustSource) Check(ctx context.Context, path string, cause watch.Cause) {
	if m := s.Single(); m == nil {
		s.common.check(ctx, cause)
		s.members.Check(ctx, path, cause)
	} else if path == "" || path == m.path {
		m.Check(ctx, cause)
	}
}

// Close implements registry.Source. The mounts keep their last state.
func (s *TrustSource) Close() {
	s.common.close()
	s.close()
}
