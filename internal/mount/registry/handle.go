package registry

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/store"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// recheckTimeout is how long a load waits for running mounts to check their files.
const recheckTimeout = 2 * time.Second

// A Handle is one module's use of a source.
type Handle[S Source] struct {
	Source S
	scope  *Scope
	entry  *entry
	closed atomic.Bool
	trust  *Handle[*mount.Trust] // for the trust option of a pair
}

// options are plain data. Sources are shared if theirs are deeply equal.
type options interface{ MountKey() mount.Key }

// OpenSource fails if a single mount has nothing to serve and has never had, or if a glob has
// too many matches. It passes the source's changes to report, which must not call a mount.
func (s *Scope) OpenSource(ctx context.Context, o mount.PairOptions, keeper *store.Keeper, report func(status.Change)) (*Handle[*mount.Source], error) {
	var trust *Handle[*mount.Trust]
	if o.Trust != nil {
		var err error
		if trust, err = s.openTrustOption(ctx, &o, keeper, report); err != nil {
			return nil, fmt.Errorf("%s: trust: %w", o.Path, err)
		}
	}
	h, err := open(s, o, report, func(env mount.Env, old *mount.Source) (*mount.Source, error) {
		if trust != nil {
			env.Trust = trust.Source
		}
		source := mount.NewSource(env, o, old)
		return source, s.start(ctx, source, keeper, old == nil)
	})
	if err != nil {
		trust.Close()
		return nil, err
	}
	h.trust = trust // so that the trust mount runs for as long as the pairs do
	if o := h.Source.Options(); o.Glob {
		keeper.Glob(o).Follow(h.Source)
	} else {
		keeper.Pair(o).Follow(h.Source.Single())
	}
	return h, nil
}

// start reads a source, gives it what it needs from storage, and lets it serve.
func (s *Scope) start(ctx context.Context, source *mount.Source, keeper *store.Keeper, isNew bool) error {
	if err := source.Read(); err != nil {
		return err
	}
	var holders map[string]string
	if o := source.Options(); !o.Glob {
		if err := keeper.Pair(o).Prepare(ctx, source.Single()); err != nil && !s.Lenient {
			return err
		}
	} else if isNew {
		holders = keeper.Glob(o).Holders(ctx)
	}
	source.Start(holders)
	return nil
}

// openTrustOption opens the trust mount that pairs are verified against. For a mount that
// fails alone it takes one with no CAs too, and says so in the options.
func (s *Scope) openTrustOption(ctx context.Context, o *mount.PairOptions, keeper *store.Keeper, report func(status.Change)) (*Handle[*mount.Trust], error) {
	trust, err := s.OpenTrust(ctx, *o.Trust, keeper, report)
	if err == nil || o.Glob || !keeper.Pair(o).FailsAlone(ctx) {
		return trust, err
	}
	// Other options, so that this mount is shared with no module that needs CAs.
	degraded := *o.Trust
	degraded.Degraded, o.Trust = true, &degraded
	return s.OpenTrust(ctx, degraded, keeper, report)
}

// OpenTrust fails if the mount has no usable bundle.
func (s *Scope) OpenTrust(ctx context.Context, o mount.TrustOptions, keeper *store.Keeper, report func(status.Change)) (*Handle[*mount.Trust], error) {
	o.Degraded = o.Degraded || s.Lenient
	stored := keeper.Trust(o)
	h, err := open(s, o, report, func(env mount.Env, old *mount.Trust) (*mount.Trust, error) {
		env.ActiveTrusts = s.registry.activeTrusts
		m := mount.NewTrust(env, o, old)
		return m, stored.Start(ctx, m)
	})
	s.registry.mu.Lock()
	defer s.registry.mu.Unlock()
	if err == nil && !slices.Contains(s.trusts, h.Source) {
		s.trusts = append(s.trusts, h.Source)
		stored.Follow(h.Source)
	}
	return h, err
}

func (r *Registry) activeTrusts() []*mount.Trust {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.active == nil {
		return nil
	}
	return r.active.trusts
}

// open calls start unless a source with these options is running. start is given
// the active scope's source with the same key, or nil.
func open[S Source](s *Scope, o options, report func(status.Change), start func(env mount.Env, old S) (S, error)) (*Handle[S], error) {
	pair, _ := o.(mount.PairOptions)
	r, key, hosts := s.registry, o.MountKey(), pair.Hosts
	r.mu.Lock()
	i := slices.IndexFunc(r.entries[key], func(e *entry) bool { return slices.Equal(e.hosts, hosts) && reflect.DeepEqual(e.options, o) })
	isNew := i < 0
	var old S
	if isNew {
		old, _ = r.activeSource(key, o).(S)
		r.lastID++
		i, r.entries[key] = len(r.entries[key]), append(r.entries[key], &entry{id: r.lastID, key: key, options: o, hosts: hosts, opened: make(chan struct{})})
	}
	e := r.entries[key][i]
	ref := e.referenceOf(s)
	firstInScope := ref == nil
	if firstInScope {
		ref = &reference{scope: s, report: report}
		e.references = append(e.references, ref)
	}
	ref.handles++
	r.mu.Unlock()

	if isNew {
		var source Source
		err := panics.Try(func() (err error) {
			source, err = start(mount.Env{Hub: r.hub, Table: &r.Table, Report: func(c status.Change) { r.route(e, c) }}, old)
			return err
		})
		r.mu.Lock()
		e.source, e.err = source, err
		r.mu.Unlock()
		close(e.opened)
	}
	<-e.opened
	h := &Handle[S]{scope: s, entry: e}
	h.Source, _ = e.source.(S) // there is none after a panic
	if e.err != nil {
		h.Close()
		return nil, e.err
	}
	if firstInScope && !isNew {
		s.recheck(h.Source)
	}
	return h, nil
}

// recheck lets a reload pick up what is on disk, as people expect. Sources that
// hang delay the load by one timeout between them.
func (s *Scope) recheck(source Source) {
	timeout := recheckTimeout
	if s.impatient.Load() {
		timeout = 0
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	source.Check(ctx, "", watch.Polled)
	if ctx.Err() != nil {
		s.impatient.Store(true)
	}
}

// ErrNotFollowed is the error of a handle whose source has closed with no successor.
var ErrNotFollowed = errors.New("the config of this connection was replaced, and no config follows its mount any more")

// Current returns the handle's source while that runs, and then the active
// scope's source with the same key. A connection can outlive its config, and
// must never go on with trust that no longer follows the files.
func (h *Handle[S]) Current() (S, error) {
	if !h.entry.closed.Load() {
		return h.Source, nil
	}
	r := h.scope.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	successor, ok := r.activeSource(h.entry.key, h.entry.options).(S)
	if !ok {
		return successor, ErrNotFollowed
	}
	return successor, nil
}

// Close gives the handle up, and closes the source with its last handle. It
// does nothing for a handle that is nil or closed.
func (h *Handle[S]) Close() {
	if h == nil || h.closed.Swap(true) {
		return
	}
	defer h.trust.Close()
	s, e, r := h.scope, h.entry, h.scope.registry
	r.mu.Lock()
	ref := e.referenceOf(s)
	ref.handles--
	if ref.handles > 0 {
		r.mu.Unlock()
		return
	}
	last := len(e.references) == 1
	if last {
		// The reference stays, for a change that is being reported right now.
		e.closed.Store(true)
		r.entries[e.key] = slices.DeleteFunc(r.entries[e.key], func(other *entry) bool { return other == e })
		if len(r.entries[e.key]) == 0 {
			delete(r.entries, e.key)
		}
	} else {
		e.references = slices.DeleteFunc(e.references, func(other *reference) bool { return other == ref })
	}
	replaced := s.IsCommitted() && r.active != s
	r.mu.Unlock()

	if last && e.source != nil {
		h.Source.Close()
		if replaced {
			h.reportRemovals()
		}
	}
}

// reportRemovals reports the mounts that the next config does not have.
func (h *Handle[S]) reportRemovals() {
	for _, s := range Statuses(h.Source) {
		if !s.IsGlob() && !h.scope.rows()[s.Row()] {
			h.scope.registry.route(h.entry, status.Change{Kind: status.Removed, Status: s})
		}
	}
}
