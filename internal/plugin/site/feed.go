package site

import (
	"bytes"
	"crypto/tls"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

const (
	// inlineWait is how long a rotation tries for the cache's lock itself.
	inlineWait = 20 * time.Millisecond
	// lockedAfter is how long the cache may lag before that is a fault.
	lockedAfter = time.Second
	// namesPerWrite keeps each write short, since handshakes wait for it.
	namesPerWrite = 256
)

var errCacheLocked = fault.New(fault.CacheLocked, "", "Caddy's certificate cache stays locked, so only the mount's own sites get the new pair").
	Fix("check that Caddy's storage answers, and restart Caddy if this lasts")

// A feed keeps the pairs of one config in CertMagic's cache, where automatic HTTPS, sites
// with no mount and other apps find them. It works name by name, and has no state for a mount.
type feed struct {
	index   *index
	shelf   *private.Shelf
	cancels []func()
	// needsLeaves is set if Caddy may read the leaf of any entry.
	needsLeaves bool

	mu sync.Mutex
	// hasSites is set once the config runs. Until then only newest pairs are filed, since
	// no other may keep a host from automatic HTTPS.
	hasSites, stopped bool
	// reserved are hosts that are kept from automatic HTTPS while the config loads.
	reserved policy.Coverage
	// backlog has the names that wait for the cache's lock, and waiting their mounts.
	backlog      map[string]bool
	waiting      map[*mount.Mount]bool
	waitingSince time.Time
}

func (f *feed) start(x *index) (err error) {
	f.index = x
	if f.shelf, err = x.cache.NewShelf(x.tls); err != nil {
		return err
	}
	if f.needsLeaves, err = mayReadLeaves(x.ctx, x.tls); err != nil {
		return err
	}
	for _, source := range x.all.sources {
		// The handler does this for the mounts of sites.
		if o := source.Options(); !o.Glob && !source.inSite {
			f.reserved = append(f.reserved, o.Hosts...)
		}
	}
	slices.Sort(f.reserved)
	names := slices.Clone(f.reserved)
	for _, source := range x.all.sources {
		f.cancels = append(f.cancels, source.OnChange(f.update))
		for _, m := range source.Mounts() {
			names = append(names, m.State().FiledNames()...)
		}
	}
	slices.Sort(names)
	for chunk := range slices.Chunk(slices.Compact(names), namesPerWrite) {
		f.mu.Lock()
		written := f.write(chunk, lockedAfter)
		f.mu.Unlock()
		if !written {
			return errors.New(errCacheLocked.Message("load_mounts"))
		}
	}
	return nil
}

// mayReadLeaves reports whether a config that is loading may select certificates by their
// fields, or add its own under the name of a mount's. Any app may have connection policies,
// so this looks for the options by name. A false alarm only costs memory.
func mayReadLeaves(ctx caddy.Context, app *caddytls.TLS) (bool, error) {
	apps, err := private.RawApps(ctx)
	for _, raw := range apps {
		for _, option := range []string{"serial_number", "subject_organization", "public_key_algorithm", "ignore_loaded_certificates"} {
			if bytes.Contains(raw, []byte(option)) {
				return true, nil
			}
		}
	}
	hasOtherLoaders := len(app.CertificatesRaw) > 1
	return hasOtherLoaders, err
}

// completeSites files what depends on the sites, once automatic HTTPS has looked.
func (f *feed) completeSites() {
	f.mu.Lock()
	reserved := f.reserved
	f.hasSites, f.reserved = true, nil
	f.mu.Unlock()
	f.refile(nil, reserved)
	for source := range f.index.sources {
		for _, m := range source.Mounts() {
			if state := m.State(); len(state.Earlier) > 0 || state.Departed {
				f.update(state, state)
			}
		}
	}
}

func (f *feed) stop() {
	if f.shelf == nil {
		return
	}
	for _, cancel := range f.cancels {
		cancel()
	}
	f.mu.Lock()
	f.stopped = true
	f.mu.Unlock()
	f.refile(nil, f.shelf.Names())
}

// update is a subscriber of each source.
func (f *feed) update(old, next *mount.State) {
	f.mu.Lock()
	hasSites := f.hasSites
	f.mu.Unlock()
	// The new names come first, so that a name which moves to a wildcard is never missing.
	var names []string
	for _, state := range []*mount.State{next, old} {
		names = append(names, state.FiledNames()...)
		if hasSites && (len(state.Earlier) > 0 || state.Departed) {
			names = append(names, f.index.hostsCoveredBy(state)...)
		}
	}
	f.refile(next.Mount, slices.Compact(names))
}

// refile brings names up to date now if it can, and otherwise in the background. The
// mount, which may be nil, is the one that has changed.
func (f *feed) refile(m *mount.Mount, names []string) {
	for chunk := range slices.Chunk(names, namesPerWrite) {
		f.refileChunk(m, chunk)
	}
}

func (f *feed) refileChunk(m *mount.Mount, names []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.backlog == nil {
		if f.write(names, inlineWait) {
			return
		}
		f.backlog, f.waiting, f.waitingSince = make(map[string]bool), make(map[*mount.Mount]bool), time.Now()
		panics.Go(func() {
			for !f.catchUp() {
				time.Sleep(inlineWait)
			}
		})
	}
	for _, name := range names {
		f.backlog[name] = true
	}
	if m != nil {
		f.waiting[m] = true
	}
}

// catchUp reports whether it has worked the backlog off.
func (f *feed) catchUp() (done bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.index.cache.Try(time.Millisecond) {
		if time.Since(f.waitingSince) > lockedAfter {
			for m := range f.waiting {
				f.index.auditor.changed(m)
			}
		}
		return false
	}
	for chunk := range slices.Chunk(slices.Collect(maps.Keys(f.backlog)), namesPerWrite) {
		if !f.write(chunk, time.Millisecond) {
			return false
		}
		for _, name := range chunk {
			delete(f.backlog, name)
		}
	}
	f.backlog, f.waiting = nil, nil
	return true
}

// isLate reports whether a mount's pairs have waited for the cache for long.
func (f *feed) isLate(m *mount.Mount) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.waiting[m] && time.Since(f.waitingSince) > lockedAfter
}

// write reports whether it got the cache's lock in time. It needs the feed's lock.
func (f *feed) write(names []string, timeout time.Duration) bool {
	writes := make([]func(), len(names))
	for i, name := range names {
		var entries []private.Filing
		if !f.stopped {
			entries = f.entriesFor(name)
		}
		writes[i] = f.shelf.File(name, entries)
	}
	defer f.index.cache.RefreshCapacity()
	return f.index.cache.Try(timeout, writes...)
}

// entriesFor returns what belongs in the cache under a name, in the order of the steps.
func (f *feed) entriesFor(name string) (entries []private.Filing) {
	x := f.index
	var limits keyLimits
	needsLeaf := f.needsLeaves
	if f.hasSites {
		limits = x.sites().limitsFor(name)
		_, isHost := x.sites().hosts[name] // automatic HTTPS may be obtaining a certificate for it
		needsLeaf = needsLeaf || isHost
	}
	candidates := slices.DeleteFunc(x.all.candidates(name, limits, f.hasSites), func(c candidate) bool { return x.keepsToItsSite(c.claim.State, c.Entry) })
	rank(candidates, func(cert *tls.Certificate) bool { return limits.fits(keyTypeOf(cert)) })

	// Caddy takes an exact name before any wildcard, so a pair that should come after
	// one is left out. Only the tags of a selection would still need it.
	wildcardAhead := false
	for _, c := range candidates {
		source := x.sources[c.claim.Mount.Source()]
		isSelectable := len(source.Tags) > 0 && !source.inSite
		switch {
		// A wildcard that stands in for a host is filed under that host, since it may be in use
		// for no other name. A change of its mount refiles only such names.
		case !c.exact && (c.standsIn == "" || !x.isExactHost(c.claim.State, name)):
			wildcardAhead = true
		case c.standsIn != "" && wildcardAhead && !isSelectable:
		case c.isLastResort() && (x.hasOwn(name) || x.hasOwn(policy.Wildcard(name))) && !isSelectable:
		default:
			cert := *c.Certificate()
			if needsLeaf || isSelectable {
				cert.Leaf = c.Pair.Leaf()
			}
			entries = append(entries, private.Filing{Certificate: &cert, Tags: source.Tags, Behind: c.isLastResort() || c.needsVouching()})
		}
	}
	// An entry with no certificate would hide a wildcard from the config that still runs.
	if len(entries) == 0 && f.reserved.Has(name) && len(x.cache.Entries(policy.Wildcard(name))) == 0 && !wildcardAhead {
		entries = append(entries, private.Filing{Behind: true})
	}
	return entries
}

// keepsToItsSite reports whether a pair stays out of Caddy's cache, where it could
// take the handshakes of other sites and keep them from automatic HTTPS.
func (x *index) keepsToItsSite(state *mount.State, e *policy.Entry) bool {
	return state.Options().Glob && x.sources[state.Mount.Source()].inSite && (!e.Verified || e.Fault() != nil)
}

// hostsCoveredBy returns the hosts, of sites or of the mount, that any of its pairs covers.
func (x *index) hostsCoveredBy(state *mount.State) []string {
	names := policy.Coverage(state.FiledNames())
	hosts := x.sites().hostsCoveredBy(names)
	if slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, "*.") }) {
		hosts = append(hosts, slices.DeleteFunc(slices.Clone(state.Options().Hosts), func(host string) bool { return !names.Covers(host) })...)
	}
	return hosts
}
