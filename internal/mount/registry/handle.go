package registry

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount"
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
	trust  *Handle[*mount.TrustSource] // for the trust option of a pair
}

// options are the options of a source, as plain data. Modules share a source if their options are deeply
// equal.
type options interface{ MountKey() mount.Key }

// pairOptions returns o as pair options, or empty options if o is for a trust mount.
func pairOptions(o options) *mount.PairOptions {
	if pair, ok := o.(*mount.PairOptions); ok {
		return pair
	}
	return &noPairOptions
}

var noPairOptions mount.PairOptions

// open calls start unless a source with these options is running. start is given
// the active scope's source with the same key, or nil.
func open[S Source](s *Scope, o options, report func(status.Change), start func(env mount.Env, old S) (S, error)) (*Handle[S], error) {
	r, key, hosts := s.registry, o.MountKey(), pairOptions(o).Hosts
	r.mu.Lock()
	// Compare the hosts first. That quickly rules out other sites that mount the same directory.
	i := slices.IndexFunc(r.entries[key], func(e *entry) bool {
		return slices.Equal(pairOptions(e.options).Hosts, hosts) && reflect.DeepEqual(e.options, o)
	})
	isNew := i < 0
	var old S
	if isNew {
		old, _ = r.activeSource(o).(S)
		r.lastID++
		i, r.entries[key] = len(r.entries[key]), append(r.entries[key], &entry{id: r.lastID, options: o})
		r.entries[key][i].opening.Add(1)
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
		e.opening.Done()
	}
	e.opening.Wait()
	h := &Handle[S]{scope: s, entry: e}
	h.Source, _ = e.source.(S) // there is no source if start panicked
	if e.err != nil {
		h.Close()
		return nil, e.err
	}
	if firstInScope && !isNew {
		s.recheck(h.Source)
	}
	return h, nil
}

// recheck polls a source that is already running, since operators expect a reload to pick up what is on
// disk. However many sources hang, they delay the load by only one timeout.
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

// ErrNotFollowed is the error of a handle whose source has stopped with no successor.
var ErrNotFollowed = errors.New("the config of this connection was replaced, and no config follows its mount any more")

// Current returns the source that a connection should use. A connection can outlive its config, and must
// never use CAs or CRLs that no longer follow the files.
//
// While any config uses the handle's source, Current returns that source. Afterwards it returns the
// active scope's source with the same key. If there is no such source, it returns the handle's source
// for as long as [Handle.Hold] keeps it running.
func (h *Handle[S]) Current() (S, error) {
	if !h.entry.closed.Load() {
		return h.Source, nil
	}
	r := h.scope.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	successor, ok := r.activeSource(h.entry.options).(S)
	switch {
	case ok:
		return successor, nil
	case h.entry.holds > 0:
		return h.Source, nil
	}
	return successor, ErrNotFollowed
}

// Hold keeps the source running after the handle is closed, for the connections that outlive
// its config. Such a source reports nothing, and no new config shares it.
func (h *Handle[S]) Hold() (release func()) {
	if h == nil {
		return func() {}
	}
	e, r := h.entry, h.scope.registry
	releaseTrust := h.trust.Hold()
	r.mu.Lock()
	defer r.mu.Unlock()
	e.holds++
	return sync.OnceFunc(func() {
		defer releaseTrust()
		r.mu.Lock()
		e.holds--
		isLast := e.holds == 0 && e.closed.Load()
		r.mu.Unlock()
		if isLast {
			h.Source.Close()
		}
	})
}

// Close releases the handle, and closes the source if this was its last handle. It does nothing for a
// handle that is nil or closed.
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
		// Keep the reference, since route may need it for a change that is being reported right now.
		e.closed.Store(true)
		key := e.options.MountKey()
		r.entries[key] = slices.DeleteFunc(r.entries[key], func(other *entry) bool { return other == e })
		if len(r.entries[key]) == 0 {
			delete(r.entries, key)
		}
	} else {
		e.references = slices.DeleteFunc(e.references, func(other *reference) bool { return other == ref })
	}
	replaced := s.IsCommitted() && r.active != s
	isHeld := e.holds > 0
	r.mu.Unlock()

	if !last || e.source == nil {
		return
	}
	if !isHeld {
		h.Source.Close()
	}
	if replaced {
		h.reportRemovals()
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
