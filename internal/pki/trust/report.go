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

// A report says what is wrong with the CRLs of a mount.
type report struct {
	*Trust
	path  string // the mount's
	files []ListFile
	now   time.Time
}

// unusable returns the faults of the CRL files and of their signatures. fatal is the first of those
// faults that fails a start.
func (r report) unusable() (faults []*fault.Fault, fatal *fault.Fault) {
	for _, file := range r.files {
		f := file.Fault
		isDamagedHere := func(l list) bool {
			isInFile := l.onDisk && l.file == file.Name
			return isInFile && l.damaged && l.origin != departed
		}
		if i := slices.IndexFunc(r.lists, isDamagedHere); f == nil && i >= 0 {
			f = certfile.Malformed(file.Name, fmt.Errorf("the CRL of %q is damaged: its signature does not match the issuer's key", r.lists[i].Issuer))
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

// awaited yields the CRLs that someone is still expected to update.
func (r report) awaited(yield func(list) bool) {
	for _, l := range r.lists {
		// The CA's next key may have taken the CRL over.
		takenOver := func(other list) bool {
			isCurrentAndComplete := other.onDisk && r.isLatest(other) && other.base == nil
			follows := other.sameScope(l) && other.laterThan(l)
			return isCurrentAndComplete && follows && other.revoked.includes(l.revoked)
		}
		isExpiredLeftover := (l.origin != bundled || l.adopted) && l.overdue(r.now)
		isAbandoned := !l.onDisk && (isExpiredLeftover || slices.ContainsFunc(r.byIssuer[l.issuer], takenOver))
		hasExpiredSigner := l.signer != nil && r.now.After(l.signer.NotAfter)
		if !r.isLatest(l) || isAbandoned || hasExpiredSigner {
			continue
		}
		if !yield(l) {
			return
		}
	}
}

// due returns the earliest next update of the CRLs that are awaited.
func (r report) due() (due time.Time) {
	for l := range r.awaited {
		due = certfile.Soonest(time.Time{}, due, l.NextUpdate)
	}
	return due
}

// shortfall returns a fault if a CRL on disk is older than the CRL in force, or contradicts it, or
// if a CRL has vanished from the disk.
func (r report) shortfall() *fault.Fault {
	remedy := "publish the issuer's current CRL; the last good CRL stays in force, unless you run " + acceptCommand(r.path)
	offered := offer(nil, r.files)
	for l := range r.awaited {
		same := r.byIssuer[l.issuer]
		if i := slices.IndexFunc(same, func(other list) bool { return other.onDisk && r.isLatest(other) && l.contradicts(other) }); i >= 0 {
			return fault.New(fault.OlderCRL, same[i].file, "the CRLs %d and %d of %q are dated in the opposite order of their numbers", l.Number, same[i].Number, l.Issuer).
				Fix("both stay in force until a CRL arrives that has both a higher number and a later date; to keep only what is on disk, run " + acceptCommand(r.path))
		}
		if l.onDisk {
			continue
		}
		if i := slices.IndexFunc(offered, l.supersedes); i >= 0 {
			return fault.New(fault.OlderCRL, offered[i].file, "the CRL of %q is older than the one in force", l.Issuer).Fix(remedy)
		}
		if !l.adopted && !slices.ContainsFunc(offered, func(other list) bool { return other.sameSeries(l) && (other.base == nil) == (l.base == nil) }) {
			return fault.New(fault.Missing, l.file, "the CRL of %q has vanished", l.Issuer).Fix(remedy)
		}
	}
	return nil
}

// warnings are about CRLs that do less than they seem to.
func (r report) warnings() (warnings []string) {
	for l := range r.awaited {
		about := "the CRL of " + l.Issuer
		if l.overdue(r.now) {
			warnings = append(warnings, about+" expired at "+date(l.NextUpdate)+", and is still enforced")
		}
		if l.adopted {
			warnings = append(warnings, about+" was read from "+l.file+" under earlier options, and stays in force until a later CRL replaces it")
		}
		if l.base != nil && !slices.ContainsFunc(r.byIssuer[l.issuer], l.buildsOn) {
			warnings = append(warnings, fmt.Sprintf("%s is a delta to CRL %d, which is missing; publish the complete CRL beside it", about, l.base))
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
			return fault.New(fault.Expired, l.file, "the CRL of %q expired at %s, so require_crl refuses its peers", l.Issuer, date(l.NextUpdate)).
				Fix("publish the issuer's current CRL")
		case l.scope.unknown || l.unknownEntry:
			return fault.New(fault.Malformed, l.file, "the CRL of %q has an unknown critical extension, so require_crl refuses its peers", l.Issuer).
				Fix("issue the CRL without that extension")
		case r.now.Before(l.ThisUpdate) && !slices.ContainsFunc(r.lists, func(old list) bool { return l.supersedes(old) && !old.overdue(r.now) }):
			return fault.New(fault.NotYetValid, l.file, "the CRL of %q is not valid until %s, so require_crl refuses its peers", l.Issuer, date(l.ThisUpdate)).
				Fix("wait, or check the clocks")
		}
	}
	if ca := r.uncovered(false); ca != nil {
		return fault.New(fault.Missing, "", "has no CRL of %q, so require_crl refuses the certificates of that CA", ca.Subject).
			Fix("put its CRL in ca.crl, or name the file with the crl option")
	}
	return nil
}

// uncovered returns a CA that has no complete CRL, or nil. A CRL whose signer is unknown counts for
// the CA that has its issuer's name. With inDate, such a CRL counts only while it is valid.
func (r report) uncovered(inDate bool) *x509.Certificate {
	for _, ca := range slices.Concat(r.CAs, r.noted) {
		isCA := ca.IsCA || ca.Version < 3
		signsCertificates := ca.KeyUsage == 0 || ca.KeyUsage&x509.KeyUsageCertSign != 0
		issues := certfile.InDate(ca, r.now) && isCA && signsCertificates
		w := r.newWalk(r.noted, r.now)
		covers := func(l list) bool {
			if l.base != nil {
				return false
			}
			if l.signer == nil {
				passesDates := !inDate || w.isUsable(l)
				return l.onDisk && signsLists(ca) && passesDates
			}
			return w.isValid(l) && w.speaksFor(l.signer, ca)
		}
		if issues && !slices.ContainsFunc(r.byIssuer[r.nameOf(ca.RawSubject)], covers) {
			return ca
		}
	}
	return nil
}

// locksOut reports whether the CRLs refuse all peers of some CA.
func (r report) locksOut(requireCRL bool) bool {
	w := r.newWalk(nil, r.now)
	for _, l := range r.lists {
		same := r.byIssuer[l.issuer]
		if l.damaged && l.origin != departed && !hasSoundList(l, same) {
			return true
		}
		// The CA of such a CRL may be an intermediate that no peer has presented yet.
		awaitsSigner := l.signer == nil && l.onDisk && l.base == nil
		if requireCRL && awaitsSigner && !slices.ContainsFunc(same, w.isUsable) {
			return true
		}
	}
	return requireCRL && r.uncovered(true) != nil
}

func date(t time.Time) string { return t.UTC().Format(time.RFC3339) }
