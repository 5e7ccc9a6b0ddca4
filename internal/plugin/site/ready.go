package site

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Probe says whether a process should get traffic. Its cost is constant while the
// answer is yes, since it remembers a mount that works.
type Probe struct {
	index   *index
	sources []*Source
	// isForAll is false if the probe is only for some tags.
	isForAll bool
	// proven is set once each source has worked.
	proven    atomic.Bool
	lastReady atomic.Pointer[mount.Mount]
}

// NewProbe returns a probe of the mounts that have any of the tags. With no tags, it probes all
// mounts.
func NewProbe(config *scope.Config, tags []string) (*Probe, error) {
	x := scope.Value[index](config)
	p := &Probe{index: x, isForAll: len(tags) == 0}
	if p.isForAll && x.all != nil {
		p.sources = x.all.sources
	}
	for _, tag := range tags {
		if len(x.byTag[tag]) == 0 {
			return nil, fmt.Errorf("no mount has the tag %q", tag)
		}
		p.sources = append(p.sources, x.byTag[tag]...)
	}
	return p, nil
}

// Ready is false until each mount of the first config has worked, which stops a bad
// rollout. After that it is false only while nothing works, since a bad update
// reaches all replicas at once.
func (p *Probe) Ready() bool {
	x := p.index
	if !p.proven.Load() {
		if slices.ContainsFunc(p.sources, func(source *Source) bool { return !x.isProven(source) }) {
			return false
		}
		p.proven.Store(true)
	}
	if m := p.lastReady.Load(); m != nil && x.isReady(m) {
		return true
	}
	hasMounts := false
	for _, source := range p.sources {
		if m := x.readyMount(source); m != nil {
			p.lastReady.Store(m)
			return true
		}
		hasMounts = hasMounts || !source.IsEmpty()
	}
	return !hasMounts || p.isForAll && x.cache.HasOthers()
}

// awaitProof notes the sources that must work once before the process is ready. These are the sources
// of the first config. A reload keeps waiting for any that have not worked yet.
func (a *auditor) awaitProof(active *index) {
	active.auditor.mu.Lock()
	defer active.auditor.mu.Unlock()
	awaited := make(map[mount.Key]bool)
	for source := range active.auditor.unproven {
		awaited[source.Options().MountKey()] = true
	}
	for _, source := range a.index.all.sources {
		if a.index.config.First || awaited[source.Options().MountKey()] {
			a.unproven[source] = true
		}
	}
}

// isProven reports whether a source has worked in this process, or is not waited for.
func (x *index) isProven(source *Source) bool {
	return x.proveIf(source, func() bool { return source.IsEmpty() || x.readyMount(source) != nil })
}

// prove records the sources that work as a config starts, and proveBy does the same when a mount
// changes. A source then counts as having worked even if no probe arrived at the time.
func (x *index) prove() {
	for _, source := range x.all.sources {
		x.isProven(source)
	}
}

func (x *index) proveBy(m *mount.Mount) {
	x.proveIf(x.sources[m.Source()], func() bool { return x.isReady(m) })
}

func (x *index) proveIf(source *Source, works func() bool) bool {
	a := &x.auditor
	a.mu.Lock()
	awaited := a.unproven[source]
	a.mu.Unlock()
	if !awaited {
		return true
	}
	if !works() {
		return false
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.unproven, source)
	return true
}

// readyMount returns a mount of the source that is ready, or nil.
func (x *index) readyMount(source *Source) *mount.Mount {
	for _, m := range source.Mounts() {
		if x.isReady(m) {
			return m
		}
	}
	return nil
}

// isReady reports whether a mount has a pair with no fault, and each of its sites can serve some host.
// A doubt is ignored. So is a revocation by the OCSP responder, because it affects all replicas at
// once and most clients still connect.
func (x *index) isReady(m *mount.Mount) bool {
	state, source := m.State(), x.sources[m.Source()]
	main := state.Main()
	if main == nil {
		return false
	}
	if main.Fault() != nil && (!main.Response().Revoked || !main.HasNoFaultBut(fault.Revoked)) {
		return false
	}
	o := state.Options()
	if o.Glob || len(o.Hosts) == 0 {
		return !x.sites().restricted || slices.ContainsFunc(main.Names, func(name string) bool { return x.canServe(source, main, name) })
	}
	sites := x.sites().hostsOf[source]
	if len(sites) == 0 {
		sites = [][]string{o.Hosts}
	}
	for _, hosts := range sites {
		hosts = slices.DeleteFunc(slices.Clone(hosts), func(host string) bool { return !o.Hosts.Has(host) })
		if len(hosts) > 0 && !slices.ContainsFunc(hosts, func(host string) bool { return x.canServe(source, main, host) }) {
			return false
		}
	}
	return true
}

// canServe reports whether a host gets a certificate that its clients can use. For a
// wildcard host it is enough that a name under it does.
func (x *index) canServe(source *Source, main *policy.Entry, host string) bool {
	o := source.Options()
	return slices.ContainsFunc(x.views(source, host, anyKey), func(v view) bool {
		covered := v.covers(host) || main.Names.Serves(host) || o.Allows(fault.LostName) || x.isBesideGlob(source, host)
		return covered && (v.fits || o.Allows(fault.WrongKeyType))
	})
}
