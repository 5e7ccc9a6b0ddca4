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
	// mayAdmit is where it depends on what earlier handshakes have taught the mount.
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
				clean = min(clean, h.ownLists(c, i < len(path)-1), h.namesakesLists(c, known))
			}
			if h.requireCRL && i < anchor {
				clean = min(clean, h.coverage(c))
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

// listing is what an authority's lists say of a serial. Only a proven list lifts.
func (a *authority) listing(c *credential, proven bool) admission {
	names := func(e edition) bool {
		return slices.ContainsFunc(e.revokes, func(other *credential) bool { return other.SerialNumber.Cmp(c.SerialNumber) == 0 })
	}
	switch {
	case !slices.ContainsFunc(a.editions, names):
		return mustAdmit
	case names(a.editions[len(a.editions)-1]):
		return mustRefuse
	case proven:
		return mustAdmit
	}
	return mayAdmit
}

func (h *history) ownLists(c *credential, issuerOnPath bool) admission {
	a := c.issuer
	switch {
	case a.damaged == nil || len(a.editions) > 0:
		return a.listing(c, issuerOnPath || a.proven)
	case issuerOnPath && bytes.Equal(a.onDisk, a.damaged):
		return mustRefuse
	}
	return mayAdmit // a damaged list that has gone may be forgotten
}

// namesakes returns the other authorities of that name which have a list.
func (h *history) namesakes(a *authority) []*authority {
	return slices.DeleteFunc(slices.Clone(h.authorities), func(other *authority) bool {
		return other == a || other.name != a.name || len(other.editions) == 0
	})
}

// teachable returns the CAs that any client presents.
func (h *history) teachable() (cas []*credential) {
	for _, client := range h.clients {
		cas = append(cas, client.presents...)
	}
	return cas
}

func (h *history) namesakesLists(c *credential, known []*credential) admission {
	result, all := mustAdmit, append(h.bundle(), h.teachable()...)
	for _, other := range h.namesakes(c.issuer) {
		bundled, absent := other.isAmong(h.bundle()), !other.isAmong(all)
		least, most := kinshipOf(c.issuer, other, known), kinshipOf(c.issuer, other, all)
		listing, hasOwn := other.listing(c, other.proven), len(c.issuer.editions) > 0
		switch {
		case absent && other.proven: // it has left the bundle
		case absent && !other.everBundled, bundled && (least.linked || least.sameRootName && !hasOwn):
			result = min(result, listing)
		case bundled && least.rooted && !most.linked && (hasOwn || !most.sameRootName):
		default:
			result = min(result, max(listing, mayAdmit))
		}
	}
	return result
}

// coverage is whether require_crl has a list for a certificate. Another key of its CA may sign that.
func (h *history) coverage(c *credential) admission {
	if len(c.issuer.editions) > 0 {
		return mustAdmit
	}
	for _, other := range h.namesakes(c.issuer) {
		if kinshipOf(c.issuer, other, h.cas).linked {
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
