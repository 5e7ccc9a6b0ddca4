package certfile

import (
	"bytes"
	"cmp"
	"crypto"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"errors"

	"go.step.sm/crypto/pemutil"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

var (
	oidHMACWithSHA1   = asn1.ObjectIdentifier{1, 2, 840, 113549, 2, 7}
	oidHMACWithSHA256 = asn1.ObjectIdentifier{1, 2, 840, 113549, 2, 9}
)

// pbkdf2Algorithm identifies PBKDF2 and its parameters, as in RFC 8018 §A.2.
type pbkdf2Algorithm struct {
	ID     asn1.ObjectIdentifier
	Params struct {
		Salt       []byte
		Iterations int
		KeyLength  int                      `asn1:"optional"`
		PRF        pkix.AlgorithmIdentifier `asn1:"optional"`
	}
}

// pbes2Key is an encrypted PKCS#8 key.
type pbes2Key struct {
	Scheme struct {
		ID     asn1.ObjectIdentifier
		Params struct {
			KDF    pbkdf2Algorithm
			Cipher pkix.AlgorithmIdentifier
		}
	}
	Encrypted []byte
}

// normalizePBES2 rewrites an encrypted PKCS#8 key in the only form that the library reads. The
// library fails, or derives the wrong key, if there is a key length, an unknown PRF, or a PRF
// without its NULL parameters.
func normalizePBES2(der []byte) ([]byte, error) {
	var key pbes2Key
	if _, err := asn1.Unmarshal(der, &key); err != nil {
		return nil, errScheme
	}
	params := &key.Scheme.Params.KDF.Params
	params.KeyLength = 0 // the cipher implies it
	if prf := params.PRF.Algorithm; prf.Equal(oidHMACWithSHA1) || prf.Equal(oidHMACWithSHA256) {
		params.PRF.Parameters = asn1.NullRawValue
	} else if prf != nil {
		return nil, errScheme
	}
	return asn1.Marshal(key)
}

// key decrypts a PKCS#8 key, or one in OpenSSL's older encryption.
func (o *opener) key(file string, b block) (key crypto.Signer, f *fault.Fault) {
	if !o.hasPassword {
		return nil, o.locked(file, kindEncryptedKey)
	}
	var (
		encrypted = &pem.Block{Type: "ENCRYPTED PRIVATE KEY"}
		err       error
	)
	if b.cipher != "" {
		encrypted.Bytes = bytes.Clone(b.der)
		encrypted.Headers = map[string]string{"Proc-Type": "4,ENCRYPTED", "DEK-Info": b.cipher}
	} else {
		encrypted.Bytes, err = normalizePBES2(b.der)
	}
	if err != nil {
		return nil, Malformed(file, err)
	}

	f = o.derive(file, b, func() *fault.Fault {
		der, err := pemutil.DecryptPEMBlock(encrypted, o.password)
		// A wrong password gives valid padding now and then.
		if errors.Is(err, x509.IncorrectPasswordError) || err == nil && !isOneDERObject(der) {
			return o.locked(file, kindEncryptedKey)
		}
		if err != nil {
			return Malformed(file, cmp.Or[error](forbiddenBy(err, decryptKey), errScheme))
		}
		if key, err = parseKey(der); err != nil {
			return Malformed(file, err)
		}
		return nil
	})
	return key, f
}
