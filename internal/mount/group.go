package mount

import (
	"crypto/x509"
	"sync/atomic"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
)

// A Group is what all mounts of one configured path have in common.
type Group struct {
	env         Env
	options     PairOptions
	files       *layout.PairConfig
	pool        *watch.Pool
	subscribers subscribers[func(*Pair)]
	glob        *Glob // nil for a single mount
	roots       roots
	use         atomic.Pointer[Use]

	// ready counts the mounts that would pass a probe, and wasReady is set once one has.
	ready    atomic.Int64
	wasReady atomic.Bool
}

// Use is how the active config uses a group. Any field may be nil.
type Use struct {
	// Sites are the hosts of each site that depends on it.
	Sites [][]string
	// Adopted are the hosts of the sites with no mount, which live on Caddy's cache.
	// With KeepsTenants, only its verified pairs are in that.
	Adopted      []string
	KeepsTenants bool
	// Covered reports whether a host has a certificate that works from outside a
	// mount, which may be nil.
	Covered func(host string, but *Pair) bool
	// KeyFits and Stapling are as in policy.Demands.
	KeyFits  func(name string, leaf *x509.Certificate) bool
	Stapling func(leaf *x509.Certificate) bool
	Warnings func(*Served) []string

	// known is false while the group's config is loading, and final until its mounts have decided by it.
	known, final bool
}

// newGroup inherits from old, which may be nil.
func newGroup(env Env, options PairOptions, glob *Glob, workers int, old *Group) *Group {
	g := &Group{env: env, options: options, files: options.pairConfig(glob != nil), pool: watch.NewPool(workers), glob: glob}
	if env.Table == nil || options.Role != status.RoleServer {
		g.env.Table = new(Table)
	}
	var use Use
	if old != nil {
		use = *old.use.Load()
		g.wasReady.Store(old.wasReady.Load())
	}
	// The last config's adopted hosts stay protected until this one runs.
	use.Sites, use.Covered, use.Warnings, use.known, use.final = nil, nil, nil, false, false
	g.use.Store(&use)
	return g
}

// Options returns those of the group. Nobody may change them.
func (g *Group) Options() *PairOptions { return &g.options }

// setUse has the mounts that a use may concern decide again.
func (g *Group) setUse(use Use, mounts ...*Pair) {
	use.known = true
	g.use.Store(&use)
	for _, m := range mounts {
		m.mu.Lock()
		if served := m.Current(); g.glob == nil || use.KeyFits != nil || m.state.faulty() ||
			served != nil && (len(served.Retained) > 0 || policy.MustStaple(served.Pair.Leaf())) {
			m.revert()
			m.decide()
		}
		m.beforeUse = nil
		m.mu.Unlock()
	}
	final := use
	final.final = true
	g.use.Store(&final)
	g.countReady(0)
}

func (g *Group) countReady(change int64) {
	if g.ready.Add(change) > 0 && g.use.Load().final {
		g.wasReady.Store(true)
	}
}

// Ready reports whether a mount of the group works. That its OCSP responder has
// revoked it does not count: that befalls all replicas at once, and most clients connect.
func (g *Group) Ready() bool { return g.ready.Load() > 0 }

// WasReady reports whether one has worked in this process, or there was none to wait for.
func (g *Group) WasReady() bool {
	if g.IsEmpty() {
		g.wasReady.Store(true)
	}
	return g.wasReady.Load()
}

// IsEmpty reports whether this is a glob that can be listed and matches nothing.
func (g *Group) IsEmpty() bool {
	if g.glob == nil || g.glob.found.Load() > 0 {
		return false
	}
	g.glob.mu.Lock()
	defer g.glob.mu.Unlock()
	return len(g.glob.failing) == 0
}
