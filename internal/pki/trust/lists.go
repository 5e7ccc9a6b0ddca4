package trust

import (
	"crypto/x509"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

const (
	// maxUnproven bounds the CRLs of one series whose signer is unknown. Several are kept, because
	// the latest may turn out to be damaged.
	maxUnproven = 8
	// An orphan is a CRL that has left the disk and has no known signer. These bound all orphans
	// together.
	maxOrphans       = 256
	maxOrphanEntries = 4 << 20
)

// settle returns a copy of t that has those of the given CRLs that stay in force. Deleting or
// damaging a file lifts no revocation. Only a later proven CRL does.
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

// index fills in the fields that are derived from t.lists.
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

// withinBounds drops the oldest orphans beyond maxOrphans and maxOrphanEntries.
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

// prove looks for a CRL's signer in the bundle, among the CAs that peers have
// presented, and among the signers of other CRLs.
func (t *Trust) prove(l *list, all []list) {
	known := make([]list, 0, 4) // only their signer and origin
	for _, ca := range t.bySubject[l.issuer] {
		known = append(known, list{signer: ca, origin: bundled})
	}
	var noted []list
	mayUseNoted := l.onDisk || l.origin != bundled && l.origin != departed
	for _, ca := range t.noted {
		if mayUseNoted && t.nameOf(ca.RawSubject) == l.issuer {
			noted = append(noted, list{signer: ca, origin: presented})
		}
	}
	// The first signer that fits gives the origin. In a mount's own trust the noted CAs come last, so
	// that they cannot turn a departed signer into a presented one, which would affect every peer.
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
		if l.proven() {
			return sameKey(l.signer, k.signer)
		}
		return l.signature.fits(k.signer)
	}
	named := func(k list) bool { return certfile.MayHaveIssued(k.signer, l.rawIssuer, l.keyID) }
	if signers := slices.DeleteFunc(slices.Clone(known), func(k list) bool { return !fits(k) }); len(signers) > 0 {
		// A CA without the cRLSign usage proves no CRL. But its signature matches, so the CRL is not
		// damaged.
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

// isNeedless reports whether a CRL can be dropped.
func (t *Trust) isNeedless(l list, all []list, now time.Time) bool {
	isUnprovenForSomePeers := l.signer == nil || l.origin == presented && !t.isView
	switch {
	case l.signer != nil && !l.onDisk && now.After(l.signer.NotAfter):
		return true
	case l.damaged:
		return !l.onDisk
	case l.onDisk && isUnprovenForSomePeers:
		return false // a CRL on disk applies to every peer, and a later CRL that has left the disk may not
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
	// Keep several unproven CRLs. A later one may turn out to be damaged, and a damaged CRL revokes
	// no one once it has left the disk.
	return len(later) >= maxUnproven
}

// replaces reports whether l supersedes old. A delta also replaces an older delta that has an
// earlier base, provided that the new base is in force.
func replaces(l, old list, all []list) bool {
	if l.supersedes(old) {
		return true
	}
	followsDelta := old.base != nil && l.laterThan(old) && l.sameSeries(old)
	return followsDelta && slices.ContainsFunc(all, l.buildsOn)
}

// hasSoundList reports whether there is a proven complete CRL in the same series as a damaged CRL.
func hasSoundList(damaged list, all []list) bool {
	return slices.ContainsFunc(all, func(l list) bool { return l.proven() && l.base == nil && l.sameSeries(damaged) })
}

// isLatest reports whether a CRL is the current one of a trusted signer: it is not damaged, and no
// other CRL claims to replace it.
func (t *Trust) isLatest(l list) bool {
	if l.damaged || l.stray || l.origin == departed {
		return false
	}
	same := t.byIssuer[l.issuer]
	return !slices.ContainsFunc(same, func(other list) bool { return replaces(other, l, same) })
}

// offer returns the held CRLs and the CRLs of the files. It sets onDisk for exactly the latter.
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

// distinct returns a copy without repeated CRLs. It keeps the first of each.
func distinct(lists []list) []list {
	seen := make(map[ListID]bool)
	return slices.DeleteFunc(slices.Clone(lists), func(l list) bool {
		isRepeat := seen[l.id]
		seen[l.id] = true
		return isRepeat
	})
}
