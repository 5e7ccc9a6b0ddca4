package testpki

import (
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"math/big"
	"time"
)

// crlEpoch is the date of CRL number 0. Each later number is dated one second later.
var crlEpoch = time.Now().Add(-time.Hour)

// A ListOption edits a CRL, or its issuer, before the CRL is signed.
type ListOption func(list *x509.RevocationList, issuer *x509.Certificate)

// List returns a signed CRL as PEM, with its nextUpdate in a day. By default, a CRL with a higher
// number has a later date.
func (c *Cert) List(number int64, options ...ListOption) []byte {
	list := &x509.RevocationList{
		Number: big.NewInt(number), ThisUpdate: crlEpoch.Add(time.Duration(number) * time.Second), NextUpdate: time.Now().Add(24 * time.Hour),
	}
	issuer := *c.Certificate
	issuer.KeyUsage = x509.KeyUsageCRLSign
	for _, option := range options {
		option(list, &issuer)
	}
	return PEM("X509 CRL", Must(x509.CreateRevocationList(rand.Reader, list, &issuer, c.Key)))
}

// Dated sets a CRL's thisUpdate and nextUpdate, counted from now.
func Dated(from, until time.Duration) ListOption {
	return func(list *x509.RevocationList, _ *x509.Certificate) {
		list.ThisUpdate, list.NextUpdate = time.Now().Add(from), time.Now().Add(until)
	}
}

// Revoking adds an entry for each certificate.
func Revoking(certs ...*Cert) ListOption { return withEntries(x509.RevocationListEntry{}, certs) }

// Releasing adds entries with the reason removeFromCRL.
func Releasing(certs ...*Cert) ListOption {
	return withEntries(x509.RevocationListEntry{ReasonCode: 8}, certs)
}

// RevokingFor adds an entry for an indirect CRL, which also names the certificate's issuer.
func RevokingFor(cert *Cert) ListOption {
	names := Must(asn1.Marshal([]asn1.RawValue{{Class: asn1.ClassContextSpecific, Tag: 4, IsCompound: true, Bytes: cert.RawIssuer}}))
	return withEntries(x509.RevocationListEntry{
		ExtraExtensions: []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 5, 29, 29}, Critical: true, Value: names}},
	}, []*Cert{cert})
}

// Padded adds entries for certificates that nobody has. Each takes 35 bytes of DER.
func Padded(n int) ListOption {
	return func(list *x509.RevocationList, _ *x509.Certificate) {
		for range n {
			serial := Must(rand.Int(rand.Reader, new(big.Int).Lsh(big.NewInt(1), 127)))
			list.RevokedCertificateEntries = append(list.RevokedCertificateEntries, x509.RevocationListEntry{SerialNumber: serial, RevocationTime: crlEpoch})
		}
	}
}

func withEntries(entry x509.RevocationListEntry, certs []*Cert) ListOption {
	return func(list *x509.RevocationList, _ *x509.Certificate) {
		for _, cert := range certs {
			entry.SerialNumber, entry.RevocationTime = cert.SerialNumber, crlEpoch
			list.RevokedCertificateEntries = append(list.RevokedCertificateEntries, entry)
		}
	}
}

// Critical adds a critical extension to a CRL.
func Critical(id asn1.ObjectIdentifier, value []byte) ListOption {
	return func(list *x509.RevocationList, _ *x509.Certificate) {
		list.ExtraExtensions = append(list.ExtraExtensions, pkix.Extension{Id: id, Critical: true, Value: value})
	}
}

// DeltaOf makes a CRL a delta CRL of the base CRL with that number.
func DeltaOf(base int64) ListOption {
	return Critical(asn1.ObjectIdentifier{2, 5, 29, 27}, Must(asn1.Marshal(base)))
}

// Scope adds an issuing distribution point with these fields, in DER.
func Scope(fields string) ListOption {
	return Critical(asn1.ObjectIdentifier{2, 5, 29, 28}, []byte(short(0x30, fields)))
}

// Shard makes a CRL one partition of its issuer's CRLs, published at url.
func Shard(url string) ListOption { return Scope(short(0xa0, short(0xa0, short(0x86, url)))) }

// Indirect marks a CRL as one that also covers other issuers.
var Indirect = Scope("\x84\x01\xff")

// short encodes a DER object of fewer than 128 bytes.
func short(tag byte, content string) string { return string([]byte{tag, byte(len(content))}) + content }

// IssuedAs encodes a CRL's issuer as a common name in a UTF8String. The test certificates use a
// PrintableString.
func IssuedAs(commonName string) ListOption {
	return func(_ *x509.RevocationList, issuer *x509.Certificate) {
		issuer.RawSubject = []byte(short(0x30, short(0x31, short(0x30, "\x06\x03\x55\x04\x03"+short(0x0c, commonName)))))
	}
}

// Damaged returns a copy of a CRL with an invalid signature.
func Damaged(list []byte) []byte {
	block, _ := pem.Decode(list)
	block.Bytes[len(block.Bytes)-3] ^= 1
	return pem.EncodeToMemory(block)
}
