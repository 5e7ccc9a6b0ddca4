package certfile

import (
	"crypto"
	"crypto/fips140"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"regexp"
	"slices"
)

// Under GODEBUG=fips140=only, Go's crypto packages refuse what FIPS 140 does not approve, with an
// error or a panic. These refusals have no type to test for, but they all use the same words.
var fipsRefusal = regexp.MustCompile(`use of (.+) is not allowed in FIPS 140-only mode`)

func forbidden(what, remedy string) error {
	return &unusableError{"needs " + what + ", which FIPS 140-only mode forbids", remedy}
}

// forbiddenBy returns an explanation if failure, an error or a panic's value, is a refusal by FIPS
// 140-only mode. Otherwise it returns nil.
func forbiddenBy(failure any, remedy string) error {
	if match := fipsRefusal.FindStringSubmatch(fmt.Sprint(failure)); match != nil {
		return forbidden(match[1], remedy)
	}
	return nil
}

// checkFIPSKey refuses a key that could not sign a handshake in FIPS 140-only mode.
func checkFIPSKey(key crypto.Signer) error {
	if !fips140.Enforced() {
		return nil
	}
	_, err := key.Sign(rand.Reader, make([]byte, sha256.Size), crypto.SHA256)
	return forbiddenBy(err, issueForAnother)
}

// sha1Signatures are the OIDs of SHA-1 with RSA, which has two, and with ECDSA.
var sha1Signatures = []string{"1.2.840.113549.1.1.5", "1.3.14.3.2.29", "1.2.840.10045.4.1"}

// checkFIPSCRL refuses a CRL whose signature cannot be checked in FIPS 140-only mode.
func checkFIPSCRL(der []byte) error {
	if !fips140.Enforced() {
		return nil
	}
	var crl struct {
		Signed    asn1.RawValue
		Algorithm pkix.AlgorithmIdentifier
	}
	if _, err := asn1.Unmarshal(der, &crl); err == nil && slices.Contains(sha1Signatures, crl.Algorithm.Algorithm.String()) {
		return forbidden("SHA-1", "have the CA sign its CRLs with SHA-256")
	}
	return nil
}
