package certfile

import (
	"bytes"
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Pair is a certificate chain and the private key of its leaf. It is immutable.
type Pair struct {
	// TLS usually has no Leaf. Use [Pair.Leaf].
	TLS     tls.Certificate
	leaf    weakLeaf
	issuers []*x509.Certificate
	// awaitsIssuer is set if a side file is expected to supply the leaf's issuer.
	awaitsIssuer bool
}

// A Parsed is the result of parsing a mount's files: a pair, or a fault.
type Parsed struct {
	Pair  *Pair
	Fault *fault.Fault
	// Leaf is the certificate on disk, which may be known despite a fault.
	Leaf *x509.Certificate
	// Certificate and Key name the files that were used.
	Certificate, Key string
	// Chain names the side files that completed the chain.
	Chain []string
	// Repairs are warnings about flaws in the files that do not prevent using the pair.
	Repairs []string
	// Others holds the other leaves for the same key, the last to expire first.
	Others []Parsed
	// NoLeaf is set for a file with no certificate to serve. A glob skips such a file.
	NoLeaf bool
	// Picked is set if the directory has several pairs, and this pair was chosen by its names.
	Picked bool
}

// ParsePair reads a chain and a key, which may be the same file. The password
// file is nil if there is none.
func ParsePair(certificate, key File, password *File) Parsed {
	o := newOpener(password)
	certs := o.open(certificate)
	keys := certs
	if key.Name != certificate.Name {
		keys = o.open(key)
	}
	p := join(certs, keys)
	// The fault may be in a PEM block that is not needed. Caddy's own loader skips such blocks, so try
	// again without them.
	if p.Fault != nil && slices.Contains([]fault.Reason{fault.Malformed, fault.Encrypted, fault.TooLarge}, p.Fault.Reason) {
		if needed := join(o.open(onlyBlocks(certificate, kindCertificate)), o.open(onlyBlocks(key, kindKey))); needed.Pair != nil {
			needed.Repairs = append(needed.Repairs, "skipped a block that is not needed: "+p.Fault.File+": "+p.Fault.Cause)
			p = needed
		}
	}
	return blamePassword(p, password)
}

// blamePassword reports an unreadable password file as the fault, instead of the key that could not be
// decrypted without it.
func blamePassword(p Parsed, password *File) Parsed {
	if password == nil || password.Fault == nil {
		return p
	}
	if p.Fault != nil && p.Fault.Reason == fault.Encrypted {
		p.Fault = nil
	}
	p.Pair, p.Fault = nil, fault.Gravest(p.Fault, password.Fault)
	return p
}

func join(certs, keys *content) Parsed {
	p := Parsed{Certificate: certs.name, Key: keys.name, Leaf: certs.likelyLeaf()}
	p.Fault = fault.Gravest(certs.faultAs(kindCertificate), keys.faultAs(kindKey))
	if p.Fault != nil {
		return p
	}

	var (
		key  crypto.Signer
		leaf *x509.Certificate
	)
	// If the first certificate of one file matches the first key of another, that pair is used even
	// if others match too. Caddy's own loader does the same.
	firstBlocksMatch := func() bool { return keys != certs && key == keys.keys[0] && leaf == certs.certs[0] }
	for _, k := range keys.keys {
		switch match := certs.leafFor(k); {
		case match == nil, match == leaf:
		case leaf == nil, leaf.IsCA && !match.IsCA:
			key, leaf = k, match
		case leaf.IsCA == match.IsCA && !firstBlocksMatch():
			p.Fault = fault.New(fault.Ambiguous, keys.name, "holds the keys of both %q and %q", leaf.Subject, match.Subject).
				Fix("keep one pair in a mount")
			return p
		}
	}
	if leaf == nil && certs.unusable != nil {
		p.Fault = certs.unusable
		return p
	}
	if leaf == nil {
		p.Fault = fault.New(fault.KeyMismatch, keys.name, "the key belongs to no certificate in %s", certs.name).
			Fix("deliver the certificate and its key together")
		return p
	}

	p = assemble(certs, keys, key, leaf)
	p.addOthers(certs, keys)
	return p
}

// maxOthers limits the length of Parsed.Others.
const maxOthers = 3

// addOthers adds the other leaves that a file has for the pair's key.
func (p *Parsed) addOthers(certs, keys *content) {
	if p.Pair == nil || certs.fault != nil {
		return
	}
	for _, leaf := range certs.certs {
		isOtherLeaf := leaf.IsCA == p.Leaf.IsCA && !leaf.Equal(p.Leaf)
		if !isOtherLeaf || !samePublicKey(p.Pair.key(), leaf.PublicKey) || !slices.Equal(Names(leaf), Names(p.Leaf)) {
			continue
		}
		other := assemble(certs, keys, p.Pair.key(), leaf)
		if other.Pair != nil {
			p.Others = append(p.Others, other)
		}
	}
	slices.SortStableFunc(p.Others, func(a, b Parsed) int {
		return cmp.Or(compareLeaves(b.Leaf, a.Leaf), cmp.Compare(len(b.Pair.issuers), len(a.Pair.issuers)))
	})
	p.Others = slices.CompactFunc(p.Others, func(a, b Parsed) bool { return a.Leaf.Equal(b.Leaf) })
	p.Others = p.Others[:min(len(p.Others), maxOthers)]
}

func assemble(certs, keys *content, key crypto.Signer, leaf *x509.Certificate) Parsed {
	p := Parsed{Certificate: certs.name, Key: keys.name, Leaf: leaf}
	if private, ok := key.(*ecdsa.PrivateKey); ok {
		private.PublicKey = *leaf.PublicKey.(*ecdsa.PublicKey) // the two are equal, and one copy in memory is enough
	}
	chain, err := orderChain(leaf, certs.certs)
	if err != nil {
		p.Fault = Malformed(certs.name, err)
		return p
	}
	if !slices.Equal(chain, certs.certs) {
		certs.repaired("put the chain in order")
	}
	p.Pair, p.Repairs = NewPair(key, chain...), repairNotes(certs.name, certs.repairs)
	if keys != certs {
		p.Repairs = append(p.Repairs, repairNotes(keys.name, keys.repairs)...)
	}
	return p
}

// NewPair returns a pair for a chain that is already in order, leaf first.
func NewPair(key crypto.Signer, chain ...*x509.Certificate) *Pair {
	p := &Pair{TLS: tls.Certificate{Certificate: make([][]byte, len(chain)), PrivateKey: key}, issuers: slices.Clone(chain[1:])}
	for i, cert := range chain {
		p.TLS.Certificate[i] = cert.Raw
	}
	p.setLeaf(chain[0])
	return p
}

func (p *Pair) key() crypto.Signer { return p.TLS.PrivateKey.(crypto.Signer) }

// Issuers returns the certificates after the leaf. Other pairs share them, so
// the caller must change nothing.
func (p *Pair) Issuers() []*x509.Certificate { return slices.Clip(p.issuers) }

// ExtraSubjects returns the subjects of the certificates after the leaf.
func (p *Pair) ExtraSubjects() []string {
	var subjects []string
	for _, cert := range p.issuers {
		subjects = append(subjects, cert.Subject.String())
	}
	return subjects
}

// Equal compares the chains. Equal leaves imply equal keys.
func (p *Pair) Equal(other *Pair) bool {
	if p == other {
		return true
	}
	return p != nil && other != nil && slices.EqualFunc(p.TLS.Certificate, other.TLS.Certificate, bytes.Equal)
}

// Bare reports whether the chain is only a leaf, and that leaf is not self-issued.
func (p *Pair) Bare() bool { return len(p.TLS.Certificate) == 1 && !SelfIssued(p.Leaf()) }

// LacksIssuer reports whether the leaf's issuer is missing from the chain. It is false for a self-issued
// leaf.
func (p *Pair) LacksIssuer() bool { return !SelfIssued(p.Leaf()) && !namesIssuer(p.Leaf(), p.issuers) }

// AwaitsIssuer reports whether the leaf has arrived before the side file that should hold its issuer.
func (p *Pair) AwaitsIssuer() bool { return p.awaitsIssuer }

// PEM encodes the chain and then the key. The key comes last, so that truncated text has no key and
// cannot pass for a whole pair.
func (p *Pair) PEM() ([]byte, error) {
	key, err := x509.MarshalPKCS8PrivateKey(p.TLS.PrivateKey)
	if err != nil {
		return nil, err
	}
	return append(p.ChainPEM(), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...), nil
}

// ChainPEM encodes the leaf and its issuers.
func (p *Pair) ChainPEM() []byte { return encodeCertificates(p.TLS.Certificate) }

// EncodeChain returns a leaf and its issuers as PEM.
func EncodeChain(leaf *x509.Certificate, issuers []*x509.Certificate) []byte {
	chain := [][]byte{leaf.Raw}
	for _, cert := range issuers {
		chain = append(chain, cert.Raw)
	}
	return encodeCertificates(chain)
}

func encodeCertificates(chain [][]byte) []byte {
	var text bytes.Buffer
	for _, der := range chain {
		text.Grow(2 * len(der))
		_ = pem.Encode(&text, &pem.Block{Type: "CERTIFICATE", Bytes: der}) // a buffer never fails
	}
	return text.Bytes()
}

// InDate reports whether now is within the certificate's validity period.
func InDate(cert *x509.Certificate, now time.Time) bool {
	return !now.Before(cert.NotBefore) && !now.After(cert.NotAfter)
}

// Names returns the names by which CertMagic finds a certificate, each once.
func Names(cert *x509.Certificate) []string {
	names := make([]string, 0, 1+len(cert.DNSNames))
	for _, name := range slices.Concat(cert.DNSNames, cert.EmailAddresses, []string{cert.Subject.CommonName}) {
		if name != "" {
			names = append(names, strings.ToLower(name))
		}
	}
	for _, ip := range cert.IPAddresses {
		names = append(names, ip.String())
	}
	for _, uri := range cert.URIs {
		names = append(names, uri.String())
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Covers reports whether a client would accept the certificate for a name.
func Covers(cert *x509.Certificate, name string) bool {
	return cert.VerifyHostname(name) == nil ||
		slices.ContainsFunc(cert.URIs, func(uri *url.URL) bool { return uri.String() == name }) ||
		slices.Contains(cert.EmailAddresses, name)
}

// CoversAll reports whether the certificate covers every name. See [Covers].
func CoversAll(cert *x509.Certificate, names []string) bool {
	return !slices.ContainsFunc(names, func(name string) bool { return !Covers(cert, name) })
}

// Permits reports whether a certificate's extended key usage allows a role.
func Permits(cert *x509.Certificate, role status.Role) bool {
	usage := x509.ExtKeyUsageServerAuth
	if role == status.RoleClient {
		usage = x509.ExtKeyUsageClientAuth
	}
	return len(cert.ExtKeyUsage)+len(cert.UnknownExtKeyUsage) == 0 ||
		slices.Contains(cert.ExtKeyUsage, usage) || slices.Contains(cert.ExtKeyUsage, x509.ExtKeyUsageAny)
}

// ParseChain returns the certificates of a file, in the file's order. It ignores any key.
func ParseChain(file File) ([]*x509.Certificate, *fault.Fault) {
	c := newOpener(nil).open(file)
	if c.fault != nil {
		c = newOpener(nil).open(onlyBlocks(file, kindCertificate))
	}
	return c.certs, c.faultAs(kindCertificate)
}
