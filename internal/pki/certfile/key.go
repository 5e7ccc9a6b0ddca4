package certfile

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
)

const (
	// maxKeySize is large enough for RSA-16384. There is a limit because the time to check a key
	// grows faster than its size.
	maxKeySize = 10 << 10
	// minRSABits is the least that crypto/rsa signs with.
	minRSABits = 1024
)

// errBadKey gives no detail, because a parser's own error may quote the key.
var errBadKey = errors.New("holds a private key that is damaged")

func unusableKey(what string) error {
	return &unusableError{"holds " + what + ", which Go's TLS cannot use", issueForAnother}
}

// parseKey tries each format and ignores the PEM label, since people relabel keys.
func parseKey(der []byte) (crypto.Signer, error) {
	if len(der) > maxKeySize {
		return nil, unusableKey("a private key of more than 10 KiB")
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
	return nil, explainKey(der)
}

// explainKey tells a key of a type that Go does not know from a damaged one.
func explainKey(der []byte) error {
	var (
		pkcs8 struct {
			Version   int
			Algorithm pkix.AlgorithmIdentifier
			Key       []byte
		}
		sec1 struct {
			Version int
			Key     []byte
			Curve   asn1.RawValue `asn1:"explicit,tag:0"`
		}
		dsa []asn1.RawValue
	)
	if _, err := asn1.Unmarshal(der, &pkcs8); err == nil {
		const ecPublicKey, rsaPSS = "1.2.840.10045.2.1", "1.2.840.113549.1.1.10"
		_, err := x509.ParsePKCS8PrivateKey(der)
		if refusal := forbiddenBy(err, issueForAnother); refusal != nil {
			return refusal
		}
		switch id := pkcs8.Algorithm.Algorithm.String(); {
		case id == ecPublicKey:
			return explainCurve(pkcs8.Algorithm.Parameters.FullBytes, err)
		case id == rsaPSS:
			return unusableKey("an RSA-PSS key")
		case strings.Contains(fmt.Sprint(err), "unknown algorithm"):
			return unusableKey("a key of the type " + id)
		}
	}
	if _, err := asn1.Unmarshal(der, &sec1); err == nil {
		_, err := x509.ParseECPrivateKey(der)
		return explainCurve(sec1.Curve.Bytes, err)
	}
	if _, err := asn1.Unmarshal(der, &dsa); err == nil && len(dsa) == 6 { // version, p, q, g and both keys
		return unusableKey("a DSA key")
	}
	return errBadKey
}

func explainCurve(params []byte, parseErr error) error {
	var (
		explicit []asn1.RawValue
		named    asn1.ObjectIdentifier
	)
	if _, err := asn1.Unmarshal(params, &explicit); err == nil {
		return errExplicitCurve
	}
	if _, err := asn1.Unmarshal(params, &named); err == nil && strings.Contains(fmt.Sprint(parseErr), "unknown elliptic curve") {
		return unusableKey("a key on the curve " + named.String())
	}
	return errBadKey
}

// anyPeer accepts every signature scheme that crypto/tls has a name for.
var anyPeer = sync.OnceValue(func() *tls.CertificateRequestInfo {
	peer := &tls.CertificateRequestInfo{Version: tls.VersionTLS13}
	for scheme := range tls.SignatureScheme(math.MaxUint16) {
		if !strings.HasSuffix(scheme.String(), ")") {
			peer.SignatureSchemes = append(peer.SignatureSchemes, scheme)
		}
	}
	return peer
})

// usableKey refuses keys that parse but would fail every handshake. It asks crypto/tls, so it
// needs no change when Go supports a new type of key.
func usableKey(key crypto.PrivateKey) (crypto.Signer, error) {
	signer, ok := key.(crypto.Signer)
	if !ok {
		return nil, unusableKey("a key that cannot sign")
	}
	rsaKey, isRSA := key.(*rsa.PrivateKey)
	tooSmall := isRSA && rsaKey.N.BitLen() < minRSABits
	if tooSmall || anyPeer().SupportsCertificate(&tls.Certificate{PrivateKey: key}) != nil {
		return nil, unusableKey("a key of the type " + KeyType(&x509.Certificate{PublicKey: signer.Public()}))
	}
	return signer, checkFIPSKey(signer)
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
