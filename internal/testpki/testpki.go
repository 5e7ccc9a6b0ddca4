// Package testpki makes certificates and mounts for tests and the demo. It panics on errors, since
// neither can go on after one.
package testpki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"math/big"
	"net"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

// Name is the default name of a leaf.
const Name = "app.test"

// serial only grows, so that a client can tell which certificate is newer.
var serial atomic.Int64

// A Cert is a certificate with its key.
type Cert struct {
	*x509.Certificate
	Key    crypto.Signer
	Parent *Cert // nil for a root
}

// An Option edits a certificate before it is signed.
type Option func(*Cert)

// Names sets the DNS names, IP addresses and URIs.
func Names(names ...string) Option {
	return func(c *Cert) {
		c.DNSNames = nil
		for _, name := range names {
			if ip := net.ParseIP(name); ip != nil {
				c.IPAddresses = append(c.IPAddresses, ip)
			} else if strings.Contains(name, "://") {
				c.URIs = append(c.URIs, Must(url.Parse(name)))
			} else {
				c.DNSNames = append(c.DNSNames, name)
			}
		}
	}
}

// Valid sets the dates, counted from now.
func Valid(from, until time.Duration) Option {
	return func(c *Cert) { c.NotBefore, c.NotAfter = time.Now().Add(from), time.Now().Add(until) }
}

// Expired makes the certificate expire an hour ago.
func Expired(c *Cert) { Valid(-2*time.Hour, -time.Hour)(c) }

// Usage sets the extended key usage.
func Usage(usages ...x509.ExtKeyUsage) Option { return func(c *Cert) { c.ExtKeyUsage = usages } }

// Key sets the key. The default is a new P-256 key.
func Key(key crypto.Signer) Option { return func(c *Cert) { c.Key = key } }

// NewCA returns a root.
func NewCA(name string, options ...Option) *Cert { return (*Cert)(nil).Intermediate(name, options...) }

// Intermediate issues a CA.
func (c *Cert) Intermediate(name string, options ...Option) *Cert {
	return c.issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true,
		KeyUsage:  x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		NotBefore: time.Now().AddDate(-1, 0, 0), NotAfter: time.Now().AddDate(10, 0, 0),
	}, options)
}

// Leaf issues a certificate for servers and clients, valid for 90 days.
func (c *Cert) Leaf(options ...Option) *Cert {
	return c.issue(&x509.Certificate{
		DNSNames: []string{Name}, KeyUsage: x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		NotBefore:   time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(0, 0, 90),
	}, options)
}

func (c *Cert) issue(template *x509.Certificate, options []Option) *Cert {
	template.SerialNumber = big.NewInt(serial.Add(1))
	issued := &Cert{Certificate: template, Parent: c}
	for _, option := range options {
		option(issued)
	}
	if issued.Key == nil {
		issued.Key = Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	}
	if c == nil {
		c = issued
	}
	der := Must(x509.CreateCertificate(rand.Reader, template, c.Certificate, issued.Key.Public(), c.Key))
	issued.Certificate = Must(x509.ParseCertificate(der))
	return issued
}

// Chain returns the certificate and its intermediates, in DER.
func (c *Cert) Chain() [][]byte {
	chain := [][]byte{c.Raw}
	for ca := c.Parent; ca != nil && ca.Parent != nil; ca = ca.Parent {
		chain = append(chain, ca.Raw)
	}
	return chain
}

// PEM encodes one block.
func PEM(label string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: label, Bytes: der})
}

// Bundle encodes just these certificates.
func Bundle(certs ...*Cert) (text []byte) {
	for _, c := range certs {
		text = append(text, PEM("CERTIFICATE", c.Raw)...)
	}
	return text
}

// ChainPEM encodes the chain.
func (c *Cert) ChainPEM() (text []byte) {
	for _, der := range c.Chain() {
		text = append(text, PEM("CERTIFICATE", der)...)
	}
	return text
}

// KeyDER encodes the key as PKCS#8.
func (c *Cert) KeyDER() []byte { return Must(x509.MarshalPKCS8PrivateKey(c.Key)) }

// KeyPEM encodes the key as PKCS#8.
func (c *Cert) KeyPEM() []byte { return PEM("PRIVATE KEY", c.KeyDER()) }

// Secret returns the files of a Kubernetes TLS Secret.
func (c *Cert) Secret() Files { return Files{"tls.crt": c.ChainPEM(), "tls.key": c.KeyPEM()} }

// TLS returns the pair for crypto/tls.
func (c *Cert) TLS() tls.Certificate {
	return tls.Certificate{Certificate: c.Chain(), PrivateKey: c.Key, Leaf: c.Certificate}
}

// Pool returns a pool of the certificates.
func Pool(cas ...*Cert) *x509.CertPool {
	pool := x509.NewCertPool()
	for _, ca := range cas {
		pool.AddCert(ca.Certificate)
	}
	return pool
}

// CRL returns a signed CRL as PEM, with its nextUpdate in a day.
func (c *Cert) CRL(number int64, revoked ...*Cert) []byte {
	list := &x509.RevocationList{Number: big.NewInt(number), ThisUpdate: time.Now().Add(-time.Minute), NextUpdate: time.Now().Add(24 * time.Hour)}
	for _, cert := range revoked {
		list.RevokedCertificateEntries = append(list.RevokedCertificateEntries,
			x509.RevocationListEntry{SerialNumber: cert.SerialNumber, RevocationTime: list.ThisUpdate})
	}
	return PEM("X509 CRL", Must(x509.CreateRevocationList(rand.Reader, list, c.Certificate, c.Key)))
}

// Join concatenates the texts.
func Join(texts ...[]byte) []byte { return slices.Concat(texts...) }

// Must panics on an error.
func Must[T any](value T, err error) T {
	Check(err)
	return value
}

// Check panics on an error.
func Check(err error) {
	if err != nil {
		panic(err)
	}
}
