package trust

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/fips140"
	"crypto/rsa"
	"crypto/x509"
)

// A signature is what it takes to check a CRL once its signer is found. CheckSignature would hash
// the whole CRL for each CA that is tried. So for the usual algorithms, signed is only the digest.
type signature struct {
	algorithm     x509.SignatureAlgorithm
	signed, value []byte
}

// A scheme is a signature algorithm that is checked by its digest.
type scheme struct {
	key  x509.PublicKeyAlgorithm
	hash crypto.Hash
}

var schemes = map[x509.SignatureAlgorithm]scheme{
	x509.SHA256WithRSA:   {x509.RSA, crypto.SHA256},
	x509.SHA384WithRSA:   {x509.RSA, crypto.SHA384},
	x509.SHA512WithRSA:   {x509.RSA, crypto.SHA512},
	x509.ECDSAWithSHA256: {x509.ECDSA, crypto.SHA256},
	x509.ECDSAWithSHA384: {x509.ECDSA, crypto.SHA384},
	x509.ECDSAWithSHA512: {x509.ECDSA, crypto.SHA512},
}

func newSignature(algorithm x509.SignatureAlgorithm, signed, value []byte) signature {
	scheme, ok := schemes[algorithm]
	if !ok {
		return signature{algorithm, signed, value}
	}
	digest := scheme.hash.New()
	digest.Write(signed)
	return signature{algorithm, digest.Sum(nil), value}
}

// isCheckedByDigest is false if the signature needs the whole signed part of its CRL.
func (s signature) isCheckedByDigest() bool {
	_, ok := schemes[s.algorithm]
	return ok
}

// fits reports whether the certificate's key made the signature. FIPS 140-only mode is not enforced
// here: a forbidden key verifies no chain anyway, and its CRL must not count as damaged.
func (s signature) fits(signer *x509.Certificate) (ok bool) {
	fips140.WithoutEnforcement(func() { ok = s.verify(signer) })
	return ok
}

func (s signature) verify(signer *x509.Certificate) bool {
	scheme, ok := schemes[s.algorithm]
	if !ok {
		return signer.CheckSignature(s.algorithm, s.signed, s.value) == nil
	}
	switch key := signer.PublicKey.(type) {
	case *ecdsa.PublicKey:
		return scheme.key == x509.ECDSA && ecdsa.VerifyASN1(key, s.signed, s.value)
	case *rsa.PublicKey:
		return scheme.key == x509.RSA && rsa.VerifyPKCS1v15(key, scheme.hash, s.signed, s.value) == nil
	}
	return false
}

func sameKey(a, b *x509.Certificate) bool {
	return bytes.Equal(a.RawSubjectPublicKeyInfo, b.RawSubjectPublicKeyInfo)
}
