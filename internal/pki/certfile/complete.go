package certfile

import (
	"bytes"
	"crypto/x509"
	"slices"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// maxSideChecks bounds the signatures that one completion checks.
const maxSideChecks = 2 * MaxChain

// Complete adds the intermediates that the chain lacks from side files. A file
// that is absent or damaged adds nothing. With expected, a leaf whose issuer is
// in none of them is taken to be ahead of its side file, as it is if they have
// another intermediate.
func (p Parsed) Complete(sideFiles []File, expected bool) Parsed {
	if p.Pair == nil {
		return p
	}
	p.Others = slices.Clone(p.Others)
	for i, other := range p.Others {
		p.Others[i] = other.Complete(sideFiles, expected)
	}
	c := completion{checks: maxSideChecks}
	for _, file := range sideFiles {
		if doc, f := decode(file); f == nil {
			c.files = append(c.files, content{document: doc, name: file.Name})
		}
	}

	path, rest := []*x509.Certificate{p.Leaf}, slices.Clone(p.Pair.issuers)
	rooted := false
	for len(path)+len(rest) < MaxChain && !SelfIssued(path[len(path)-1]) {
		last := path[len(path)-1]
		if i := slices.IndexFunc(rest, func(ca *x509.Certificate) bool { return c.issued(ca, last) }); i >= 0 {
			path = append(path, rest[i])
			rest = slices.Delete(rest, i, i+1)
			continue
		}
		ca, file := c.issuerOf(last, path)
		if rooted = ca != nil && SelfIssued(ca); ca == nil || rooted {
			break
		}
		if path = append(path, ca); !slices.Contains(p.Chain, file) {
			p.Chain = append(p.Chain, file)
		}
	}

	if len(p.Chain) > 0 {
		p.Pair = NewPair(p.Pair.key(), append(path, rest...)...)
	} else if !rooted && p.Pair.LacksIssuer() && (expected || c.hasIntermediate(p.Certificate)) {
		p.Pair = NewPair(p.Pair.key(), append([]*x509.Certificate{p.Leaf}, p.Pair.issuers...)...)
		p.Pair.awaitsIssuer = true
	}
	return p
}

// CompleteFrom is Complete for the one file that the configuration names, which
// must be there and hold certificates.
func (p Parsed) CompleteFrom(chain File) Parsed {
	doc, f := decode(chain)
	if f == nil && !doc.holds(kindCertificate) {
		f = doc.lacks(chain.Name, kindCertificate)
	}
	if f != nil {
		p.Pair, p.Fault = nil, fault.Gravest(p.Fault, f)
	}
	return p.Complete([]File{chain}, true)
}

type completion struct {
	files  []content
	checks int // left to spend
}

func (c *completion) issued(ca, cert *x509.Certificate) bool {
	if c.checks == 0 || !MayHaveIssued(ca, cert.RawIssuer, cert.AuthorityKeyId) {
		return false
	}
	c.checks--
	return checkSignature(ca, cert) == nil
}

// hasIntermediate looks in the small files but for one.
func (c *completion) hasIntermediate(but string) bool {
	return slices.ContainsFunc(c.files, func(f content) bool {
		return f.name != but && len(f.blocks) <= MaxChain && slices.ContainsFunc(f.blocks, func(b block) bool {
			ca, err := parseShared(b.der)
			return err == nil && ca.IsCA && !SelfIssued(ca)
		})
	})
}

// issuerOf returns the best CA that signed cert and is not in the path yet.
func (c *completion) issuerOf(cert *x509.Certificate, path []*x509.Certificate) (best *x509.Certificate, file string) {
	for _, f := range c.files {
		for _, b := range f.blocks {
			// A side file may be a system's whole bundle, of which little needs parsing.
			if b.kind != kindCertificate || b.rejected == forBoth || len(f.blocks) > MaxChain && !bytes.Contains(b.der, cert.RawIssuer) {
				continue
			}
			ca, err := parseShared(b.der)
			if err == nil && ca.IsCA && !slices.ContainsFunc(path, ca.Equal) && betterIssuer(ca, best) && c.issued(ca, cert) {
				best, file = ca, f.name
			}
		}
	}
	return best, file
}

// betterIssuer prefers a root's cross-signed copy, which more clients can
// follow, and then the later expiry.
func betterIssuer(ca, other *x509.Certificate) bool {
	if other == nil {
		return true
	}
	if SelfIssued(ca) != SelfIssued(other) {
		return SelfIssued(other)
	}
	return ca.NotAfter.After(other.NotAfter)
}
