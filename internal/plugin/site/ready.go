package site

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

// awaited has the keys of the first config's mounts, which must work once.
var awaited sync.Map

func awaitReadiness(sources []*Source) {
	awaited.Clear() // an earlier first load may have failed
	for _, m := range sources {
		awaited.Store(m.Group().Options().MountKey(), true)
	}
}

// A Probe says whether a process should get traffic. Its cost is constant while the
// answer is yes, since it remembers how far it got.
type Probe struct {
	groups []*mount.Group
	// cache is nil if the probe is only for some tags.
	cache *private.Cache
	// passed counts the groups that are no longer waited for, and lastReady is one that was ready.
	passed, lastReady atomic.Int64
}

// NewProbe returns a probe of the mounts that have any of the tags, or with none of all.
func NewProbe(config *scope.Config, tags []string) (*Probe, error) {
	x, p := scope.Value[index](config), new(Probe)
	sources := x.sources
	if len(tags) == 0 {
		p.cache = x.cache
	} else {
		sources = nil
	}
	for _, tag := range tags {
		if len(x.byTag[tag]) == 0 {
			return nil, fmt.Errorf("no mount has the tag %q", tag)
		}
		sources = append(sources, x.byTag[tag]...)
	}
	for _, m := range sources {
		p.groups = append(p.groups, m.Group())
	}
	return p, nil
}

// Ready is false until each mount of the first config has worked, which stops a bad
// rollout. After that it is false only while nothing works, since a bad update
// reaches all replicas at once.
func (p *Probe) Ready() bool {
	for i := p.passed.Load(); i < int64(len(p.groups)); i++ {
		if _, isAwaited := awaited.Load(p.groups[i].Options().MountKey()); isAwaited && !p.groups[i].WasReady() {
			return false
		}
		p.passed.Store(i + 1)
	}
	if len(p.groups) == 0 || p.groups[p.lastReady.Load()].Ready() {
		return true
	}
	if i := slices.IndexFunc(p.groups, (*mount.Group).Ready); i >= 0 {
		p.lastReady.Store(int64(i))
		return true
	}
	return !slices.ContainsFunc(p.groups, func(g *mount.Group) bool { return !g.IsEmpty() }) || p.cache != nil && p.cache.HasOthers()
}
