package certfile

import (
	"cmp"
	"crypto"
	"crypto/x509"
	"slices"
	"strings"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Search looks for the one pair among files of any names.
type Search struct {
	Files    []File
	Password *File
	// Certificate and Key, where set, name the file that must supply that half.
	Certificate, Key string
	// Names picks, of several pairs, the one that covers them all.
	Names []string
}

// A match is a key and the best file that certifies it.
type match struct {
	key         crypto.Signer
	leaf        *x509.Certificate
	certs, keys *content
}

// Detect returns the one key that has a leaf, with the fullest chain for it.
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

// withoutOthers drops the certificates for other names than m's.
func (s Search) withoutOthers(contents []*content, m match) []*content {
	return slices.DeleteFunc(slices.Clone(contents), func(c *content) bool {
		return c != m.certs && c.fault == nil && len(c.certs) > 0 && !s.wants(c.likelyLeaf())
	})
}

// explainWanted reports a certificate for the names that has no key, so that
// the pair of another site is not served in its place.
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

// matches pairs each key with a file, and lists the files whose key has none.
// A damaged file takes part, so that it is reported rather than passed over.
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

// prefers ranks two matches of one key. At the last, separate PEM files beat the
// combined and binary copies that tools put beside them.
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

func (m match) copies() int {
	return len(m.certs.keys) + len(m.keys.certs) + strings.Count(m.certs.name+m.keys.name, ".der")
}

// sideRank puts PKCS#7 last. A CA ships it beside the certificate, and it is
// often left behind at a renewal.
func (c *content) sideRank() int {
	if c.pkcs7 {
		return 1
	}
	return 0
}

// length counts a damaged block too: it was meant to be one more issuer.
func (c *content) length() int {
	if c.fault != nil {
		return len(c.certs) + 1
	}
	return len(c.certs)
}

// standsInFor returns the fault of the directory's real pair, if there are
// signs that m is merely what is left standing beside it.
func (m match) standsInFor(contents, unmatched []*content) *Parsed {
	others := slices.DeleteFunc(slices.Clone(contents), func(c *content) bool { return c == m.certs || c == m.keys })
	otherLeaf := slices.ContainsFunc(others, func(c *content) bool {
		leaf := c.likelyLeaf()
		return leaf != nil && !leaf.IsCA && !samePublicKey(m.key, leaf.PublicKey)
	})
	if m.leaf.IsCA && (otherLeaf || len(unmatched) > 0) {
		p := Search{}.explain(others)
		return &p
	}
	for _, c := range others {
		if !c.broken() {
			continue
		}
		lostChain := len(m.certs.certs) == 1 && strings.Contains(c.name, "fullchain")
		if lostChain || !c.fault.Absent() && (m.leaf.IsCA || otherLeaf || len(unmatched) > 0) {
			return &Parsed{Fault: c.fault}
		}
	}
	return nil
}

// broken tells a damaged certificate or key from a README.
func (c *content) broken() bool {
	if c.fault == nil {
		return false
	}
	unknown := c.fault.Reason != fault.Encrypted &&
		(c.fault.Reason != fault.Malformed || c.fault.Cause == errForeign.Error())
	return !unknown || HasCertificateName(c.name)
}

// explain says why no key met its certificate.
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
		if len(c.certs) > 0 && cmp.Or(s.Certificate, c.name) == c.name && (certs == nil || certs.likelyLeaf() == nil || certs.likelyLeaf().IsCA) {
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

// HasCertificateName reports whether a file is named as certificates and keys are.
func HasCertificateName(name string) bool {
	ext := strings.ToLower(name[strings.LastIndexByte(name, '.')+1:])
	return slices.Contains([]string{"pem", "crt", "cer", "cert", "key", "der", "p12", "pfx", "jks", "p7b", "p7c", "ca-bundle"}, ext)
}
