package trust

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// maxEditions bounds the lists that are kept of a series whose signer is
// outside the bundle, where nothing tells the latest from a damaged one.
const maxEditions = 8

// A merge works out which lists are in force once the files offer new ones.
type merge struct {
	cas   *Trust
	now   time.Time
	lists []edition
	// offered has the file of each list that is on disk.
	offered map[[sha256.Size]byte]string
	// unusable has the files that are there and cannot be used.
	unusable []string
}

// mergeLists keeps every held list that is neither replaced nor retired, so no
// accident to a file lifts a revocation.
func mergeLists(cas *Trust, held []edition, files []ListFile, now time.Time) *merge {
	m := &merge{cas: cas, now: now, offered: make(map[[sha256.Size]byte]string)}
	known := make(map[[sha256.Size]byte]bool)
	for _, list := range held {
		known[list.id] = true
		m.lists = append(m.lists, m.prove(list, held, false))
	}
	for _, file := range files {
		if file.Fault != nil && file.Fault.Reason != fault.Missing {
			m.unusable = append(m.unusable, file.Name)
		}
		for _, list := range file.Lists {
			if m.offered[list.id] = file.Name; !known[list.id] {
				known[list.id] = true
				m.lists = append(m.lists, m.prove(edition{CRL: list}, held, true))
			}
		}
	}
	for i, list := range m.lists {
		if m.onDisk(list) {
			m.lists[i].file, m.lists[i].adopted = m.offered[list.id], false
		}
		m.lists[i].signerChain = m.chainOf(list.signer, held)
		m.lists[i].baseless = list.base != nil && !slices.ContainsFunc(m.lists, func(complete edition) bool {
			return !complete.damaged && (list.buildsOn(complete) || complete.base == nil && complete.replaces(list))
		})
	}
	m.lists = slices.DeleteFunc(slices.Clone(m.lists), m.needless)
	for i, list := range m.lists {
		m.lists[i].latest = !list.damaged && !slices.ContainsFunc(m.lists, func(other edition) bool { return other.replaces(list) })
	}
	return m
}

func (m *merge) onDisk(list edition) bool {
	_, ok := m.offered[list.id]
	return ok
}

// prove looks for a list's signer in the bundle, and among the CAs that signed
// earlier lists and have left the bundle since.
func (m *merge) prove(list edition, held []edition, fresh bool) edition {
	candidates := slices.Clone(m.cas.bySubject[list.issuer])
	if list.signer != nil {
		if i := slices.IndexFunc(candidates, list.signer.Equal); i < 0 {
			// The CA may have been renewed with the same key.
			if i = slices.IndexFunc(candidates, func(ca *x509.Certificate) bool { return sameKey(ca, list.signer) }); i >= 0 {
				list.signer = candidates[i]
			}
		}
		return list
	}
	for _, other := range held {
		if other.signer != nil && other.issuer == list.issuer && !slices.ContainsFunc(candidates, other.signer.Equal) {
			candidates = append(candidates, other.signer)
		}
	}
	if i := slices.IndexFunc(candidates, list.signature.fits); i >= 0 {
		list.signer, list.damaged = candidates[i], false
		return list
	}
	// Without key IDs, a CA that joins the bundle later may be a mere namesake.
	if !list.damaged && slices.ContainsFunc(candidates, func(ca *x509.Certificate) bool {
		return certfile.MayHaveIssued(ca, list.rawIssuer, list.keyID) &&
			(fresh || len(list.keyID) > 0 && len(ca.SubjectKeyId) > 0)
	}) {
		list.damaged, list.foundLate = true, !fresh
	}
	return list
}

// needless reports whether a list can leave memory.
func (m *merge) needless(list edition) bool {
	if list.damaged && (m.onDisk(list) || !list.foundLate) {
		return !m.onDisk(list)
	}
	if m.standing(list) == retired && m.withdrawn(list) {
		return true
	}
	var later []edition
	for _, other := range m.lists {
		// A list that is dated ahead of our clock does not satisfy require_crl yet.
		if !other.replaces(list) || m.now.Before(other.ThisUpdate) && list.signer != nil && !list.overdue(m.now) {
			continue
		}
		if other.signer != nil && other.sharesSigner(list, other.signer) {
			return true
		}
		later = append(later, other)
	}
	// The last two editions always stay, in case the latest is damaged.
	return list.signer == nil && (len(later) >= maxEditions ||
		len(later) >= 2 && slices.ContainsFunc(later, func(other edition) bool { return other.revoked.includes(list.revoked) }))
}

// awaited reports whether someone still has to publish editions of a list.
func (m *merge) awaited(list edition) bool {
	switch standing := m.standing(list); {
	case !list.latest, standing == retired:
		return false
	case m.onDisk(list):
		return true
	case standing == uncertain:
		return false
	}
	inBundle := list.signer != nil && slices.ContainsFunc(m.cas.bySubject[list.issuer], list.signer.Equal)
	if (!inBundle || list.adopted) && list.overdue(m.now) {
		return false
	}
	// The CA's next key may have taken the list over.
	return !slices.ContainsFunc(m.lists, func(other edition) bool {
		return m.onDisk(other) && other.latest && other.base == nil && other.sameScope(list) &&
			other.laterThan(list) && other.revoked.includes(list.revoked)
	})
}

// due returns the earliest next update of the lists that are awaited.
func (m *merge) due() (due time.Time) {
	for _, list := range m.lists {
		if m.awaited(list) {
			due = certfile.Soonest(time.Time{}, due, list.NextUpdate)
		}
	}
	return due
}

// damage returns the fault of each list whose signature does not fit.
func (m *merge) damage() (faults []*fault.Fault) {
	for _, list := range m.lists {
		if list.damaged && m.onDisk(list) {
			faults = append(faults, certfile.Malformed(list.file, fmt.Errorf("the list of %q is damaged: its issuer's signature does not fit", list.Issuer)))
		}
	}
	return faults
}

// shortfall returns the first way in which the files fall short of what is in force.
func (m *merge) shortfall(files []ListFile) *fault.Fault {
	const remedy = "publish the issuer's current list; the last good one stays in force"
	var offered []edition
	for _, file := range files {
		for _, list := range file.Lists {
			offered = append(offered, edition{CRL: list, file: file.Name})
		}
	}
	for _, list := range m.lists {
		if !m.awaited(list) {
			continue
		}
		if i := slices.IndexFunc(m.lists, func(other edition) bool { return m.onDisk(other) && other.latest && list.contradicts(other) }); i >= 0 {
			other := m.lists[i]
			return fault.New(fault.OlderCRL, other.file, "the lists %d and %d of %q are dated in the opposite order of their numbers", list.Number, other.Number, list.Issuer).
				Fix("publish a list with a higher number than both; until then both are in force")
		}
		if m.onDisk(list) {
			continue
		}
		if i := slices.IndexFunc(offered, list.replaces); i >= 0 {
			return fault.New(fault.OlderCRL, offered[i].file, "the list of %q is older than the one in force", list.Issuer).Fix(remedy)
		}
		if !list.adopted && !slices.ContainsFunc(offered, func(other edition) bool { return other.sameSeries(list) && (other.base == nil) == (list.base == nil) }) {
			return fault.New(fault.Missing, list.file, "the list of %q has vanished", list.Issuer).Fix(remedy)
		}
	}
	return nil
}

// warnings are about lists that do less than they seem to.
func (m *merge) warnings() (warnings []string) {
	for _, list := range m.lists {
		if !m.awaited(list) {
			continue
		}
		about := "the revocation list of " + list.Issuer
		if list.overdue(m.now) {
			warnings = append(warnings, about+" was due to be replaced at "+date(list.NextUpdate)+", and is still enforced")
		}
		if list.adopted {
			warnings = append(warnings, about+" was read from "+list.file+" under earlier options, and stays in force until a later one comes or Caddy restarts")
		}
		if list.baseless {
			warnings = append(warnings, fmt.Sprintf("%s is a delta to list %d, which is missing; publish the complete list beside it", about, list.base))
		}
		if len(list.keyID) == 0 || len(m.cas.bySubject[list.issuer]) > 0 || list.scope.indirect {
			continue
		}
		if i := slices.IndexFunc(m.cas.CAs, func(ca *x509.Certificate) bool { return bytes.Equal(ca.SubjectKeyId, list.keyID) }); i >= 0 {
			warnings = append(warnings, about+" is not enforced for "+m.cas.CAs[i].Subject.String()+", whose key it names; issue it under that CA's name")
		}
	}
	return warnings
}

// requireCRLFault returns the first reason why require_crl refuses peers of a CA that has a list.
func (m *merge) requireCRLFault() *fault.Fault {
	for _, list := range m.lists {
		switch {
		case !m.awaited(list) || list.base != nil:
		case list.overdue(m.now):
			return fault.New(fault.Expired, list.file, "the list of %q was due to be replaced at %s, so require_crl refuses its peers", list.Issuer, date(list.NextUpdate)).
				Fix("publish the issuer's current list")
		case list.scope.unknown || list.unknownEntry:
			return fault.New(fault.Malformed, list.file, "the list of %q has an unknown critical extension, so require_crl refuses its peers", list.Issuer).
				Fix("issue the list without it")
		case m.now.Before(list.ThisUpdate) && !slices.ContainsFunc(m.lists, list.replaces):
			return fault.New(fault.NotYetValid, list.file, "the list of %q is not valid until %s, so require_crl refuses its peers", list.Issuer, date(list.ThisUpdate)).
				Fix("wait, or check the clocks")
		}
	}
	return nil
}

func date(t time.Time) string { return t.UTC().Format(time.RFC3339) }
