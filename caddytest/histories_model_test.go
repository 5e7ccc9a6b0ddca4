package caddytest

import (
	"bytes"
	"slices"
)

// This file says who gets in. It goes by how a case was drawn, and reads no
// certificate, list or signature.

// An admission is ordered, so that min is "and" and max is "or".
type admission int

const (
	mustRefuse admission = iota
	// mayAdmit is where the rules leave the verdict open.
	mayAdmit
	mustAdmit
)

// admission asks for one whole path that is clean.
func (h *history) admission(client *credential) admission {
	best, known := mustRefuse, append(h.bundle(), client.presents...)
	for _, path := range wholePaths(client, known) {
		clean, anchor := mustAdmit, slices.IndexFunc(path, func(c *credential) bool { return c.bundled })
		for i, c := range path {
			if !c.isRoot() {
				clean = min(clean, ownLists(c, i < len(path)-1, known), h.namesakesLists(c, known))
			}
			if h.requireCRL && i < anchor {
				clean = min(clean, h.coverage(c, known))
			}
		}
		best = max(best, clean)
	}
	return best
}

// wholePaths go up from a certificate for as long as they can still end in the bundle.
func wholePaths(c *credential, known []*credential) (paths [][]*credential) {
	for _, ca := range c.issuer.certs {
		if !c.isRoot() && slices.Contains(known, ca) {
			for _, above := range wholePaths(ca, known) {
				paths = append(paths, append([]*credential{c}, above...))
			}
		}
	}
	if len(paths) == 0 && c.bundled {
		return [][]*credential{{c}}
	}
	return paths
}

// names goes by the serial alone, which the certificates of namesakes share.
func (e edition) names(c *credential) bool {
	return slices.ContainsFunc(e.revokes, func(other *credential) bool { return other.SerialNumber.Cmp(c.SerialNumber) == 0 })
}

// latestNames is what an authority's lists say where they are proven, on disk or not.
func (a *authority) latestNames(c *credential) bool {
	return len(a.editions) > 0 && a.editions[len(a.editions)-1].names(c)
}

// diskNames is what an authority's lists say where they are not proven.
func (a *authority) diskNames(c *credential) bool {
	return slices.ContainsFunc(a.editions, func(e edition) bool { return bytes.Equal(e.text, a.onDisk) && e.names(c) })
}

func refusedIf(named bool) admission {
	if named {
		return mustRefuse
	}
	return mustAdmit
}

// either is the verdict where the rules allow two readings.
func either(a, b admission) admission {
	if a != b {
		return mayAdmit
	}
	return a
}

// ownLists is what the lists of a certificate's issuer say of it. The known CAs are
// those that are bundled or that this peer presents: other peers' CAs never count.
func ownLists(c *credential, issuerOnPath bool, known []*credential) admission {
	a := c.issuer
	proven, unproven := refusedIf(a.latestNames(c)), refusedIf(a.diskNames(c))
	switch {
	case len(a.editions) == 0:
		damagedOnDisk := a.damaged != nil && bytes.Equal(a.onDisk, a.damaged)
		return refusedIf(damagedOnDisk && issuerOnPath)
	case issuerOnPath:
		return proven
	case a.proven: // the signer has left the bundle, and its lists still apply to what it signed
		return proven
	case a.isAmong(known): // the signer is presented, and does not lead to the bundle
		return either(proven, unproven)
	}
	return unproven
}

// namesakes returns the other authorities of that name which have a list.
func (h *history) namesakes(a *authority) []*authority {
	return slices.DeleteFunc(slices.Clone(h.authorities), func(other *authority) bool {
		return other == a || other.name != a.name || len(other.editions) == 0
	})
}

func (h *history) namesakesLists(c *credential, known []*credential) admission {
	result := mustAdmit
	for _, other := range h.namesakes(c.issuer) {
		result = min(result, namesakeLists(c, other, known))
	}
	return result
}

// namesakeLists is what the lists of another authority with its issuer's name say of a certificate.
func namesakeLists(c *credential, other *authority, known []*credential) admission {
	proven, unproven := refusedIf(other.latestNames(c)), refusedIf(other.diskNames(c))
	verified := slices.DeleteFunc(slices.Clone(known), func(ca *credential) bool { return len(wholePaths(ca, known)) == 0 })
	kin := kinshipOf(c.issuer, other, known)
	switch {
	case kinshipOf(c.issuer, other, verified).linked: // the lists are proven for this peer's path
		return proven
	case kin.linked: // only by certificates that anyone could have made
		return either(mustAdmit, min(proven, unproven))
	case other.isAmong(verified):
		return strangersLists(c, other, kin)
	case other.proven: // the signer has left the bundle, and did not sign this certificate
		return mustAdmit
	case other.everBundled, other.isAmong(known):
		return either(mustAdmit, unproven)
	}
	return unproven
}

// strangersLists is for a namesake that is trusted, and that no certificate links to the
// issuer. Its lists are not proven for this path, so they count only while they are on disk.
func strangersLists(c *credential, other *authority, kin kinship) admission {
	if !other.diskNames(c) || !other.latestNames(c) {
		return mustAdmit
	}
	latestOnDisk := bytes.Equal(other.onDisk, other.editions[len(other.editions)-1].text)
	switch {
	case !kin.rooted:
		return mayAdmit
	case !kin.sameRootName, len(c.issuer.editions) > 0:
		return mustAdmit
	case latestOnDisk:
		return mustRefuse
	}
	return mayAdmit // the list on disk has been replaced, by a list that has gone
}

// coverage is whether require_crl has a list for a certificate. Another key of its CA may sign that.
func (h *history) coverage(c *credential, known []*credential) admission {
	if len(c.issuer.editions) > 0 {
		return mustAdmit
	}
	for _, other := range h.namesakes(c.issuer) {
		if kinshipOf(c.issuer, other, known).linked {
			return mayAdmit
		}
	}
	return mustRefuse
}

func (a *authority) isAmong(cas []*credential) bool {
	return slices.ContainsFunc(cas, func(ca *credential) bool { return ca.subject == a })
}

// A kinship is what some certificates show of two authorities.
type kinship struct{ linked, rooted, sameRootName bool }

func kinshipOf(a, b *authority, known []*credential) (k kinship) {
	for _, ours := range a.ancestry(known) {
		for _, theirs := range b.ancestry(known) {
			roots := ours.isRoot() && theirs.isRoot()
			k.linked = k.linked || ours.subject == theirs.subject
			k.rooted = k.rooted || roots
			k.sameRootName = k.sameRootName || roots && ours.subject.name == theirs.subject.name
		}
	}
	return k
}

// ancestry returns the known certificates of an authority, and of all above it.
func (a *authority) ancestry(known []*credential) (cas []*credential) {
	for _, ca := range a.certs {
		if !slices.Contains(known, ca) {
			continue
		}
		cas = append(cas, ca)
		if !ca.isRoot() {
			cas = append(cas, ca.issuer.ancestry(known)...)
		}
	}
	return cas
}
