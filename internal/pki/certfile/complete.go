package certfile

import (
	"bytes"
	"crypto/x509"
	"slices"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// maxSideChecks limits the signatures that one call of Complete checks.
const maxSideChecks = 2 * MaxChain

// Complete adds the intermediates that the chain lacks, from other files of the mount. A missing
// or damaged side file adds nothing.
//
// If no side file has the leaf's issuer, the leaf may have been written before its side file. The
// pair is then marked as awaiting its issuer, provided that expected is set or that a side file
// holds some other intermediate.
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

// CompleteFrom is Complete for the file that the chain option names. That file must exist and hold
// certificates.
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
	checks int // how many more signatures may be checked
}

func (c *completion) issued(ca, cert *x509.Certificate) bool {
	if c.checks == 0 || !MayHaveIssued(ca, cert.RawIssuer, cert.AuthorityKeyId) {
		return false
	}
	c.checks--
	return checkSignature(ca, cert) == nil
}

// hasIntermediate reports whether a side file holds an intermediate. It skips the file named
// except, and files too large to be a chain.
func (c *completion) hasIntermediate(except string) bool {
	return slices.ContainsFunc(c.files, func(f content) bool {
		return f.name != except && len(f.blocks) <= MaxChain && slices.ContainsFunc(f.blocks, func(b block) bool {
			ca, err := parseShared(b.der)
			return err == nil && ca.IsCA && !SelfIssued(ca)
		})
	})
}

// issuerOf returns the best CA that signed cert and is not in the path yet.
func (c *completion) issuerOf(cert *x509.Certificate, path []*x509.Certificate) (best *x509.Certificate, file string) {
	for _, f := range c.files {
		for _, b := range f.blocks {
			// A side file may be a system's whole bundle. There, parse only what names the issuer.
			unrelated := len(f.blocks) > MaxChain && !bytes.Contains(b.der, cert.RawIssuer)
			if b.kind != kindCertificate || b.rejected == forBoth || unrelated {
				continue
			}
			ca, err := parseShared(b.der)
			if err != nil || !ca.IsCA || slices.ContainsFunc(path, ca.Equal) {
				continue
			}
			if betterIssuer(ca, best) && c.issued(ca, cert) {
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
