package trust

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A report says what is wrong with the lists of a mount.
type report struct {
	*Trust
	path  string // the mount's
	files []ListFile
	now   time.Time
}

// unusable returns the faults of files and of signatures, and the first that fails a start.
func (r report) unusable() (faults []*fault.Fault, fatal *fault.Fault) {
	for _, file := range r.files {
		f := file.Fault
		if i := slices.IndexFunc(r.lists, func(l list) bool { return l.damaged && l.onDisk && l.file == file.Name && l.origin != departed }); f == nil && i >= 0 {
			f = certfile.Malformed(file.Name, fmt.Errorf("the list of %q is damaged: its issuer's signature does not fit", r.lists[i].Issuer))
		}
		if f != nil {
			faults = append(faults, f)
		}
		if file.Required {
			fatal = cmp.Or(fatal, f)
		}
	}
	return faults, fatal
}

// awaited yields the lists of which someone still has to publish successors.
func (r report) awaited(yield func(list) bool) {
	for _, l := range r.lists {
		// The CA's next key may have taken the list over.
		takenOver := func(other list) bool {
			return other.onDisk && r.isLatest(other) && other.base == nil && other.sameScope(l) && other.laterThan(l) && other.revoked.includes(l.revoked)
		}
		abandoned := !l.onDisk && ((l.origin != bundled || l.adopted) && l.overdue(r.now) || slices.ContainsFunc(r.byIssuer[l.issuer], takenOver))
		expired := l.signer != nil && r.now.After(l.signer.NotAfter)
		if r.isLatest(l) && !abandoned && !expired && !yield(l) {
			return
		}
	}
}

// due returns the earliest next update of the lists that are awaited.
func (r report) due() (due time.Time) {
	for l := range r.awaited {
		due = certfile.Soonest(time.Time{}, due, l.NextUpdate)
	}
	return due
}

// shortfall returns the first way in which the files fall short of what is in force.
func (r report) shortfall() *fault.Fault {
	remedy := "publish the issuer's current list; the last good one stays in force, unless you run " + acceptCommand(r.path)
	offered := offer(nil, r.files)
	for l := range r.awaited {
		same := r.byIssuer[l.issuer]
		if i := slices.IndexFunc(same, func(other list) bool { return other.onDisk && r.isLatest(other) && l.contradicts(other) }); i >= 0 {
			return fault.New(fault.OlderCRL, same[i].file, "the lists %d and %d of %q are dated in the opposite order of their numbers", l.Number, same[i].Number, l.Issuer).
				Fix("both are in force until a list is later by number and by date; to keep only what is on disk, run " + acceptCommand(r.path))
		}
		if l.onDisk {
			continue
		}
		if i := slices.IndexFunc(offered, l.supersedes); i >= 0 {
			return fault.New(fault.OlderCRL, offered[i].file, "the list of %q is older than the one in force", l.Issuer).Fix(remedy)
		}
		if !l.adopted && !slices.ContainsFunc(offered, func(other list) bool { return other.sameSeries(l) && (other.base == nil) == (l.base == nil) }) {
			return fault.New(fault.Missing, l.file, "the list of %q has vanished", l.Issuer).Fix(remedy)
		}
	}
	return nil
}

// warnings are about lists that do less than they seem to.
func (r report) warnings() (warnings []string) {
	for l := range r.awaited {
		about := "the revocation list of " + l.Issuer
		if l.overdue(r.now) {
			warnings = append(warnings, about+" was due to be replaced at "+date(l.NextUpdate)+", and is still enforced")
		}
		if l.adopted {
			warnings = append(warnings, about+" was read from "+l.file+" under earlier options, and stays in force until a later one comes")
		}
		if l.base != nil && !slices.ContainsFunc(r.byIssuer[l.issuer], l.buildsOn) {
			warnings = append(warnings, fmt.Sprintf("%s is a delta to list %d, which is missing; publish the complete list beside it", about, l.base))
		}
		if len(l.keyID) == 0 || len(r.bySubject[l.issuer]) > 0 || l.scope.indirect {
			continue
		}
		if i := slices.IndexFunc(r.CAs, func(ca *x509.Certificate) bool { return bytes.Equal(ca.SubjectKeyId, l.keyID) }); i >= 0 {
			warnings = append(warnings, about+" is not enforced for "+r.CAs[i].Subject.String()+", whose key it names; issue it under that CA's name")
		}
	}
	return warnings
}

// requireCRLFault returns the first reason why require_crl refuses the peers of a CA.
func (r report) requireCRLFault() *fault.Fault {
	for l := range r.awaited {
		switch {
		case l.base != nil:
		case l.overdue(r.now):
			return fault.New(fault.Expired, l.file, "the list of %q was due to be replaced at %s, so require_crl refuses its peers", l.Issuer, date(l.NextUpdate)).
				Fix("publish the issuer's current list")
		case l.scope.unknown || l.unknownEntry:
			return fault.New(fault.Malformed, l.file, "the list of %q has an unknown critical extension, so require_crl refuses its peers", l.Issuer).
				Fix("issue the list without it")
		case r.now.Before(l.ThisUpdate) && !slices.ContainsFunc(r.lists, func(old list) bool { return l.supersedes(old) && !old.overdue(r.now) }):
			return fault.New(fault.NotYetValid, l.file, "the list of %q is not valid until %s, so require_crl refuses its peers", l.Issuer, date(l.ThisUpdate)).
				Fix("wait, or check the clocks")
		}
	}
	if ca := r.uncovered(false); ca != nil {
		return fault.New(fault.Missing, "", "has no revocation list of %q, so require_crl refuses what that CA issued", ca.Subject).
			Fix("supply one in ca.crl, or name the file with the crl option")
	}
	return nil
}

// uncovered returns a CA that has no complete list, or nil. A list whose signer is unknown
// counts for the CA of its name, and with inDate only while it is within its dates.
func (r report) uncovered(inDate bool) *x509.Certificate {
	for _, ca := range slices.Concat(r.CAs, r.noted) {
		issues := certfile.InDate(ca, r.now) && (ca.IsCA || ca.Version < 3) && (ca.KeyUsage == 0 || ca.KeyUsage&x509.KeyUsageCertSign != 0)
		w := r.newWalk(r.noted, r.now)
		covers := func(l list) bool {
			if l.signer == nil {
				return l.base == nil && l.onDisk && signsLists(ca) && (!inDate || w.isUsable(l))
			}
			return l.base == nil && w.isValid(l) && w.speaksFor(l.signer, ca)
		}
		if issues && !slices.ContainsFunc(r.byIssuer[r.nameOf(ca.RawSubject)], covers) {
			return ca
		}
	}
	return nil
}

// locksOut reports whether the lists refuse all peers of some CA.
func (r report) locksOut(requireCRL bool) bool {
	w := r.newWalk(nil, r.now)
	for _, l := range r.lists {
		same := r.byIssuer[l.issuer]
		if l.damaged && l.origin != departed && !hasSoundList(l, same) {
			return true
		}
		// The CA of such a list may be an intermediate that no peer has presented yet.
		if requireCRL && l.signer == nil && l.onDisk && l.base == nil && !slices.ContainsFunc(same, w.isUsable) {
			return true
		}
	}
	return requireCRL && r.uncovered(true) != nil
}

func date(t time.Time) string { return t.UTC().Format(time.RFC3339) }
