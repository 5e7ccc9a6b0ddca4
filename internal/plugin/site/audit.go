package site

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

const (
	// recheckInterval is how often mounts with findings are audited again. Caddy does not
	// tell when it has obtained a certificate.
	recheckInterval = time.Second
	// recheckShare bounds those audits to one part in so many of a core.
	recheckShare = 200
)

// An auditor logs the findings of a config's mounts as they change, and drops departed
// tenants that no host needs. Status does not wait for it, but examines a mount when asked.
type auditor struct {
	index  *index
	report func(status.Change)
	ledger *ledger
	wake   chan struct{}

	mu    sync.Mutex
	dirty map[*mount.Mount]bool
	// watched are the mounts whose findings may change though the mounts do not.
	watched map[*mount.Mount]bool
	// unproven are the sources of the first config that have yet to work.
	unproven map[*Source]bool
}

// init is given the index of the active config, which may be the zero value.
func (a *auditor) init(x, active *index, report func(status.Change)) {
	a.index, a.report, a.wake = x, report, make(chan struct{}, 1)
	a.dirty, a.watched, a.unproven = make(map[*mount.Mount]bool), make(map[*mount.Mount]bool), make(map[*Source]bool)
	a.ledger = cmp.Or(active.auditor.ledger, &ledger{pages: make(map[pageKey]*page)})
	a.awaitProof(active)
}

// begin takes over the pages of the config's mounts, and notes which hosts live on them.
func (a *auditor) begin() {
	last := a.ledger
	next := make(map[pageKey]*page)
	for source := range a.index.sources {
		for _, m := range source.Mounts() {
			p := last.read(m)
			p.adopted = a.index.adoptedAtLoad(m.State(), p.adopted)
			if !p.isBlank() {
				next[pageKeyOf(m)] = &p
			}
		}
	}
	last.mu.Lock()
	defer last.mu.Unlock()
	last.pages = next
}

func (a *auditor) changed(m *mount.Mount) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.dirty[m] = true
	select {
	case a.wake <- struct{}{}:
	default:
	}
}

// run audits every mount once, and then those that change.
func (a *auditor) run(ctx context.Context) {
	for source := range a.index.sources {
		defer source.OnChange(func(_, next *mount.State) { a.changed(next.Mount) })()
		for _, m := range source.Mounts() {
			a.changed(m)
		}
	}
	a.index.prove()
	var (
		recheck   <-chan time.Time
		notBefore time.Time
	)
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.wake:
		case <-recheck:
		}
		a.auditAll(ctx, a.takeDirty(), false)
		watched := a.watchedMounts()
		if began := time.Now(); !began.Before(notBefore) {
			a.auditAll(ctx, watched, true)
			notBefore = time.Now().Add(recheckShare * time.Since(began))
		}
		recheck = nil
		if len(watched) > 0 {
			recheck = time.After(max(recheckInterval, time.Until(notBefore)))
		}
	}
}

func (a *auditor) takeDirty() []*mount.Mount {
	a.mu.Lock()
	defer a.mu.Unlock()
	dirty := slices.Collect(maps.Keys(a.dirty))
	a.dirty = make(map[*mount.Mount]bool)
	return dirty
}

func (a *auditor) watchedMounts() []*mount.Mount {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Keys(a.watched))
}

// auditAll with refile first brings the cache up to date, whose order may have to follow
// another mount, or a certificate of Caddy's.
func (a *auditor) auditAll(ctx context.Context, mounts []*mount.Mount, refile bool) {
	for _, m := range mounts {
		if ctx.Err() != nil {
			return
		}
		err := panics.Catch(func() {
			if refile {
				a.index.feed.update(m.State(), m.State())
			}
			a.audit(m)
		})
		if err != nil {
			m.Panicked(err)
		}
	}
}

func (a *auditor) audit(m *mount.Mount) {
	state, p := m.State(), a.ledger.read(m)
	p.adopted = a.index.adoptedSince(state, p.adopted)
	f := a.index.examine(state, p.adopted)
	if state.Departed && !f.isUsed {
		m.Drop()
	}
	a.index.proveBy(m)
	if m.Source().Mount(m.Path()) != m {
		p, f = page{}, findings{} // it has been removed
	}

	a.mu.Lock()
	if f.fault != nil || f.isUsed || state.Newest != nil && !state.Newest.Sound() {
		a.watched[m] = true
	} else {
		delete(a.watched, m)
	}
	a.mu.Unlock()
	a.ledger.write(m, a.log(state, f, p))
}

// log reports what is new since a page was written, and returns the next page.
func (a *auditor) log(state *mount.State, f findings, p page) page {
	m := state.Mount
	var changes []status.Change
	reported := ""
	if f.fault != nil {
		reported = fmt.Sprintf("%x %v", state.Newest.LeafHash, *f.fault)
	}
	switch {
	case reported == p.reported:
	case f.fault != nil:
		p.rejections = maps.Clone(p.rejections)
		if p.rejections == nil {
			p.rejections = make(map[fault.Reason]uint64)
		}
		p.rejections[f.fault.Reason]++
		changes = append(changes, status.Change{Kind: status.Rejected})
	case state.Newest.Sound():
		changes = append(changes, status.Change{Kind: status.Recovered})
	}
	for _, warning := range f.warnings {
		if !slices.Contains(p.warned, warning) {
			changes = append(changes, status.Change{Kind: status.Warned, Warning: fault.Printable(warning)})
		}
	}
	p.reported, p.warned = reported, f.warnings
	if len(changes) == 0 {
		return p
	}

	s, ok := m.Status()
	if !ok {
		return p
	}
	f.layOver(&s)
	for _, change := range changes {
		change.Status = s
		if change.Kind == status.Rejected { // the mount has logged any fault of its own
			change.Status.Reason, change.Status.Error = f.fault.Reason, f.fault.Message(m.Path())
		}
		a.report(change)
	}
	return p
}
