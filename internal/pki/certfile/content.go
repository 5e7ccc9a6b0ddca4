package certfile

import (
	"cmp"
	"crypto"
	"crypto/x509"
	"fmt"
	"math/big"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// maxKeys bounds the keys in one file, each of which is costly to check.
const maxKeys = 4

// content is what one file offers towards a pair. If the file has a fault, content has the
// certificates and keys that came before the damage.
type content struct {
	document
	name  string
	certs []*x509.Certificate
	keys  []crypto.Signer
	fault *fault.Fault
	// unusable is the fault to report if a certificate that Go cannot parse turns out to be the leaf.
	unusable *fault.Fault
}

func (o *opener) open(f File) *content {
	c := &content{name: f.Name}
	c.document, c.fault = decode(f)
	for i, b := range c.blocks {
		if f := c.add(o, i+1, b); f != nil {
			c.fault = f
			break
		}
	}
	return c
}

func (c *content) add(o *opener, n int, b block) *fault.Fault {
	var (
		entry keyEntry
		f     *fault.Fault
		err   error
	)
	switch b.kind {
	case kindCertificate:
		entry.certs = make([]*x509.Certificate, 1)
		entry.certs[0], err = parseCertificate(n, b.der)
		if isUnusable(err) { // the certificate is served unparsed, since clients other than Go may accept it
			c.unusable, err = cmp.Or(c.unusable, Malformed(c.name, err)), nil
			entry.certs[0] = &x509.Certificate{Raw: b.der, RawIssuer: b.der, IsCA: true, SerialNumber: new(big.Int), NotAfter: time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)}
		}
	case kindKey:
		entry.key, err = parseKey(b.der)
	case kindEncryptedKey:
		entry.key, f = o.key(c.name, b)
	case kindKeystore:
		entry, f = o.keystore(c.name, b)
	}
	if err != nil {
		return Malformed(c.name, err)
	}
	if f != nil {
		return f
	}

	if entry.key != nil {
		c.keys = append(c.keys, entry.key)
		if len(c.keys) > maxKeys {
			return fault.New(fault.TooLarge, c.name, "holds more than %d private keys", maxKeys).Fix("keep only the one in use")
		}
	}
	for _, cert := range entry.certs {
		if slices.ContainsFunc(c.certs, cert.Equal) {
			c.repaired("dropped a repeated certificate")
			continue
		}
		c.certs = append(c.certs, cert)
		if len(c.certs) > MaxChain {
			return fault.New(fault.TooLarge, c.name, "holds more than %d certificates", MaxChain).
				Fix("keep only the leaf and its issuers")
		}
	}
	return nil
}

// parseCertificate parses the nth block of a file.
func parseCertificate(n int, der []byte) (*x509.Certificate, error) {
	cert, err := parseShared(der)
	switch {
	case err == nil:
		return cert, nil
	case refusedByGo.MatchString(err.Error()):
		return nil, &unusableError{fmt.Sprintf("block %d is a whole certificate that Go cannot use: %v", n, err), "have it issued again without that"}
	}
	return nil, fmt.Errorf("block %d is not a valid certificate: %w", n, err)
}

// faultAs returns what keeps the file from supplying the wanted half of a pair.
func (c *content) faultAs(wanted kind) *fault.Fault {
	lacksKey := wanted == kindKey && len(c.keys) == 0
	lacksCertificate := wanted == kindCertificate && len(c.certs) == 0
	if c.fault == nil && (lacksKey || lacksCertificate) {
		return c.lacks(c.name, wanted)
	}
	return c.fault
}

// leafFor returns the best certificate of the file for a key, if any.
func (c *content) leafFor(key crypto.Signer) *x509.Certificate {
	var best *x509.Certificate
	for _, cert := range c.certs {
		if samePublicKey(key, cert.PublicKey) && (best == nil || compareLeaves(cert, best) > 0) {
			best = cert
		}
	}
	return best
}

// compareLeaves ranks certificates for one key, so that a renewal that kept the key beats the older
// certificate.
func compareLeaves(a, b *x509.Certificate) int {
	if order := a.NotAfter.Compare(b.NotAfter); order != 0 {
		return order
	}
	if order := a.NotBefore.Compare(b.NotBefore); order != 0 {
		return order
	}
	return a.SerialNumber.Cmp(b.SerialNumber)
}

// likelyLeaf is the certificate to show for a file that gave no pair.
func (c *content) likelyLeaf() *x509.Certificate {
	i := slices.IndexFunc(c.certs, func(cert *x509.Certificate) bool { return !cert.IsCA })
	if len(c.certs) == 0 || i < 0 && c.unusable != nil {
		return nil
	}
	return c.certs[max(0, i)]
}
