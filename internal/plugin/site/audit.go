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
	// recheckShare limits those repeated audits to about 1/recheckShare of a CPU core.
	recheckShare = 200
)

// An auditor logs the findings of a config's mounts as they change, and drops departed
// tenants that no host needs. Status does not wait for it, but examines a mount when asked.
type auditor struct {
	index   *index
	report  func(status.Change)
	records *auditRecords
	wake    chan struct{}

	mu    sync.Mutex
	dirty map[*mount.Mount]bool
	// watched holds the mounts that are audited repeatedly, because their findings can change while their
	// files do not.
	watched map[*mount.Mount]bool
	// unproven holds the sources of the process's first config that have not worked yet.
	unproven map[*Source]bool
}

// init takes over the records of active, the index of the running config. active is the zero value if
// there is no such index.
func (a *auditor) init(x, active *index, report func(status.Change)) {
	a.index, a.report, a.wake = x, report, make(chan struct{}, 1)
	a.dirty, a.watched, a.unproven = make(map[*mount.Mount]bool), make(map[*mount.Mount]bool), make(map[*Source]bool)
	a.records = cmp.Or(active.auditor.records, &auditRecords{byMount: make(map[recordKey]*auditRecord)})
	a.awaitProof(active)
}

// begin keeps the records of this config's mounts and drops the others. It also notes which hosts
// without a tls_mount depend on each mount.
func (a *auditor) begin() {
	last := a.records
	next := make(map[recordKey]*auditRecord)
	for source := range a.index.sources {
		for _, m := range source.Mounts() {
			record := last.read(m)
			record.adopted = a.index.adoptedAtLoad(m.State(), record.adopted)
			if !record.isBlank() {
				next[recordKeyOf(m)] = &record
			}
		}
	}
	last.mu.Lock()
	defer last.mu.Unlock()
	last.byMount = next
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

// auditAll audits mounts. If refile is set, it first updates each mount's entries in Caddy's cache,
// because another mount or one of Caddy's own certificates may have changed the right order.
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
	state, record := m.State(), a.records.read(m)
	record.adopted = a.index.adoptedSince(state, record.adopted)
	f := a.index.examine(state, record.adopted)
	if state.Departed && !f.isUsed {
		m.Drop()
	}
	a.index.proveBy(m)
	if m.Source().Mount(m.Path()) != m {
		record, f = auditRecord{}, findings{} // it has been removed
	}

	a.mu.Lock()
	newestIsUnsound := state.Newest != nil && !state.Newest.Sound()
	if f.fault != nil || f.isUsed || newestIsUnsound {
		a.watched[m] = true
	} else {
		delete(a.watched, m)
	}
	a.mu.Unlock()
	a.records.write(m, a.log(state, f, record))
}

// log reports the findings that record does not have yet, and returns the updated record.
func (a *auditor) log(state *mount.State, f findings, record auditRecord) auditRecord {
	m := state.Mount
	var changes []status.Change
	reported := ""
	if f.fault != nil {
		reported = fmt.Sprintf("%x %v", state.Newest.LeafHash, *f.fault)
	}
	switch {
	case reported == record.reported:
	case f.fault != nil:
		record.rejections = maps.Clone(record.rejections)
		if record.rejections == nil {
			record.rejections = make(map[fault.Reason]uint64)
		}
		record.rejections[f.fault.Reason]++
		changes = append(changes, status.Change{Kind: status.Rejected})
	case state.Newest.Sound():
		changes = append(changes, status.Change{Kind: status.Recovered})
	}
	for _, warning := range f.warnings {
		if !slices.Contains(record.warned, warning) {
			changes = append(changes, status.Change{Kind: status.Warned, Warning: fault.Printable(warning)})
		}
	}
	record.reported, record.warned = reported, f.warnings
	if len(changes) == 0 {
		return record
	}

	s, ok := m.Status()
	if !ok {
		return record
	}
	f.applyTo(&s)
	for _, change := range changes {
		change.Status = s
		if change.Kind == status.Rejected { // the mount has logged any fault of its own
			change.Status.Reason, change.Status.Error = f.fault.Reason, f.fault.Message(m.Path())
		}
		a.report(change)
	}
	return record
}
