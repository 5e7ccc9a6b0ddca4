package trust

import (
	"crypto/sha256"
	"crypto/x509"
	"maps"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// maxUnproven bounds the lists of a series that wait for their signer, where
// nothing tells the latest from a damaged one.
const maxUnproven = 8

// settle returns the trust of the same CAs with the lists that stay in force of
// these. No accident to a file lifts a revocation: only a proven successor does.
func (t *Trust) settle(lists []list, now time.Time) *Trust {
	lists = slices.Clone(lists)
	for i := range lists {
		t.prove(&lists[i], lists)
	}
	next := *t
	next.lists = slices.DeleteFunc(slices.Clone(lists), func(l list) bool { return isNeedless(l, lists, now) })
	next.byIssuer, next.names = make(map[certfile.Name][]list), maps.Clone(t.names)
	for _, l := range next.lists {
		next.names[string(l.rawIssuer)] = l.issuer
		for issuer := range l.speaksFor {
			next.byIssuer[issuer] = append(next.byIssuer[issuer], l)
		}
	}
	next.doubtsAll = slices.ContainsFunc(next.CAs, next.listed) || slices.ContainsFunc(next.lists, func(l list) bool { return l.damaged })
	return &next
}

// prove looks for a list's signer in the bundle, among the CAs that peers have
// presented, and among the signers of other lists.
func (t *Trust) prove(l *list, all []list) {
	known := make([]list, 0, 4) // only their signer and origin
	for _, ca := range t.bySubject[l.issuer] {
		known = append(known, list{signer: ca, origin: bundled})
	}
	for _, ca := range t.taught {
		if t.nameOf(ca.RawSubject) == l.issuer && (l.onDisk || l.origin != bundled && l.origin != departed) {
			known = append(known, list{signer: ca, origin: presented})
		}
	}
	if l.signer != nil {
		known = append(known, *l)
	}
	for _, other := range all {
		if other.signer != nil && other.issuer == l.issuer {
			known = append(known, list{signer: other.signer, origin: other.origin})
		}
	}

	fits := func(k list) bool {
		return l.proven() && sameKey(l.signer, k.signer) || !l.proven() && l.signature.fits(k.signer)
	}
	named := func(k list) bool { return certfile.MayHaveIssued(k.signer, l.rawIssuer, l.keyID) }
	if signers := slices.DeleteFunc(slices.Clone(known), func(k list) bool { return !fits(k) }); len(signers) > 0 {
		// A CA that may sign no list proves none, but its signature is no damage.
		signers = slices.DeleteFunc(signers, func(k list) bool { return !signsLists(k.signer) })
		if len(signers) == 0 {
			l.signer, l.damaged = nil, false
			return
		}
		l.origin = signers[0].origin
		l.signer = slices.MaxFunc(signers, func(a, b list) int { return a.signer.NotAfter.Compare(b.signer.NotAfter) }).signer
		l.damaged = false
	} else if i := slices.IndexFunc(known, named); i >= 0 {
		l.signer, l.origin, l.damaged = known[i].signer, known[i].origin, true
	}
	if l.signer != nil && l.origin == bundled && !slices.ContainsFunc(t.bySubject[l.issuer], func(ca *x509.Certificate) bool { return sameKey(ca, l.signer) }) {
		l.origin = departed
	}
}

// isNeedless reports whether a list can leave memory.
func isNeedless(l list, all []list, now time.Time) bool {
	switch {
	case l.signer != nil && !l.onDisk && now.After(l.signer.NotAfter):
		return true
	case l.damaged:
		return !l.onDisk && hasSoundList(l, all)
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
	// The last two always stay, in case the latest is damaged.
	return len(later) >= maxUnproven || len(later) >= 2 && slices.ContainsFunc(later, func(other list) bool { return other.revoked.includes(l.revoked) })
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
	return !l.damaged && l.origin != departed && !slices.ContainsFunc(same, func(other list) bool { return replaces(other, l, same) })
}

// offer adds the lists of some files to those that are held.
func offer(held []list, files []ListFile) []list {
	var lists []list
	at := make(map[[sha256.Size]byte]int)
	add := func(l list) *list {
		if _, known := at[l.id]; !known {
			at[l.id], lists = len(lists), append(lists, l)
		}
		return &lists[at[l.id]]
	}
	for _, l := range held {
		add(l).onDisk = false
	}
	for _, file := range files {
		for _, crl := range file.Lists {
			l := add(list{CRL: crl})
			l.file, l.onDisk, l.adopted = file.Name, true, false
		}
	}
	return lists
}
