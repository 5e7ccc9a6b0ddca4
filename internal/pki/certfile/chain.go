package certfile

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
)

// orderChain returns the leaf, its issuers in order, then the other
// certificates as they came.
func orderChain(leaf *x509.Certificate, certs []*x509.Certificate) ([]*x509.Certificate, error) {
	chain := append(make([]*x509.Certificate, 0, len(certs)), leaf)
	rest := slices.DeleteFunc(slices.Clone(certs), leaf.Equal)
	for {
		last := chain[len(chain)-1]
		i, err := FindIssuer(last, rest)
		if err != nil {
			return nil, err
		}
		if i < 0 {
			return append(chain, rest...), nil
		}
		chain = append(chain, rest[i])
		rest = slices.Delete(rest, i, i+1)
	}
}

// FindIssuer returns the index of the first candidate that signed cert, or -1. A damaged
// certificate may still parse, so it is an error if a candidate has the right key ID and the
// signature is invalid.
func FindIssuer(cert *x509.Certificate, candidates []*x509.Certificate) (int, error) {
	var damage error
	for i, candidate := range candidates {
		if !MayHaveIssued(candidate, cert.RawIssuer, cert.AuthorityKeyId) {
			continue
		}
		if signed(candidate, cert) {
			return i, nil
		}
		if len(cert.AuthorityKeyId) > 0 && len(candidate.SubjectKeyId) > 0 {
			damage = fmt.Errorf("the certificate of %q is damaged: its issuer's signature does not match", cert.Subject)
		}
	}
	return -1, damage
}

// MayHaveIssued reports whether ca has the given name and key ID. It checks no signature, so it is
// cheap.
func MayHaveIssued(ca *x509.Certificate, issuer, keyID []byte) bool {
	return keyIDsAgree(ca, keyID) && (bytes.Equal(ca.RawSubject, issuer) || NameOf(ca.RawSubject) == NameOf(issuer))
}

func keyIDsAgree(ca *x509.Certificate, keyID []byte) bool {
	return len(keyID) == 0 || len(ca.SubjectKeyId) == 0 || bytes.Equal(keyID, ca.SubjectKeyId)
}

// signed reports whether ca signed cert, and assumes so if Go cannot check the algorithm. The
// result only orders a chain, which the client then verifies.
func signed(ca, cert *x509.Certificate) bool {
	err := checkSignature(ca, cert)
	_, insecure := errors.AsType[x509.InsecureAlgorithmError](err)
	return err == nil || insecure || errors.Is(err, x509.ErrUnsupportedAlgorithm)
}

// SelfIssued reports whether a certificate names itself as its issuer.
func SelfIssued(cert *x509.Certificate) bool {
	return keyIDsAgree(cert, cert.AuthorityKeyId) && bytes.Equal(cert.RawSubject, cert.RawIssuer)
}

// Signed reports whether a CA's key signed a certificate.
func Signed(ca, cert *x509.Certificate) bool { return checkSignature(ca, cert) == nil }
