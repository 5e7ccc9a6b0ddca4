package certfile

import (
	"cmp"
	"crypto"
	"crypto/x509"
	"slices"
	"strings"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Search finds a certificate and its key by the content of files, whatever their names.
type Search struct {
	Files    []File
	Password *File
	// Certificate and Key, if set, name the files that the certificate and the key must come from.
	Certificate, Key string
	// Names chooses among several pairs: the pair must cover all these names.
	Names []string
}

// A match is a key, and the best file that holds a certificate for that key.
type match struct {
	key         crypto.Signer
	leaf        *x509.Certificate
	certs, keys *content
}

// Detect returns the only key that has a certificate, with the fullest chain for that key.
func (s Search) Detect() Parsed {
	o := newOpener(s.Password)
	contents := make([]*content, len(s.Files))
	for i, f := range s.Files {
		contents[i] = o.open(f)
	}
	return blamePassword(s.choose(contents), s.Password)
}

func (s Search) choose(contents []*content) Parsed {
	matches, unmatched := s.matches(contents)
	if len(matches) == 0 {
		return s.explain(contents)
	}
	if slices.ContainsFunc(matches, func(m match) bool { return !m.leaf.IsCA }) {
		matches = slices.DeleteFunc(matches, func(m match) bool { return m.leaf.IsCA })
	}
	several := len(matches) > 1
	wanted := slices.ContainsFunc(matches, func(m match) bool { return s.wants(m.leaf) })
	if wanted {
		matches = slices.DeleteFunc(matches, func(m match) bool { return !s.wants(m.leaf) })
	} else if p := s.explainWanted(contents); p != nil {
		return *p
	}
	if len(matches) > 1 {
		var pairs []string
		for _, m := range matches {
			pairs = append(pairs, m.certs.name+" with "+m.keys.name)
		}
		return Parsed{Fault: fault.New(fault.Ambiguous, "", "several pairs fit: %s", strings.Join(pairs, ", ")).
			Fix("name one with the certificate and key options, or serve them all with a glob of files")}
	}

	m := matches[0]
	if s.Certificate == "" && s.Key == "" {
		if wanted {
			contents, unmatched = s.withoutOthers(contents, m), nil
		}
		if broken := m.standsInFor(contents, unmatched); broken != nil {
			return *broken
		}
	}
	p := join(m.certs, m.keys)
	p.Picked = several
	for _, certs := range contents {
		if certs != m.certs && s.Certificate == "" {
			p.addOthers(certs, m.keys)
		}
	}
	return p
}

func (s Search) wants(leaf *x509.Certificate) bool {
	return len(s.Names) > 0 && leaf != nil && CoversAll(leaf, s.Names)
}

// withoutOthers drops the files whose certificates are for other names than s.Names.
func (s Search) withoutOthers(contents []*content, m match) []*content {
	return slices.DeleteFunc(slices.Clone(contents), func(c *content) bool {
		return c != m.certs && c.fault == nil && len(c.certs) > 0 && !s.wants(c.likelyLeaf())
	})
}

// explainWanted returns a fault if a certificate covers s.Names but has no key, so that another
// site's pair is not served in its place.
func (s Search) explainWanted(contents []*content) *Parsed {
	i := slices.IndexFunc(contents, func(c *content) bool { return s.wants(c.likelyLeaf()) })
	if i < 0 || s.Certificate != "" || s.Key != "" {
		return nil
	}
	c := contents[i]
	keyless := fault.New(fault.KeyMismatch, c.name, "none of the keys beside it belongs to the certificate").
		Fix("deliver the certificate and its key together")
	return &Parsed{Leaf: c.likelyLeaf(), Fault: cmp.Or(c.fault, keyless)}
}

// matches finds the best certificate file for each key. unmatched are the files with a key that
// has no certificate. A damaged file takes part, so that it is reported rather than passed over.
func (s Search) matches(contents []*content) (matches []match, unmatched []*content) {
	for _, keys := range contents {
		if s.Key != "" && keys.name != s.Key {
			continue
		}
		for _, key := range keys.keys {
			best := match{key: key, keys: keys}
			for _, certs := range contents {
				m := match{key, certs.leafFor(key), certs, keys}
				if m.leaf != nil && (s.Certificate == "" || certs.name == s.Certificate) && s.prefers(m, best) {
					best = m
				}
			}
			duplicate := slices.IndexFunc(matches, func(m match) bool { return samePublicKey(m.key, key.Public()) })
			switch {
			case best.leaf == nil:
				unmatched = append(unmatched, keys)
			case duplicate < 0:
				matches = append(matches, best)
			case s.prefers(best, matches[duplicate]):
				matches[duplicate] = best
			}
		}
	}
	return matches, unmatched
}

// prefers reports whether m is a better match for a key than other. If all else is equal, separate
// PEM files beat the combined and binary copies that tools put beside them.
func (s Search) prefers(m, other match) bool {
	if other.leaf == nil {
		return true
	}
	if s.wants(m.leaf) != s.wants(other.leaf) {
		return s.wants(m.leaf)
	}
	return cmp.Or(
		compareLeaves(m.leaf, other.leaf),
		cmp.Compare(other.certs.sideRank(), m.certs.sideRank()),
		cmp.Compare(m.certs.length(), other.certs.length()),
		cmp.Compare(other.copies(), m.copies()),
	) > 0
}

// copies counts the signs that the match's files are combined or binary copies.
func (m match) copies() int {
	return len(m.certs.keys) + len(m.keys.certs) + strings.Count(m.certs.name+m.keys.name, ".der")
}

// sideRank ranks PKCS#7 files last. A CA ships such a file beside the certificate, and a renewal
// often leaves the old file behind.
func (c *content) sideRank() int {
	if c.pkcs7 {
		return 1
	}
	return 0
}

// length returns the length of the file's chain. A damaged block counts, since it was meant to be
// one more issuer.
func (c *content) length() int {
	if c.fault != nil {
		return len(c.certs) + 1
	}
	return len(c.certs)
}

// standsInFor guards against serving a leftover, such as a CA and its key, while the directory's
// real pair is broken. If m looks like such a leftover, it returns the real pair's fault.
// Otherwise it returns nil.
func (m match) standsInFor(contents, unmatched []*content) *Parsed {
	others := slices.DeleteFunc(slices.Clone(contents), func(c *content) bool { return c == m.certs || c == m.keys })
	otherLeaf := slices.ContainsFunc(others, func(c *content) bool {
		leaf := c.likelyLeaf()
		return leaf != nil && !leaf.IsCA && !samePublicKey(m.key, leaf.PublicKey)
	})
	hasOtherPair := otherLeaf || len(unmatched) > 0
	if m.leaf.IsCA && hasOtherPair {
		p := Search{}.explain(others)
		return &p
	}
	for _, c := range others {
		if !c.broken() {
			continue
		}
		lostChain := len(m.certs.certs) == 1 && strings.Contains(c.name, "fullchain")
		if lostChain || !c.fault.Absent() && (m.leaf.IsCA || hasOtherPair) {
			return &Parsed{Fault: c.fault}
		}
	}
	return nil
}

// broken reports whether the file is a damaged certificate or key, as opposed to an unrelated file
// such as a README.
func (c *content) broken() bool {
	if c.fault == nil {
		return false
	}
	unknown := c.fault.Reason != fault.Encrypted &&
		(c.fault.Reason != fault.Malformed || c.fault.Cause == errForeign.Error())
	return !unknown || HasCertificateName(c.name)
}

// explain says why no key matches any certificate.
func (s Search) explain(contents []*content) Parsed {
	var (
		certs, keys *content
		faults      []*fault.Fault
	)
	for _, c := range contents {
		switch {
		case c.name == s.Certificate:
			faults = slices.Insert(faults, 0, c.faultAs(kindCertificate))
		case c.name == s.Key:
			faults = slices.Insert(faults, 0, c.faultAs(kindKey))
		case c.broken():
			faults = append(faults, c.fault)
		}
		needsLeaf := certs == nil || certs.likelyLeaf() == nil || certs.likelyLeaf().IsCA
		if len(c.certs) > 0 && cmp.Or(s.Certificate, c.name) == c.name && needsLeaf {
			certs = c
		}
		if len(c.keys) > 0 && cmp.Or(s.Key, c.name) == c.name && keys == nil {
			keys = c
		}
	}

	p := Parsed{Fault: fault.Gravest(faults...)}
	if certs != nil {
		p.Leaf = certs.likelyLeaf()
	}
	const remedy = "wait for the issuer, or check the path"
	switch {
	case p.Fault != nil:
	case certs != nil && keys != nil:
		return join(certs, keys)
	case certs != nil:
		p.Fault = fault.New(fault.Missing, certs.name, "has no private key beside it").Fix(remedy)
	case keys != nil:
		p.Fault = fault.New(fault.Missing, keys.name, "has no certificate beside it").Fix(remedy)
	default:
		p.Fault = fault.New(fault.Missing, "", "holds no certificate and key, such as tls.crt and tls.key").Fix(remedy)
	}
	return p
}

// HasCertificateName reports whether a file name has an extension that is usual for certificates
// and keys.
func HasCertificateName(name string) bool {
	ext := strings.ToLower(name[strings.LastIndexByte(name, '.')+1:])
	return slices.Contains([]string{"pem", "crt", "cer", "cert", "key", "der", "p12", "pfx", "jks", "p7b", "p7c", "ca-bundle"}, ext)
}
