package trust

import (
	"crypto/x509"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

const (
	// maxUnproven bounds the lists of a series that wait for their signer, where
	// nothing tells the latest from a damaged one.
	maxUnproven = 8
	// These bound all lists together that have left the disk and have no known signer.
	maxOrphans       = 256
	maxOrphanEntries = 4 << 20
)

// settle returns the trust of the same CAs with the lists that stay in force of
// these. No accident to a file lifts a revocation: only a proven successor does.
func (t *Trust) settle(lists []list, now time.Time) *Trust {
	lists = slices.Clone(lists)
	for i := range lists {
		t.prove(&lists[i], lists)
	}
	next := *t
	next.lists = withinBounds(slices.DeleteFunc(slices.Clone(lists), func(l list) bool { return t.isNeedless(l, lists, now) }))
	next.index()
	return &next
}

// index fills in what follows from the lists.
func (t *Trust) index() {
	t.byIssuer, t.listNames = make(map[certfile.Name][]list), make(map[string]certfile.Name)
	for _, l := range t.lists {
		t.listNames[string(l.rawIssuer)] = l.issuer
		for issuer := range l.speaksFor {
			t.byIssuer[issuer] = append(t.byIssuer[issuer], l)
		}
	}
	t.doubtsAll = slices.ContainsFunc(t.CAs, t.listed) || slices.ContainsFunc(t.lists, func(l list) bool { return l.damaged })
}

// withinBounds drops the oldest of the lists that have left the disk and have no known signer.
func withinBounds(lists []list) []list {
	orphans := slices.DeleteFunc(slices.Clone(lists), func(l list) bool { return l.onDisk || l.signer != nil })
	slices.SortStableFunc(orphans, func(a, b list) int { return b.ThisUpdate.Compare(a.ThisUpdate) })
	entries := 0
	for i, l := range orphans {
		entries += l.Len()
		if i >= maxOrphans || entries > maxOrphanEntries {
			lists = slices.DeleteFunc(lists, func(other list) bool { return other.id == l.id })
		}
	}
	return lists
}

// prove looks for a list's signer in the bundle, among the CAs that peers have
// presented, and among the signers of other lists.
func (t *Trust) prove(l *list, all []list) {
	known := make([]list, 0, 4) // only their signer and origin
	for _, ca := range t.bySubject[l.issuer] {
		known = append(known, list{signer: ca, origin: bundled})
	}
	var noted []list
	for _, ca := range t.noted {
		if t.nameOf(ca.RawSubject) == l.issuer && (l.onDisk || l.origin != bundled && l.origin != departed) {
			noted = append(noted, list{signer: ca, origin: presented})
		}
	}
	// The first that fits gives the origin. A mount's notes must not change that of a departed
	// signer, which bears on every peer.
	if t.isView {
		known = append(known, noted...)
	}
	if l.signer != nil {
		known = append(known, *l)
	}
	for _, other := range all {
		if other.signer != nil && other.issuer == l.issuer {
			known = append(known, list{signer: other.signer, origin: other.origin})
		}
	}
	known = append(known, noted...)

	fits := func(k list) bool {
		return l.proven() && sameKey(l.signer, k.signer) || !l.proven() && l.signature.fits(k.signer)
	}
	named := func(k list) bool { return certfile.MayHaveIssued(k.signer, l.rawIssuer, l.keyID) }
	if signers := slices.DeleteFunc(slices.Clone(known), func(k list) bool { return !fits(k) }); len(signers) > 0 {
		// A CA that may sign no list proves none, but its signature is no damage.
		signers = slices.DeleteFunc(signers, func(k list) bool { return !signsLists(k.signer) })
		if len(signers) == 0 {
			l.signer, l.origin, l.damaged = nil, "", false
			return
		}
		l.origin = signers[0].origin
		l.signer = slices.MaxFunc(signers, func(a, b list) int { return a.signer.NotAfter.Compare(b.signer.NotAfter) }).signer
		l.damaged = false
	} else if i := slices.IndexFunc(known, named); i >= 0 {
		l.signer, l.origin, l.damaged = known[i].signer, known[i].origin, true
	}
	if l.origin == bundled && !slices.ContainsFunc(t.bySubject[l.issuer], func(ca *x509.Certificate) bool { return sameKey(ca, l.signer) }) {
		l.origin = departed
	}
}

// isNeedless reports whether a list can leave memory.
func (t *Trust) isNeedless(l list, all []list, now time.Time) bool {
	switch {
	case l.signer != nil && !l.onDisk && now.After(l.signer.NotAfter):
		return true
	case l.damaged:
		return !l.onDisk
	case l.onDisk && (l.signer == nil || l.origin == presented && !t.isView):
		return false // it applies to every peer, and its successors may not
	}
	var later []list
	for _, other := range all {
		if !now.Before(other.ThisUpdate) && replaces(other, l, all) {
			later = append(later, other)
		}
	}
	if l.proven() {
		return slices.ContainsFunc(later, list.proven)
	}
	// Any of the later lists may prove to be damaged, and then revokes no one once it has left the disk.
	return len(later) >= maxUnproven
}

// replaces is supersedes, and also holds for a delta whose later base is in force.
func replaces(l, old list, all []list) bool {
	return l.supersedes(old) || old.base != nil && l.laterThan(old) && l.sameSeries(old) && slices.ContainsFunc(all, l.buildsOn)
}

// hasSoundList reports whether the signer that a damaged list names has a proven one.
func hasSoundList(damaged list, all []list) bool {
	return slices.ContainsFunc(all, func(l list) bool { return l.proven() && l.base == nil && l.sameSeries(damaged) })
}

// isLatest reports whether a list is undamaged, and none claims to replace it.
func (t *Trust) isLatest(l list) bool {
	same := t.byIssuer[l.issuer]
	return !l.damaged && !l.stray && l.origin != departed && !slices.ContainsFunc(same, func(other list) bool { return replaces(other, l, same) })
}

// offer adds the lists of some files to those that are held.
func offer(held []list, files []ListFile) []list {
	lists := distinct(held)
	at := make(map[ListID]int)
	for i := range lists {
		lists[i].onDisk, at[lists[i].id] = false, i
	}
	for _, file := range files {
		for _, crl := range file.Lists {
			if _, known := at[crl.id]; !known {
				at[crl.id], lists = len(lists), append(lists, list{CRL: crl})
			}
			l := &lists[at[crl.id]]
			l.file, l.onDisk, l.adopted = file.Name, true, false
			if l.DER() == nil { // the CRL is back on disk after its DER was released
				l.CRL = crl
			}
		}
	}
	return lists
}

// distinct returns a copy that has the first of equal lists.
func distinct(lists []list) []list {
	seen := make(map[ListID]bool)
	return slices.DeleteFunc(slices.Clone(lists), func(l list) bool {
		isRepeat := seen[l.id]
		seen[l.id] = true
		return isRepeat
	})
}
