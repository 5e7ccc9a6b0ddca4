package certfile

import (
	"crypto/tls"
	"crypto/x509"
	"sync"
	"weak"
)

// maxWeakLeaf is the size of the largest leaf that is parsed again rather than kept.
const maxWeakLeaf = 4 << 10

// A weakLeaf lets the garbage collector take a parsed leaf while nothing uses it. A parsed
// leaf takes more memory than all the rest of a mount, and handshakes need only its DER.
type weakLeaf struct {
	mu   sync.Mutex
	cert weak.Pointer[x509.Certificate]
}

func (p *Pair) setLeaf(leaf *x509.Certificate) {
	// Keep a CA certificate, since it is either shared with other pairs, or a substitute for a
	// certificate that Go cannot parse.
	if leaf.IsCA || len(leaf.Raw) > maxWeakLeaf {
		p.TLS.Leaf = leaf
	} else {
		p.leaf.cert = weak.Make(leaf)
	}
}

// Leaf returns the certificate that belongs to the key. It may have to parse the
// certificate, so handshakes should not call it.
func (p *Pair) Leaf() *x509.Certificate {
	if p.TLS.Leaf != nil {
		return p.TLS.Leaf
	}
	p.leaf.mu.Lock()
	defer p.leaf.mu.Unlock()
	leaf := p.leaf.cert.Value()
	if leaf == nil {
		leaf, _ = x509.ParseCertificate(p.TLS.Certificate[0]) // it has been parsed before
		p.leaf.cert = weak.Make(leaf)
	}
	return leaf
}

// WithLeaf returns a copy of TLS that has its Leaf set.
func (p *Pair) WithLeaf() tls.Certificate {
	cert := p.TLS
	cert.Leaf = p.Leaf()
	return cert
}
