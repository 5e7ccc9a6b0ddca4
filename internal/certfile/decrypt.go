package certfile

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"math/big"

	"go.step.sm/crypto/pemutil"
	"software.sslmate.com/src/go-pkcs12"

	"github.com/certmount/caddy-certmount/internal/fault"
)

// MaxIterations bounds the rounds of key derivation that one look at a mount
// may cost, summed over its files. OpenSSL's default is 2,048 a derivation,
// and OWASP advises 600,000.
const MaxIterations = 5_000_000

// An opener decrypts keys and keystores within one budget of iterations.
type opener struct {
	password    []byte
	hasPassword bool
	spent       int64
}

// newOpener takes the content of the password file, if there is one.
func newOpener(password *File) *opener {
	if password == nil {
		return &opener{}
	}
	text := bytes.TrimPrefix(password.Data, byteOrderMarks[0])
	if line, ok := bytes.CutSuffix(text, []byte("\n")); ok {
		text = bytes.TrimSuffix(line, []byte("\r"))
	}
	return &opener{password: text, hasPassword: true}
}

func (o *opener) locked(file string, what kind) *fault.Fault {
	if !o.hasPassword {
		return fault.New(fault.Encrypted, file, "holds %s, and no password is given", what).Fix("set password_file")
	}
	return fault.New(fault.Encrypted, file, "holds %s that the password does not open", what).Fix("check password_file")
}

func (o *opener) spend(file string, der []byte) *fault.Fault {
	cost := iterations(der, 0)
	if o.spent+cost > MaxIterations {
		return fault.New(fault.TooLarge, file, "asks for more than %d iterations of key derivation", MaxIterations).
			Fix("export it again with a lower -iter")
	}
	o.spent += cost
	return nil
}

// iterations sums the counts in a PKCS#8 or PKCS#12 structure. PBKDF2, the
// older PBE schemes and the MAC all write theirs as an INTEGER after a salt.
func iterations(der []byte, depth int) (sum int64) {
	const maxDepth = 24
	afterSalt := false
	for len(der) > 0 && depth < maxDepth {
		var (
			value asn1.RawValue
			err   error
		)
		if der, err = asn1.Unmarshal(der, &value); err != nil {
			break
		}
		switch {
		case value.Tag == asn1.TagInteger && afterSalt:
			count := new(big.Int).SetBytes(value.Bytes)
			if count.BitLen() > 32 {
				return MaxIterations + 1
			}
			sum += count.Int64()
		case value.IsCompound, value.Tag == asn1.TagOctetString && isOneDERObject(value.Bytes):
			sum += iterations(value.Bytes, depth+1)
		}
		afterSalt = value.Tag == asn1.TagOctetString
	}
	return sum
}

var errScheme = &foreignFormat{
	"encrypted with a scheme other than PBKDF2 (SHA-1 or SHA-256) and AES or DES in CBC mode",
	"encrypt it again with openssl pkcs8 -topk8 -v2 aes-256-cbc",
}

// hasOtherPRF spots HMAC with SHA-224, -384 or -512, which the library would
// report as a wrong password.
func hasOtherPRF(der []byte) bool {
	const hmacArc = "\x06\x08\x2a\x86\x48\x86\xf7\x0d\x02" // OID 1.2.840.113549.2.n
	_, rest, found := bytes.Cut(der, []byte(hmacArc))
	return found && len(rest) > 0 && rest[0] != 7 && rest[0] != 9
}

func (o *opener) key(file string, b block) (key crypto.Signer, f *fault.Fault) {
	if !o.hasPassword {
		return nil, o.locked(file, kindEncryptedKey)
	}
	// The library decrypts in place.
	encrypted := &pem.Block{Type: "ENCRYPTED PRIVATE KEY", Bytes: bytes.Clone(b.der)}
	switch {
	case b.cipher != "":
		encrypted.Headers = map[string]string{"Proc-Type": "4,ENCRYPTED", "DEK-Info": b.cipher}
	case hasOtherPRF(b.der):
		return nil, Malformed(file, errScheme)
	default:
		if f := o.spend(file, b.der); f != nil {
			return nil, f
		}
	}

	defer recoverAsMalformed(file, &f)
	der, err := pemutil.DecryptPEMBlock(encrypted, o.password)
	// A wrong password gives valid padding now and then.
	if errors.Is(err, x509.IncorrectPasswordError) || err == nil && !isOneDERObject(der) {
		return nil, o.locked(file, kindEncryptedKey)
	}
	if err != nil {
		return nil, Malformed(file, errScheme)
	}
	if key, err = parseKey(der); err != nil {
		return nil, Malformed(file, err)
	}
	return key, nil
}

func (o *opener) keystore(file string, b block) (key crypto.Signer, certs []*x509.Certificate, f *fault.Fault) {
	if f := o.spend(file, b.der); f != nil {
		return nil, nil, f
	}
	defer recoverAsMalformed(file, &f)
	private, first, others, err := pkcs12.DecodeChain(b.der, string(o.password))
	if err != nil {
		return nil, nil, o.keystoreFault(file, err)
	}
	if key, err = usableKey(private); err != nil {
		return nil, nil, Malformed(file, err)
	}
	return key, append([]*x509.Certificate{first}, others...), nil
}

func (o *opener) trustStore(file string, b block) (certs []*x509.Certificate, f *fault.Fault) {
	if f := o.spend(file, b.der); f != nil {
		return nil, f
	}
	defer recoverAsMalformed(file, &f)
	certs, err := pkcs12.DecodeTrustStore(b.der, "")
	if err != nil {
		return nil, fault.New(fault.Malformed, file, "is a PKCS#12 file, but no trust store with an empty password").
			Fix("supply the CAs as PEM")
	}
	return certs, nil
}

func (o *opener) keystoreFault(file string, err error) *fault.Fault {
	if errors.Is(err, pkcs12.ErrIncorrectPassword) || errors.Is(err, pkcs12.ErrDecryption) {
		return o.locked(file, kindKeystore)
	}
	cause := "is damaged, or does not hold one key and its certificates"
	if _, ok := errors.AsType[pkcs12.NotImplementedError](err); ok {
		cause = "uses an algorithm or layout that is not supported"
	}
	return fault.New(fault.Malformed, file, "is a PKCS#12 keystore that %s", cause).
		Fix("export it again with openssl pkcs12 -export")
}

// recoverAsMalformed keeps a file from ending the process: the libraries hand
// lengths from it to crypto/cipher, which panics on wrong ones.
func recoverAsMalformed(file string, f **fault.Fault) {
	if recover() != nil {
		*f = Malformed(file, errors.New("holds encrypted data that is damaged"))
	}
}
