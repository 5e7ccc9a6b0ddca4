package site

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// findings are the problems that a mount cannot see for itself, because they depend on sites or on
// other mounts.
type findings struct {
	// fault is the main problem, or nil. state is the state to report with that fault.
	fault *fault.Fault
	state status.State
	// failing is set if clients of one of the mount's names cannot connect.
	failing bool
	// standIn is the earlier pair that is served, if the newest is served for no host.
	standIn  *policy.Entry
	warnings []string
	// isUsed is set if an earlier pair, or the pair of a departed tenant, is still served for some name.
	isUsed bool
}

// examine works out the findings for a mount. adopted holds the hosts that depend on the mount
// although their sites have no tls_mount.
func (x *index) examine(state *mount.State, adopted []string) (f findings) {
	if state.Newest == nil || state.Newest.Bootstrap {
		return f
	}
	source := x.sources[state.Mount.Source()]
	f.examineStandIns(x, source, state)
	if state.Departed {
		return f
	}
	f.examineHosts(x, source, state, adopted)
	f.examineConflicts(x, state)
	f.examineRivals(x, source, state)
	if f.fault == nil && x.feed.isLate(state.Mount) {
		f.fault, f.state = errCacheLocked, status.Stale
	}
	return f
}

// note records a fault. If there is a fault already, the new fault becomes a warning.
func (f *findings) note(state *mount.State, problem *fault.Fault, in status.State) {
	if f.fault == nil {
		f.fault, f.state = problem, in
	} else {
		f.warnings = append(f.warnings, problem.Message(state.Mount.Path()))
	}
}

// examineStandIns finds the names that get an earlier pair.
func (f *findings) examineStandIns(x *index, source *Source, state *mount.State) {
	if len(state.Earlier) == 0 && !state.Departed {
		return
	}
	var (
		standIn *candidate
		names   []string
	)
	newestIsUsed := false
	candidates := slices.Concat(state.FiledNames(), x.hostsCoveredBy(state))
	if !state.Options().Glob {
		candidates = append(candidates, state.Options().Hosts...)
	}
	slices.Sort(candidates)
	for _, name := range slices.Compact(candidates) {
		if strings.ContainsAny(name, "/@") {
			continue // no client asks for a URI or an e-mail address
		}
		for _, v := range x.views(source, name, anyKey) {
			switch c := v.pair; {
			case c == nil, c.claim.Mount != state.Mount, !v.covers(name):
			case c.standsIn == "":
				newestIsUsed = newestIsUsed || v.fits && (len(state.Options().Hosts) == 0 || state.Options().Hosts.Covers(name))
			case standIn == nil, standIn.Entry == c.Entry:
				standIn, names = c, append(names, name)
			}
		}
	}
	f.isUsed = standIn != nil
	if standIn == nil || state.Departed || !state.Newest.Sound() {
		return // the mount itself reports that it has departed, or that its newest pair is unsound
	}
	if !newestIsUsed {
		f.standIn = standIn.Entry
	}
	names = slices.Compact(names)
	problem := lostName(names, state.Newest)
	if standIn.standsIn == fault.WrongKeyType {
		problem = wrongKeyType(names, state.Newest.Pair.Leaf())
	}
	f.note(state, policy.WithEarlier(policy.WithOverrides(problem, state.Mount.Path(), ""), standIn.Entry, names), status.Stale)
}

func lostName(names []string, newest *policy.Entry) *fault.Fault {
	return fault.New(fault.LostName, "", "the certificate does not cover %s; it has %s", policy.Abridge(names), policy.Abridge(newest.Names)).
		Fix("issue a certificate that covers the name, or remove the name from the site")
}

func wrongKeyType(names []string, leaf *x509.Certificate) *fault.Fault {
	return fault.New(fault.WrongKeyType, "", "the protocols and ciphers of %s cannot use its %s key", policy.Abridge(names), certfile.KeyType(leaf)).
		Fix("issue the certificate for another type of key, or change the site's protocols and ciphers")
}

// examineHosts finds the hosts whose clients get no certificate that they can use.
func (f *findings) examineHosts(x *index, source *Source, state *mount.State, adopted []string) {
	o := state.Options()
	var hosts, uncovered, misfits []string
	if !o.Glob {
		hosts = slices.DeleteFunc(slices.Clone(o.Hosts), func(host string) bool { return x.isBesideGlob(source, host) })
	}
	hosts = append(hosts, adopted...)
	if x.sites().restricted && (o.Glob || len(o.Hosts) == 0) {
		hosts = append(hosts, state.Newest.Names...)
	}
	for _, host := range hosts {
		for _, v := range x.views(source, host, anyKey) {
			isOwn := v.pair != nil && v.pair.claim.Mount == state.Mount
			switch {
			case (!v.covers(host) || !v.fits) && !state.Newest.Names.Covers(host):
				uncovered = append(uncovered, host)
			case !v.fits:
				misfits = append(misfits, host)
			case isOwn && !v.pair.Sound():
				f.failing = true // the mount's own status has the reason
			}
		}
	}

	if len(uncovered) > 0 {
		problem := lostName(slices.Compact(uncovered), state.Newest)
		problem.Remedy += "; if the site has addresses that the certificate is not meant for, set hosts"
		if !o.Allows(fault.LostName) {
			problem.Remedy += " or allow lost_name"
		}
		f.noteFailure(state, problem)
	}
	if len(misfits) > 0 {
		problem := wrongKeyType(slices.Compact(misfits), state.Newest.Pair.Leaf())
		f.noteFailure(state, problem)
	}
}

// noteFailure records that the clients of a host cannot connect. If its reason is allowed,
// that is only a warning.
func (f *findings) noteFailure(state *mount.State, problem *fault.Fault) {
	if state.Options().Allows(problem.Reason) {
		f.warnings = append(f.warnings, problem.Message(state.Mount.Path()))
		return
	}
	f.failing = true
	f.note(state, problem, status.Current)
}

// isBesideGlob reports whether a source shares a host's site with a glob, which answers for the host.
func (x *index) isBesideGlob(source *Source, host string) bool {
	return slices.ContainsFunc(x.sites().servers, func(s *server) bool {
		site := s.closest(host)
		return site != nil && site.hasGlob && site.has(source.Source)
	})
}

// examineConflicts finds the names that exclusive_names withholds.
func (f *findings) examineConflicts(x *index, state *mount.State) {
	if !state.Options().ExclusiveNames {
		return
	}
	var (
		withheld []string
		holder   mount.Claim
	)
	for _, name := range state.Newest.Names {
		row := scope.Table().Lookup(name)
		i := slices.IndexFunc(row, func(c mount.Claim) bool { return c.Mount == state.Mount })
		if i < 0 {
			continue // the mount has changed again
		}
		if rival, ok := heldBy(row[i], name, x.sites().limitsFor(name), x.all.claims(name), x.all.claims(policy.Wildcard(name))); ok {
			withheld, holder = append(withheld, name), cmp.Or(holder, rival)
		}
	}
	if len(withheld) == 0 {
		return
	}
	// The conflict replaces any other fault, since it explains why an earlier pair is in use.
	if f.fault != nil {
		f.warnings = append(f.warnings, f.fault.Message(state.Mount.Path()))
	}
	f.state, f.fault = status.Stale, fault.New(fault.NameConflict, "", "the certificate adds the name %s, which %s serves", policy.Abridge(withheld), holder.Mount.Path()).
		Fix("remove the name from one of the two certificates")
	if len(withheld) == len(state.Newest.Names) && !f.isUsed {
		f.state, f.failing = status.Failed, true
	}
}

// examineRivals warns if clients that support the mount's key type get another certificate for one of
// the mount's names. It reports only the first such name.
func (f *findings) examineRivals(x *index, source *Source, state *mount.State) {
	own, o := state.Main(), state.Options()
	if f.fault != nil && f.fault.Reason == fault.NameConflict {
		return
	}
	names := []string(own.Names)
	if !o.Glob && len(o.Hosts) > 0 {
		names = slices.DeleteFunc(slices.Clone(o.Hosts), func(host string) bool { return !own.Names.Covers(host) })
	}
	sameType := func(key x509.PublicKeyAlgorithm) bool { return key == own.KeyType }
	var lastCopy *x509.Certificate // spares a large certificate a comparison for each name
	isRival := func(v view) bool {
		switch {
		case !v.covers(v.name), !sameType(keyTypeOf(v.cert)):
			return false
		case v.pair != nil:
			return v.pair.LeafHash != own.LeafHash && v.pair.claim.Mount != state.Mount
		case v.cert.Leaf == lastCopy, bytes.Equal(v.cert.Certificate[0], own.Pair.TLS.Certificate[0]):
			lastCopy = v.cert.Leaf
			return false
		}
		return true
	}
	for _, name := range names {
		if twin := x.twin(state, name); twin != nil {
			f.warnings = append(f.warnings, twin.Path()+" also offers "+name+" with the same key type; only one of them is served")
			break
		}
	}
	for _, name := range names {
		if source.inSite && !slices.ContainsFunc(x.sites().servers, func(s *server) bool { return s.hasSource(name, source) }) {
			continue
		}
		views := x.views(source, name, sameType)
		if !slices.ContainsFunc(views, func(v view) bool { return !isRival(v) }) {
			f.warnings = append(f.warnings, fmt.Sprintf("another certificate, with serial %x, is served for %s; remove the one that you do not need", views[0].leaf().SerialNumber, name))
			return
		}
	}
}

// twin returns another mount of the same glob that holds a name with the same type of key, or nil.
func (x *index) twin(state *mount.State, name string) *mount.Mount {
	if !state.Options().Glob {
		return nil
	}
	for _, c := range x.all.claims(name) {
		isOtherTenant := c.Mount != state.Mount && c.Mount.Source() == state.Mount.Source()
		if isOtherTenant && c.Holds(name) && c.Newest.KeyType == state.Newest.KeyType {
			return c.Mount
		}
	}
	return nil
}

// examineGlob returns the fault of a glob whose site has a host with no certificate, or nil.
func (x *index) examineGlob(source *Source) *fault.Fault {
	o := source.Options()
	var unserved []string
	for _, host := range o.Hosts {
		// A glob need not cover a wildcard host, or a host whose certificate Caddy will obtain.
		if strings.Contains(host, "*") {
			continue
		}
		if x.isOnDemand(host) || x.config.Lenient && x.hasAutoHTTPS(host) {
			continue
		}
		if slices.ContainsFunc(x.views(source, host, anyKey), func(v view) bool {
			hasFault := v.pair != nil && v.pair.Fault() != nil
			return !v.covers(host) || !v.fits || hasFault
		}) {
			unserved = append(unserved, host)
		}
	}
	if len(unserved) == 0 || o.Allows(fault.LostName) {
		return nil
	}
	return fault.New(fault.LostName, "", "no certificate that works covers %s", policy.Abridge(unserved)).
		Fix("add a certificate that covers the name, remove the name from the site, or set allow lost_name")
}

// applyTo adds the findings to a mount's status. If the mount has a fault of its own, that stays the
// main fault, unless the mount is only pending.
func (f findings) applyTo(s *status.Status) {
	s.Warnings = append(s.Warnings, status.Printable(f.warnings)...)
	s.Serving = s.Serving && !f.failing
	if f.standIn != nil {
		s.Served = f.standIn.Summary()
	}
	switch {
	case f.fault == nil:
		return
	case s.State == status.Pending:
		s.Warnings = append(s.Warnings, s.Error)
	case s.Reason != "":
		s.Warnings = append(s.Warnings, f.fault.Message(s.Path))
		return
	}
	s.State, s.Reason, s.Error = f.state, f.fault.Reason, f.fault.Message(s.Path)
	if s.State == status.Failed {
		s.Served = nil
	}
}
