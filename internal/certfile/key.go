package certfile

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rsa"
	"crypto/x509"
	"errors"
	"fmt"
)

const (
	// maxKeySize admits RSA-16384. Checking a key takes more than linear time.
	maxKeySize = 10 << 10
	// minRSABits is the least that crypto/rsa signs with.
	minRSABits = 1024
)

// errBadKey is all we say: a parser's own error may quote the key.
var errBadKey = errors.New("holds a private key that is damaged, or is not RSA, ECDSA or Ed25519")

// parseKey goes by content, since people relabel keys.
func parseKey(der []byte) (crypto.Signer, error) {
	if len(der) > maxKeySize {
		return nil, errors.New("holds a private key that is too large for TLS")
	}
	if key, err := x509.ParsePKCS8PrivateKey(der); err == nil {
		return usableKey(key)
	}
	if key, err := x509.ParseECPrivateKey(der); err == nil {
		return usableKey(key)
	}
	if key, err := x509.ParsePKCS1PrivateKey(der); err == nil {
		return usableKey(key)
	}
	return nil, errBadKey
}

// usableKey refuses keys that parse but would fail every handshake.
func usableKey(key crypto.PrivateKey) (crypto.Signer, error) {
	switch key := key.(type) {
	case *rsa.PrivateKey:
		if key.N.BitLen() < minRSABits {
			return nil, fmt.Errorf("holds an RSA key of %d bits, which TLS cannot use", key.N.BitLen())
		}
		return key, nil
	case *ecdsa.PrivateKey:
		if key.Curve == elliptic.P224() {
			return nil, errors.New("holds a P-224 key, which TLS cannot use")
		}
		return key, nil
	case ed25519.PrivateKey:
		return key, nil
	}
	return nil, errBadKey
}

func samePublicKey(key crypto.Signer, public crypto.PublicKey) bool {
	own, ok := key.Public().(interface{ Equal(crypto.PublicKey) bool })
	return ok && own.Equal(public)
}

// KeyType describes a certificate's key, such as "ECDSA P-256".
func KeyType(cert *x509.Certificate) string {
	switch key := cert.PublicKey.(type) {
	case *rsa.PublicKey:
		return fmt.Sprintf("RSA %d", key.N.BitLen())
	case *ecdsa.PublicKey:
		return "ECDSA " + key.Params().Name
	}
	return cert.PublicKeyAlgorithm.String()
}
